// A ROS 2 node that subscribes to `image` and publishes `detections`. See docs/robots.md.
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <rclcpp/rclcpp.hpp>
#include <sensor_msgs/msg/image.hpp>
#include <vision_msgs/msg/detection2_d_array.hpp>

#include "fyolo.h"

using sensor_msgs::msg::Image;
using vision_msgs::msg::Detection2DArray;

const std::map<std::string, fyolo_format> FORMATS_BY_ENCODING = {
    {"rgb8", FYOLO_RGB},   {"bgr8", FYOLO_BGR},    {"rgba8", FYOLO_RGBA},
    {"bgra8", FYOLO_BGRA}, {"mono8", FYOLO_GREY},  {"uyvy", FYOLO_UYVY},
    {"yuv422", FYOLO_UYVY}, {"yuyv", FYOLO_YUYV},  {"yuv422_yuy2", FYOLO_YUYV},
};

class DetectorNode : public rclcpp::Node {
 public:
  DetectorNode() : Node("detector") {
    if (const int error = fyolo_self_test(workspace_.data(), workspace_.size()))
      throw std::runtime_error(fyolo_error_text(error));
    options_.conf = declare_parameter<double>("conf", FYOLO_DEFAULT_CONF);
    options_.iou = declare_parameter<double>("iou", FYOLO_DEFAULT_IOU);
    publisher_ = create_publisher<Detection2DArray>("detections", 10);
    // A depth of 1 drops the frames that arrive during detection, so latency does not accumulate.
    subscription_ = create_subscription<Image>(
        "image", rclcpp::SensorDataQoS().keep_last(1), [this](Image::ConstSharedPtr image) { handle_image(*image); });
  }

 private:
  void handle_image(const Image &image) {
    try {
      publisher_->publish(detect_objects(image));
    } catch (const std::invalid_argument &error) {
      RCLCPP_ERROR_THROTTLE(get_logger(), *get_clock(), 5000, "Skipping an image: %s", error.what());
    }
  }

  Detection2DArray detect_objects(const Image &image) {
    const auto format = FORMATS_BY_ENCODING.find(image.encoding);
    if (format == FORMATS_BY_ENCODING.end())
      throw std::invalid_argument("the encoding " + image.encoding + " is not supported; convert it to rgb8");
    if (image.step == 0 || image.data.size() / image.step < image.height)
      throw std::invalid_argument("step is 0, or data is shorter than step * height");
    const fyolo_frame frame = {image.data.data(), static_cast<int>(image.width), static_cast<int>(image.height),
        static_cast<ptrdiff_t>(image.step), format->second, nullptr};
    fyolo_box boxes[FYOLO_DEFAULT_MAX_BOXES];
    const int box_count =
        fyolo_detect(workspace_.data(), workspace_.size(), &frame, &options_, boxes, FYOLO_DEFAULT_MAX_BOXES);
    if (box_count < 0) throw std::invalid_argument(fyolo_error_text(box_count));

    Detection2DArray message;
    message.header = image.header;
    for (const fyolo_box *box = boxes; box < boxes + box_count; box++) {
      auto &detection = message.detections.emplace_back();
      detection.header = image.header;
      detection.bbox.center.position.x = (box->x1 + box->x2) / 2;
      detection.bbox.center.position.y = (box->y1 + box->y2) / 2;
      detection.bbox.size_x = box->x2 - box->x1;
      detection.bbox.size_y = box->y2 - box->y1;
      auto &hypothesis = detection.results.emplace_back().hypothesis;
      hypothesis.class_id = fyolo_class_name(box->class_id);
      hypothesis.score = box->confidence;
    }
    return message;
  }

  std::vector<unsigned char> workspace_ = std::vector<unsigned char>(FYOLO_WORKSPACE_BYTES);
  fyolo_options options_ = {};
  rclcpp::Publisher<Detection2DArray>::SharedPtr publisher_;
  rclcpp::Subscription<Image>::SharedPtr subscription_;
};

int main(int argc, char **argv) {
  rclcpp::init(argc, argv);
  rclcpp::spin(std::make_shared<DetectorNode>());
  rclcpp::shutdown();
}

// A mock of rclcpp, with the fields of the message definitions in sensor_msgs and vision_msgs 4.
// `spin` reads images from stdin, each a line of "frame_id encoding width height step byte_count" and its bytes.
// `publish` prints a line of "frame_id detection_count", and one line for each detection.
#pragma once
#include <cstdint>
#include <cstdio>
#include <functional>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

struct Header { std::string frame_id; };

namespace sensor_msgs::msg {
struct Image {
  using ConstSharedPtr = std::shared_ptr<const Image>;
  Header header;
  uint32_t height, width, step;
  std::string encoding;
  std::vector<uint8_t> data;
};
}

namespace vision_msgs::msg {
struct ObjectHypothesisWithPose { struct { std::string class_id; double score; } hypothesis; };
struct BoundingBox2D { struct { struct { double x, y; } position; double theta; } center; double size_x, size_y; };
struct Detection2D { Header header; std::vector<ObjectHypothesisWithPose> results; BoundingBox2D bbox; };
struct Detection2DArray { Header header; std::vector<Detection2D> detections; };
}

#define RCLCPP_ERROR_THROTTLE(logger, clock, milliseconds, format, ...) fprintf(stderr, format "\n", __VA_ARGS__)

namespace rclcpp {
struct SensorDataQoS { SensorDataQoS &keep_last(size_t) { return *this; } };
template <class Message> struct Subscription { using SharedPtr = std::shared_ptr<Subscription>; };

template <class Message> struct Publisher {
  using SharedPtr = std::shared_ptr<Publisher>;
  void publish(const Message &message) {
    std::cout << message.header.frame_id << ' ' << message.detections.size() << '\n';
    for (const auto &[header, results, box] : message.detections)
      std::cout << box.center.position.x << ' ' << box.center.position.y << ' ' << box.size_x << ' ' << box.size_y << ' '
                << results.at(0).hypothesis.score << ' ' << results.at(0).hypothesis.class_id << '\n';
  }
};

struct Node {
  explicit Node(const std::string &) {}
  template <class Value> Value declare_parameter(const std::string &, const Value &value) { return value; }
  template <class Message> auto create_publisher(const std::string &, size_t) {
    return std::make_shared<Publisher<Message>>();
  }
  template <class Message, class Callback> auto create_subscription(const std::string &, SensorDataQoS, Callback function) {
    callback = function;
    return std::make_shared<Subscription<Message>>();
  }
  std::function<void(sensor_msgs::msg::Image::ConstSharedPtr)> callback;
};

inline void init(int, char **) {}
inline void shutdown() {}

inline void spin(std::shared_ptr<Node> node) {
  auto image = std::make_shared<sensor_msgs::msg::Image>();
  size_t byte_count;
  while (std::cin >> image->header.frame_id >> image->encoding >> image->width >> image->height >> image->step >> byte_count) {
    image->data.resize(byte_count);
    std::cin.ignore().read(reinterpret_cast<char *>(image->data.data()), byte_count);
    node->callback(image);
  }
}
}

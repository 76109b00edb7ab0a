cmake_minimum_required(VERSION 3.16)
project(fyolo_ros LANGUAGES C CXX)

find_package(ament_cmake REQUIRED)
find_package(rclcpp REQUIRED)
find_package(sensor_msgs REQUIRED)
find_package(vision_msgs REQUIRED)

add_subdirectory(model) # the output of: fyolo export --format c --out model

add_executable(detector detector_node.cpp)
target_compile_features(detector PRIVATE cxx_std_17)
target_link_libraries(detector PRIVATE fyolo rclcpp::rclcpp ${sensor_msgs_TARGETS} ${vision_msgs_TARGETS})

install(TARGETS detector DESTINATION lib/${PROJECT_NAME})
ament_package()

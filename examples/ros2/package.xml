<?xml version="1.0"?>
<package format="3">
  <name>fyolo_ros</name>
  <version>0.1.0</version>
  <description>Object detection from Image to Detection2DArray, with a model that fyolo exported as C.</description>
  <maintainer email="you@example.com">Your name</maintainer>
  <license>Apache-2.0</license>

  <buildtool_depend>ament_cmake</buildtool_depend>
  <depend>rclcpp</depend>
  <depend>sensor_msgs</depend>
  <depend>vision_msgs</depend>

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>

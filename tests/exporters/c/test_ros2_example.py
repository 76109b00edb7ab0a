"""The ROS 2 example, built by its own CMake file against a mock of rclcpp."""

import shutil
from pathlib import Path

import numpy as np

import fyolo
from tests.exporters.c.harness import build_with_cmake, make_small_model, run_command, write_sources

HEADERS = "rclcpp/rclcpp.hpp", "sensor_msgs/msg/image.hpp", "vision_msgs/msg/detection2_d_array.hpp"
FORMATS_BY_ENCODING = {"rgb8": ("rgb", 3), "bgra8": ("bgra", 4), "mono8": ("grey", 1), "yuv422": ("uyvy", 2)}
FORMATS_BY_ENCODING |= {"yuv422_yuy2": ("yuyv", 2)}


def write_mock_packages(prefix):
    cmake_files = {
        "ament_cmake": "macro(ament_package)\nendmacro()",
        "rclcpp": "add_library(rclcpp::rclcpp INTERFACE IMPORTED)\n"
        'target_include_directories(rclcpp::rclcpp INTERFACE "${CMAKE_CURRENT_LIST_DIR}")',
        "sensor_msgs": "",
        "vision_msgs": "",
    }
    files = {f"{package}Config.cmake": text for package, text in cmake_files.items()}
    files |= dict.fromkeys(HEADERS, f'#include "{Path(__file__).with_name("ros2_mock.hpp")}"\n')
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)


def encode_message(encoding, array, step):
    height, width, _ = array.shape
    rows = array.reshape(height, -1)
    content = np.pad(rows, ((0, 0), (0, 3))).tobytes()
    return f"{encoding} {encoding} {width} {height} {step} {len(content)}\n".encode() + content


def test_the_node_publishes_the_detectors_boxes_and_skips_invalid_images(tmp_path):
    package = shutil.copytree(Path(__file__).parents[3] / "examples" / "ros2", tmp_path / "package")
    write_sources(package / "model", model := make_small_model(), "generic", "int8")
    write_mock_packages(tmp_path / "ros")
    build_with_cmake(package, f"-DCMAKE_PREFIX_PATH={tmp_path / 'ros'}")

    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8)
    messages = [encode_message("bayer_rggb8", noise, 163), encode_message("rgba8", noise, 164)]
    for encoding, (_, channel_count) in FORMATS_BY_ENCODING.items():
        messages.append(encode_message(encoding, noise[..., :channel_count], 40 * channel_count + 3))
    process = run_command(package, package / "build" / "detector", request=b"".join(messages))
    assert b"bayer_rggb8 is not supported" in process.stderr and b"data is shorter" in process.stderr

    detector, lines = fyolo.load(model), iter(process.stdout.decode().splitlines())
    for encoding, (pixel_format, channel_count) in FORMATS_BY_ENCODING.items():
        expected = detector(noise[..., :channel_count], pixel_format=pixel_format)
        assert len(expected) and next(lines) == f"{encoding} {len(expected)}"
        rows = np.array([next(lines).split(maxsplit=5) for _ in expected])
        np.testing.assert_allclose(rows[:, :5].astype(float), np.c_[expected.xywh, expected.confidence], atol=1e-2)
        assert rows[:, 5].tolist() == expected.class_name

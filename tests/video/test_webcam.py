"""No webcam is available. FFmpeg's V4L2 reader runs against a mock driver; the other systems' readers are mocked."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import pytest

from fyolo.errors import VideoError
from fyolo.video import webcam
from fyolo.video.source import CameraMode

READ_WEBCAM_SCRIPT = """
import sys
from fyolo.errors import VideoError
from fyolo.video.decoder import decode_frames
from fyolo.video.source import CameraMode, Source

for mode in CameraMode(), CameraMode((32, 16)):
    try:
        for decoded in decode_frames(Source("webcam", sys.argv[1], "0", "0.mp4", mode), timeout=0.2):
            print(decoded.frame.width, decoded.live)
    except VideoError as error:
        print(str(error).partition(". ")[0])
"""


def test_v4l2_skips_corrupt_buffers_times_out_and_reopens(tmp_path):
    if not (shutil.which("cc") and Path("/usr/include/linux/videodev2.h").exists()):
        pytest.skip("a C compiler and the Linux headers are not installed")
    driver, device = tmp_path / "driver.so", tmp_path / "video0"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("mock_v4l2.c"), "-o", driver], check=True)
    device.touch()
    environment = os.environ | {"LD_PRELOAD": str(driver), "MOCK_V4L2_BUFFERS": "effef"}
    command = [sys.executable, "-c", READ_WEBCAM_SCRIPT, device]
    lines = subprocess.check_output(command, env=environment, text=True, timeout=60).splitlines()
    assert lines == [*["64 True"] * 3, "0: no response in 0.2 s", *["32 True"] * 3, "0: no response in 0.2 s"]


@pytest.mark.parametrize(
    ("camera", "platform", "expected"),
    [
        ("1", "linux", ("/dev/video1", "v4l2", "input_format")),
        ("/dev/v4l/by-id/cam", "linux", ("/dev/v4l/by-id/cam", "v4l2", "input_format")),
        ("1", "darwin", ("1:none", "avfoundation", "pixel_format")),
        ("1", "win32", ("video=rear", "dshow", "pixel_format")),
    ],
)
def test_webcam_names_and_options(monkeypatch, camera, platform, expected):
    kinds = {"front": "video", "microphone": "audio", "rear": "video"}
    devices = [av.device.DeviceInfo(name, "", False, [kind]) for name, kind in kinds.items()]
    monkeypatch.setattr(av.device, "enumerate_input_devices", lambda _: devices)
    name, format, options = webcam.get_webcam_input(camera, CameraMode((640, 480), 7.5, "nv12"), platform)
    assert (name, format) == expected[:2]
    assert options == {"video_size": "640x480", "framerate": "7.5", expected[2]: "nv12"}


@pytest.mark.parametrize("max_frame_rate", [30.00003, 29.97003, 25, 60])
def test_avfoundation_opens_at_a_rate_that_the_camera_has(monkeypatch, max_frame_rate):
    def open_device(name, format, container_options, timeout):
        """As `configure_video_device` in FFmpeg's avfoundation.m."""
        if abs(float(container_options["framerate"]) - max_frame_rate) >= 0.01:
            raise av.error.OSError(errno.EIO, "Input/output error")
        return "container"

    monkeypatch.setattr(webcam, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(av, "open", open_device)
    assert webcam.open_webcam("0", CameraMode(), timeout=1) == "container"
    with pytest.raises(av.FFmpegError):
        webcam.open_webcam("0", CameraMode(fps=12), timeout=1)


def test_a_webcam_is_live(detector, monkeypatch):
    """FFmpeg's test pattern is also a device, and produces raw YUYV like a webcam."""
    pattern = "testsrc=size=64x48:rate=100,format=yuyv422,realtime", "lavfi", {}
    monkeypatch.setattr(webcam, "get_webcam_input", lambda *_: pattern)
    detections = next(detector.stream(0))
    assert (detections.source, detections.size_hw, detections.decoded_frame.live) == ("0", (48, 64), True)


def test_a_missing_webcam(detector):
    with pytest.raises(VideoError, match=r"999: No such file.* plugged in"):
        next(detector.stream(999))

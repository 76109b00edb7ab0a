"""No camera is available, so these tests use mocks that follow Picamera2's manual and rpicam-apps' source."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fyolo.errors import MissingExtraError, OptionError, VideoError
from tests.video.factories import IMAGE

#: The bytes of a pixel, from the appendix of Picamera2's manual.
CHANNEL_ORDERS = {"RGB888": "BGR", "BGR888": "RGB", "XRGB8888": "BGRA", "XBGR8888": "RGBA"}


class Picamera2:
    def __init__(self, camera_num=0, frames=10_000):
        self.index, self.frames = [0, 1][camera_num], frames
        self.camera_config, self.started, self.calls = None, False, []
        Picamera2.last = self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.calls.append("close")

    def create_video_configuration(self, main, controls=None):
        return {"controls": controls, "main": {"format": "XBGR8888", **main}}

    def configure(self, config):
        self.camera_config = config

    def start(self):
        self.started = True

    def capture_array(self, name, wait):
        assert self.started
        time.sleep(0.005)
        self.frames -= 1
        if self.frames < 0:
            raise TimeoutError
        rgba = np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)])
        return np.ascontiguousarray(
            rgba[..., ["RGBA".index(channel) for channel in CHANNEL_ORDERS[self.camera_config[name]["format"]]]]
        )

    def cancel_all_and_flush(self):
        self.calls.append("cancel")


@pytest.fixture(autouse=True)
def hide_system_rpicam(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize("format", CHANNEL_ORDERS)
def test_a_picamera_object_has_correct_colors_and_stays_open(detector, format):
    camera = Picamera2()
    camera.configure(camera.create_video_configuration({"format": format}))
    detections = next(detector.stream(camera))
    assert np.array_equal(detections.image(), IMAGE) and not camera.calls
    assert len(detections) and np.array_equal(detections.xyxy, detector(IMAGE, pixel_format="rgb").xyxy)


def test_a_named_picamera_is_opened_and_closed(detector, monkeypatch):
    monkeypatch.setitem(sys.modules, "picamera2", SimpleNamespace(Picamera2=lambda index: Picamera2(index, frames=3)))
    images = []
    with pytest.raises(VideoError, match="no frame in 10 s"):
        images.extend(detections.image() for detections in detector.stream("picamera:1", retry=0))
    assert np.array_equal(images[-1], IMAGE) and (Picamera2.last.index, Picamera2.last.calls) == (
        1,
        ["cancel", "close"],
    )
    with pytest.raises(VideoError, match="picamera:2: cannot be opened"):
        next(detector.stream("picamera:2"))


def test_missing_picamera2_names_the_package(detector, monkeypatch):
    monkeypatch.setitem(sys.modules, "picamera2", None)
    with pytest.raises(MissingExtraError, match="apt install rpicam-apps"):
        next(detector.stream("picamera"))


@pytest.fixture
def get_rpicam_call(tmp_path):
    """Install the mock as `rpicam-vid`. Return a function that returns the options and process id of its last run."""
    program = tmp_path / "rpicam-vid"
    program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('mock_rpicam_vid.py').read_text()}")
    program.chmod(0o755)
    return lambda: json.loads(program.with_suffix(".json").read_text())


def test_rpicam_frames_have_correct_colors_and_a_stall_ends_the_process(detector, get_rpicam_call):
    images = []
    with pytest.raises(VideoError, match="picamera:1: no frame in 1 s"):
        stream = detector.stream("picamera:1,size=256x96,fps=50", timeout=1, retry=0)
        images.extend(detections.image() for detections in stream)
    assert images[-1].shape == (96, 256, 3) and np.abs(images[-1] - np.array([220, 30, 30])).max() <= 3
    assert (get_rpicam_call()["camera"], get_rpicam_call()["framerate"]) == (1, 50)
    with pytest.raises(ProcessLookupError):
        os.kill(get_rpicam_call()["pid"], 0)


def test_rpicam_defaults_and_errors(detector, get_rpicam_call):
    assert next(detector.stream("picamera")).size_hw == (720, 1280)
    with pytest.raises(VideoError, match=r"picamera:2: rpicam-vid exited \(selected camera is not available\)"):
        next(detector.stream("picamera:2"))
    with pytest.raises(OptionError, match="multiple of 128"):
        next(detector.stream("picamera,size=800x600"))

"""Raspberry Pi cameras, through the Picamera2 library."""

import time
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

from av import VideoFrame

from fyolo.errors import MissingExtraError, VideoError
from fyolo.video.frame import DecodedFrame
from fyolo.video.source import Source

#: Picamera2 names the bytes of a little-endian word, so its format names are in reverse order.
PICAMERA_FORMATS = {"RGB888": "bgr24", "BGR888": "rgb24", "XRGB8888": "bgra", "XBGR8888": "rgba"}
PICAMERA_FRAME_RATE = 30  # the frame rate of its default video configuration


def capture_picamera(source: Source, timeout: float) -> Generator[DecodedFrame]:
    """Yield frames from the Picamera2 `source`. A camera object from the caller keeps its settings and stays open."""
    try:
        with ExitStack() as stack:
            camera = source.location
            if isinstance(camera, int):
                camera = stack.enter_context(_import_picamera2()(camera))
            if not camera.camera_config:
                size = {"size": source.mode.size_wh} if source.mode.size_wh else {}
                controls = {"controls": {"FrameRate": source.mode.fps}} if source.mode.fps else {}
                camera.configure(camera.create_video_configuration({"format": "RGB888", **size}, **controls))
            if (format := PICAMERA_FORMATS.get(camera.camera_config["main"]["format"])) is None:
                raise VideoError(
                    f"{source.display_name}: configure its main stream as one of {', '.join(PICAMERA_FORMATS)}."
                )
            if not camera.started:
                camera.start()
            start_time, duration = None, 1 / (source.mode.fps or PICAMERA_FRAME_RATE)
            while True:
                try:
                    array = camera.capture_array("main", wait=timeout)
                except TimeoutError:
                    camera.cancel_all_and_flush()  # required before the camera can be closed
                    raise VideoError(f"{source.display_name}: no frame in {timeout:g} s. Check its cable.") from None
                now = time.monotonic()
                start_time = start_time or now
                yield DecodedFrame(VideoFrame.from_ndarray(array, format), now - start_time, duration, live=True)
    except (IndexError, RuntimeError) as error:
        raise VideoError(
            f"{source.display_name}: cannot be opened ({error}). See: rpicam-hello --list-cameras"
        ) from error


def _import_picamera2() -> Any:
    try:
        from picamera2 import Picamera2
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"Neither rpicam-vid nor the Python package {error.name} is installed. Run: sudo apt install rpicam-apps"
        ) from error
    return Picamera2

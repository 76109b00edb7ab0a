"""Open a webcam through the platform's FFmpeg device: V4L2, AVFoundation or DirectShow."""

import sys
from contextlib import suppress
from dataclasses import replace

import av
import av.device
from av.container import Flags, InputContainer

from fyolo.errors import VideoError
from fyolo.video.source import CameraMode

#: AVFoundation opens only at the exact maximum rate of one of the camera's modes, so these are tried in order.
AVFOUNDATION_FRAME_RATES = (30, 29.97, 25, 60, 59.94, 50, 24, 20, 15, 10, 7.5, 5)


def open_webcam(camera: str, mode: CameraMode, timeout: float) -> InputContainer:
    """Open `camera`, an index or a device file. Demuxing raises `BlockingIOError` while no frame is ready."""
    if sys.platform == "darwin" and mode.fps is None:
        for fps in AVFOUNDATION_FRAME_RATES:
            with suppress(OSError, av.ArgumentError):
                return _open_device(camera, replace(mode, fps=fps), timeout)
        mode = replace(mode, fps=AVFOUNDATION_FRAME_RATES[0])  # to raise its error
    return _open_device(camera, mode, timeout)


def _open_device(camera: str, mode: CameraMode, timeout: float) -> InputContainer:
    name, format, options = get_webcam_input(camera, mode, sys.platform)
    # A blocking read of a device ignores FFmpeg's interrupt callback, and so `timeout`.
    options["fflags"] = f"+{Flags.non_block.value}"
    return av.open(name, format=format, container_options=options, timeout=timeout)


def get_webcam_input(camera: str, mode: CameraMode, platform: str) -> tuple[str, str, dict[str, str]]:
    """Return the FFmpeg input name, format and options for `camera` in `mode`, where `sys.platform` is `platform`."""
    options = {}
    if mode.size_wh:
        options["video_size"] = "{}x{}".format(*mode.size_wh)
    if mode.fps:
        options["framerate"] = f"{mode.fps:g}"
    if platform not in ("darwin", "win32"):
        if mode.format:
            options["input_format"] = mode.format
        return f"/dev/video{int(camera)}" if camera.isdecimal() else camera, "v4l2", options

    if mode.format in av.codecs_available:
        raise VideoError(
            f"{camera}: format={mode.format} can be selected only on Linux. "
            "Set size and fps instead, and the system selects a format that supports them."
        )
    if mode.format:
        options["pixel_format"] = mode.format
    if platform == "darwin":
        return f"{camera}:none", "avfoundation", options
    names = [device.name for device in av.device.enumerate_input_devices("dshow") if "video" in device.media_types]
    if not camera.isdecimal() or int(camera) >= len(names):
        raise VideoError(f"{camera}: no such camera. Found {len(names)}, indexed from 0.")
    return f"video={names[int(camera)]}", "dshow", options

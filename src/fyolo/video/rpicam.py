"""Raspberry Pi cameras, through the system's `rpicam-vid`, which pipes raw frames to any Python."""

import select
import subprocess
import tempfile
import time
from collections.abc import Generator
from io import FileIO
from typing import cast

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace

from fyolo.errors import OptionError, VideoError
from fyolo.model.model import Pixels
from fyolo.video.frame import DecodedFrame
from fyolo.video.source import Source

PROGRAM = "rpicam-vid"
DEFAULT_SIZE_WH, DEFAULT_FPS = (1280, 720), 30
# The program writes its buffers with their row padding, which differs between Pi models. No model pads these widths.
WIDTH_ALIGNMENT = 128
_PIPE_BYTES = 1 << 20  # Linux's default maximum; at the default of 64 KiB, a frame takes over 20 reads


def capture_rpicam(source: Source, timeout: float) -> Generator[DecodedFrame]:
    """Yield frames from the camera whose index is `source.location`, waiting up to `timeout` seconds for data."""
    (width, height), fps = source.mode.size_wh or DEFAULT_SIZE_WH, source.mode.fps or DEFAULT_FPS
    if width % WIDTH_ALIGNMENT or height % 2:
        raise OptionError(
            f"{source.display_name}: size={width}x{height} must have a width that is a multiple of {WIDTH_ALIGNMENT} "
            "and an even height, such as 640x480, 1280x720 or 1920x1080."
        )
    options = {"camera": source.location, "width": width, "height": height, "framerate": fps, "codec": "yuv420"}
    options |= {"timeout": 0, "verbose": 0, "output": "-"}
    command = [PROGRAM, "--nopreview", "--flush", *(f"--{name}={value}" for name, value in options.items())]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, pipesize=_PIPE_BYTES
        ) as process,
    ):
        try:
            start_time = None
            while True:
                planes = np.empty((height * 3 // 2, width), np.uint8)
                _read_exactly(cast(FileIO, process.stdout), planes, timeout)
                now = time.monotonic()
                start_time = start_time or now
                frame = VideoFrame.from_numpy_buffer(planes, "yuv420p")
                frame.colorspace, frame.color_range = Colorspace.ITU601, ColorRange.JPEG  # its yuv420 codec is sYCC
                yield DecodedFrame(frame, now - start_time, 1 / fps, live=True)
        except TimeoutError:
            raise VideoError(f"{source.display_name}: no frame in {timeout:g} s. Check its cable.") from None
        except EOFError:
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines() or ["no message"]
            raise VideoError(
                f"{source.display_name}: {PROGRAM} exited ({lines[-1].removeprefix('ERROR:').strip(' *')}). "
                "Check that no other process uses the camera, and see: rpicam-hello --list-cameras"
            ) from None
        finally:
            process.kill()


def _read_exactly(pipe: FileIO, buffer: Pixels, timeout: float) -> None:
    remaining = memoryview(buffer).cast("B")
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while remaining:
        if not poller.poll(1000 * timeout):
            raise TimeoutError
        if not (byte_count := pipe.readinto(remaining)):
            raise EOFError
        remaining = remaining[byte_count:]

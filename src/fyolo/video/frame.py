"""Decoded video frames: plane layout, color conversion and rotation."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cache
from typing import Any, cast

import numpy as np
from av import VideoFrame
from av.filter import Graph
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, VideoReformatter

from fyolo.compiler.kernels.resize import PixelFormat, Samples, Yuv
from fyolo.model.model import Pixels

#: The (horizontal, vertical) chroma subsampling of each planar format. A "j" marks the full range.
_CHROMA_SUBSAMPLING = {
    f"yuv{j}{name}p": sampling for j in ("", "j") for name, sampling in ((420, (2, 2)), (422, (2, 1)), (444, (1, 1)))
}
_PACKED_FORMATS = {"rgb24": "rgb", "bgr24": "bgr", "rgba": "rgba", "bgra": "bgra"}
#: The weights of red and blue in Y, by FFmpeg's color space id. Untagged video is BT.601, as in FFmpeg.
LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


@dataclass(slots=True)
class DecodedFrame:
    frame: VideoFrame  # with the display rotation applied
    time: float  # seconds since the first frame; `duration` is in seconds too
    duration: float
    live: bool
    pixel_aspect: Fraction = Fraction(1)
    index: int = 0
    skipped_count: int = 0  # frames just before this one that were not decoded

    def get_layout(self) -> tuple[list[Pixels], PixelFormat | str]:
        """Return the YUV planes and their format, or one array and its `pixel_format`.

        Common formats are not copied.
        """
        frame, name = self.frame, self.frame.format.name
        if name in _PACKED_FORMATS:
            rows, size = _view_plane(frame.planes[0]), len(_PACKED_FORMATS[name])
            return [rows[:, : frame.width * size].reshape(frame.height, frame.width, size)], _PACKED_FORMATS[name]
        if not name.startswith(("yuv", "yuyv", "uyvy", "nv")) or min(frame.width, frame.height) < 2:
            return [self.to_rgb()], "rgb"
        if name not in _CHROMA_SUBSAMPLING:
            frame = convert_frame(frame, "yuv420p")
        full_range = frame.color_range == ColorRange.JPEG or "j" in frame.format.name
        return list(map(_view_plane, frame.planes)), _get_planar_format(frame.format.name, frame.colorspace, full_range)

    def to_rgb(self) -> Pixels:
        return cast(Pixels, convert_frame(self.frame, "rgb24").to_ndarray())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the frame as RGB, as a `VideoFrame` cannot be pickled."""
        return self.from_rgb, (self.to_rgb(), *(getattr(self, field.name) for field in fields(self)[1:]))

    @classmethod
    def from_rgb(cls, rgb: Pixels, *other_fields: Any) -> DecodedFrame:
        return cls(VideoFrame.from_ndarray(rgb, "rgb24"), *other_fields)


def convert_frame(frame: VideoFrame, format: str, **options: Any) -> VideoFrame:
    return _converters.by_format[format].reformat(frame, format=format, threads=1, **options)


class _Converters(threading.local):
    """A per-thread cache of converters: creating one takes longer than converting a frame."""

    def __init__(self) -> None:
        self.by_format: dict[str, VideoReformatter] = defaultdict(VideoReformatter)


_converters = _Converters()


@cache
def _get_planar_format(name: str, matrix: int, full_range: bool) -> PixelFormat:
    samples = Samples(0, 1, (0,)), *(Samples(plane, 1, (0,), *_CHROMA_SUBSAMPLING[name]) for plane in (1, 2))
    return PixelFormat(samples, Yuv(*LUMA_COEFFICIENTS.get(matrix, ()))._replace(full_range=full_range))


def _view_plane(plane: VideoPlane) -> Pixels:
    rows: Pixels = np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)
    return rows if plane.line_size > 0 else rows[::-1]


class FrameRotator:
    """Applies the display matrix of `first_frame` to every frame.

    The matrix is read once, because reading a frame's side data keeps its pixels alive until the next garbage
    collection.
    """

    def __init__(self, first_frame: VideoFrame) -> None:
        a, b, c, d = 1, 0, 0, 1  # a stored (x, y) is shown at (ax + cy, bx + dy)
        with suppress(KeyError):
            a, b, _, c, d = np.frombuffer(first_frame.side_data["DISPLAYMATRIX"], np.int32)[:5].tolist()
        self.swaps_axes = abs(b) > abs(a)
        x_direction, y_direction = (c, b) if self.swaps_axes else (a, d)
        self._filters = ["transpose"] * self.swaps_axes + ["hflip"] * (x_direction < 0) + ["vflip"] * (y_direction < 0)
        self._graph, self._buffer_arguments = Graph(), ""

    def __call__(self, frame: VideoFrame) -> VideoFrame:
        if not self._filters:
            return frame
        buffer_arguments = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        if buffer_arguments != self._buffer_arguments:
            self._graph, self._buffer_arguments = Graph(), buffer_arguments
            self._graph.threads = 1
            source = self._graph.add("buffer", buffer_arguments)
            self._graph.link_nodes(source, *map(self._graph.add, [*self._filters, "buffersink"])).configure()
        self._graph.vpush(frame)
        return self._graph.vpull()

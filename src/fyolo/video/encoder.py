"""Encode an H.264 .mp4 file that browsers can play."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image, ImageOps

from fyolo.errors import OutputError
from fyolo.video.frame import DecodedFrame, convert_frame

TIME_BASE = Fraction(1, 90_000)
# Encoding is slower than detection, so the preset is fast. Without B-frames, any timestamps can be stored unchanged.
_ENCODER_OPTIONS = {"preset": "superfast", "crf": "23", "bf": "0", "g": "60"}
# A live recording is a fragmented MP4: it is playable after a power failure, and no index grows in memory.
_LIVE_MUXER_OPTIONS = {"movflags": "frag_keyframe+empty_moov+default_base_moof+skip_trailer", "flush_packets": "1"}
_FILE_MUXER_OPTIONS = {"movflags": "faststart"}


class VideoEncoder:
    """Writes a video with the size of `first_frame`, rounded up to even. Frames of another size are letterboxed."""

    def __init__(self, path: Path, first_frame: DecodedFrame) -> None:
        self._path, self._size, self._last_pts = path, (first_frame.frame.width, first_frame.frame.height), -1
        with self._translate_errors():
            self._container = av.open(
                f"file:{path}",
                "w",
                "mp4",
                container_options=_LIVE_MUXER_OPTIONS if first_frame.live else _FILE_MUXER_OPTIONS,
            )
            rate = Fraction(1 / first_frame.duration).limit_denominator(1001) or 1
            self._stream = stream = self._container.add_stream("libx264", rate, dict(_ENCODER_OPTIONS))
            codec = stream.codec_context
            codec.width, codec.height = (dimension + dimension % 2 for dimension in self._size)
            codec.pix_fmt, codec.time_base, codec.sample_aspect_ratio = "yuv420p", TIME_BASE, first_frame.pixel_aspect
            codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
            # Converting to RGB and back changes neither of these tags, so the source's values still apply.
            codec.color_primaries = _get_tag_or_default(first_frame.frame.color_primaries, ColorPrimaries.BT709)
            codec.color_trc = _get_tag_or_default(first_frame.frame.color_trc, ColorTrc.BT709)
            codec.thread_type = "FRAME"

    def write_frame(self, image: Image.Image, time: float, duration: float) -> None:
        if image.size != self._size:
            image = ImageOps.pad(image, self._size, Image.Resampling.BILINEAR)
        rgb = np.asarray(image)
        if image.width % 2 or image.height % 2:
            rgb = np.pad(rgb, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_numpy_buffer(rgb, "rgb24")
        frame = convert_frame(frame, "yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
        self._last_pts = max(round(time / TIME_BASE), self._last_pts + 1)
        frame.pts, frame.duration, frame.time_base = self._last_pts, round(duration / TIME_BASE), TIME_BASE
        with self._translate_errors():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._translate_errors(), self._container:
            self._container.mux(self._stream.encode(None))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise OutputError(
                f"{self._path}: cannot be written ({error.strerror}). Choose a different output path."
            ) from error


def _get_tag_or_default(tag: int, default: int) -> int:
    return tag if tag > 3 else default  # tags 0 to 3 are "reserved", BT.709, "unspecified" and "reserved"

"""Decode with FFmpeg: one pass through a file, or one connection to a stream or a webcam."""

import ssl
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from fyolo.errors import VideoError
from fyolo.imaging.image_io import check_size
from fyolo.video.backlog import BacklogLimiter
from fyolo.video.color import UNSUPPORTED_MATRICES, normalize_colors
from fyolo.video.frame import DecodedFrame, FrameRotator
from fyolo.video.source import CameraMode, Source
from fyolo.video.tls_relay import needs_relay, relay_tls
from fyolo.video.truncation import is_download_truncated, is_file_truncated
from fyolo.video.webcam import open_webcam

DEFAULT_FRAME_RATE = 25  # frames per second, if a video declares none
_POLL_INTERVAL_SECONDS = 0.002  # between reads of a webcam that has no frame ready

# Microseconds for which the first frames are buffered; the default is 5 seconds.
_HTTP_OPTIONS = {"analyzeduration": "300000"}
_RTSP_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # UDP loses packets, which corrupts frames, and firewalls block it
    "allowed_media_types": "video",
    "probesize": "32",  # the server describes the stream, so no frame needs to be buffered for probing
}
# FFmpeg synthesizes these formats' timestamps.
_FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
_HINTS_BY_ERROR: dict[type[Exception], str] = {
    av.HTTPUnauthorizedError: "Check the user name and the password.",
    av.HTTPForbiddenError: "Check the user name and the password.",
    av.InvalidDataError: "It contains no video, or it is corrupt or incomplete.",
}
_HINTS_BY_SOURCE_KIND = {
    "file": "Check the path.",
    "url": "Check the URL, that the source is running, and its TLS certificate.",
    "webcam": "Check that the camera is plugged in, its permissions, and that no other process uses it.",
}


def decode_frames(source: Source, timeout: float) -> Generator[DecodedFrame]:
    relay_errors: list[Exception] = []
    try:
        # FFmpeg's errors, and its log if the application enabled it, both quote the URL with its password.
        with av.logging.Capture() as log, ExitStack() as stack:
            if source.kind == "url" and needs_relay(source.location):
                source = replace(source, location=stack.enter_context(relay_tls(source.location, relay_errors.append)))
            container = stack.enter_context(_open_container(source, timeout))
            for decoded_frame in _decode_container(source, container, timeout):
                log.clear()
                yield decoded_frame
        return
    except av.ExitError:
        message = f"no response in {timeout:g} s. {_get_hint(source)}"
    except av.FFmpegError as error:
        message = f"{error.strerror}. {_HINTS_BY_ERROR.get(type(error)) or _get_hint(source)}"
    if relay_errors:
        message = f"{relay_errors[-1]}. {_get_hint(source)}"
    # Raised outside the handler, so that FFmpeg's error is not attached as `__context__`.
    raise VideoError(f"{source.display_name}: {message}")


def _get_hint(source: Source) -> str:
    hint = _HINTS_BY_SOURCE_KIND[source.kind]
    if source.mode != CameraMode():
        return f"{hint} It must support the requested size, fps and format."
    return hint


def count_frames(source: Source) -> int:
    """Return the frame count from the header of the file `source`, or 0 if it is unknown."""
    try:
        with _open_container(source, timeout=0) as container:
            return max((stream.frames for stream in container.streams.video), default=0)
    except av.FFmpegError:
        return 0


# Which options a stream uses, such as those for TLS, is known only once its redirects have been followed.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)


def _open_container(source: Source, timeout: float) -> InputContainer:
    if source.kind == "file":  # the prefix allows a colon in the name, and blocks network access by playlists
        return av.open(f"file:{source.location}")
    if source.kind == "webcam":
        return open_webcam(source.location, source.mode, timeout)
    url: str = source.location
    return av.open(url, container_options=_get_stream_options(url), timeout=timeout)


def _get_stream_options(url: str) -> dict[str, str]:
    options = {**(_RTSP_OPTIONS if url.startswith("rtsp") else _HTTP_OPTIONS), "tls_verify": "1"}
    if ca_file := ssl.get_default_verify_paths().cafile:  # PyAV's bundled FFmpeg does not know the system's CA file
        options["ca_file"] = ca_file
    return options


def _decode_container(source: Source, container: InputContainer, timeout: float) -> Iterator[DecodedFrame]:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise VideoError(f"{source.display_name}: contains no video stream that can be decoded. Convert it to H.264.")
    live = _is_live(source, container)
    stream.codec_context.thread_type = "SLICE" if live else "AUTO"  # frame threading would add latency
    # A higher rate is a time base, not a frame rate.
    rates = (rate for rate in (stream.guessed_rate, stream.average_rate) if rate and rate < 1000)
    clock = _Clock(1 / float(next(rates, DEFAULT_FRAME_RATE)))
    use_wall_clock, start_time = live and container.format.name in _FORMATS_WITHOUT_TIMESTAMPS, time.monotonic()
    sample_aspect = stream.sample_aspect_ratio or Fraction(1)
    aspect, rotator, is_corrupt = Fraction(sample_aspect.numerator, sample_aspect.denominator), None, False
    demuxer = _Demuxer(container, stream, timeout)
    is_hls, limiter = container.format.name == "hls", BacklogLimiter(demuxer, clock.frame_interval)
    for frame in _decode_packets(limiter if live and not is_hls else demuxer, stream):
        is_corrupt |= frame is None or frame.is_corrupt
        if frame is None or (live and frame.is_corrupt):
            continue
        check_size(source.display_name, frame.height, frame.width)
        if matrix_name := UNSUPPORTED_MATRICES.get(frame.colorspace):
            raise VideoError(
                f"{source.display_name}: the color matrix {matrix_name} is not supported. Export the video as BT.709."
            )
        rotator = rotator or FrameRotator(frame)
        timestamp = clock.get_time(time.monotonic() if use_wall_clock else frame.time)
        if live and is_hls:  # HLS arrives in bursts of several seconds
            time.sleep(min(max(start_time + timestamp - time.monotonic(), 0), 1))
        duration = float(frame.duration * (frame.time_base or 0)) or clock.frame_interval
        pixel_aspect = 1 / aspect if rotator.swaps_axes else aspect
        frame = rotator(normalize_colors(frame))
        yield DecodedFrame(frame, timestamp, duration, live, pixel_aspect, skipped_count=limiter.pop_skipped_count())
    if not live and (is_corrupt or not rotator or _is_truncated(source, container, demuxer.end_time)):
        raise VideoError(
            f"{source.display_name}: the file is corrupt or truncated, so frames are missing. Copy or export it again."
        )


def _is_truncated(source: Source, container: InputContainer, end_time: float) -> bool:
    if source.kind == "file":
        return is_file_truncated(Path(source.location), container.format.name)
    return is_download_truncated(container, end_time)


class _Demuxer:
    """Iterates over the non-empty packets of `stream`, and polls a non-blocking device for up to `timeout` seconds."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, timeout: float) -> None:
        self._container, self._stream, self._timeout = container, stream, timeout
        self.end_time = 0.0  # of the packets read so far, in any stream

    def __iter__(self) -> Iterator[av.Packet[Any]]:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                for packet in self._container.demux():
                    if packet.pts is not None and packet.time_base:
                        end_time = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                        self.end_time = max(self.end_time, end_time)
                    # V4L2 returns an empty packet for a corrupt buffer, which a decoder takes as the end of the stream.
                    if packet.size and packet.stream_index == self._stream.index:
                        yield packet
                        deadline = time.monotonic() + self._timeout
                return
            except av.BlockingIOError:
                if time.monotonic() > deadline:
                    raise av.ExitError(0, "Timed out") from None
                time.sleep(_POLL_INTERVAL_SECONDS)


def _decode_packets(packets: Iterable[av.Packet[Any]], stream: av.VideoStream) -> Iterator[av.VideoFrame | None]:
    """Yield the frames of `stream`, and None for each corrupt packet. Decoding continues after it, as in a player."""
    flush_packet = av.Packet()
    flush_packet.stream, flush_packet.time_base = stream, stream.time_base
    for packet in chain(packets, [flush_packet]):
        if packet.is_corrupt:
            yield None
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            yield None


def _is_live(source: Source, container: InputContainer) -> bool:
    """Return whether `source` is live. A URL with a duration or a size is a file, but a playlist's size is ignored."""
    if source.kind != "url":
        return source.kind != "file"
    return not (container.duration or ((container.size or 0) > 0 and container.format.name != "hls"))


class _Clock:
    """Converts timestamps that may be missing or jump back to strictly increasing times that start at 0."""

    def __init__(self, frame_interval: float) -> None:
        self.frame_interval, self._last_time = frame_interval, -frame_interval
        self._origin: float | None = None

    def get_time(self, timestamp: float | None) -> float:
        if timestamp is not None and self._origin is not None and timestamp - self._origin > self._last_time:
            self._last_time = timestamp - self._origin
        else:
            self._last_time += self.frame_interval
            self._origin = None if timestamp is None else timestamp - self._last_time
        return self._last_time

"""Decode on a background thread. A file blocks on its consumer; for a live source, only the latest frame is kept."""

import logging
import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from fyolo.errors import OptionError, VideoError
from fyolo.video import rpicam
from fyolo.video.decoder import decode_frames
from fyolo.video.frame import DecodedFrame
from fyolo.video.picamera import capture_picamera
from fyolo.video.source import Source

PREFETCH_COUNT = 4  # decoded frames of a file that may be queued
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 8.0  # between attempts to reconnect
_JOIN_TIMEOUT_SECONDS = 0.5  # enough to release a camera; a stalled stream is left to time out by itself

_log = logging.getLogger("fyolo")


def read_video(source: Source, timeout: float, retry: float) -> Generator[DecodedFrame]:
    """Yield the frames of `source`. The arguments are those of `VideoReader`."""
    reader = VideoReader(source, timeout, retry)
    reader.start()
    try:
        yield from iter(reader.get_frame, None)
    finally:
        stop_readers([reader])


def stop_readers(readers: Sequence[VideoReader]) -> None:
    for reader in readers:
        reader.mark_finished()
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for reader in readers:
        reader.join(deadline - time.monotonic())


def _connect_source(source: Source, timeout: float) -> Generator[DecodedFrame]:
    if source.kind != "picamera":
        return decode_frames(source, timeout)
    if isinstance(source.location, int) and shutil.which(rpicam.PROGRAM):
        return rpicam.capture_rpicam(source, timeout)
    return capture_picamera(source, timeout)


class VideoReader(threading.Thread):
    """Decodes `source`, and gives each frame its `index`. A live source skips the indices of dropped frames.

    Args:
        timeout: The maximum wait for data, in seconds.
        retry: The time for which a lost live source is reconnected, in seconds.
        group_connected: An event that the readers of several cameras share, and that a first frame sets.
    """

    def __init__(
        self, source: Source, timeout: float, retry: float, group_connected: threading.Event | None = None
    ) -> None:
        if not (0 < timeout < math.inf and retry >= 0):
            raise OptionError(f"timeout={timeout} must be finite and above 0 seconds, and retry={retry} at least 0.")
        super().__init__(name="fyolo-reader", daemon=True)
        self._source, self._timeout, self._retry, self._group_connected = source, timeout, retry, group_connected
        self._ready_callback: Callable[[], object] | None = None
        self._queue: deque[DecodedFrame] = deque()
        self._condition = threading.Condition()
        self._finished = False
        self._error: Exception | None = None

    def get_frame(self) -> DecodedFrame | None:
        """Wait for the next frame. At the end, return None or raise the source's error."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._finished)
            if self._queue:
                self._condition.notify()
                return self._queue.popleft()
        if self._error:
            raise self._error
        return None

    def call_when_ready(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on any thread, as soon as `get_frame` would not block."""
        with self._condition:
            self._ready_callback = callback
            self._notify_consumer()

    def mark_finished(self) -> None:
        with self._condition:
            self._finished = True
            self._notify_consumer()

    def run(self) -> None:
        try:
            with closing(self._read_with_reconnect()) as frames:
                index = -1
                for frame in frames:
                    frame.index = index = index + 1 + frame.skipped_count
                    self._enqueue_frame(frame)
                    if self._finished:
                        break
        except Exception as error:
            self._error = error
        finally:
            self.mark_finished()

    def _enqueue_frame(self, frame: DecodedFrame) -> None:
        with self._condition:
            if frame.live:
                self._queue.clear()
            self._condition.wait_for(lambda: len(self._queue) < PREFETCH_COUNT or self._finished)
            self._queue.append(frame)
            self._notify_consumer()

    def _notify_consumer(self) -> None:
        self._condition.notify_all()
        if (callback := self._ready_callback) and (self._queue or self._finished):
            self._ready_callback = None
            callback()

    def _is_group_connected(self) -> bool:
        return bool(self._group_connected and self._group_connected.wait(min(self._timeout, self._retry)))

    def _read_with_reconnect(self) -> Generator[DecodedFrame]:
        """Yield frames across reconnects.

        Only a source that has produced live frames is retried, so a mistyped URL fails immediately. The exception is
        a camera that is down at start-up while others in its group work: failing would lose it for the whole run.
        """
        source = self._source
        last_time: float | None = None
        last_received_at, backoff = time.monotonic(), INITIAL_BACKOFF_SECONDS
        while not self._finished:
            time_offset, failure = None, VideoError(f"{source.display_name}: the stream ended.")
            try:
                with closing(_connect_source(source, self._timeout)) as frames:
                    for frame in frames:
                        if time_offset is None and last_time is not None:
                            _log.warning("%s: reconnected.", source.display_name)
                            time_offset, backoff = (
                                last_time + time.monotonic() - last_received_at,
                                INITIAL_BACKOFF_SECONDS,
                            )
                        if time_offset is None and self._group_connected:
                            self._group_connected.set()
                        time_offset = time_offset or 0.0
                        frame.time += time_offset
                        last_time, last_received_at = frame.time if frame.live else None, time.monotonic()
                        yield frame
                if time_offset is not None and last_time is None:  # the end of a file
                    return
            except VideoError as error:
                failure = error
            can_retry = last_time is not None or (time_offset is None and self._is_group_connected())
            if not can_retry or time.monotonic() + backoff - last_received_at > self._retry:
                raise failure
            with self._condition:
                if not self._finished:
                    _log.warning("%s Retrying in %g s.", failure, backoff)
                self._condition.wait_for(lambda: self._finished, backoff)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

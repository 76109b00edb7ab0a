"""Bound the latency of a live stream that arrives faster than it can be decoded."""

from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

import av

MAX_BACKLOG_SECONDS = 2.0


class BacklogLimiter:
    """Iterates over `packets`. Once they are `MAX_BACKLOG_SECONDS` late, it skips to a keyframe that is on time.

    The backlog is the time spent decoding, less the media time decoded and the time spent waiting for data. Unlike the
    difference between the wall clock and the timestamps, it does not grow if the camera's clock is slow.
    """

    def __init__(self, packets: Iterable[av.Packet[Any]], frame_interval: float) -> None:
        self._packets, self._frame_interval, self._skipped_count = packets, frame_interval, 0
        self._last_timestamp: float | None = None

    def __iter__(self) -> Iterator[av.Packet[Any]]:
        backlog, is_skipping, keyframe_count, read_start = 0.0, False, 0, monotonic()
        for packet in self._packets:
            read_end = monotonic()
            backlog = max(0, backlog - self._get_interval(packet) - (read_end - read_start))
            keyframe_count += packet.is_keyframe
            if backlog > MAX_BACKLOG_SECONDS and keyframe_count > 1:  # otherwise there may never be another
                is_skipping = True
            elif packet.is_keyframe and not backlog:
                is_skipping = False
            if is_skipping:
                self._skipped_count += 1
            else:
                yield packet
            read_start = monotonic()
            backlog += 0 if is_skipping else read_start - read_end

    def pop_skipped_count(self) -> int:
        """Return the number of packets that were skipped since the previous call."""
        skipped_count, self._skipped_count = self._skipped_count, 0
        return skipped_count

    def _get_interval(self, packet: av.Packet[Any]) -> float:
        previous = self._last_timestamp
        self._last_timestamp = current = None if packet.dts is None else float(packet.dts * (packet.time_base or 0))
        return current - previous if previous and current and current > previous else self._frame_interval

from fractions import Fraction
from types import SimpleNamespace

import pytest

from fyolo.video.backlog import MAX_BACKLOG_SECONDS, BacklogLimiter

PACKET_COUNT = 3000


def simulate_stream(monkeypatch, decode_seconds, arrival_seconds=0.04, keyframe_interval=25):
    """Return the index and the latency of each decoded packet, on a simulated clock. Timestamps say 25 FPS."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("fyolo.video.backlog.monotonic", lambda: clock.now)

    def iter_packets():
        for index in range(PACKET_COUNT):
            clock.now = max(clock.now, index * arrival_seconds)
            yield SimpleNamespace(dts=index, time_base=Fraction(1, 25), is_keyframe=index % keyframe_interval == 0)

    limiter, latencies = BacklogLimiter(iter_packets(), 0.04), {}
    for packet in limiter:
        latencies[packet.dts] = clock.now - packet.dts * arrival_seconds
        clock.now += decode_seconds
    assert limiter.pop_skipped_count() == PACKET_COUNT - len(latencies)
    return latencies


@pytest.mark.parametrize("keyframe_interval", [1, 25])
def test_a_slow_decoder_resumes_at_keyframes_with_bounded_latency(monkeypatch, keyframe_interval):
    latencies = simulate_stream(monkeypatch, 0.06, keyframe_interval=keyframe_interval)
    assert max(latencies.values()) < MAX_BACKLOG_SECONDS + 0.1 and len(latencies) > PACKET_COUNT / 2
    assert all(index - 1 in latencies or index % keyframe_interval == 0 for index in latencies)


@pytest.mark.parametrize(
    "settings",
    [
        {"decode_seconds": 0.039},
        {"decode_seconds": 0.05, "arrival_seconds": 0.1},
        {"decode_seconds": 0.06, "keyframe_interval": PACKET_COUNT},
    ],
    ids=["fast decoder", "slow camera clock", "one keyframe"],
)
def test_no_packet_is_skipped(monkeypatch, settings):
    assert len(simulate_stream(monkeypatch, **settings)) == PACKET_COUNT

from itertools import groupby
from types import SimpleNamespace

import pytest

from fyolo.bench import timing
from fyolo.bench.timing import time_interleaved


def test_jobs_are_interleaved_and_only_warm_calls_are_timed(monkeypatch):
    calls, clock = [], SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter_ns=lambda: clock.now))

    def make_job(name, ms):
        def run_job():
            cold = calls[-1:] != [name]
            calls.append(name)
            stalled = name == "b" and calls.count("b") == 10
            clock.now += 1_000_000 * (1000 if cold else 28 if stalled else ms)

        return run_job

    times = time_interleaved({"a": make_job("a", 2), "b": make_job("b", 3)}, runs=25, warmup=5)
    rounds = [(name, len(list(round_calls))) for name, round_calls in groupby(calls)]
    assert rounds == [(name, length) for length in (5, 11, 11, 6) for name in "ab"]
    assert times["a"] == (2, 2, 2)
    assert times["b"] == pytest.approx((4, 3, 22))

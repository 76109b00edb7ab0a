"""Interleaved timing, for fair comparisons on a machine whose speed drifts."""

import gc
import time
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

RUNS_PER_ROUND = 10  # timed calls of one job before switching to the next


class Timing(NamedTuple):
    mean_ms: float
    median_ms: float
    p99_ms: float


def time_interleaved[Key: Hashable](
    jobs: Mapping[Key, Callable[[], object]], runs: int = 100, warmup: int = 5
) -> dict[Key, Timing]:
    """Time `runs` calls of each of `jobs`, after `warmup` untimed calls.

    The jobs alternate in short rounds, so that a change in clock speed or load affects all equally. Each round starts
    with an untimed call, which warms the caches after the previous job.
    """
    for job in jobs.values():
        for _ in range(warmup):
            job()
    nanoseconds: dict[Key, list[int]] = {key: [] for key in jobs}
    gc.collect()  # otherwise the garbage from loading would be collected during one job's round
    for completed_runs in range(0, runs, RUNS_PER_ROUND):
        for key, job in jobs.items():
            job()
            for _ in range(min(RUNS_PER_ROUND, runs - completed_runs)):
                start = time.perf_counter_ns()
                job()
                nanoseconds[key].append(time.perf_counter_ns() - start)
    return {key: _summarize_timings(samples) for key, samples in nanoseconds.items()}


def _summarize_timings(nanoseconds: list[int]) -> Timing:
    ms = np.array(nanoseconds) / 1e6
    return Timing(float(ms.mean()), float(np.median(ms)), float(np.percentile(ms, 99)))

"""Parallel processing of images. Threads suffice, because decoders and engines release the GIL."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

PREFETCH_COUNT = 2  # items in flight per worker: enough that one slow item leaves no core idle


def get_core_count() -> int:
    """Return the number of logical cores that this process may use."""
    return os.process_cpu_count() or 1


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Generator[Result]:
    """Like `map`, on `workers` threads (default: one per core). It prefetches a bounded number of `items`."""
    workers = workers or get_core_count()
    with ThreadPoolExecutor(workers) as pool:
        # `buffersize` does not count the result that the consumer is waiting for.
        yield from pool.map(function, items, buffersize=PREFETCH_COUNT * workers - 1)

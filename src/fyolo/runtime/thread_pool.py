"""Worker threads that share one frame. They sleep between frames, and the caller never waits for one to wake."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from fyolo.compiler.memory import AlignedBuffer

Job = tuple[tuple[int, ...], int]  # the network's address arguments, and the frame number


class ThreadPool:
    """Calls a network that was compiled in the `shared` mode."""

    ARGUMENTS = 4  # beyond those of a serial network

    def __init__(self, function: Callable[..., None], thread_count: int, sync_bytes: int) -> None:
        sync, yield_core = AlignedBuffer(sync_bytes), _get_yield_function_address()

        def run_job(job: Job, thread_index: int) -> None:
            function(*job[0], sync.address, thread_index, job[1], yield_core)

        self._run_job, self._thread_count, self._frame_count = run_job, thread_count, 0
        self._start_workers()

    def _start_workers(self) -> None:
        self._process_id = os.getpid()
        self._queues: list[SimpleQueue[Job | None]] = [SimpleQueue() for _ in range(1, self._thread_count)]
        for thread_index, queue in enumerate(self._queues, 1):
            arguments = self._run_job, queue, thread_index
            threading.Thread(target=_run_worker, args=arguments, name=f"fyolo-{thread_index}", daemon=True).start()
            weakref.finalize(self, queue.put, None)

    def __call__(self, *addresses: int) -> None:
        if self._process_id != os.getpid():  # a forked process inherits no threads
            self._start_workers()
        job = addresses, self._frame_count + 1
        try:
            for queue in self._queues:
                if queue.empty():  # otherwise that worker has not yet started an earlier frame
                    queue.put(job)
        finally:  # even after Ctrl-C: a frame that workers have started must finish before its memory is reused
            self._frame_count = job[1]
            self._run_job(job, 0)


def _run_worker(run_job: Callable[[Job, int], None], queue: SimpleQueue[Job | None], thread_index: int) -> None:
    for job in iter(queue.get, None):
        run_job(job, thread_index)


def _get_yield_function_address() -> int | None:
    """Return the address of the operating system's function that yields the core to another thread."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value

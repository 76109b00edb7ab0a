"""Threads that run functions for the event loop, with fewer locks and callbacks per job than `run_in_executor`."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue


class WorkerPool[Result]:
    """Runs jobs in the order of their submission. Its threads last as long as the process."""

    def __init__(self, worker_count: int) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Result], asyncio.Future[Result]]] = SimpleQueue()
        for index in range(worker_count):
            threading.Thread(target=self._run_jobs, name=f"fyolo-serve-{index}", daemon=True).start()

    def submit_job(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def _run_jobs(self) -> None:
        while True:
            self._run_job(*self._jobs.get())

    def _run_job(self, job: Callable[[], Result], future: asyncio.Future[Result]) -> None:
        try:
            complete = partial(future.set_result, job())
        except Exception as error:
            complete = partial(future.set_exception, error)
        with suppress(RuntimeError):  # the loop was closed at shutdown
            future.get_loop().call_soon_threadsafe(lambda: future.cancelled() or complete())

import multiprocessing
import threading
import time
from functools import cache

import numpy as np
import pytest

from fyolo.compiler.targets import get_host_target
from fyolo.model.architectures import build_architecture
from fyolo.runtime import thread_pool
from fyolo.runtime.native import NativeEngine
from tests.compiler.assertions import assert_heads_match, both_precisions
from tests.random_models import calibrate_on_noise, make_random_pixels, randomize_weights


@cache
def get_model():
    return calibrate_on_noise(randomize_weights(build_architecture("m1", 2, "96x128")))


def create_engine(threads, precision="int8"):
    return NativeEngine(get_model(), get_host_target(), precision, threads)


def track_new_threads(function):
    before = set(threading.enumerate())
    return function(), set(threading.enumerate()) - before


@both_precisions
@pytest.mark.parametrize("threads", [2, 5])
def test_every_frame_gives_the_same_bits(threads, precision):
    """The bits need not match one thread's: in fp32, the thread count can change which kernel is selected."""
    engine, frames = create_engine(threads, precision), [make_random_pixels(get_model(), seed) for seed in range(3)]
    first = [engine.forward(pixels) for pixels in frames]
    for heads, pixels in zip(first, frames, strict=True):
        assert_heads_match(heads, get_model(), pixels, precision)
    for n in range(200):
        assert np.array_equal(engine.forward(frames[n % 3]), first[n % 3])


def test_a_frame_never_waits_for_a_stalled_worker(monkeypatch):
    monkeypatch.setattr(thread_pool, "_run_worker", lambda *_: None)
    pixels = make_random_pixels(get_model())
    assert_heads_match(create_engine(2).forward(pixels), get_model(), pixels, "int8")


def test_workers_sleep_between_frames():
    engine, (worker,) = track_new_threads(lambda: create_engine(2))
    clock = time.pthread_getcpuclockid(worker.ident)
    engine.forward(make_random_pixels(get_model()))

    def is_using_cpu():
        before = time.clock_gettime(clock)
        time.sleep(0.1)
        return time.clock_gettime(clock) > before

    assert not all(is_using_cpu() for _ in range(20))  # a busy machine may take a while to let it go to sleep


def test_workers_exit_with_their_engine():
    engine, workers = track_new_threads(lambda: create_engine(5))
    engine.forward(make_random_pixels(get_model()))
    del engine
    for worker in workers:
        worker.join(30)
    assert [worker.is_alive() for worker in workers] == [False] * 4


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_process_starts_its_own_workers():
    engine, pixels = create_engine(2), make_random_pixels(get_model())
    expected = engine.forward(pixels)

    def run_child():
        heads, workers = track_new_threads(lambda: engine.forward(pixels))
        assert np.array_equal(heads, expected) and len(workers) == 1

    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert np.array_equal(engine.forward(pixels), expected)

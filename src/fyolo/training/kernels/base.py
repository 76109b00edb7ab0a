"""Compiling a kernel, and running its tasks on several threads."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fyolo.compiler.ir import F32, I32, INDEX, POINTER, Function, Index, Value
from fyolo.compiler.jit import compile_function
from fyolo.compiler.targets import Target, get_host_target

MIN_ELEMENTS = 1 << 15
_MAX_COMPILED_KERNELS = 2048  # a network has about 150 for each input size
_CACHE_LINE_BYTES = 64
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class Buffer:
    """A pointer to float32 values, with offsets in elements."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer

    def __add__(self, offset: Index) -> Buffer:
        return Buffer(self.pointer + offset * F32.bytes)

    def load(self, offset: Index, lane_count: int) -> Value:
        return self.pointer.load(F32.with_lanes(lane_count), offset * F32.bytes)

    def store(self, offset: Index, value: Value) -> None:
        self.pointer.store(value, offset * F32.bytes)

    def prefetch(self, offset: Index) -> None:
        """Activations stream from DRAM, in tile orders that the hardware prefetcher does not predict."""
        (self + offset).pointer.prefetch()


class Kernel(ABC):
    """A frozen dataclass of shapes, whose work is `task_count` independent tasks."""

    @property
    @abstractmethod
    def task_count(self) -> int: ...

    @abstractmethod
    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        """Append to `f` the code for the task with index `task`."""

    def launch(self, *tensors: Tensor) -> None:
        """Run all tasks on torch's number of threads. `tensors` become the `buffers` of `emit_task`."""
        if not all(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors):
            raise TypeError(f"{self} requires contiguous float32 CPU tensors")
        thread_count = min(torch.get_num_threads(), self.task_count)
        counters = (ctypes.c_byte * (thread_count * _CACHE_LINE_BYTES))()
        pool = _get_thread_pool()
        header = thread_count, pool.index_function, ctypes.addressof(counters)
        arguments = (ctypes.c_void_p * (len(header) + len(tensors)))(*header, *(each.data_ptr() for each in tensors))
        function = _compile_kernel(self, len(tensors))
        if thread_count == 1:
            function(arguments)
        else:
            pool.run_parallel(function, arguments, torch.get_num_threads())


def should_use_kernels(x: Tensor) -> bool:
    """Whether a layer with input `x` runs on a CPU, and is large enough to repay some 50 ms of compilation."""
    return x.is_cpu and x.numel() >= MIN_ELEMENTS and not torch.compiler.is_compiling()


def to_nhwc(tensor: Tensor) -> Tensor:
    """An NCHW `tensor` as contiguous NHWC. This is a view if its memory format is channels-last."""
    return tensor.permute(0, 2, 3, 1).contiguous()


def to_nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def select_tile(f: Function, index: Value, total: int, size: int) -> Iterator[tuple[Index, int]]:
    """Yield the start and length of tile `index` of `total`, once for each compile-time length that it can have."""
    full_count, remainder = divmod(total, size)
    if full_count:
        with f.if_then(index < full_count):
            yield index * size, size
    if remainder:
        with f.if_then(index >= full_count):
            yield total - remainder, remainder


def create_zeros(f: Function, lane_count: int) -> Value:
    return f.coerce_operand(0, F32.with_lanes(lane_count))


class ThreadPool(NamedTuple):
    run_parallel: Callable[[Any, Any, int], None]  # calls `function(arguments)` on `thread_count` threads, and waits
    index_function: ctypes.c_void_p  # `int (*)(void)`, which returns the calling thread's index


def _run_on_python_threads(function: Any, arguments: Any, thread_count: int) -> None:
    with ThreadPoolExecutor(thread_count) as executor:
        for _ in range(thread_count - 1):
            executor.submit(function, arguments)
        function(arguments)


PYTHON_THREAD_POOL = ThreadPool(
    _run_on_python_threads, ctypes.cast(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0), ctypes.c_void_p)
)


@cache
def _get_thread_pool() -> ThreadPool:
    """Prefer torch's OpenMP threads, which still spin after the previous op. A second pool would compete with them."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):  # as on Windows
        return PYTHON_THREAD_POOL
    index_function = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p)
    return ThreadPool(lambda *arguments: library.GOMP_parallel(*arguments, 0), index_function)


@lru_cache(_MAX_COMPILED_KERNELS)
def _compile_kernel(kernel: Kernel, buffer_count: int) -> Callable[..., None]:
    """Tasks are divided into a range for each thread, with an atomic counter for each range.

    A thread starts with its own range, so that an image stays in one core's cache from layer to layer. It then claims
    what is left in the others.
    """
    f = Function("kernel", [POINTER], exported=True)
    [arguments] = f.parameters
    range_count = arguments.load(INDEX)
    index_function, counters, *pointers = (
        arguments.load(POINTER, index * _POINTER_BYTES) for index in range(1, 3 + buffer_count)
    )
    thread_index = f.emit_value("call_pointer", I32, index_function).cast_to(INDEX)
    for offset in f.for_range(range_count):
        range_index = thread_index + offset - (thread_index + offset) // range_count * range_count
        begin, end = ((range_index + bound) * kernel.task_count // range_count for bound in (0, 1))
        counter = counters + range_index * _CACHE_LINE_BYTES
        for task in _claim_tasks(f, counter, begin, end):
            kernel.emit_task(f, get_host_target(), task, *map(Buffer, pointers))
    return compile_function(f, get_host_target())


def _claim_tasks(f: Function, counter: Value, begin: Value, end: Value) -> Iterator[Value]:
    with f.while_loop(lambda: begin + f.emit_value("atomic_load", INDEX, counter) < end):
        task = begin + f.emit_value("atomic_update", INDEX, counter, f.coerce_operand(1, INDEX), detail="add")
        with f.if_then(task < end):
            yield task

"""The training device, its precision, and this process's rank among those that torchrun started."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from fyolo.errors import OptionError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
DEFAULT_CACHE_BYTES = 4e9


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    dtype: torch.dtype  # of activations; weights stay float32
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the one process that validates, logs and writes files."""
        return self.rank == 0

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def broadcast_value[Value](self, value: Value) -> Value:
        """Return the main process's `value` in every process. All processes must call this at the same point."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copy `array` to the device. On CUDA this does not wait for queued kernels."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_cuda else tensor.to(self.device)

    def get_default_cache_bytes(self) -> float:
        return torch.cuda.mem_get_info(self.device)[0] / 2 if self.is_cuda else DEFAULT_CACHE_BYTES

    def __str__(self) -> str:
        device = f"cpu, {torch.get_num_threads()} threads" if self.device.type == "cpu" else str(self.device)
        return f"{self.world_size} x " * (self.world_size > 1) + f"{device}, {str(self.dtype).removeprefix('torch.')}"


@contextmanager
def open_device_context(device_name: str | None, thread_count: int | None, amp: bool | None) -> Iterator[DeviceContext]:
    device = _choose_device(device_name)
    dtype = torch.bfloat16 if (_has_bfloat16(device) if amp is None else amp) else torch.float32
    _disable_malloc_trimming()
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_thread_count)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    owns_process_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if owns_process_group:
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows has none
        distributed.init_process_group("nccl" if has_nccl else "gloo")
    try:
        if distributed.is_initialized():
            yield DeviceContext(device, dtype, distributed.get_rank(), distributed.get_world_size())
        else:
            yield DeviceContext(device, dtype)
    finally:
        torch.set_num_threads(previous_thread_count)
        if owns_process_group:
            distributed.destroy_process_group()


def _choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = [*gpus, *["mps"] * torch.backends.mps.is_available(), "cpu"]
    if name == "cuda" or (name is None and gpus):
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name is not None and name not in available:
        raise OptionError(f"--device: torch finds no device '{name}'. Choose from: {', '.join(available)}.")
    return torch.device(name or available[0])


def _has_bfloat16(device: torch.device) -> bool:
    """Without hardware support, torch emulates bfloat16 far more slowly than it runs float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _disable_malloc_trimming() -> None:
    """By default glibc unmaps each large tensor when it is freed, so every step would page-fault on all of them."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, (1 << 31) - 1)

"""Memory planning: one workspace, in which buffers with disjoint lifetimes share memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.vector_ops import round_up

Region = Literal["pixels", "heads", "workspace", "constants"]

_OVERREAD_BYTES = 4096  # a tile at the end of a tensor may load lanes that it never uses


@dataclass(eq=False)
class Buffer:
    region: Region
    size: int = 0
    offset: int = 0
    first: int = 0  # lifetime: the indices of the first and last fusion group that use it
    last: int = 0

    @property
    def end(self) -> int:
        return round_up(self.offset + self.size, ALIGNMENT)


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0


def assign_offsets(pools: Iterable[Iterable[Buffer]]) -> int:
    """Assign each buffer, largest first, the lowest free offset in its pool. Return the workspace size in bytes."""
    end = 0
    for pool in pools:
        start, allocated = end, list[Buffer]()
        for buffer in sorted(pool, key=lambda buffer: -buffer.size):
            overlapping = [other for other in allocated if other.first <= buffer.last and buffer.first <= other.last]
            buffer.offset = start
            for other in sorted(overlapping, key=lambda other: other.offset):
                if buffer.offset + buffer.size <= other.offset:
                    break
                buffer.offset = max(buffer.offset, other.end)
            allocated.append(buffer)
            end = max(end, buffer.end)
    return end + _OVERREAD_BYTES


class AlignedBuffer:
    """`size` zero bytes, aligned to a cache line. The operating system commits the pages on first access."""

    __slots__ = ("address", "bytes")

    def __init__(self, size: int) -> None:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % ALIGNMENT
        self.bytes: NDArray[np.uint8] = raw[start : start + size]
        self.address = raw.ctypes.data + start


class ConstantPool:
    """Collects the read-only data of the generated code into one buffer."""

    def __init__(self) -> None:
        self._buffer = Buffer("constants")
        self._arrays: dict[int, np.ndarray] = {}

    def add_array(self, array: np.ndarray) -> Address:
        offset = self._buffer.size
        self._arrays[offset] = array
        self._buffer.size += round_up(array.nbytes, ALIGNMENT)
        return Address(self._buffer, offset)

    def to_buffer(self) -> AlignedBuffer:
        buffer = AlignedBuffer(self._buffer.size)
        for offset, array in self._arrays.items():
            buffer.bytes[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return buffer

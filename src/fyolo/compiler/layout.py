"""Tensor memory layout: rows of pixels of channels (HWC), surrounded by the padding that convolutions read."""

from dataclasses import dataclass
from typing import NamedTuple

from fyolo.compiler.ir import Index, Type, Value
from fyolo.compiler.vector_ops import next_power_of_two, round_up

ALIGNMENT = 64  # a cache line, and the widest vector


def get_pixel_stride(channels: int, lanes: int) -> int:
    """Return `channels` padded to a multiple of `lanes` or, if fewer, so that whole pixels fill a vector."""
    return round_up(channels, lanes) if channels > lanes else max(4, next_power_of_two(channels))


@dataclass(frozen=True)
class View:
    """The layout of a tensor's rows. Padding channels contain finite values, which are only multiplied by zero."""

    element: Type
    width: int
    channels: int
    pixel_stride: int  # elements from one pixel to the next; fewer than the channels where pixels overlap
    left: int = 0  # padding, in bytes
    right: int = 0
    packed: bool = False  # the caller's array: rows are contiguous, and nothing past the end may be accessed

    @property
    def pixel_bytes(self) -> int:
        return self.pixel_stride * self.element.bytes

    @property
    def inner_bytes(self) -> int:
        return (self.width * self.pixel_stride + max(0, self.channels - self.pixel_stride)) * self.element.bytes

    @property
    def row_bytes(self) -> int:
        return self.inner_bytes if self.packed else round_up(self.left + self.inner_bytes + self.right, ALIGNMENT)

    def get_pixels_per_vector(self, lanes: int) -> int:
        """Return how many pixels fit one vector of `lanes` elements."""
        return lanes // self.pixel_stride if lanes % self.pixel_stride == 0 else 1

    def get_offset(self, row: int = 0, x: int = 0, channel: int = 0) -> int:
        return row * self.row_bytes + x * self.pixel_bytes + channel * self.element.bytes


class Cursor(NamedTuple):
    """A pointer into a tensor, with the tensor's layout."""

    pointer: Value
    view: View

    def offset_by(self, row: Index = 0, x: Index = 0, channel: Index = 0) -> Cursor:
        view = self.view
        byte_offset = row * view.row_bytes + x * view.pixel_bytes + channel * view.element.bytes
        return Cursor(self.pointer + byte_offset, view)

    def load(self, lanes: int) -> Value:
        return self.pointer.load(self.view.element.with_lanes(lanes))

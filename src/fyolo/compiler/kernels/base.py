"""The interface between the scheduler and a layer's kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fyolo.compiler.ir import INDEX, POINTER, Function, Value
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor, View
from fyolo.compiler.targets import Target
from fyolo.model.graph import Window


class InputRegion(NamedTuple):
    """The region of one source tensor that a kernel reads."""

    rows: Window  # the vertical window, whose stride is the advance per step
    left: int = 0  # padding, in pixels
    right: int = 0

    @classmethod
    def from_window(cls, window: Window, rows: int, columns: int, source: View) -> InputRegion:
        """Return the region of `source` that `window` reads to compute `rows` by `columns` outputs per step."""
        vertical = Window((rows - 1) * window.stride + window.extent, rows * window.stride, window.pad_begin)
        right = (columns - 1) * window.stride + window.extent - window.pad_begin - source.width
        return cls(vertical, window.pad_begin, max(right, 0))

    @classmethod
    def from_all_rows(cls, height: int) -> InputRegion:
        """Return the region of a kernel that reads all `height` rows of its source in every step."""
        return cls(Window(height, stride=0))


@dataclass(frozen=True)
class Steps:
    """The steps of one call. The cursors already point to step `first`, which is needed only to locate the edges."""

    first: Value
    count: Value


class ChannelPartition(NamedTuple):
    """The part of the output channels that a kernel computes, if threads divide the layer by channels."""

    part_index: int = 0
    part_count: int = 1


@dataclass(frozen=True)
class Kernel(ABC):
    """Computes a layer in steps of a few output rows. Equal kernels share code, so a kernel contains no weights."""

    target: Target
    output: View
    sources: tuple[View, ...]
    partition: ChannelPartition = field(default=ChannelPartition(), kw_only=True)

    @property
    def rows(self) -> int:
        """The number of output rows per step. The last step may write rows past the end of the tensor."""
        return 1

    @property
    def scratch_bytes(self) -> int:
        return 0

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window(self.rows, self.rows))

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        """Return the parameters of `layer`, packed in the order in which the code reads them."""
        return []

    @abstractmethod
    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        """Emit the kernel's code into `f`. `extra_pointers` has one pointer per constant array, then any scratch."""

    def build_function(self, name: str, pointer_count: int) -> Function:
        f = Function(name, [INDEX, INDEX, *[POINTER] * pointer_count])
        first, count, output, *other_pointers = f.parameters
        sources = [Cursor(pointer, view) for pointer, view in zip(other_pointers, self.sources, strict=False)]
        self.emit_body(f, Steps(first, count), Cursor(output, self.output), sources, other_pointers[len(sources) :])
        return f

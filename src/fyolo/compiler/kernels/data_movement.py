"""Kernels that copy or select values (such as concat and max pool), and routines that fill and move rows.

The kernels treat floats and bytes alike. The schedule calls the routines to write padding and to shift row buffers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import I32, INDEX, POINTER, Function, Index, Value
from fyolo.compiler.kernels.base import InputRegion, Kernel, Steps
from fyolo.compiler.kernels.conv_base import loop_with_carried_values
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import ALIGNMENT, Cursor
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import next_power_of_two, round_up, split_into_powers_of_two
from fyolo.model.graph import Window
from fyolo.model.segments import Segment

_MAX_UNROLLED_POOL_SIZE = 3
_MAX_UNROLLED_VECTORS = 8
_CACHE_LINE_TYPE = I32.with_lanes(ALIGNMENT // 4)


def iter_channel_vectors(target: Target, pixel: Cursor, channels: int) -> Iterator[tuple[Index, int]]:
    """Cover exactly `channels` channels of `pixel`. Yield the start and lane count of each vector."""
    max_lanes = target.vector_bytes // pixel.view.element.bytes
    tiles: Iterable[tuple[Index, int]] = (
        pixel.pointer.function.for_tiles(channels, max_lanes)
        if channels > _MAX_UNROLLED_VECTORS * max_lanes
        else [(0, channels)]
    )
    for start, length in tiles:
        for offset, lanes in split_into_powers_of_two(length, max_lanes):
            yield start + offset, lanes


def zero_channels(target: Target, pixel: Cursor, first: int) -> None:
    """Write zeros to `pixel`, from channel `first` to the end of its padding channels."""
    for channel, lanes in iter_channel_vectors(target, pixel, pixel.view.pixel_stride - first):
        zeros = pixel.pointer.function.coerce_operand(0, pixel.view.element.with_lanes(lanes))
        pixel.offset_by(channel=first + channel).pointer.store(zeros)


def concat_channels(target: Target, pixel: Cursor, parts: Iterable[tuple[Cursor, int]]) -> None:
    """Fill `pixel` from `parts`, which are the first channel and the channel count of each."""
    position, max_lanes = 0, target.vector_bytes // pixel.view.element.bytes
    for source, count in parts:
        # One vector that is too long is faster than several that fit. The next part overwrites the excess.
        rounded_count = round_up(count, min(max_lanes, next_power_of_two(count % max_lanes or 1)))
        for channel, lanes in iter_channel_vectors(
            target, pixel, min(rounded_count, pixel.view.pixel_stride - position)
        ):
            pixel.offset_by(channel=position + channel).pointer.store(source.offset_by(channel=channel).load(lanes))
        position += count
    zero_channels(target, pixel, position)


@dataclass(frozen=True)
class GatherKernel(Kernel):
    """Concat, slice, gather and upsample: concatenates `segments`, and repeats each pixel `factor` times."""

    segments: tuple[Segment, ...]
    factor: int = 1

    @property
    def rows(self) -> int:
        return self.factor

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window())

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        for step, dy in ((step, dy) for step in f.for_range(steps.count) for dy in f.for_range(self.factor)):
            for x in f.for_range(self.output.width):
                pixels = [source.offset_by(step, x // self.factor) for source in sources]
                parts = (
                    (pixels[source].offset_by(channel=start), stop - start) for source, start, stop in self.segments
                )
                concat_channels(self.target, output.offset_by(step * self.factor + dy, x), parts)


@dataclass(frozen=True)
class SpaceToDepthKernel(Kernel):
    factor: int

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window(self.factor, self.factor))

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        for row in f.for_range(steps.count):
            for x in f.for_range(self.output.width):
                block = sources[0].offset_by(row * self.factor, x * self.factor)
                parts = (
                    (block.offset_by(dy, dx), block.view.channels) for dy, dx in product(range(self.factor), repeat=2)
                )
                concat_channels(self.target, output.offset_by(row, x), parts)


@dataclass(frozen=True)
class DepthToSpaceKernel(Kernel):
    factor: int

    @property
    def rows(self) -> int:
        return self.factor

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window())

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        factor, channels = self.factor, self.output.channels
        for step, dy in ((step, dy) for step in f.for_range(steps.count) for dy in f.for_range(factor)):
            for x, dx in ((x, dx) for x in f.for_range(sources[0].view.width) for dx in f.for_range(factor)):
                part = sources[0].offset_by(step, x, (dy * factor + dx) * channels), channels
                concat_channels(self.target, output.offset_by(step * factor + dy, x * factor + dx), [part])


@dataclass(frozen=True)
class PermutationKernel(Kernel):
    """Runs any op that only reorders the elements of its source, one at a time, by a table of byte offsets."""

    source_height: int

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion.from_all_rows(self.source_height)

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        view, (row, x, channel) = self.sources[0], np.indices(layer.sources[0].shape, np.int32, sparse=True)
        offsets = row * view.row_bytes + x * view.pixel_bytes + channel * view.element.bytes
        return [layer.node.run_reference([offsets], layer.output.shape)]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        (table,), width, channels = extra_pointers, self.output.width, self.output.channels
        for row in f.for_range(steps.count):
            for x in f.for_range(width):
                pixel, offsets = (
                    output.offset_by(row, x),
                    table + ((steps.first + row) * width + x) * channels * I32.bytes,
                )
                for channel in f.for_range(channels):
                    offset = offsets.load(I32, channel * I32.bytes).cast_to(INDEX)
                    pixel.offset_by(channel=channel).pointer.store(sources[0].pointer.load(self.output.element, offset))
                zero_channels(self.target, pixel, channels)


@dataclass(frozen=True)
class MaxPoolKernel(Kernel):
    window: Window

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion.from_window(self.window, 1, self.output.width, self.sources[0])

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        size, stride = self.window.size, self.window.stride
        loop_count, unroll_count = (1, size) if size <= _MAX_UNROLLED_POOL_SIZE else (size, 1)
        for row in f.for_range(steps.count):
            for x in f.for_range(self.output.width):
                for channel, lanes in iter_channel_vectors(self.target, output, self.output.pixel_stride):
                    origin = sources[0].offset_by(row * stride, x * stride - self.window.pad_begin, channel)
                    maximum = [origin.load(lanes)]
                    for (top,) in loop_with_carried_values(f, [loop_count], maximum):
                        for dy, dx in product(range(unroll_count), range(size)):
                            maximum[0] = f.maximum(maximum[0], origin.offset_by(top + dy, dx).load(lanes))
                    output.offset_by(row, x, channel).pointer.store(maximum[0])


def build_fill_function() -> Function:
    """Build `fill`, which writes a 32-bit pattern to the first `line_count` cache lines of `row_count` rows."""
    f = Function("fill", [INDEX, INDEX, INDEX, POINTER, POINTER])
    row_count, row_bytes, line_count, start, pattern = f.parameters
    values = pattern.load(I32).splat(_CACHE_LINE_TYPE.lanes)
    for row in f.for_range(row_count):
        for line in f.for_range(line_count):
            start.store(values, row * row_bytes + line * ALIGNMENT)
    return f


def build_slide_function() -> Function:
    """Build `slide`, which copies `line_count` cache lines to a lower address. The ranges may overlap."""
    f = Function("slide", [INDEX, POINTER, POINTER])
    line_count, destination, source = f.parameters
    for line in f.for_range(line_count):
        destination.store(source.load(_CACHE_LINE_TYPE, line * ALIGNMENT), line * ALIGNMENT)
    return f

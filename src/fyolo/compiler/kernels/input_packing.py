"""Kernels that convert the caller's pixels to the network's layout. They never read outside the caller's array."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import F32, I8, I32, U8, Function, Index, Value
from fyolo.compiler.kernels.base import InputRegion, Kernel, Steps
from fyolo.compiler.kernels.conv_base import ConvKernel
from fyolo.compiler.kernels.epilogue import Epilogue
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor, View
from fyolo.compiler.vector_ops import ceil_div, concat_vectors, load_partial, pad_lanes, store_lanes
from fyolo.model.graph import Window


@dataclass(frozen=True)
class ImageKernel(Kernel):
    def to_storage_type(self, values: Value) -> Value:
        if self.output.element == F32:
            return values.cast_to(I32).cast_to(F32) * (1 / 255)
        return (values ^ 128).bitcast_to(I8) if self.output.element == I8 else values


def _iter_pixel_tiles(f: Function, image: View, tile_pixels: int) -> Iterator[tuple[Index, int, int]]:
    """Cover a row of `image`. Yield the start and length of each tile, and how many bytes from there may be loaded."""
    loaded_bytes = 4 * tile_pixels
    inner_width = max(0, (image.row_bytes - loaded_bytes) // (tile_pixels * image.channels) + 1) * tile_pixels
    for x, count in f.for_tiles(inner_width, tile_pixels):
        yield x, count, loaded_bytes
    for x, count in f.for_tiles(image.width - inner_width, tile_pixels):
        yield inner_width + x, count, count * image.channels


def _load_pixels(image: Cursor, pixel_count: int, readable_bytes: int, channel_order: Sequence[int]) -> Value:
    """Load `pixel_count` pixels as four bytes each: the channels in `channel_order`, of which the last repeats."""
    lanes, channels = 4 * pixel_count, image.view.channels
    values = load_partial(image.pointer, U8.with_lanes(lanes), min(lanes, readable_bytes))
    return values.shuffle([lane // 4 * channels + channel_order[min(lane % 4, channels - 1)] for lane in range(lanes)])


@dataclass(frozen=True)
class UnpackPixels(ImageKernel):
    """Converts pixels of one or three bytes to pixels of four floats or bytes."""

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        (image,), tile_pixels = sources, self.target.vector_bytes // self.output.pixel_bytes
        for row in f.for_range(steps.count):
            for x, count, readable_bytes in _iter_pixel_tiles(f, image.view, tile_pixels):
                values = _load_pixels(image.offset_by(row, x), tile_pixels, readable_bytes, range(image.view.channels))
                store_lanes(output.offset_by(row, x).pointer, self.to_storage_type(values), 0, count * 4)


@dataclass(frozen=True)
class NormalizePixels(ConvKernel):
    """Unpacks pixels and applies the 1x1 convolution that normalizes them, which has one weight in each filter."""

    channel_order: tuple[int, ...]

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        assert layer.conv_weights is not None
        weight, bias = layer.conv_weights.weight, layer.conv_weights.bias
        gains = weight.sum((1, 2, 3), bias.dtype)
        return [
            self.arrange_by_lane(gains / 255 if self.output.element == F32 else gains),
            self.arrange_by_lane(bias),
            Epilogue.pack_constants(layer, self.target, self.arrange_by_lane),
        ]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        (image,), (*vector_pointers, epilogue_constants), step = sources, extra_pointers, self.pixels_per_vector
        element = F32 if self.output.element == F32 else I32
        gains, bias = (pointer.load(element.with_lanes(self.target.lanes)) for pointer in vector_pointers)
        for row in f.for_range(steps.count):
            for x, count, readable_bytes in _iter_pixel_tiles(f, image.view, self.target.lanes):
                tile = []
                for n in range(0, count, step):
                    remaining_bytes = readable_bytes - n * image.view.channels
                    values = _load_pixels(image.offset_by(row, x + n), step, remaining_bytes, self.channel_order)
                    accumulator = values.cast_to(I32).cast_to(element) * gains + bias
                    tile.append(self.locate_accumulator(accumulator, 0, n, 0, count, self.output.pixel_stride))
                self.epilogue.emit_tile(self.target, tile, output.offset_by(row, x), (), epilogue_constants, 0)


@dataclass(frozen=True)
class StackWindows(ImageKernel):
    """Interleaves the three rows under a 3x3 window, pixel by pixel, padding included.

    The window's 27 bytes are then consecutive: 7 dot products, where pixels of four bytes take 9. The source is the
    caller's array, or the normalized image, which has its padding in memory.
    """

    window: Window
    height: int  # of the image

    def get_input_region(self, source: int) -> InputRegion:
        if self.sources[0].packed:
            return InputRegion(self.window)
        return InputRegion.from_window(self.window, 1, self.output.width, self.sources[0])

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        return [np.zeros(self.sources[0].row_bytes, np.uint8)]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        (image,), (zero_row,), window, size = sources, extra_pointers, self.window, self.target.vector_bytes
        # The byte pattern repeats every few vectors. The first period and the last ones touch the image's edges.
        period = 3 * image.view.channels // math.gcd(3 * image.view.channels, size)
        advance = period * size // (3 * image.view.channels) * image.view.pixel_bytes
        vectors = ceil_div(self.output.inner_bytes, size)
        inner = max(0, min((image.view.inner_bytes - size // 2) // advance, vectors // period) - 1)
        for step in f.for_range(steps.count):
            top = (steps.first + step) * window.stride - window.pad_begin
            rows = [image.offset_by(step * window.stride + n).pointer for n in range(3)]
            if image.view.packed:
                rows = [f.select((top + n >= 0) & (top + n < self.height), rows[n], zero_row) for n in range(3)]
            for vector in (*range(min(period, vectors)), *range((1 + inner) * period, vectors)):
                output.offset_by(step).pointer.store(self._load_stacked_vector(rows, vector), vector * size)
            for iteration in f.for_range(inner):
                shifted_rows = [row + iteration * advance for row in rows]
                for vector in range(period, 2 * period):
                    output.offset_by(step).pointer.store(
                        self._load_stacked_vector(shifted_rows, vector), (iteration * period + vector) * size
                    )

    def _load_stacked_vector(self, rows: Sequence[Value], vector_index: int) -> Value:
        f, image, size = rows[0].function, self.sources[0], self.target.vector_bytes
        half, locations = size // 2, []  # for each lane, a row and an offset in it
        for byte in range(vector_index * size, (vector_index + 1) * size):
            pixel, channel = divmod(byte, image.channels)
            locations.append((pixel % 3, (pixel // 3 - self.window.pad_begin) * image.pixel_bytes + channel))
        starts = [min(offset for row, offset in locations if row == n) for n in range(3)]
        if not image.packed:
            halves = [row.load(image.element.with_lanes(half), start) for row, start in zip(rows, starts, strict=True)]
            return _select_bytes(halves, [(row, offset - starts[row]) for row, offset in locations])
        valid_lanes = [0 <= offset < image.row_bytes for _, offset in locations]
        starts = [max(0, min(start, image.row_bytes - half)) for start in starts]
        halves = [
            load_partial(row + start, U8.with_lanes(half), min(half, image.row_bytes))
            for row, start in zip(rows, starts, strict=True)
        ]
        values = _select_bytes(halves, [(row, offset - starts[row]) for row, offset in locations])
        padded = values.shuffle(
            [lane if is_valid else size for lane, is_valid in enumerate(valid_lanes)], f.coerce_operand(0, values.type)
        )
        return self.to_storage_type(padded)


def _select_bytes(rows: Sequence[Value], locations: Sequence[tuple[int, int]]) -> Value:
    """Return the bytes of three `rows` at `locations` (row, lane). One outside its row is undefined."""
    count = rows[0].type.lanes
    lanes = [row * count + lane if 0 <= lane < count else -1 for row, lane in locations]
    return concat_vectors(rows[:2]).shuffle(lanes, pad_lanes(rows[2], 2 * count))

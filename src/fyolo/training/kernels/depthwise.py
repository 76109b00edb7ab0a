"""Depthwise convolution and its gradients. Filters are laid out as (size, size, channels), and a task is one image."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fyolo.compiler.ir import INDEX, Function, Index, Value, Variable
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import ceil_div
from fyolo.model.graph import Shape, Window
from fyolo.training.kernels.base import Buffer, Kernel, create_zeros, to_nchw, to_nhwc

MAX_FILTER_SIZE = 7  # a filter row and a tile must fit in registers
TILE_WIDTH = 8


class DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, window: Window) -> Tensor:
        x, filters = to_nhwc(x), weight[:, 0].permute(1, 2, 0).contiguous()
        input_shape = Shape(*x.shape[1:])
        output_shape = window.infer_shape(input_shape, input_shape.channels)
        context.save_for_backward(x, filters)
        context.geometry = window, input_shape, output_shape
        output = x.new_empty(len(x), *output_shape)
        Correlation(len(x), window, input_shape, output_shape).launch(x, filters, output)
        return to_nchw(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, filters), gradient = context.saved_tensors, to_nhwc(gradient)
        window, input_shape, output_shape = context.geometry
        input_gradient = weight_gradient = None
        if context.needs_input_grad[0]:
            output = torch.empty_like(x)
            Correlation(len(x), window, output_shape, input_shape, is_transposed=True).launch(gradient, filters, output)
            input_gradient = to_nchw(output)
        if context.needs_input_grad[1]:
            partial_sums = x.new_zeros(len(x), *filters.shape)
            FilterGradient(len(x), window, input_shape, output_shape).launch(x, gradient, partial_sums)
            weight_gradient = partial_sums.sum(0).permute(2, 0, 1)[:, None]
        return input_gradient, weight_gradient, None


class Tap(NamedTuple):
    """One product in a tile. Columns are relative to the tile's first."""

    source_column: int
    filter_column: int
    column: int


class Tile(NamedTuple):
    column: Index
    source_column: Index
    width: int
    taps: list[Tap]


@dataclass(frozen=True)
class _SlidingWindow(Kernel):
    """Enumerates the pairs of a pixel of `shape` and a pixel of `source_shape` that a filter connects."""

    batch_size: int
    window: Window
    source_shape: Shape
    shape: Shape
    is_transposed: bool = False  # whether the source is the convolution's output

    @property
    def task_count(self) -> int:
        return self.batch_size

    def _select_row(self, buffer: Buffer, shape: Shape, image: Value, row: Index) -> Buffer:
        return buffer + (image * shape.height + row) * (shape.width * shape.channels)

    def _for_source_rows(self, f: Function, row: Index) -> Iterator[tuple[Index, Value]]:
        """Yield a filter row and the source row that it connects with `row`. Padding is skipped."""
        stride, padding, position = self.window.stride, self.window.pad_begin, f.coerce_operand(row, INDEX)
        for filter_row in f.for_range(self.window.size):
            if self.is_transposed:
                source_row = (position + padding - filter_row) // stride
                is_connected = (source_row * stride).equals(position + padding - filter_row) & (source_row >= 0)
            else:
                source_row = position * stride + filter_row - padding
                is_connected = source_row >= 0
            with f.if_then(is_connected & (source_row < self.source_shape.height)):
                yield filter_row, source_row

    def _prefetch_next_row(self, source: Buffer, other: Buffer, image: Value, row: Index, tile: Tile) -> None:
        """Prefetch the part under `tile` of the rows that `row + 1` is the first to access."""
        size, stride, padding, channels = (
            self.window.size,
            self.window.stride,
            self.window.pad_begin,
            self.shape.channels,
        )
        if self.is_transposed:
            first_row, row_count, column_count = (row + 1 + padding) // stride, 1, ceil_div(tile.width, stride)
        else:
            first_row, row_count, column_count = row * stride + (size - padding), stride, tile.width * stride
        source = self._select_row(source, self.source_shape, image, first_row) + tile.source_column * channels
        for row_offset, column in product(range(row_count), range(column_count)):
            source.prefetch((row_offset * self.source_shape.width + column) * channels)
        other = self._select_row(other, self.shape, image, row + 1) + tile.column * channels
        for column in range(tile.width):
            other.prefetch(column * channels)

    def _for_tiles(self, f: Function) -> Iterator[Tile]:
        """Yield the tiles of a row. Consecutive tiles with equal taps share a loop."""
        stride, padding = self.window.stride, self.window.pad_begin
        tile_width = TILE_WIDTH - TILE_WIDTH % stride or stride
        source_step = tile_width // stride if self.is_transposed else tile_width * stride

        def describe_tile(index: int) -> tuple[int, list[Tap]]:
            width, taps = min(tile_width, self.shape.width - index * tile_width), []
            for column in range(width):
                for tap in range(self.window.size):
                    source, remainder = column * stride + tap - padding, 0
                    if self.is_transposed:
                        source, remainder = divmod(column + padding - tap, stride)
                    if not remainder and 0 <= index * source_step + source < self.source_shape.width:
                        taps.append(Tap(source, tap, column))
            return width, sorted(taps)

        for (width, taps), group in groupby(range(ceil_div(self.shape.width, tile_width)), describe_tile):
            indices = list(group)
            for offset in f.for_range(len(indices)):
                yield Tile((indices[0] + offset) * tile_width, (indices[0] + offset) * source_step, width, taps)


class Correlation(_SlidingWindow):
    """The convolution or, if `is_transposed`, the gradient of its input."""

    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        source, filters, output = buffers
        channels = self.shape.channels
        for row in f.for_range(self.shape.height):
            for tile in self._for_tiles(f):
                column, source_column, width, taps = tile
                for channel, lane_count in f.for_tiles(channels, target.lanes):
                    self._prefetch_next_row(source + channel, output + channel, task, row, tile)
                    sums = [Variable(create_zeros(f, lane_count)) for _ in range(width)]
                    for filter_row, source_row in self._for_source_rows(f, row):
                        pixels = self._select_row(source, self.source_shape, task, source_row)
                        load_pixel = _memoize_loads(pixels + (source_column * channels + channel), channels, lane_count)
                        weights = filters + (filter_row * self.window.size * channels + channel)
                        load_weight = _memoize_loads(weights, channels, lane_count)
                        for tap in taps:
                            factors = load_pixel(tap.source_column), load_weight(tap.filter_column)
                            sums[tap.column].set(f.fma(*factors, sums[tap.column].get()))
                    pixels = self._select_row(output, self.shape, task, row) + (column * channels + channel)
                    for index, accumulator in enumerate(sums):
                        pixels.store(index * channels, accumulator.get())


class FilterGradient(_SlidingWindow):
    """Adds each image's gradient of the filters to `partial_sums[image]`."""

    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        source, gradient, partial_sums = buffers
        channels, size = self.shape.channels, self.window.size
        for row in f.for_range(self.shape.height):
            for tile in self._for_tiles(f):
                column, source_column, _, taps = tile
                for channel, lane_count in f.for_tiles(channels, target.lanes):
                    self._prefetch_next_row(source + channel, gradient + channel, task, row, tile)
                    gradients = self._select_row(gradient, self.shape, task, row) + (column * channels + channel)
                    for filter_row, source_row in self._for_source_rows(f, row):
                        pixels = self._select_row(source, self.source_shape, task, source_row)
                        load_pixel = _memoize_loads(pixels + (source_column * channels + channel), channels, lane_count)
                        load_gradient = _memoize_loads(gradients, channels, lane_count)
                        output = partial_sums + ((task * size + filter_row) * (size * channels) + channel)
                        sums = [output.load(index * channels, lane_count) for index in range(size)]
                        for tap in taps:
                            factors = load_pixel(tap.source_column), load_gradient(tap.column)
                            sums[tap.filter_column] = f.fma(*factors, sums[tap.filter_column])
                        for index, accumulator in enumerate(sums):
                            output.store(index * channels, accumulator)


def _memoize_loads(buffer: Buffer, stride: int, lane_count: int) -> Callable[[int], Value]:
    return cache(lambda index: buffer.load(index * stride, lane_count))

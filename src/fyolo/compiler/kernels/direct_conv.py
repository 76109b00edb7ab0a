"""Direct convolution (full, pointwise and grouped), with an optional fused 2x2 max pool of the accumulators.

If the output has too few channels to fill a vector, the spare lanes process further input channels, and adjacent lanes
are summed at the end. Each vector then contains several whole pixels. A tap is one column of the filter.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import I8, I32, INDEX, Function, Index, Value
from fyolo.compiler.kernels.base import InputRegion, Steps
from fyolo.compiler.kernels.conv_base import Arithmetic, ConvKernel
from fyolo.compiler.kernels.epilogue import Accumulator, Epilogue
from fyolo.compiler.kernels.matmul import (
    Axis,
    accumulate_products,
    count_tiles,
    enumerate_register_tiles,
    estimate_tile_cost,
)
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.vector_ops import ceil_div, deinterleave_lanes, reduce_pairwise, round_up

_VARIANT_PENALTY = 1.01  # each remainder tile is more code to compile and to cache
# Addresses this far apart map to the same L1 cache set. Too many of a tile's pixels in one set evict each other.
_CACHE_SET_PERIOD, _MAX_PIXELS_PER_SET = 4096, 16


class Tile(NamedTuple):
    """A register tile: the block of outputs that is accumulated in registers."""

    rows: int = 1
    pixels: int = 1
    vectors: int = 1
    reuses_taps: bool = False  # whether the weights of a whole filter row stay in registers too


_MIN_TILE = Tile()


@dataclass(frozen=True)
class DirectConv(ConvKernel):
    groups: int
    pool: int  # 2 where a pool is fused, else 1
    tile: Tile = _MIN_TILE
    zero_padded_height: int | None = None  # the source's height, if its padding is all zero bits and worth skipping
    chain_length: int = 1  # see `fyolo.model.partial_sums`

    @property
    def arithmetic(self) -> Arithmetic:
        arithmetic = super().arithmetic
        reserves_expansion = arithmetic.integer and arithmetic.dot.reserves_expansion
        return replace(arithmetic, chain_length=self.chain_length, reserves_expansion=reserves_expansion)

    @property
    def scratch_bytes(self) -> int:
        """For one block of expanded weights."""
        return 2 * self._blocks.step * self.window.size * self._filter_row_bytes * self.arithmetic.reserves_expansion

    @property
    def rows(self) -> int:
        return self.tile.rows

    def get_input_region(self, source: int) -> InputRegion:
        if source:
            return super().get_input_region(source)
        return InputRegion.from_window(
            self.window, self.rows * self.pool, self.output.width * self.pool, self.sources[0]
        )

    def enumerate_tilings(self, height: int) -> Iterator[DirectConv]:
        """Yield a copy of this kernel for each candidate tile, for an output of `height` rows."""
        return (replace(self, tile=tile) for tile in self._enumerate_tiles(height))

    def estimate_cost(self) -> float:
        """Return the estimated time of one step, in vector multiplies."""
        tile, taps = self.tile, self._tap_count if self.tile.reuses_taps else 1
        steps = self.window.size * self._tap_count * self._channel_steps // taps
        shapes = list(
            product(count_tiles(self.output.width, tile.pixels), count_tiles(self._vector_count, tile.vectors))
        )
        total = 0.0
        for (column_tile_count, pixels), (channel_tile_count, vectors) in shapes:
            rows, columns = tile.rows * self.pool, round_up(pixels, self.pixels_per_vector) * self.pool
            loads = rows * min(columns * taps, (columns - 1) * self.window.stride + taps)
            total += (
                column_tile_count
                * channel_tile_count
                * estimate_tile_cost(self.arithmetic, rows * columns, vectors, steps, taps, loads)
            )
        return total * self.get_max_partition_fraction(self._blocks.step) * _VARIANT_PENALTY ** len(shapes)

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        weight, bias = self.get_weight_and_bias(layer)
        starts = self._get_input_starts()
        blocks = [
            self._pack_weight_block(weight, first, start) for first, start in zip(self._blocks, starts, strict=True)
        ]
        initial = np.zeros(
            (self._vector_count * self.target.lanes // self.pixels_per_vector, self.pixels_per_vector), bias.dtype
        )
        initial[: len(bias), 0] = bias
        epilogue_constants = Epilogue.pack_constants(layer, self.target, self.arrange_by_lane)
        return [
            self.arithmetic.reorder_weights(np.concatenate(blocks)),
            initial,
            epilogue_constants,
            *[np.array(starts, np.int32)] * (self.groups > 1),
        ]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        weights, bias, epilogue_constants, *optional_pointers = extra_pointers
        stride, block, lanes = self.window.stride * self.pool, self._blocks.step, self.target.lanes
        for channel, channels in self.iter_channel_blocks(f, block):
            start = optional_pointers[0].load(I32, channel // block * 4).cast_to(INDEX) if self.groups > 1 else 0
            block_weights = weights + channel * (self.window.size * self._filter_row_bytes)
            row_vectors = ceil_div(channels, lanes) * self._filter_row_bytes // 4
            if self.arithmetic.has_expanded_weights:
                block_weights = self._expand_weights(
                    block_weights, self.window.size * row_vectors, optional_pointers[-1]
                )
            for step in f.for_range(steps.count):
                row, (skipped, rows) = step * self.rows, self._get_filter_row_range(steps.first + step)
                filters = block_weights + skipped * (row_vectors * self.arithmetic.weight_type.bytes)
                for x, pixels in f.for_tiles(self.output.width, self.tile.pixels):
                    source = sources[0].offset_by(row * stride + skipped, x * stride - self.window.pad_begin, start)
                    tile = self._emit_accumulators(source, rows, filters, bias + channel * 4, x, pixels, channels)
                    origin, *residuals = (cursor.offset_by(row, x, channel) for cursor in (output, *sources[1:]))
                    self.epilogue.emit_tile(self.target, tile, origin, residuals, epilogue_constants, channel)

    def _expand_weights(self, weights: Value, vector_count: int, scratch: Value) -> Value:
        """Expand `weights` into `scratch`, and return it. Doing so at run time keeps a download half as large."""
        expand, size = self.target.dot.expand_weights, self.target.vector_bytes
        assert expand is not None
        for vector in weights.function.for_range(vector_count):
            scratch.store(expand(weights.load(I8.with_lanes(size), vector * size)), vector * (2 * size))
        return scratch

    def _get_filter_row_range(self, step: Value) -> tuple[Index, Index]:
        """Return how many filter rows to skip at `step`, because they read only padding, and how many to use."""
        if self.zero_padded_height is None or self.rows * self.pool > 1:
            return 0, self.window.size
        top = step * self.window.stride - self.window.pad_begin
        skipped = step.function.maximum(0 - top, 0)
        return skipped, step.function.minimum(self.zero_padded_height - top, self.window.size) - skipped

    def _find_padding_offsets(self, x: Index, pixels: int) -> set[int]:
        """Return the offsets of the tile's inputs that are known to be zero padding."""
        view, window = self.sources[0], self.window
        if (
            self.zero_padded_height is None
            or not (isinstance(x, int) and self.tile.reuses_taps)
            or view.pixel_stride < self._broadcast_size
        ):
            return set()
        left, rows = x * window.stride * self.pool - window.pad_begin, range(self.get_input_region(0).rows.size)
        columns = range((pixels * self.pool - 1) * window.stride + window.size)
        return {view.get_offset(y, n) for y in rows for n in columns if not 0 <= left + n < view.width}

    def _emit_accumulators(
        self, source: Cursor, rows: Index, weights: Value, bias: Value, x: Index, pixels: int, channels: int
    ) -> list[Accumulator]:
        f, view, lanes, pool = bias.function, source.view, self.target.lanes, self.pool
        vectors = range(ceil_div(channels, lanes))
        initial = [bias.load(self.arithmetic.accumulator_type, vector * lanes * 4) for vector in vectors]
        positions = list(product(range(self.rows * pool), range(round_up(pixels, self.pixels_per_vector) * pool)))
        stride, last = self.window.stride, pixels * pool - 1  # a half-empty vector repeats the last pixel
        offsets = [view.get_offset(row * stride, min(column, last) * stride) for row, column in positions]
        row_axis, tap_axis = (
            Axis(rows, view.row_bytes),
            Axis(self._tap_count, view.get_offset(channel=self._tap_stride)),
        )
        channel_axis = Axis(self._channel_steps, 4 * self.pixels_per_vector)
        axes = [row_axis, channel_axis] if self.tile.reuses_taps else [row_axis, tap_axis, channel_axis]
        taps = range(0, self._tap_count * tap_axis.stride, tap_axis.stride) if self.tile.reuses_taps else [0]
        zero_offsets = self._find_padding_offsets(x, pixels)
        results = accumulate_products(
            self.arithmetic, initial, source.pointer, offsets, axes, weights, taps, self.pixels_per_vector, zero_offsets
        )
        accumulators = dict(zip(positions, results, strict=True))

        def reduce_output(row: int, x: int, vector: int) -> Value:
            """Return one output vector: the sum of each pixel's lanes, and then the maximum over each pool window."""
            pool_inputs = [
                [accumulators[row * pool + dy, (x + n) * pool + dx][vector] for n in range(self.pixels_per_vector)]
                for dy, dx in product(range(pool), repeat=2)
            ]
            return reduce_pairwise(
                [
                    reduce_pairwise(pool_input, lambda a, b: f.emit_binary("add", *deinterleave_lanes(a, b)))
                    for pool_input in pool_inputs
                ],
                f.maximum,
            )

        return [
            self.locate_accumulator(reduce_output(row, x, vector), row, x, vector, pixels, channels)
            for row, x, vector in product(range(self.rows), range(0, pixels, self.pixels_per_vector), vectors)
        ]

    def _pack_weight_block(self, weight: NDArray[Any], first: int, start: int) -> NDArray[Any]:
        """Pack `weight` for the block of outputs from channel `first`, whose inputs begin at channel `start`."""
        size, pixel_stride, per_vector = (
            self.window.size,
            self._pixel_extent,
            self.target.lanes // self.pixels_per_vector,
        )
        vectors = min(self.tile.vectors, self._vector_count - first // self.target.lanes)
        filters = weight[first : first + vectors * per_vector].transpose(0, 2, 3, 1)
        # Expand each filter row to the memory layout of its inputs, then select in the order that the code reads.
        expanded = np.zeros(
            (vectors * per_vector, size, ceil_div(self._tap_count * self._tap_stride, pixel_stride), pixel_stride),
            weight.dtype,
        )
        depth, per_group = weight.shape[1], len(weight) // self.groups
        for group in range(first // per_group, ceil_div(first + len(filters), per_group)):
            members = slice(max(group * per_group - first, 0), min((group + 1) * per_group - first, len(filters)))
            expanded[members, :, :size, group * depth : (group + 1) * depth] = filters[members]
        packed = expanded.reshape(len(expanded), size, self._tap_count, -1)[
            ..., start : start + self._channel_steps * self._broadcast_size
        ]
        packed = packed.reshape(len(expanded), size, self._tap_count, self._channel_steps, self._broadcast_size)
        return packed.transpose((1, 3, 2, 0, 4) if self.tile.reuses_taps else (1, 2, 3, 0, 4)).ravel()

    def _enumerate_tiles(self, height: int) -> Iterator[Tile]:
        yield Tile(pixels=self.pixels_per_vector)  # the fallback if no tile fits the registers
        heights = [rows for rows in (1, 2, 4) if height % rows == 0 and (rows == 1 or self.output.width < 8)]
        columns = ceil_div(self.output.width, self.pixels_per_vector)
        sets = _CACHE_SET_PERIOD // math.gcd(_CACHE_SET_PERIOD, self.sources[0].pixel_bytes)
        for rows, taps in product(heights, sorted({1, self._tap_count if self.chain_length == 1 else 1})):
            accumulators_per_column = rows * self.pool**2 * self.pixels_per_vector
            for tile_columns, vectors in sorted(
                enumerate_register_tiles(self.arithmetic, columns, self._vector_count, accumulators_per_column, taps)
            ):
                if tile_columns * accumulators_per_column <= sets * _MAX_PIXELS_PER_SET:
                    yield Tile(rows, tile_columns * self.pixels_per_vector, vectors, reuses_taps=taps > 1)

    @property
    def _vector_count(self) -> int:
        return ceil_div(self.output.pixel_stride, self.target.lanes)

    @property
    def _filter_row_bytes(self) -> int:
        """The bytes of packed weights for one row of one filter."""
        return self._tap_count * self._channel_steps * 4

    @property
    def _blocks(self) -> range:
        return range(0, self.output.pixel_stride, self.tile.vectors * self.target.lanes)

    @property
    def _broadcast_size(self) -> int:
        """The number of input elements in one broadcast."""
        return self.arithmetic.depth * self.pixels_per_vector

    @property
    def _pixel_extent(self) -> int:
        """The elements of a source pixel, padding included. A 1x1 filter reads no neighbors, so pixels may overlap."""
        source = self.sources[0]
        return source.pixel_stride if self.window.size > 1 else round_up(source.channels, self._broadcast_size)

    @property
    def _tap_stride(self) -> int:
        """The elements between taps. One broadcast of very narrow pixels covers several filter columns."""
        return max(self._pixel_extent, self._broadcast_size)

    @property
    def _tap_count(self) -> int:
        return ceil_div(self.window.size * self._pixel_extent, self._tap_stride)

    @property
    def _channel_steps(self) -> int:
        if self.groups == 1:
            return ceil_div(self.sources[0].channels, self._broadcast_size)
        return max(len(required_steps) for required_steps in self._iter_required_steps())

    def _iter_required_steps(self) -> Iterator[range]:
        """Yield, for each block of outputs, the range of broadcasts that contains the inputs of its groups."""
        depth, per_group = self.sources[0].channels // self.groups, self.output.channels // self.groups
        for first in self._blocks:
            stop = min(self.groups, ceil_div(first + self._blocks.step, per_group))
            yield range(
                first // per_group * depth // self._broadcast_size, ceil_div(stop * depth, self._broadcast_size)
            )

    def _get_input_starts(self) -> list[int]:
        """Return each block's first input channel. All blocks read equally many, and must not reach the next pixel."""
        max_start = self._tap_stride // self._broadcast_size - self._channel_steps
        return [
            min(required_steps.start, max_start) * self._broadcast_size
            for required_steps in self._iter_required_steps()
        ]

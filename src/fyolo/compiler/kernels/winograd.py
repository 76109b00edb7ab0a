"""Winograd's 3x3 convolution: F(2, 3) takes 4 multiplies for each output and F(4, 3) takes 2.25, not 9.

A step transforms all the patches of some rows. Then, for each block of output channels, it does one matrix product for
each position in a patch, and transforms back. The weights are 1.8 or 4 times as many, and each step reads them all.
In INT8, the transformed patches and weights are 16-bit integers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import F32, I16, Function, Index, Type, Value
from fyolo.compiler.kernels.base import InputRegion, Steps
from fyolo.compiler.kernels.conv_base import Arithmetic, ConvKernel
from fyolo.compiler.kernels.direct_conv import DirectConv
from fyolo.compiler.kernels.epilogue import Epilogue
from fyolo.compiler.kernels.instruction_scheduling import release_registers
from fyolo.compiler.kernels.matmul import (
    Axis,
    accumulate_products,
    count_tiles,
    enumerate_register_tiles,
    enumerate_tile_sizes,
    estimate_tile_cost,
)
from fyolo.compiler.kernels.winograd_transforms import TRANSFORMS, WinogradTransforms
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import ALIGNMENT, Cursor
from fyolo.compiler.vector_ops import ceil_div, reduce_pairwise, round_up

_MAX_WEIGHT_BYTES = 10 << 20  # per layer, so that a large model does not need four times the memory
_MAX_SCRATCH_BYTES = 768 << 10
_MAX_PATCHES_BY_LANE = 4  # NEON takes a 16-bit lane only from the lower half of its registers, so more would spill
# (maximum weight bytes, bytes fetched per multiply) for the L2 cache, the L3 cache and main memory.
_FETCH_RATES = ((512 << 10, 40), (3 << 20, 10), (math.inf, 4))


@dataclass(frozen=True)
class WinogradConv(ConvKernel):
    pool: int
    transforms: WinogradTransforms
    patch_rows: int = 1  # rows of patches in a step
    patches: int = 1  # the register tile is `patches` by `vectors`
    vectors: int = 1

    @classmethod
    def enumerate_candidates(
        cls, direct: DirectConv, height: int, thread_count: int, accumulator_bits: int
    ) -> Iterator[WinogradConv]:
        """Yield the Winograd kernels that can replace `direct`, if any. Its integer sums fit `accumulator_bits`."""
        source, target = direct.sources[0], direct.target
        if (direct.window.size, direct.window.stride, direct.groups, direct.pixels_per_vector) != (3, 1, 1, 1):
            return
        if source.channels < 8 or source.pixel_stride < target.lanes or direct.output.packed:
            return
        if direct.arithmetic.integer and target.dot.wide is None:
            return
        for transforms in (each for each in TRANSFORMS if accumulator_bits <= each.exact_bits):
            common = target, direct.output, direct.sources, direct.window, direct.epilogue, direct.pool
            untiled = cls(*common, transforms, partition=direct.partition)
            rows = ceil_div(ceil_div(height, untiled.rows), thread_count)
            for patch_rows in enumerate_tile_sizes(rows, min(rows, 8)):
                kernel = min(
                    replace(untiled, patch_rows=patch_rows)._enumerate_tilings(), key=WinogradConv._estimate_matmul_cost
                )
                fits = patch_rows == 1 or kernel.scratch_bytes <= _MAX_SCRATCH_BYTES
                if fits and kernel._weight_bytes <= _MAX_WEIGHT_BYTES:
                    yield kernel

    @property
    def arithmetic(self) -> Arithmetic:
        integer = self.sources[0].element != F32
        return Arithmetic(self.target, integer, wide=integer)

    @property
    def tile_size(self) -> int:
        """The width of the square of outputs that one patch produces."""
        return self.transforms.tile_size

    @property
    def rows(self) -> int:
        return self.patch_rows * self.tile_size // self.pool

    @property
    def scratch_bytes(self) -> int:
        return self._position_count * (self._patch_plane_bytes + self._product_plane_bytes)

    def get_input_region(self, source: int) -> InputRegion:
        if source:
            return super().get_input_region(source)
        return InputRegion.from_window(
            self.window, self.patch_rows * self.tile_size, self._patch_columns * self.tile_size, self.sources[0]
        )

    def estimate_cost(self) -> float:
        """Return the estimated time of one step, in vector multiplies."""
        vectors = (
            self._patch_bytes + self.output.pixel_stride * 4 / self.partition.part_count
        ) / self.target.vector_bytes
        transforms = self.patch_rows * self._patch_columns * vectors * self._position_count * 6
        rate = next(rate for max_bytes, rate in _FETCH_RATES if self._weight_bytes <= max_bytes)
        fetch_cost = self._weight_bytes / rate
        return self._estimate_matmul_cost() + transforms + fetch_cost / self.partition.part_count

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        weight, bias = self.get_weight_and_bias(layer)
        depth = self.arithmetic.depth
        padded = self.arrange_by_lane(weight)
        padded = np.pad(padded, ((0, 0), (0, -padded.shape[1] % depth), (0, 0), (0, 0)))
        # Each block is ordered by position, step, filter, and then the input channels of one step.
        filters = padded.reshape(len(padded), -1, depth, 9).transpose(3, 1, 0, 2)
        blocks = [
            filters[:, :, first : first + self._block_channels] for first in range(0, len(padded), self._block_channels)
        ]
        weights = np.concatenate([self.transforms.transform_filters(block.reshape(9, -1)).ravel() for block in blocks])
        epilogue_constants = Epilogue.pack_constants(layer, self.target, self.arrange_by_lane)
        return [
            self.arithmetic.reorder_weights(weights),
            self.arrange_by_lane(bias),
            epilogue_constants,
        ]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        weights, bias, epilogue_constants, patches = extra_pointers
        products = patches + self._position_count * self._patch_plane_bytes
        for step in f.for_range(steps.count):
            self._transform_patches(
                sources[0].offset_by(step * (self.patch_rows * self.tile_size), -self.window.pad_begin), patches
            )
            for channel, channels in self.iter_channel_blocks(f, self._block_channels):
                first = weights + channel * (self._position_count * self._step_count * 4)
                self._multiply_patches(patches, first, products, channels)
                corners = [cursor.offset_by(step * self.rows) for cursor in (output, *sources[1:])]
                self._transform_outputs(products, corners, bias, epilogue_constants, channel, channels)

    def _transform_patches(self, source: Cursor, patches: Value) -> None:
        f, size, element = patches.function, self.tile_size + 2, self._patch_element
        for y in f.for_range(self.patch_rows):
            for x in f.for_range(self._patch_columns):
                for channel, lanes in f.for_tiles(self._input_channels, self.target.vector_bytes // element.bytes):
                    origin = source.offset_by(y * self.tile_size, x * self.tile_size, channel)
                    patch = [
                        [origin.offset_by(row, column).load(lanes).cast_to(element) for column in range(size)]
                        for row in range(size)
                    ]
                    pointer = patches + ((y * self._patch_columns + x) * self._patch_bytes + channel * element.bytes)
                    for position, value in enumerate(self.transforms.transform_patch(patch)):
                        pointer.store(value, position * self._patch_plane_bytes)

    def _multiply_patches(self, patches: Value, weights: Value, products: Value, channels: int) -> None:
        f, vector_bytes = patches.function, self.target.vector_bytes
        zeros = [f.coerce_operand(0, self.arithmetic.accumulator_type)] * (channels // self.target.lanes)
        for position in f.for_range(self._position_count):
            release_registers(f, self.target)
            matrix = weights + position * (self._step_count * channels * 4)
            for first, count in f.for_tiles(self.patch_rows * self._patch_columns, self.patches):
                inputs = patches + (position * self._patch_plane_bytes + first * self._patch_bytes)
                offsets = range(0, count * self._patch_bytes, self._patch_bytes)
                tile = accumulate_products(self.arithmetic, zeros, inputs, offsets, [Axis(self._step_count, 4)], matrix)
                pointer = products + (position * self._product_plane_bytes + first * (self._block_channels * 4))
                for patch, accumulators in enumerate(tile):
                    for vector, value in enumerate(accumulators):
                        pointer.store(value, (patch * self.vectors + vector) * vector_bytes)

    def _transform_outputs(
        self,
        products: Value,
        cursors: Sequence[Cursor],
        bias: Value,
        epilogue_constants: Value,
        first: Index,
        channels: int,
    ) -> None:
        f, lanes, size, pool = products.function, self.target.lanes, self.tile_size + 2, self.pool
        pooled_size = self.tile_size // pool
        for y in f.for_range(self.patch_rows):
            for x, pixels in f.for_tiles(self.output.width, pooled_size):
                for vector in f.for_range(channels // lanes):
                    pointer = (
                        products
                        + ((y * self._patch_columns + x // pooled_size) * self._block_channels + vector * lanes) * 4
                    )
                    flat = [
                        pointer.load(self.arithmetic.accumulator_type, n * self._product_plane_bytes)
                        for n in range(self._position_count)
                    ]
                    square = self.transforms.transform_products([flat[n * size :][:size] for n in range(size)])
                    channel = first + vector * lanes
                    offset, tile = bias.load(self.arithmetic.accumulator_type, channel * 4), []
                    for row, column in product(range(pooled_size), range(pixels)):
                        pooled = product(range(row * pool, (row + 1) * pool), range(column * pool, (column + 1) * pool))
                        maximum = reduce_pairwise([square[dy * self.tile_size + dx] for dy, dx in pooled], f.maximum)
                        tile.append(self.locate_accumulator(maximum + offset, row, column, 0, pixels, lanes))
                    origin, *residuals = (cursor.offset_by(y * pooled_size, x, channel) for cursor in cursors)
                    self.epilogue.emit_tile(self.target, tile, origin, residuals, epilogue_constants, channel)

    def _enumerate_tilings(self) -> Iterator[WinogradConv]:
        tiles = enumerate_register_tiles(
            self.arithmetic, self.patch_rows * self._patch_columns, self.output.pixel_stride // self.target.lanes
        )
        if self.arithmetic.wide and self.arithmetic.by_lane:
            tiles = {tile for tile in tiles if tile[0] <= _MAX_PATCHES_BY_LANE}
        return (replace(self, patches=patches, vectors=vectors) for patches, vectors in sorted(tiles))

    def _estimate_matmul_cost(self) -> float:
        patch_tiles = count_tiles(self.patch_rows * self._patch_columns, self.patches)
        channel_tiles = count_tiles(self.output.pixel_stride // self.target.lanes, self.vectors)
        one_position = sum(
            m * n * (estimate_tile_cost(self.arithmetic, patches, vectors, self._step_count) + patches * vectors)
            for (m, patches), (n, vectors) in product(patch_tiles, channel_tiles)
        )
        return one_position * self._position_count * self.get_max_partition_fraction(self._block_channels)

    def _get_plane_bytes(self, bytes_per_patch: int) -> int:
        """Return the bytes for one position of all patches: an odd count of cache lines, to avoid set conflicts."""
        return round_up(self.patch_rows * self._patch_columns * bytes_per_patch, ALIGNMENT) | ALIGNMENT

    @property
    def _patch_plane_bytes(self) -> int:
        return self._get_plane_bytes(self._patch_bytes)

    @property
    def _product_plane_bytes(self) -> int:
        return self._get_plane_bytes(self._block_channels * 4)

    @property
    def _patch_element(self) -> Type:
        return I16 if self.arithmetic.integer else F32

    @property
    def _input_channels(self) -> int:
        return round_up(self.sources[0].channels, self.target.lanes)

    @property
    def _patch_bytes(self) -> int:
        """The bytes of one position of one transformed patch."""
        return self._input_channels * self._patch_element.bytes

    @property
    def _step_count(self) -> int:
        """The steps of each reduction, which take 32 bits of each patch and filter."""
        return ceil_div(self.sources[0].channels, self.arithmetic.depth)

    @property
    def _patch_columns(self) -> int:
        return ceil_div(self.output.width * self.pool, self.tile_size)

    @property
    def _position_count(self) -> int:
        return (self.tile_size + 2) ** 2

    @property
    def _block_channels(self) -> int:
        return self.vectors * self.target.lanes

    @property
    def _weight_bytes(self) -> int:
        return self._position_count * self._step_count * self.output.pixel_stride * 4

"""1x1 convolution and its gradients, as matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fyolo.compiler.ir import Function, Index, Value
from fyolo.compiler.kernels.conv_base import loop_with_carried_values
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import ceil_div
from fyolo.training.kernels.base import Buffer, Kernel, create_zeros, select_tile, to_nchw, to_nhwc

TILE_ROWS = 6  # with two vectors of columns, this fills 12 of AVX2's 16 registers with accumulators
TASK_ROWS = 16 * TILE_ROWS
DEPTH_BLOCK = 64  # pixels of a weight gradient that are accumulated in registers, so that they stay in cache
TASK_DEPTH = 16 * DEPTH_BLOCK
UNROLL = 4


class PointwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        x, matrix = to_nhwc(x), weight.flatten(1)
        context.save_for_backward(x, matrix)
        return to_nchw(_multiply_matrices(x, matrix.T))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        (x, matrix), gradient = context.saved_tensors, to_nhwc(gradient)
        input_gradient = to_nchw(_multiply_matrices(gradient, matrix)) if context.needs_input_grad[0] else None
        kernel = WeightGradient(len(matrix), matrix.shape[1], x.shape[:3].numel())
        partial_sums = x.new_zeros(ceil_div(kernel.depth, TASK_DEPTH), *matrix.shape)
        kernel.launch(gradient, x, partial_sums)
        return input_gradient, partial_sums.sum(0)[:, :, None, None]


def _multiply_matrices(pixels: Tensor, matrix: Tensor) -> Tensor:
    depth, column_count = matrix.shape
    output = pixels.new_empty(*pixels.shape[:3], column_count)
    MatMul(pixels.shape[:3].numel(), column_count, depth).launch(pixels, matrix.contiguous(), output)
    return output


@dataclass(frozen=True)
class MatMul(Kernel):
    """`output = left @ right`, for a tall `left` and a `right` that fits in cache."""

    row_count: int
    column_count: int
    depth: int

    @property
    def task_count(self) -> int:
        return ceil_div(self.row_count, TASK_ROWS)

    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        left, right, output = buffers
        for first_row, task_rows in select_tile(f, task, self.row_count, TASK_ROWS):
            for row, height in f.for_tiles(task_rows, TILE_ROWS):
                for column, width in f.for_tiles(self.column_count, _get_tile_width(target)):
                    tile = [create_zeros(f, width)] * height
                    rows = left + (first_row + row) * self.depth
                    corner = output + ((first_row + row) * self.column_count + column)
                    for index in range(TILE_ROWS, 2 * TILE_ROWS):
                        corner.prefetch(index * self.column_count)
                    operands = rows, (self.depth, 1), right + column, self.column_count
                    for k in _accumulate_tile(f, tile, *operands, self.depth):
                        rows.prefetch(k * TILE_ROWS + TILE_ROWS * self.depth)
                    _store_tile(tile, corner, self.column_count)


@dataclass(frozen=True)
class WeightGradient(Kernel):
    """`partial_sums[i] += left[chunk i].T @ right[chunk i]`, for chunks of `TASK_DEPTH` rows."""

    row_count: int
    column_count: int
    depth: int

    @property
    def task_count(self) -> int:
        return ceil_div(self.depth, TASK_DEPTH) * self._row_block_count

    @property
    def _row_block_count(self) -> int:
        return ceil_div(self.row_count, TASK_ROWS)

    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        left, right, partial_sums = buffers
        chunk = task // self._row_block_count
        for first_row, task_rows in select_tile(f, task - chunk * self._row_block_count, self.row_count, TASK_ROWS):
            output = partial_sums + (chunk * self.row_count + first_row) * self.column_count
            for first_pixel, task_depth in select_tile(f, chunk, self.depth, TASK_DEPTH):
                for offset, depth in f.for_tiles(task_depth, DEPTH_BLOCK):
                    pixel = first_pixel + offset
                    operands = left + (pixel * self.row_count + first_row), right + pixel * self.column_count
                    self._emit_block(f, target, *operands, output, task_rows, depth)

    def _emit_block(
        self, f: Function, target: Target, left: Buffer, right: Buffer, output: Buffer, row_count: int, depth: int
    ) -> None:
        for column, width in f.for_tiles(self.column_count, _get_tile_width(target)):
            for row, height in f.for_tiles(row_count, TILE_ROWS):
                corner = output + (row * self.column_count + column)
                tile = [corner.load(index * self.column_count, width) for index in range(height)]
                operands = left + row, (1, self.row_count), right + column, self.column_count
                for k in _accumulate_tile(f, tile, *operands, depth):
                    # Consecutive tiles take turns at the rows of the next block.
                    next_row = k + DEPTH_BLOCK + (row // TILE_ROWS + column // _get_tile_width(target) & 1)
                    left.prefetch(next_row * self.row_count + row)
                    right.prefetch(next_row * self.column_count + column)
                _store_tile(tile, corner, self.column_count)


def _get_tile_width(target: Target) -> int:
    return target.lanes * target.registers // 8


def _accumulate_tile(
    f: Function, tile: list[Value], left: Buffer, left_strides: tuple[int, int], right: Buffer, stride: int, depth: int
) -> Iterator[Index]:
    """Update `tile[row] += left[row, k] * right[k]` for k below `depth`. `stride` is that of the rows of `right`.

    Yield every second k, for the caller to prefetch.
    """
    row_stride, depth_stride = left_strides
    unroll = UNROLL if depth % UNROLL == 0 else 1
    for (iteration,) in loop_with_carried_values(f, [depth // unroll], tile):
        step: Index = iteration * unroll
        scalars, vectors = left + step * depth_stride, right + step * stride
        for k in range(unroll):
            if k % 2 == 0:
                yield step + k
            vector = vectors.load(k * stride, tile[0].type.lanes)
            for row, accumulator in enumerate(tile):
                tile[row] = f.fma(vector, scalars.load(row * row_stride + k * depth_stride, 1), accumulator)


def _store_tile(tile: list[Value], corner: Buffer, stride: int) -> None:
    for row, accumulator in enumerate(tile):
        corner.store(row * stride, accumulator)

"""Base class and helpers for the convolution kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.intrinsics import DotProduct, PartialSums
from fyolo.compiler.ir import F32, I16, I32, Function, Index, Type, Value, Variable
from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.kernels.epilogue import Accumulator, Epilogue, get_stored_zero_point
from fyolo.compiler.layers import Layer
from fyolo.compiler.targets import InstructionOrder, Target
from fyolo.compiler.vector_ops import ceil_div, round_up
from fyolo.model.graph import Window

_CHAIN_OVERHEAD = 1.1  # the adds of a chain also take some of the multipliers' cycles


@dataclass(frozen=True)
class Arithmetic:
    """Multiply-add into 32-bit accumulators. A lane of an operand has one float, four bytes or two 16-bit integers."""

    target: Target
    integer: bool
    wide: bool = False  # whether the integers have 16 bits
    chain_length: int = 1  # the steps that are added in 16 bits: see `fyolo.model.partial_sums`
    reserves_expansion: bool = False  # see `DotProduct`

    @property
    def has_expanded_weights(self) -> bool:
        return self.reserves_expansion and self.dot.expand_weights is not None

    @property
    def dot(self) -> DotProduct:
        dot = self.target.dot.wide if self.wide else self.target.dot
        assert dot is not None
        return dot

    @property
    def partial_sums(self) -> PartialSums:
        assert self.dot.partial_sums is not None
        return self.dot.partial_sums

    @property
    def depth(self) -> int:
        """The number of elements in a 32-bit lane."""
        return 4 // self.dot.byte.bytes if self.integer else 1

    @property
    def accumulator_type(self) -> Type:
        return (I32 if self.integer else F32).with_lanes(self.target.lanes)

    @property
    def weight_type(self) -> Type:
        if self.has_expanded_weights:
            return I16.with_lanes(self.target.vector_bytes)
        return Type("int" if self.integer else "float", 32 // self.depth, self.target.lanes * self.depth)

    @property
    def cost(self) -> float:
        """The time of one step, in vector multiplies. Widening takes one of them."""
        if self.chain_length > 1:
            return (self.dot.cost - 1 + 1 / self.chain_length) * _CHAIN_OVERHEAD
        return self.dot.cost if self.integer else 1

    @property
    def order(self) -> InstructionOrder:
        return self.target.int8_order if self.integer else self.target.fp32_order

    @property
    def by_lane(self) -> bool:
        return self.dot.by_lane if self.integer and self.chain_length == 1 else self.target.by_lane

    def reorder_weights(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Permute whole vectors of `weights` into the memory order that the target's dot product requires."""
        order = (self.partial_sums if self.chain_length > 1 else self.dot).weight_order
        return weights.reshape(-1, len(order))[:, order] if self.integer and len(order) > 1 else weights

    def count_accumulator_registers(self, weight_vector_count: int) -> int:
        """Return the registers left for accumulators after `weight_vector_count` weight vectors and one input."""
        spare = self.dot.spare_registers if self.integer else int(not self.target.fma)
        in_flight = 1 if self.chain_length > 1 else 3 if self.integer and not self.wide else 2
        in_flight *= self.order.overlapped
        return self.target.registers - (weight_vector_count + 1) - spare - in_flight - 4 * self.reserves_expansion

    def multiply_add(self, accumulator: Value, x: Value, weights: Value) -> Value:
        if self.integer:
            return self.dot.apply(accumulator, x.bitcast_to(self.dot.byte), weights)
        return (
            accumulator.function.fma(x.bitcast_to(F32), weights, accumulator)
            if self.target.fma
            else accumulator + x.bitcast_to(F32) * weights
        )


@dataclass(frozen=True)
class ConvKernel(Kernel):
    """Convolves the first source. An optional second source is a residual, added to the result."""

    window: Window
    epilogue: Epilogue

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.target, self.sources[0].element != F32)

    @property
    def pixels_per_vector(self) -> int:
        return self.output.get_pixels_per_vector(self.target.lanes)

    def iter_channel_blocks(self, f: Function, block: int) -> Iterator[tuple[Index, int]]:
        """Yield the start and length of each `block` of output channels in this kernel's partition."""
        (part, parts), pixel_stride = self.partition, self.output.pixel_stride
        first, stop = (min(ceil_div(pixel_stride, block) * n // parts * block, pixel_stride) for n in (part, part + 1))
        for channel, channels in f.for_tiles(stop - first, block):
            yield first + channel, channels

    def get_max_partition_fraction(self, block: int) -> float:
        """Return the fraction of the channel blocks that the busiest thread computes."""
        blocks = ceil_div(self.output.pixel_stride, block)
        return ceil_div(blocks, self.partition.part_count) / blocks

    def get_weight_and_bias(self, layer: Layer) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the weights of `layer`, and its bias with the input's zero point folded in."""
        assert layer.conv_weights is not None
        weight, bias, quant_params = layer.conv_weights.weight, layer.conv_weights.bias, layer.sources[0].quant_params
        if quant_params is not None:
            bias = bias - get_stored_zero_point(quant_params, self.sources[0].element) * weight.sum(
                (1, 2, 3), dtype=np.int32
            )
        return weight, bias

    def arrange_by_lane(self, values: NDArray[Any]) -> NDArray[Any]:
        """Pad and repeat the per-channel `values` (first axis) to match the lanes of the accumulators."""
        channels = round_up(self.output.pixel_stride, self.target.lanes // self.pixels_per_vector)
        padded = np.zeros((channels, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return np.concatenate([padded] * self.pixels_per_vector)

    def locate_accumulator(
        self, value: Value, row: int, x: int, vector: int, pixels: int, channels: int
    ) -> Accumulator:
        """Return `value` with its position in a tile of `pixels` by `channels`."""
        channel = vector * self.target.lanes
        return Accumulator(
            value, row, x, channel, min(self.pixels_per_vector, pixels - x) * min(self.target.lanes, channels - channel)
        )


def loop_with_carried_values(f: Function, counts: Sequence[Index], values: list[Value]) -> Iterator[list[Index]]:
    """Yield the counters of nested loops whose body updates `values` in place."""
    variables = [Variable(value) for value in values]

    def emit_nested_loops(counts: Sequence[Index]) -> Iterator[list[Index]]:
        if not counts:
            yield []
            return
        for index in f.for_range(counts[0]):
            for inner in emit_nested_loops(counts[1:]):
                yield [index, *inner]

    for counters in emit_nested_loops(counts):
        values[:] = [variable.get() for variable in variables]
        yield counters
        for variable, value in zip(variables, values, strict=True):
            variable.set(value)
    values[:] = [variable.get() for variable in variables]

"""Training-mode batch norm fused with its activation: two passes over memory forward, and two backward."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fyolo.compiler.ir import Function, Value
from fyolo.compiler.kernels.conv_base import loop_with_carried_values
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import ceil_div, reduce_pairwise
from fyolo.model.activations import LEAKY_SLOPE, ActivationName
from fyolo.model.ops import BATCH_NORM_EPSILON
from fyolo.training.kernels.base import Buffer, Kernel, create_zeros, select_tile, to_nchw, to_nhwc

FUSED_ACTIVATIONS = ("linear", "relu", "relu6", "leaky")
TASK_PIXELS = 256
PREFETCH_DISTANCE = 1024  # elements
TILE_PIXELS = 4  # these share one load of the coefficients
_COEFFICIENT_ROWS = 6


class BatchNormActivation(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        running_mean: Tensor,
        running_variance: Tensor,
        momentum: float,
        activation: ActivationName,
    ) -> Tensor:
        x = to_nhwc(x)
        _, height, width, channel_count = x.shape
        shape = x.numel() // channel_count, channel_count, activation
        # Moments about one sample, not about zero, avoid cancellation where the mean is far larger than the deviation.
        sample = x.view(-1, channel_count)[height // 2 * width + width // 2]
        partial_sums, coefficients = (
            Moments(*shape).reduce_pixels(sample, x),
            x.new_empty(_COEFFICIENT_ROWS, channel_count),
        )
        ForwardCoefficients(*shape[:2], momentum).launch(
            partial_sums, coefficients, sample, scale, bias, running_mean, running_variance
        )
        context.save_for_backward(x, coefficients)
        context.shape = shape
        return to_nchw(Normalize(*shape).map_pixels(coefficients, x))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, coefficients), gradient, shape = context.saved_tensors, to_nhwc(gradient), context.shape
        partial_sums = GradientSums(*shape).reduce_pixels(coefficients, x, gradient)
        scale_gradient, bias_gradient = x.new_empty(shape[1]), x.new_empty(shape[1])
        BackwardCoefficients(*shape[:2]).launch(partial_sums, coefficients, scale_gradient, bias_gradient)
        input_gradient = InputGradient(*shape).map_pixels(coefficients, x, gradient)
        return to_nchw(input_gradient), scale_gradient, bias_gradient, None, None, None, None


@dataclass(frozen=True)
class _ChannelKernel(Kernel):
    """Finishes a reduction, and computes the coefficients of each channel. In torch, that takes a dozen small ops.

    The rows of `coefficients` are the mean, the gain, the bias, the offset and slope of the input's gradient, and the
    inverse standard deviation.
    """

    pixel_count: int
    channel_count: int

    @abstractmethod
    def emit_channels(self, f: Function, sums: list[Value], rows: list[Buffer], *vectors: Buffer) -> None:
        """From the two `sums`, write to the `rows` of the coefficients and to `vectors`, all at offset 0."""

    @property
    def task_count(self) -> int:
        return 1

    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        stride = self.channel_count
        for channel, lane_count in f.for_tiles(stride, 2 * target.lanes):
            partial_sums, coefficients, *vectors = (buffer + channel for buffer in buffers)
            sums = [create_zeros(f, lane_count)] * 2
            for (part,) in loop_with_carried_values(f, [ceil_div(self.pixel_count, TASK_PIXELS)], sums):
                sums[:] = [sums[row] + partial_sums.load((2 * part + row) * stride, lane_count) for row in (0, 1)]
            self.emit_channels(f, sums, [coefficients + row * stride for row in range(_COEFFICIENT_ROWS)], *vectors)


@dataclass(frozen=True)
class ForwardCoefficients(_ChannelKernel):
    momentum: float

    def emit_channels(self, f: Function, sums: list[Value], rows: list[Buffer], *vectors: Buffer) -> None:
        lane_count, count = sums[0].type.lanes, self.pixel_count
        sample, scale, bias = (vector.load(0, lane_count) for vector in vectors[:3])
        offset, mean_square = (total / count for total in sums)
        mean, variance = sample + offset, mean_square - offset * offset
        variance = f.select(variance < 0, 0, variance)  # NaN passes
        for running, value in zip(vectors[3:], (mean, variance * (count / max(count - 1, 1))), strict=True):
            previous = running.load(0, lane_count)
            running.store(0, f.fma(value - previous, self.momentum, previous))
        inverse_std = 1 / f.call_intrinsic(f"sqrt.v{lane_count}f32", mean.type, variance + BATCH_NORM_EPSILON)
        for row, value in zip((0, 1, 2, 5), (mean, scale * inverse_std, bias, inverse_std), strict=True):
            rows[row].store(0, value)


class BackwardCoefficients(_ChannelKernel):
    def emit_channels(self, f: Function, sums: list[Value], rows: list[Buffer], *vectors: Buffer) -> None:
        inverse_std = rows[5].load(0, sums[0].type.lanes)
        scale_gradient, bias_gradient = sums[1] * inverse_std, sums[0]
        corrections = bias_gradient / -self.pixel_count, scale_gradient * inverse_std / -self.pixel_count
        for buffer, value in zip((*vectors, *rows[3:5]), (scale_gradient, bias_gradient, *corrections), strict=True):
            buffer.store(0, value)


@dataclass(frozen=True)
class _PixelKernel(Kernel):
    """Evaluates a formula on each element of NHWC tensors, with `coefficient_count` values for each channel."""

    coefficient_count: ClassVar[int]
    is_reduction: ClassVar[bool] = False

    pixel_count: int
    channel_count: int
    activation: ActivationName

    @abstractmethod
    def emit_formula(self, f: Function, *operands: Value) -> list[Value]:
        """From the coefficients and the inputs, return the output or the two terms of a reduction."""

    def map_pixels(self, coefficients: Tensor, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(inputs[0])
        self.launch(coefficients, output, *inputs)
        return output

    def reduce_pixels(self, coefficients: Tensor, *inputs: Tensor) -> Tensor:
        """Return the two sums of each task."""
        partial_sums = coefficients.new_zeros(self.task_count, 2, self.channel_count)
        self.launch(coefficients, partial_sums, *inputs)
        return partial_sums

    @property
    def task_count(self) -> int:
        return ceil_div(self.pixel_count, TASK_PIXELS)

    def emit_task(self, f: Function, target: Target, task: Value, *buffers: Buffer) -> None:
        coefficients, output, *inputs = buffers
        stride = self.channel_count
        prefetch_pixels = max(TILE_PIXELS, PREFETCH_DISTANCE // stride)
        for first_pixel, task_pixels in select_tile(f, task, self.pixel_count, TASK_PIXELS):
            for pixel, tile_pixels in f.for_tiles(task_pixels, TILE_PIXELS):
                for channel, lane_count in f.for_tiles(stride, target.lanes):
                    corner = (first_pixel + pixel) * stride + channel
                    table, tiles = coefficients + channel, [buffer + corner for buffer in inputs]
                    constants = [table.load(index * stride, lane_count) for index in range(self.coefficient_count)]
                    for buffer in tiles if self.is_reduction else [*tiles, output + corner]:
                        for index in range(tile_pixels):
                            buffer.prefetch((prefetch_pixels + index) * stride)
                    results = [
                        self.emit_formula(f, *constants, *(tile.load(index * stride, lane_count) for tile in tiles))
                        for index in range(tile_pixels)
                    ]
                    destination = output + (task * (2 * stride) + channel if self.is_reduction else corner)
                    if self.is_reduction:
                        for index, terms in enumerate(zip(*results, strict=True)):
                            total = reduce_pairwise(terms, lambda a, b: a + b)
                            destination.store(index * stride, destination.load(index * stride, lane_count) + total)
                    else:
                        for index, (value,) in enumerate(results):
                            destination.store(index * stride, value)

    def gate_by_activation(self, f: Function, preactivation: Value, value: Value) -> Value:
        """`value` times the slope of the activation at `preactivation`."""
        if self.activation == "linear":
            return value
        below_zero = value * LEAKY_SLOPE if self.activation == "leaky" else create_zeros(f, value.type.lanes)
        value = f.select(preactivation <= 0, below_zero, value)  # NaN passes, so that divergence is detected
        return f.select(preactivation >= 6, 0, value) if self.activation == "relu6" else value


class Moments(_PixelKernel):
    coefficient_count, is_reduction = 1, True

    def emit_formula(self, f: Function, *operands: Value) -> list[Value]:
        sample, x = operands
        deviation = x - sample
        return [deviation, deviation * deviation]


class Normalize(_PixelKernel):
    coefficient_count = 3

    def emit_formula(self, f: Function, *operands: Value) -> list[Value]:
        mean, gain, bias, x = operands
        preactivation = f.fma(x - mean, gain, bias)
        output = self.gate_by_activation(f, preactivation, preactivation)
        return [f.select(preactivation >= 6, 6, output) if self.activation == "relu6" else output]


class GradientSums(_PixelKernel):
    coefficient_count, is_reduction = 3, True

    def emit_formula(self, f: Function, *operands: Value) -> list[Value]:
        mean, gain, bias, x, gradient = operands
        deviation = x - mean
        gradient = self.gate_by_activation(f, f.fma(deviation, gain, bias), gradient)
        return [gradient, gradient * deviation]


class InputGradient(_PixelKernel):
    coefficient_count = 5

    def emit_formula(self, f: Function, *operands: Value) -> list[Value]:
        mean, gain, bias, offset, slope, x, gradient = operands
        deviation = x - mean
        gradient = self.gate_by_activation(f, f.fma(deviation, gain, bias), gradient)
        return [f.fma(deviation, slope, gradient + offset) * gain]

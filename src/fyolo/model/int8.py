"""The quantized form of a calibrated model, which the INT8 reference, the compiler and the exports share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.errors import ModelError
from fyolo.model.activations import ACTIVATIONS, ActivationName
from fyolo.model.fusion import find_fusable_conv, is_dequantized_conv, is_output_concat
from fyolo.model.model import Floats, Model
from fyolo.model.ops import Add, Conv
from fyolo.model.partial_sums import MAX_SUM_MAGNITUDE
from fyolo.model.version_1 import fits_version_1
from fyolo.model.weight_bounds import compute_bound_usage, list_pair_bounds

LEVELS = 255
MAX_WEIGHT = 127
_ACCUMULATOR_LIMIT = 2**30
_MIN_RANGE = 1e-6


class QuantParams(NamedTuple):
    """The uint8 value q represents the real value `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, min_value: float, max_value: float) -> QuantParams:
        """Return uint8 `scale` and `zero_point` for [`min_value`, `max_value`], extended to include 0."""
        min_value, max_value = min(min_value, 0.0), max(max_value, 0.0)
        scale = max(max_value - min_value, _MIN_RANGE) / LEVELS
        return cls(scale, round(-min_value / scale))

    @property
    def inverse_scale(self) -> np.float32:
        """The real value 1 in quantized units."""
        return np.float32(1 / self.scale)

    def get_requantization_scale(self, other: QuantParams) -> np.float32:
        """Return the factor that converts these quantized units to those of `other`."""
        return np.float32(self.scale / other.scale)

    def is_redundant_activation(self, name: ActivationName) -> bool:
        """Whether the activation is a clamp that saturation to uint8 already performs."""
        activation = ACTIVATIONS[name]
        low, high = (bound * self.inverse_scale + self.zero_point for bound in activation.output_range)
        return bool(activation.is_clamp and low < 0.4 and high > LEVELS - 0.4)  # bounds that round to 0 and LEVELS


PIXEL_QUANT_PARAMS = QuantParams(1 / LEVELS, 0)
IDENTITY_QUANT_PARAMS = QuantParams(1.0, 0)


@dataclass(frozen=True, eq=False)
class QuantizedConv:
    weight: NDArray[np.int8]  # OIHW
    weight_scale: NDArray[np.float64]  # for each output channel
    bias: NDArray[np.int32]
    multiplier: Floats  # from the accumulator to the output's quantized units


class Int8Model:
    """The quantization parameters of each live tensor, and the integer weights of each convolution.

    Tensors that are connected by ops with "shared" quantization form a quantization group, which has one range.
    The tensors in `unrounded` are floats:

    - those in `dequantized`, which are float32 or are read only as floats, have `IDENTITY_QUANT_PARAMS`;
    - a convolution that is fused with an `Add` is in the quantized units of that `Add`.

    A tensor may also have channel scales, for the equalization that cannot be folded into the float weights. Its
    quantization parameters then describe the real values times `get_channel_scales`.
    """

    def __init__(self, model: Model) -> None:
        if model.calibration is None:
            raise ModelError("This model is not calibrated for INT8. Run `fyolo quantize` on it, or use fp32.")
        self.model, self._calibration = model, model.calibration
        graph = model.graph
        self.quant_params = self._compute_group_params()
        self.dequantized = {n for n in graph.live_indices if not self.is_quantized(n) or is_dequantized_conv(graph, n)}
        for index in graph.output_indices:
            if is_output_concat(graph, index) and not fits_version_1(model):  # whose results must not change
                self.dequantized |= {index, *graph[index].operands}
        self.unrounded = set(self.dequantized)
        for index in graph.live_indices:
            if index in self.dequantized:
                self.quant_params[index] = IDENTITY_QUANT_PARAMS
            elif isinstance(node := graph[index], Add) and (conv := find_fusable_conv(graph, node)) is not None:
                self.quant_params[conv] = self.quant_params[index]
                self.unrounded.add(conv)

    def is_quantized(self, index: int) -> bool:
        """Whether node `index` has the dtype uint8. If it is a convolution, it runs in integer arithmetic."""
        return self.model.graph.dtypes[index] == "uint8"

    def get_input_params(self, index: int) -> QuantParams:
        """Return the quantization parameters of the input of `model.get_conv(index)`."""
        return self.quant_params[self.model.graph[index].inputs[0]] if index else PIXEL_QUANT_PARAMS

    def get_channel_scales(self, index: int) -> Floats | np.float32:
        """Return the factor of each channel of tensor `index`, or the scalar 1 if it has none."""
        return self._calibration.get(f"{index}.channel_scale", np.float32(1))

    def get_inverse_scale(self, index: int) -> Floats | np.float32:
        """Return the `inverse_scale` for the activation of node `index`: one for each channel only if necessary."""
        inverse_scale = self.quant_params[index].inverse_scale
        if ACTIVATIONS[self.model.graph[index].activation].is_scale_equivariant:
            return inverse_scale
        return inverse_scale * self.get_channel_scales(index)

    def get_float_conv(self, index: int) -> tuple[Floats, Floats]:
        """Return the OIHW weight and the bias of convolution `index`, for tensors that have their channel scales."""
        conv, (weight, bias) = self.model.get_conv(index), self.model.fold_batch_norm(index)
        if (input_scales := self.get_channel_scales(conv.inputs[0])).ndim:
            weight = weight / expand_to_filters(np.asarray(input_scales), weight.shape)
        if (output_scales := self.get_channel_scales(index)).ndim:
            weight, bias = weight * output_scales.reshape(-1, 1, 1, 1), bias * output_scales
        return weight, bias

    def get_min_weight_scale(self, index: int, weight: Floats, bias: Floats) -> NDArray[np.float64]:
        """Return, for each filter, the weight scale below which its int32 accumulator could overflow."""
        max_input_sum = LEVELS * np.abs(weight).sum((1, 2, 3), dtype=np.float64)
        max_accumulator = np.abs(bias.astype(np.float64) / self.get_input_params(index).scale) + max_input_sum
        return np.asarray((max_accumulator / _ACCUMULATOR_LIMIT).clip(1e-20))

    def quantize_conv(self, index: int) -> QuantizedConv:
        """Return the integer weights that calibration chose or, if it chose none, the nearest ones."""
        conv, input_scale = self.model.get_conv(index), self.get_input_params(index).scale
        weight, bias = self.get_float_conv(index)
        bias = bias + self._calibration.get(f"{index}.correction", 0)
        scale = self.get_min_weight_scale(index, weight, bias)
        pair_bounds = list_pair_bounds(conv, weight.shape)
        if (low_bits := self._calibration.get(f"{index}.weight_bits")) is None:
            scale = np.maximum(scale, compute_bound_usage(weight, pair_bounds) / MAX_WEIGHT)
            integers = np.rint(weight / scale[:, None, None, None]).astype(np.int8)
        else:
            scale = np.maximum(scale, self._calibration[f"{index}.weight_scale"])
            integers = decode_weight(low_bits, weight / scale.astype(np.float32)[:, None, None, None])
            if compute_bound_usage(integers, pair_bounds).max() > MAX_SUM_MAGNITUDE:
                raise ModelError(f"Node {index} has a calibration for other weights. Run `fyolo quantize` again.")
        return QuantizedConv(
            weight=integers,
            weight_scale=scale,
            bias=np.rint(bias.astype(np.float64) / input_scale / scale).astype(np.int32),
            multiplier=(scale * input_scale / self.quant_params[index].scale).astype(np.float32),
        )

    def _compute_group_params(self) -> dict[int, QuantParams]:
        graph = self.model.graph
        groups: dict[int, set[int]] = {}
        for index in graph.live_indices:
            group = {index}
            if graph[index].quantization == "shared":
                group = group.union(*(groups[operand] for operand in graph[index].operands))
            groups |= dict.fromkeys(group, group)
        if any(graph[member].quantization == "own" for member in groups[0] - {0}):
            raise ModelError(
                "INT8 cannot concatenate the input image with a layer's output. Run `fyolo quantize`, or use fp32."
            )
        params = dict.fromkeys(groups[0], self._compute_image_params())
        for index in graph.live_indices:
            if index not in params:
                ranges = np.array([self._calibration[f"{member}.range"] for member in groups[index]])
                params |= dict.fromkeys(groups[index], QuantParams.from_range(float(ranges.min()), float(ranges.max())))
        return params

    def _compute_image_params(self) -> QuantParams:
        """The input tensor's range covers every pixel value, whatever the calibration images contained."""
        if not self.model.preprocessing.has_normalization:
            return PIXEL_QUANT_PARAMS
        weight, bias = self.model.fold_batch_norm(0)
        return QuantParams.from_range(float(bias.min()), float((weight.sum((1, 2, 3)) + bias).max()))


def encode_weight(integers: NDArray[np.int8], bit_count: int) -> NDArray[np.uint8]:
    """Return the lowest `bit_count` bit planes of `integers`. The float weights determine their other bits."""
    return np.stack([np.packbits(integers >> bit & 1) for bit in range(bit_count)])


def decode_weight(low_bits: NDArray[Any], scaled_weight: Floats) -> NDArray[np.int8]:
    """Return the integers nearest to `scaled_weight` whose lowest bits are `low_bits`, from `encode_weight`."""
    planes, modulus = np.unpackbits(low_bits, 1, scaled_weight.size), 1 << len(low_bits)
    remainders = sum(plane * (1 << bit) for bit, plane in enumerate(planes))
    integers = np.rint((scaled_weight.ravel() - remainders) / modulus) * modulus + remainders
    return np.asarray(integers.clip(-MAX_WEIGHT, MAX_WEIGHT), np.int8).reshape(scaled_weight.shape)


def expand_to_filters(channel_values: Floats, weight_shape: tuple[int, ...]) -> Floats:
    """Return a value for each input channel, shaped to broadcast against an OIHW weight, which may be grouped."""
    by_group = channel_values.reshape(-1, weight_shape[1], 1, 1)
    return by_group if len(by_group) == 1 else by_group.repeat(weight_shape[0] // len(by_group), 0)


def can_stack_windows(model: Model, conv: Conv) -> bool:
    """Whether `conv` is a first layer that can run with its weights in the order of `flatten_by_columns`."""
    is_normalized_grey = model.preprocessing.has_normalization and model.shapes[0].channels == 1
    return (conv.inputs, conv.window.size, conv.groups) == ((0,), 3, 1) and not is_normalized_grey


def flatten_by_columns(weight: NDArray[Any]) -> NDArray[Any]:
    """Return an OIHW `weight` as 1x1 filters over a window's values in column-major order, as a first layer runs."""
    return weight.transpose(0, 3, 2, 1).reshape(len(weight), -1, 1, 1)

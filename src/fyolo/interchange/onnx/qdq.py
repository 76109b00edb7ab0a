"""Number formats of an ONNX graph: fp32, or INT8 as QuantizeLinear/DequantizeLinear (QDQ) pairs.

On x86 without VNNI, other runtimes add two products in 16 bits, so integer weights must not saturate that sum.
"""

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from fyolo.interchange.common import get_float_conv
from fyolo.interchange.onnx.graph_builder import FLOAT, OnnxGraph, Operand, Value
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model.activations import ACTIVATIONS, LEAKY_SLOPE, ActivationName
from fyolo.model.int8 import LEVELS, PIXEL_QUANT_PARAMS, Int8Model, QuantizedConv, QuantParams
from fyolo.model.model import Floats, Model
from fyolo.model.ops import Conv, MaxPool
from fyolo.model.partial_sums import MAX_SUM_MAGNITUDE


class FloatFormat:
    def __init__(self, model: Model) -> None:
        self.model, self._max_pixel_value = model, 1

    def from_floats(self, image: Value) -> Value:
        return image

    def from_bytes(self, pixels: Value) -> Value:
        graph = self.model.graph
        image = pixels.apply_op("Cast", to=FLOAT)  # runtimes remove it if the input is already float
        only_convs = 0 not in graph.output_indices and all(isinstance(graph[i], Conv) for i in graph.consumers[0])
        if self.model.preprocessing.has_normalization or not only_convs:
            return image / LEVELS
        self._max_pixel_value = LEVELS  # folding the scale into the weights saves a pass over the image
        return image

    def add_conv_parameters(self, graph: OnnxGraph, index: int) -> tuple[Operand, Operand]:
        """Return the weight and the bias of convolution `index`."""
        return get_float_conv(self.model, index, self._max_pixel_value)

    def convert_conv_output(self, index: int, x: Value, activation: ActivationName, **attributes: Any) -> Value:
        """Return the tensor of convolution `index`, whose input is `x`."""
        result = x.apply_op("Conv", *self.add_conv_parameters(x.graph, index), **attributes)
        return self.convert_arithmetic_output(index, result, activation)

    def convert_arithmetic_output(self, index: int, x: Value, activation: ActivationName) -> Value:
        """Return the tensor of a node with "own" quantization, whose result before `activation` is `x`."""
        return _add_activation(x, activation)

    def convert_selection_output(self, index: int, x: Value) -> Value:
        """Return the tensor of a node with "shared" quantization, whose result is `x`."""
        return x


class FusedQdq(FloatFormat):
    """Rounds where the native engine does. OpenVINO fuses the operators between two pairs into one integer kernel."""

    def __init__(self, int8: Int8Model) -> None:
        super().__init__(int8.model)
        self.int8 = int8

    def from_floats(self, image: Value) -> Value:
        return _add_qdq(image, PIXEL_QUANT_PARAMS)

    def from_bytes(self, pixels: Value) -> Value:
        # The pair changes no value, but without it OpenVINO runs the first convolution in float32.
        return _add_qdq(_add_dequantize(pixels, PIXEL_QUANT_PARAMS), PIXEL_QUANT_PARAMS)

    def add_conv_parameters(self, graph: OnnxGraph, index: int, slope: float = 1) -> tuple[Operand, Operand]:
        factors = np.float32(slope) / self._get_postactivation_scales(index)
        if not self.int8.is_quantized(index):
            float_weight, float_bias = self.int8.get_float_conv(index)
            return float_weight * factors.reshape(-1, 1, 1, 1), float_bias * factors
        conv, input_scale = get_saturation_safe_conv(self.int8, index), self.int8.get_input_params(index).scale
        weight, bias = (
            graph.add_op("DequantizeLinear", integers, scale * factors, np.zeros(len(integers), integers.dtype), axis=0)
            for integers, scale in ((conv.weight, conv.weight_scale), (conv.bias, conv.weight_scale * input_scale))
        )
        return weight, bias

    def convert_arithmetic_output(self, index: int, x: Value, activation: ActivationName) -> Value:
        x = _add_activation(x, activation)
        if (scales := self._get_postactivation_scales(index)).ndim:
            x = x.apply_op("Mul", scales.reshape(-1, 1, 1))
        return self._round_tensor(index, x)

    def convert_selection_output(self, index: int, x: Value) -> Value:
        # OpenVINO propagates quantization through a max pool, but falls back to float32 after some other ops.
        return x if isinstance(self.model.graph[index], MaxPool) else self._round_tensor(index, x)

    def _get_postactivation_scales(self, index: int) -> Floats | np.float32:
        """Return the channel scales of node `index` if they cannot be applied before its activation, else 1."""
        is_equivariant = ACTIVATIONS[self.model.graph[index].activation].is_scale_equivariant
        return np.float32(1) if is_equivariant else self.int8.get_channel_scales(index)

    def _round_tensor(self, index: int, x: Value) -> Value:
        return x if index in self.int8.unrounded else _add_qdq(x, self.int8.quant_params[index])


class PerOpQdq(FusedQdq):
    """Rounds after every operator. ONNX Runtime has integer kernels only for that pattern."""

    int8: PerOpInt8Model

    def from_bytes(self, pixels: Value) -> Value:
        return _add_dequantize(pixels, PIXEL_QUANT_PARAMS)

    def convert_conv_output(self, index: int, x: Value, activation: ActivationName, **attributes: Any) -> Value:
        if index not in self.int8.split:
            return super().convert_conv_output(index, x, activation, **attributes)
        positive, negative = (
            _add_qdq(x.apply_op("Conv", *self.add_conv_parameters(x.graph, index, slope), **attributes), params)
            for slope, params in self.int8.get_leaky_branches(index)
        )
        return self._round_tensor(index, positive + negative)

    def convert_arithmetic_output(self, index: int, x: Value, activation: ActivationName) -> Value:
        if index not in self.int8.unrounded:
            if self.int8.quant_params[index].is_redundant_activation(activation):
                activation = "linear"
            else:
                x = _add_qdq(x, self.int8.get_preactivation_params(index))
        return super().convert_arithmetic_output(index, x, activation)

    def convert_selection_output(self, index: int, x: Value) -> Value:
        return self._round_tensor(index, x)


def select_number_format(model: Model, int8: Int8Model | None) -> FloatFormat:
    if int8 is None:
        return FloatFormat(model)
    return PerOpQdq(int8) if isinstance(int8, PerOpInt8Model) else FusedQdq(int8)


def _add_activation(x: Value, name: ActivationName) -> Value:
    """Use the single operator that runtimes fuse into a convolution where there is one, else the formula."""
    activation = ACTIVATIONS[name]
    if name == "leaky":
        return x.apply_op("LeakyRelu", alpha=LEAKY_SLOPE)
    if activation.is_clamp and activation.output_range != (-inf, inf):
        is_relu = activation.output_range == (0, inf)
        return x.apply_op("Relu") if is_relu else x.apply_op("Clip", *activation.output_range)
    result: Value = activation.apply_to(x, x.graph)
    return result


def _add_qdq(x: Value, params: QuantParams) -> Value:
    return _add_dequantize(x.apply_op("QuantizeLinear", params.scale, np.uint8(params.zero_point)), params)


def _add_dequantize(x: Value, params: QuantParams) -> Value:
    return x.apply_op("DequantizeLinear", params.scale, np.uint8(params.zero_point))


def get_saturation_safe_conv(int8: Int8Model, index: int) -> QuantizedConv:
    """Return convolution `index`, quantized so that no two adjacent weights in channels-last order can saturate.

    ONNX Runtime and OpenVINO may pair weights along a whole filter, or from the start of each group. Those pairs differ
    from the ones that `Int8Model` bounds only if the number of input channels is odd.
    """
    groups, conv = int8.model.get_conv(index).groups, int8.quantize_conv(index)
    filter_count, depth = conv.weight.shape[:2]
    if depth % 2 == 0 or (depth == 1 and groups == filter_count > 1):  # depthwise kernels widen before they add
        return conv
    flat = conv.weight.transpose(0, 2, 3, 1).reshape(filter_count, -1).astype(int)
    max_pair_sums = np.abs(flat[:, :-1] + flat[:, 1:]).max(1, initial=0)
    # Rounding both weights of a pair again can add 1 to their sum.
    scale_ratio = np.where(max_pair_sums > MAX_SUM_MAGNITUDE, max_pair_sums / (MAX_SUM_MAGNITUDE - 1), 1)
    return replace(
        conv,
        weight=np.rint(conv.weight / scale_ratio[:, None, None, None]).astype(np.int8),
        weight_scale=conv.weight_scale * scale_ratio,
        bias=np.rint(conv.bias / scale_ratio).astype(np.int32),
        multiplier=(conv.multiplier * scale_ratio).astype(np.float32),
    )

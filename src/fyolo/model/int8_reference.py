"""The INT8 reference implementation, in NumPy. Every target computes the same bits, except in float32 convolutions.

Tensors are float32 arrays in quantized units, with the zero point subtracted.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fyolo.model.activations import ACTIVATIONS
from fyolo.model.int8 import IDENTITY_QUANT_PARAMS, LEVELS, Int8Model
from fyolo.model.math_ops import Array, PortableMath
from fyolo.model.model import Floats, Model, Pixels
from fyolo.model.ops import Add, Conv, ElementwiseOp

Operation = Callable[[Sequence[Array]], Array]

_MATH = PortableMath(np)


def forward(model: Model, pixels: Pixels) -> list[Floats]:
    tensors = trace_tensors(model, pixels)
    return [tensors[index] for index in model.graph.output_indices]


def trace_tensors(model: Model, pixels: Pixels) -> dict[int, Floats]:
    """Return the dequantized tensor of every node that an output depends on."""
    int8 = Int8Model(model)
    tensors = {0: build_operation(int8, 0)([pixels.astype(np.float32)])}
    for index in model.graph.live_indices[1:]:
        tensors[index] = build_operation(int8, index)([tensors[operand] for operand in model.graph[index].operands])
    return {
        index: tensor
        * (int8.quant_params[index].get_requantization_scale(IDENTITY_QUANT_PARAMS) / int8.get_channel_scales(index))
        for index, tensor in tensors.items()
    }


def build_operation(int8: Int8Model, index: int) -> Operation:
    """Return node `index` as a function of its operands. The operand of node 0 is the pixels."""
    model, node, params = int8.model, int8.model.graph[index], int8.quant_params[index]
    if node.quantization == "shared" or (index == 0 and not model.preprocessing.has_normalization):
        return lambda operands: node.run_reference(operands, model.shapes[index])
    accumulate, activation = _build_accumulation(int8, index), ACTIVATIONS[node.activation]
    apply_activation = activation.apply_quantized if int8.is_quantized(index) else activation.apply_to
    inverse_scale = int8.get_inverse_scale(index)

    def run_node(operands: Sequence[Array]) -> Array:
        result: Array = apply_activation(accumulate(operands), _MATH, inverse_scale)
        if index in int8.unrounded:
            return result
        return np.asarray(np.rint(result).clip(-params.zero_point, LEVELS - params.zero_point))

    return run_node


def _build_accumulation(int8: Int8Model, index: int) -> Operation:
    """Return the function from a node's operands to its result in output units, before activation and rounding."""
    model, params, shape = int8.model, int8.quant_params[index], int8.model.shapes[index]
    node = model.graph[index] if index else model.get_conv(0)
    if isinstance(node, Conv):
        if not int8.is_quantized(index):
            return lambda operands: node.run_reference([*operands, *int8.get_float_conv(index)], shape)
        conv = int8.quantize_conv(index)
        weight = conv.weight.astype(np.float64)  # float64 is exact for these sums, and far faster than integers
        return lambda operands: (
            node.run_reference([operands[0].astype(np.float64), weight, conv.bias], shape).astype(np.float32)
            * conv.multiplier
        )

    if not (int8.is_quantized(index) or isinstance(node, ElementwiseOp)):
        return lambda operands: node.run_reference(operands, shape)

    operand_params = [int8.quant_params[operand] for operand in node.operands]
    if isinstance(node, Add):  # adds in output units, like the convolution epilogue that it is fused into
        first_scale, second_scale = (each.get_requantization_scale(params) for each in operand_params)
        return lambda operands: operands[0] * first_scale + operands[1] * second_scale

    def run_dequantized(operands: Sequence[Array]) -> Array:
        scales = [np.float32(each.scale) for each in operand_params]
        return np.asarray(node.run_quantized(operands, scales, shape) * params.inverse_scale)

    return run_dequantized

"""Converts a model's graph to TFLite operators, which are channels last.

Except for the Edge TPU, it uses only operators that XNNPACK supports, so that the whole graph is delegated.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fyolo.interchange.common import get_effective_pad_end, get_float_conv
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite.flatbuffer import Tensor, TfliteGraph, schema
from fyolo.model.activations import ACTIVATIONS, LEAKY_SLOPE, ActivationName
from fyolo.model.graph import Op, UnsupportedError, Window, get_op_handler
from fyolo.model.int8 import QuantParams
from fyolo.model.model import Model
from fyolo.model.ops import (
    Activate,
    Add,
    BilinearUpsample,
    Concat,
    Conv,
    DepthToSpace,
    Gather,
    GlobalAveragePool,
    MaxPool,
    Mul,
    Requantize,
    Slice,
    SpaceToDepth,
    Upsample,
)
from fyolo.model.segments import find_segments

_LOGISTIC_QUANT_PARAMS = QuantParams(1 / 256, 0)  # required by the format
# XNNPACK crashes on a multiplier outside this range. Only dead filters have one, and clamping it changes no result.
_MULTIPLIER_RANGE = np.array([2.0**-31, 255.0])
_RELU6_MIDPOINT = 3.0
_SCALAR_LEVELS = 127


class TfliteConverter:
    def __init__(self, graph: TfliteGraph, model: Model, int8: PerOpInt8Model | None, edge_tpu: bool = False) -> None:
        self._graph, self._model, self._int8, self._edge_tpu = graph, model, int8, edge_tpu

    def convert_graph(self, image: Tensor) -> list[Tensor]:
        """Return the graph's outputs for `image`, which is RGB from 0 to 1."""
        model, tensors = self._model, {0: image}
        if model.preprocessing.has_normalization:
            tensors[0] = self.convert_conv(0, model.get_conv(0), [image])
        for index in model.graph.live_indices[1:]:
            node = model.graph[index]
            convert_node = get_op_handler(CONVERTERS, node, "TFLite")
            tensors[index] = convert_node(self, index, node, [tensors[operand] for operand in node.operands])
        return [tensors[index] for index in model.graph.output_indices]

    def convert_conv(self, index: int, node: Conv, operands: Sequence[Tensor]) -> Tensor:
        graph, int8, window, (x,) = self._graph, self._int8, node.window, operands
        is_depthwise = node.groups == x.shape[2] > 1
        kind, order, axis = ("DEPTHWISE_CONV_2D", (1, 2, 3, 0), 3) if is_depthwise else ("CONV_2D", (0, 2, 3, 1), 0)
        if x.quant_params and not self._get_quant_params(index):
            x = graph.add_op("DEQUANTIZE", [x], x.shape, None)
        padding = self._get_builtin_padding(index, window, x)
        if padding is None:
            pads = [(window.pad_begin, pad_end) for pad_end in get_effective_pad_end(self._model, index)]
            shape = (*(size + sum(pad) for size, pad in zip(x.shape, pads, strict=False)), x.shape[2])
            x = graph.add_op("PAD", [x, self._add_int32([(0, 0), *pads, (0, 0)])], shape, x.quant_params)
        options = _get_window_options(window, padding)
        options |= {"dilationHFactor": window.dilation, "dilationWFactor": window.dilation}
        if is_depthwise:
            options["depthMultiplier"] = node.channels // node.groups
        if int8 is None or index in int8.unrounded:
            weight, bias = get_float_conv(self._model, index)
            constants = graph.add_constant(weight.transpose(order)), graph.add_constant(bias)
            return self._add_activated_op(index, kind, [x, *constants], **options)
        conv, input_scale = int8.quantize_conv(index), int8.get_input_params(index).scale

        def add_inputs(slope: float, output_params: QuantParams) -> list[Tensor]:
            scale = (conv.weight_scale * slope).clip(*_MULTIPLIER_RANGE / (input_scale / output_params.scale))
            weight = graph.add_constant(conv.weight.transpose(order), scale, axis)
            return [x, weight, graph.add_constant(conv.bias, scale * input_scale)]

        if index in int8.split:
            shape = self._model.shapes[index]
            branches = [
                graph.add_op(kind, add_inputs(*branch), shape, branch.quant_params, **options)
                for branch in int8.get_leaky_branches(index)
            ]
            return graph.add_op("ADD", branches, shape, int8.quant_params[index])
        return self._add_activated_op(index, kind, add_inputs(1, int8.get_preactivation_params(index)), **options)

    def convert_add(self, index: int, node: Add, operands: Sequence[Tensor]) -> Tensor:
        return self._add_activated_op(index, "ADD", operands)

    def convert_mul(self, index: int, node: Mul, operands: Sequence[Tensor]) -> Tensor:
        return self._add_activated_op(index, "MUL", operands)

    def convert_activate(self, index: int, node: Activate, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        zero = np.zeros(1, np.int8 if x.quant_params else np.float32)
        return self._add_activated_op(
            index, "ADD", [x, self._graph.add_constant(zero, x.quant_params and [x.quant_params.scale])]
        )

    def convert_requantize(self, index: int, node: Op, operands: Sequence[Tensor]) -> Tensor:
        (x,), params = operands, self._get_quant_params(index)
        if params is x.quant_params is None:
            return x
        return self._graph.add_op("QUANTIZE" if params else "DEQUANTIZE", [x], x.shape, params)

    def convert_max_pool(self, index: int, node: MaxPool, operands: Sequence[Tensor]) -> Tensor:
        window, (x,) = node.window, operands
        padding = self._get_builtin_padding(index, window, x)
        if padding is None:  # PAD's zeros could be the maximum, but edge replication changes no result
            for axis, pad_end in enumerate(get_effective_pad_end(self._model, index)):
                first = [self._add_edge_slice(x, axis, 0)] * window.pad_begin if window.pad_begin else []
                last = [self._add_edge_slice(x, axis, x.shape[axis] - 1)] * pad_end if pad_end else []
                x = self._add_concat([*first, x, *last], axis)
        options = _get_window_options(window, padding) | {"filterHeight": window.size, "filterWidth": window.size}
        return self._graph.add_op("MAX_POOL_2D", [x], self._model.shapes[index], x.quant_params, **options)

    def convert_concat(self, index: int, node: Concat, operands: Sequence[Tensor]) -> Tensor:
        return self._add_concat(operands, 2)

    def convert_gather(self, index: int, node: Slice | Gather, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        segments = find_segments(node, x.shape[2:])
        parts = [self._add_slice(x, (0, 0, start), (*x.shape[:2], stop - start)) for _, start, stop in segments]
        return self._add_concat(parts, 2)

    def convert_block_move(self, index: int, node: SpaceToDepth | DepthToSpace, operands: Sequence[Tensor]) -> Tensor:
        shape, params = self._model.shapes[index], operands[0].quant_params
        return self._graph.add_op(node.op.upper(), operands, shape, params, blockSize=node.factor)

    def convert_bilinear_upsample(self, index: int, node: BilinearUpsample, operands: Sequence[Tensor]) -> Tensor:
        shape, (x,) = self._model.shapes[index], operands
        x = self._graph.add_op(
            "RESIZE_BILINEAR", [x, self._add_int32(shape[:2])], shape, x.quant_params, halfPixelCenters=True
        )
        return self.convert_requantize(index, node, [x])

    def convert_global_average_pool(self, index: int, node: GlobalAveragePool, operands: Sequence[Tensor]) -> Tensor:
        inputs, shape = [*operands, self._add_int32([1, 2])], self._model.shapes[index]
        return self._graph.add_op("MEAN", inputs, shape, self._get_quant_params(index), keepDims=True)

    def convert_upsample(self, index: int, node: Upsample, operands: Sequence[Tensor]) -> Tensor:
        graph, factor, (x,) = self._graph, node.factor, operands
        shape = x.shape[0] * factor, x.shape[1] * factor, x.shape[2]
        if self._edge_tpu:  # which would run a large RESHAPE on the CPU
            x = graph.add_op("RESIZE_NEAREST_NEIGHBOR", [x, self._add_int32(shape[:2])], shape, x.quant_params)
        else:  # XNNPACK has no nearest-neighbor resize. Repeating each pixel and then each row is equivalent.
            x = self._add_concat([self._add_concat([x] * factor, 2)] * factor, 1)
            x = graph.add_op("RESHAPE", [x, self._add_int32([1, *shape])], shape, x.quant_params, newShape=[1, *shape])
        return self._add_slice(x, (0, 0, 0), self._model.shapes[index])

    def _get_quant_params(self, index: int) -> QuantParams | None:
        """Return None if node `index` is a float tensor."""
        return self._int8.quant_params[index] if self._int8 and index not in self._int8.unrounded else None

    def _add_activated_op(self, index: int, kind: str, inputs: Sequence[Tensor], **options: Any) -> Tensor:
        """Add the operator `kind` and then the activation of node `index`."""
        name, params = self._model.graph[index].activation, self._get_quant_params(index)
        if name not in _FUSED_ACTIVATIONS and name not in _SEPARATE_ACTIVATIONS:
            raise UnsupportedError("TFLite", "activation", name)
        preactivation_params = self._int8.get_preactivation_params(index) if self._int8 and params else None
        options["fusedActivationFunction"] = _FUSED_ACTIVATIONS.get(name, schema.ActivationFunctionType.NONE)
        x = self._graph.add_op(kind, inputs, self._model.shapes[index], preactivation_params, **options)
        return x if name in _FUSED_ACTIVATIONS else _SEPARATE_ACTIVATIONS[name](self._graph, x, params)

    def _get_builtin_padding(self, index: int, window: Window, x: Tensor) -> int | None:
        """Return VALID or SAME if either positions the windows as node `index` does, else None."""
        if window.size == 1 or (window.pad_begin == 0 and not any(get_effective_pad_end(self._model, index))):
            return int(schema.Padding.VALID)
        is_same = all(
            output_size == -(-input_size // window.stride)
            and window.pad_begin == max(0, (output_size - 1) * window.stride + window.extent - input_size) // 2
            for input_size, output_size in zip(x.shape[:2], self._model.shapes[index][:2], strict=True)
        )
        return int(schema.Padding.SAME) if is_same else None

    def _add_concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self._graph.add_op("CONCATENATION", parts, shape, parts[0].quant_params, axis=axis + 1)

    def _add_edge_slice(self, x: Tensor, axis: int, position: int) -> Tensor:
        """Return the row (`axis` 0) or column (`axis` 1) of `x` at `position`."""
        start, shape = [0, 0, 0], list(x.shape)
        start[axis], shape[axis] = position, 1
        return self._add_slice(x, start, shape)

    def _add_slice(self, x: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
        if tuple(shape) == x.shape:
            return x
        inputs = [x, self._add_int32([0, *start]), self._add_int32([1, *shape])]
        return self._graph.add_op("SLICE", inputs, shape, x.quant_params)

    def _add_int32(self, values: Sequence[Any]) -> Tensor:
        return self._graph.add_constant(np.array(values, np.int32))


def _get_window_options(window: Window, padding: int | None) -> dict[str, Any]:
    padding = schema.Padding.VALID if padding is None else padding
    return {"padding": padding, "strideH": window.stride, "strideW": window.stride}


def _add_leaky(graph: TfliteGraph, x: Tensor, params: QuantParams | None) -> Tensor:
    return graph.add_op("LEAKY_RELU", [x], x.shape, params, alpha=LEAKY_SLOPE)


def _add_logistic(graph: TfliteGraph, x: Tensor, params: QuantParams | None) -> Tensor:
    x = graph.add_op("LOGISTIC", [x], x.shape, params and _LOGISTIC_QUANT_PARAMS)
    return x if params is None else graph.add_op("QUANTIZE", [x], x.shape, params)


def _add_silu(graph: TfliteGraph, x: Tensor, params: QuantParams | None) -> Tensor:
    gate = graph.add_op("LOGISTIC", [x], x.shape, params and _LOGISTIC_QUANT_PARAMS)
    return graph.add_op("MUL", [x, gate], x.shape, params)


def _add_hard_swish(graph: TfliteGraph, x: Tensor, params: QuantParams | None) -> Tensor:
    return graph.add_op("HARD_SWISH", [x], x.shape, params)


def _add_hard_sigmoid(name: ActivationName, graph: TfliteGraph, x: Tensor, params: QuantParams | None) -> Tensor:
    """TFLite has no such operator. It is `relu6(x * gain + 3) / 6`."""
    gain = _RELU6_MIDPOINT / ACTIVATIONS[name].input_range[1]
    x = _add_scalar_op(graph, "MUL", x, gain, params and QuantParams.from_range(-_RELU6_MIDPOINT, _RELU6_MIDPOINT))
    relu6_params = params and QuantParams.from_range(0, 2 * _RELU6_MIDPOINT)
    x = _add_scalar_op(
        graph, "ADD", x, _RELU6_MIDPOINT, relu6_params, fusedActivationFunction=_FUSED_ACTIVATIONS["relu6"]
    )
    return _add_scalar_op(graph, "MUL", x, 0.5 / _RELU6_MIDPOINT, params)


def _add_scalar_op(
    graph: TfliteGraph, kind: str, x: Tensor, scalar: float, params: QuantParams | None, **options: Any
) -> Tensor:
    """Add the binary operator `kind`, whose second operand is the positive constant `scalar`."""
    constant = (
        graph.add_constant(np.array([_SCALAR_LEVELS], np.int8), [scalar / _SCALAR_LEVELS])
        if x.quant_params
        else graph.add_constant(np.array([scalar], np.float32))
    )
    return graph.add_op(kind, [x, constant], x.shape, params, **options)


CONVERTERS: dict[type, Callable[[TfliteConverter, int, Any, Sequence[Tensor]], Tensor]] = {
    Conv: TfliteConverter.convert_conv,
    Add: TfliteConverter.convert_add,
    Mul: TfliteConverter.convert_mul,
    Activate: TfliteConverter.convert_activate,
    Requantize: TfliteConverter.convert_requantize,
    MaxPool: TfliteConverter.convert_max_pool,
    Concat: TfliteConverter.convert_concat,
    Slice: TfliteConverter.convert_gather,
    Gather: TfliteConverter.convert_gather,
    SpaceToDepth: TfliteConverter.convert_block_move,
    DepthToSpace: TfliteConverter.convert_block_move,
    BilinearUpsample: TfliteConverter.convert_bilinear_upsample,
    GlobalAveragePool: TfliteConverter.convert_global_average_pool,
    Upsample: TfliteConverter.convert_upsample,
}
_FUSED_ACTIVATIONS: dict[ActivationName, int] = {
    "linear": schema.ActivationFunctionType.NONE,
    "relu": schema.ActivationFunctionType.RELU,
    "relu6": schema.ActivationFunctionType.RELU6,
}
_SEPARATE_ACTIVATIONS: dict[ActivationName, Callable[[TfliteGraph, Tensor, QuantParams | None], Tensor]] = {
    "leaky": _add_leaky,
    "logistic": _add_logistic,
    "silu": _add_silu,
    "hardswish": _add_hard_swish,
    "hardsigmoid": partial(_add_hard_sigmoid, "hardsigmoid"),
    "hardsigmoid_paddle": partial(_add_hard_sigmoid, "hardsigmoid_paddle"),
}

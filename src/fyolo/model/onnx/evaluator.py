"""Evaluates ONNX nodes in NumPy, to fold constants and to verify an import.

This is the `onnx` package's reference implementation, except for the ops in `_FUNCTIONS`, where that one loops over
pixels in Python, or lacks the semantics of older opsets.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from onnx.reference import ReferenceEvaluator

from fyolo.model.math_ops import Array
from fyolo.model.onnx.protobuf import OnnxNode, UnsupportedModelError

Dims = tuple[int, ...]

#: Ops whose output elements are elements of their first input or, for Concat, of any input.
MOVEMENT_OPS = {
    "Concat", "DepthToSpace", "Flatten", "Gather", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose",
    "Unsqueeze",
}  # fmt: skip
ELEMENTWISE_OPS = {
    "Abs", "Add", "Clip", "Div", "Exp", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul",
    "Neg", "Pow", "PRelu", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Swish", "Tanh",
}  # fmt: skip
#: The ops whose running time `SourceGraph.count_operations` bounds. No other op is ever evaluated.
EVALUATED_OPS = MOVEMENT_OPS | ELEMENTWISE_OPS | {
    "And", "AveragePool", "BatchNormalization", "Cast", "CastLike", "Ceil", "ConstantOfShape", "Conv", "ConvTranspose",
    "CumSum", "DequantizeLinear", "Equal", "Expand", "Floor", "GlobalAveragePool", "Greater", "Less", "MatMul",
    "MaxPool", "Mod", "Not", "Or", "Pad", "QuantizeLinear", "Range", "ReduceMax", "ReduceMean", "ReduceMin",
    "ReduceProd", "ReduceSum", "Resize", "ScatterND", "Softmax", "Tile", "Upsample", "Where",
}  # fmt: skip


def evaluate_node(node: OnnxNode, inputs: Sequence[Array | None], output_dims: Dims, opset: int) -> list[Array]:
    """Return the outputs of `node`. `output_dims` is the shape of the first; an omitted input is None."""
    with np.errstate(all="ignore"):
        if node.op == "Softmax":
            return [_run_softmax(node, np.asarray(inputs[0]), opset)]
        if node.op in _FUNCTIONS:
            return [_FUNCTIONS[node.op](node, output_dims, *inputs)]
        feeds = {name: value for name, value in zip(node.proto.input, inputs, strict=True) if name}
        graph = helper.make_graph([node.proto], "node", [], [])  # for a bare node, the evaluator ignores `opsets`
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(list(node.outputs), feeds)))


def get_pads(node: OnnxNode, size: Sequence[int], input_dims: Dims, output_dims: Dims) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis of a convolution or pool with a window of `size`."""
    attributes, pads = node.attributes, []
    for axis in range(2):
        extent = (size[axis] - 1) * attributes.get("dilations", (1, 1))[axis] + 1
        stride = attributes.get("strides", (1, 1))[axis]
        total = max((output_dims[axis + 2] - 1) * stride + extent - input_dims[axis + 2], 0)
        begin, end = attributes.get("pads", (0, 0, 0, 0))[axis::2]
        if attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
            begin = (total + (attributes["auto_pad"] == "SAME_LOWER")) // 2
        pads.append((begin, max(end, total - begin)))  # `ceil_mode` adds padding at the end
    return pads


def _extract_taps(node: OnnxNode, x: Array, size: Sequence[int], output_dims: Dims, fill: float) -> list[Array]:
    """Return the input that each element of the window reads, in row-major order."""
    pads = get_pads(node, size, x.shape, output_dims)
    padded = np.pad(x, ((0, 0), (0, 0), *pads), constant_values=fill) if np.any(pads) else x
    strides, dilations = (node.attributes.get(name, (1, 1)) for name in ("strides", "dilations"))
    height, width = ((count - 1) * stride + 1 for count, stride in zip(output_dims[2:], strides, strict=True))
    windows = sliding_window_view(padded, (height, width), axis=(2, 3))[..., :: strides[0], :: strides[1]]
    return [windows[:, :, y * dilations[0], x * dilations[1]] for y, x in product(*map(range, size))]


def _run_conv(node: OnnxNode, output_dims: Dims, x: Array, weight: Array, bias: Array | None = None) -> Array:
    group_count, taps = node.attributes.get("group", 1), _extract_taps(node, x, weight.shape[2:], output_dims, 0)
    columns = np.stack(taps, 2) if len(taps) > 1 else taps[0]
    columns = columns.reshape(len(x), group_count, weight[0].size, -1)
    result: Array = (weight.reshape(group_count, -1, weight[0].size) @ columns).reshape(output_dims)
    if bias is not None:
        result += bias[:, None, None]
    return result


def _run_conv_transpose(node: OnnxNode, output_dims: Dims, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Only for windows that tile the output, which is all that the importer accepts."""
    result = np.einsum("nihw,ioyx->nohywx", x, weight, optimize=True).reshape(output_dims)
    return np.asarray(result if bias is None else result + bias[:, None, None])


def _run_max_pool(node: OnnxNode, output_dims: Dims, x: Array) -> Array:
    return reduce(np.maximum, _extract_taps(node, x, node.attributes["kernel_shape"], output_dims, -np.inf))


def _run_average_pool(node: OnnxNode, output_dims: Dims, x: Array) -> Array:
    size, padding_weight = node.attributes["kernel_shape"], node.attributes.get("count_include_pad", 0)
    counts = sum(_extract_taps(node, np.ones_like(x[:1, :1]), size, output_dims, padding_weight))
    return np.asarray(sum(_extract_taps(node, x, size, output_dims, 0)) / counts)


def _run_batch_norm(node: OnnxNode, output_dims: Dims, x: Array, *parameters: Array) -> Array:
    scale, bias, mean, variance = (values.reshape(-1, *[1] * (x.ndim - 2)) for values in parameters)
    return np.asarray((x - mean) / np.sqrt(variance + node.attributes.get("epsilon", 1e-5)) * scale + bias)


def _run_resize(node: OnnxNode, output_dims: Dims, x: Array, *parameters: Array | None) -> Array:
    is_legacy = node.op == "Upsample" or len(node.inputs) == 2  # before opset 11
    transform = "asymmetric" if is_legacy else node.attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = "floor" if is_legacy else node.attributes.get("nearest_mode", "round_prefer_floor")
    mode = node.attributes.get("mode", "nearest")
    if mode == "cubic" or transform not in ("asymmetric", "half_pixel", "pytorch_half_pixel"):
        raise UnsupportedModelError(node, f"mode={mode!r} with the transformation {transform!r} is not supported")
    for axis in (2, 3):
        offset = 0 if transform == "asymmetric" else 0.5
        coordinates = (np.arange(output_dims[axis]) + offset) * x.shape[axis] / output_dims[axis] - offset
        if mode == "nearest":
            shift = {"floor": 0, "ceil": 1 - 1e-6, "round_prefer_ceil": 0.5}.get(rounding, 0.5 - 1e-6)
            x = x.take(np.floor(coordinates + shift).astype(int), axis, mode="clip")
        else:
            lower, upper = (x.take(np.floor(coordinates).astype(int) + step, axis, mode="clip") for step in (0, 1))
            x = lower + (upper - lower) * (coordinates % 1).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    return x


def _run_dequantize(
    node: OnnxNode, output_dims: Dims, x: Array, scale: Array, zero_point: Array | None = None
) -> Array:
    shape = (-1, *[1] * (x.ndim - 1 - node.attributes.get("axis", 1) % x.ndim)) if scale.size > 1 else ()
    offset = 0 if zero_point is None else zero_point.reshape(shape)
    return np.asarray((x.astype(np.float32) - offset) * scale.reshape(shape))


def _run_softmax(node: OnnxNode, x: Array, opset: int) -> Array:
    axis = node.attributes.get("axis", -1 if opset >= 13 else 1) % x.ndim
    logits = x if opset >= 13 else x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    weights = np.exp(logits - logits.max(axis, keepdims=True))
    return np.asarray(weights / weights.sum(axis, keepdims=True)).reshape(x.shape)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), lambda node, dims, x, *_: x.reshape(dims)),
    "AveragePool": _run_average_pool,
    "BatchNormalization": _run_batch_norm,
    "Conv": _run_conv,
    "ConvTranspose": _run_conv_transpose,
    "DequantizeLinear": _run_dequantize,
    "MaxPool": _run_max_pool,
    "Resize": _run_resize,
    "Sigmoid": lambda node, output_dims, x: np.asarray(1 / (1 + np.exp(-x))),
    "Upsample": _run_resize,
}

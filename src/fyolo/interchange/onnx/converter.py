"""Converts a model's graph to ONNX operators, which are channels first."""

from collections.abc import Callable, Sequence
from typing import Any

from fyolo.interchange.common import get_effective_pad_end
from fyolo.interchange.onnx.graph_builder import Value
from fyolo.interchange.onnx.qdq import FloatFormat
from fyolo.model.graph import Shape, Window, get_op_handler
from fyolo.model.ops import (
    Attention,
    BilinearUpsample,
    Concat,
    Conv,
    DepthToSpace,
    ElementwiseOp,
    Gather,
    GlobalAveragePool,
    MaxPool,
    Reorg,
    Slice,
    SpaceToDepth,
    Upsample,
)


def add_network(number_format: FloatFormat, image: Value) -> list[Value]:
    """Return the graph's outputs, each (1, c, h, w), for the (1, channels, H, W) `image` from `number_format`."""
    model = number_format.model
    values = {0: image}
    if model.preprocessing.has_normalization:
        values[0] = _convert_conv(number_format, 0, model.get_conv(0), [image])
    for index in model.graph.live_indices[1:]:
        node = model.graph[index]
        convert_node = get_op_handler(CONVERTERS, node, "ONNX")
        result = convert_node(number_format, index, node, [values[operand] for operand in node.operands])
        values[index] = (
            number_format.convert_selection_output(index, result) if node.quantization == "shared" else result
        )
    return [values[index] for index in model.graph.output_indices]


def _convert_conv(number_format: FloatFormat, index: int, node: Conv, operands: Sequence[Value]) -> Value:
    attributes = _get_window_attributes(node.window, [node.window.pad_end] * 2)
    if node.window.dilation > 1:
        attributes["dilations"] = [node.window.dilation] * 2
    return number_format.convert_conv_output(index, operands[0], node.activation, group=node.groups, **attributes)


def _convert_elementwise(
    number_format: FloatFormat, index: int, node: ElementwiseOp, operands: Sequence[Value]
) -> Value:
    result = node.apply_formula(operands, operands[0].graph)
    return number_format.convert_arithmetic_output(index, result, node.activation)


def _convert_max_pool(number_format: FloatFormat, index: int, node: MaxPool, operands: Sequence[Value]) -> Value:
    pad_end = get_effective_pad_end(number_format.model, index)  # runtimes have faster code for unpadded inputs
    return operands[0].apply_op("MaxPool", **_get_window_attributes(node.window, pad_end))


def _convert_concat(number_format: FloatFormat, index: int, node: Concat, operands: Sequence[Value]) -> Value:
    return operands[0].apply_op("Concat", *operands[1:], axis=1)


def _convert_slice(number_format: FloatFormat, index: int, node: Slice, operands: Sequence[Value]) -> Value:
    return operands[0].slice_axis(1, node.start, node.stop)


def _convert_upsample(number_format: FloatFormat, index: int, node: Upsample, operands: Sequence[Value]) -> Value:
    scales, shapes = [1.0, 1.0, node.factor, node.factor], number_format.model.shapes
    x = operands[0].apply_op(
        "Resize", None, scales, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    input_shape, output_size = shapes[node.inputs[0]], shapes[index][:2]
    if output_size == (input_shape.height * node.factor, input_shape.width * node.factor):
        return x
    return x.apply_op("Slice", [0, 0], output_size, [2, 3])


def _convert_reorg(number_format: FloatFormat, index: int, node: Reorg, operands: Sequence[Value]) -> Value:
    shapes = number_format.model.shapes
    buffer = operands[0].apply_op("Reshape", node.get_buffer_shape(*shapes[node.inputs[0]][:2]))
    return _reshape_to_tensor(buffer.apply_op("Transpose", perm=node.AXES), shapes[index])


def _convert_bilinear_upsample(
    number_format: FloatFormat, index: int, node: BilinearUpsample, operands: Sequence[Value]
) -> Value:
    result = operands[0].apply_op("Resize", None, [1.0, 1.0, node.factor, node.factor], mode="linear")
    return number_format.convert_arithmetic_output(index, result, node.activation)


def _convert_global_average_pool(
    number_format: FloatFormat, index: int, node: GlobalAveragePool, operands: Sequence[Value]
) -> Value:
    return number_format.convert_arithmetic_output(index, operands[0].apply_op("GlobalAveragePool"), node.activation)


def _convert_attention(number_format: FloatFormat, index: int, node: Attention, operands: Sequence[Value]) -> Value:
    shape = number_format.model.shapes[index]
    split_shape = node.head_count, -1, node.area_count, shape.height * shape.width // node.area_count
    queries, keys, values = (  # the keys are (heads, areas, channels, pixels), and the others have pixels first
        x.apply_op("Reshape", split_shape).apply_op("Transpose", perm=axes)
        for x, axes in zip(operands, [(0, 2, 3, 1), (0, 2, 1, 3), (0, 2, 3, 1)], strict=True)
    )
    weights = (queries.apply_op("MatMul", keys) * node.scale).apply_op("Softmax", axis=3)
    result = _reshape_to_tensor(weights.apply_op("MatMul", values).apply_op("Transpose", perm=(0, 3, 1, 2)), shape)
    return number_format.convert_arithmetic_output(index, result, node.activation)


def _reshape_to_tensor(x: Value, shape: Shape) -> Value:
    return x.apply_op("Reshape", [1, shape.channels, shape.height, shape.width])


def _get_window_attributes(window: Window, pad_end: list[int]) -> dict[str, Any]:
    return {"kernel_shape": [window.size] * 2, "strides": [window.stride] * 2, "pads": [window.pad_begin] * 2 + pad_end}


CONVERTERS: dict[type, Callable[[FloatFormat, int, Any, Sequence[Value]], Value]] = {
    Conv: _convert_conv,
    ElementwiseOp: _convert_elementwise,
    MaxPool: _convert_max_pool,
    Concat: _convert_concat,
    Slice: _convert_slice,
    Gather: lambda number_format, index, node, operands: operands[0].apply_op("Gather", node.indices, axis=1),
    SpaceToDepth: lambda number_format, index, node, operands: operands[0].apply_op(
        "SpaceToDepth", blocksize=node.factor
    ),
    DepthToSpace: lambda number_format, index, node, operands: operands[0].apply_op(
        "DepthToSpace", blocksize=node.factor
    ),
    Reorg: _convert_reorg,
    Upsample: _convert_upsample,
    BilinearUpsample: _convert_bilinear_upsample,
    GlobalAveragePool: _convert_global_average_pool,
    Attention: _convert_attention,
}

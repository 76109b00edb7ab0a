"""ONNX values that trace the arithmetic applied to them, so that a Python formula becomes a graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fyolo.errors import require_extra

with require_extra("export"):
    import onnx as onnx
    from onnx import helper, numpy_helper

# The oldest opset with per-channel quantization. More runtimes support an older opset.
OPSET = 13
FLOAT, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8


@dataclass(frozen=True)
class Value:
    graph: OnnxGraph
    name: str

    __array_ufunc__ = None  # makes `array + value` call `__radd__`

    def apply_op(self, kind: str, *others: Operand, **attributes: Any) -> Value:
        """Add the operator `kind`, with this value as its first input, and return its result."""
        return self.graph.add_op(kind, self, *others, **attributes)

    def slice_axis(self, axis: int, start: int, stop: int) -> Value:
        return self.apply_op("Slice", [start], [stop], [axis])

    def __add__(self, other: Operand) -> Value:
        return self.apply_op("Add", _to_float_operand(other))

    def __sub__(self, other: Operand) -> Value:
        return self.apply_op("Sub", _to_float_operand(other))

    def __mul__(self, other: Operand) -> Value:
        return self.apply_op("Mul", _to_float_operand(other))

    def __truediv__(self, other: Operand) -> Value:
        return self.apply_op("Div", _to_float_operand(other))

    def __rsub__(self, other: Operand) -> Value:
        return self.graph.add_op("Sub", _to_float_operand(other), self)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.graph.add_op("Div", _to_float_operand(other), self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | ArrayLike | None  # None omits an optional input


class OnnxGraph:
    """A graph under construction. It is also the `Math` of its values."""

    def __init__(self, prefix: str = "") -> None:
        self.proto, self._prefix = onnx.GraphProto(name="fyolo"), prefix  # of generated names

    def add_input(self, name: str, element: int, shape: tuple[int, ...]) -> Value:
        self.proto.input.append(helper.make_tensor_value_info(name, element, shape))
        return Value(self, name)

    def add_output(self, value: Value, shape: tuple[int, ...]) -> None:
        name = f"output{len(self.proto.output)}"
        self.rename_value(value, name)
        self.proto.output.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def rename_value(self, value: Value, name: str) -> None:
        self.proto.node.append(helper.make_node("Identity", [value.name], [name], name))

    def add_op(self, kind: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.add_multi_output_op(kind, 1, *inputs, **attributes)[0]

    def add_multi_output_op(self, kind: str, output_count: int, *inputs: Operand, **attributes: Any) -> list[Value]:
        """Add the operator `kind`, and return its `output_count` results."""
        name = f"{self._prefix}{kind}_{len(self.proto.node)}"
        outputs = [f"{name}_{index}" for index in range(output_count)]
        self.proto.node.append(
            helper.make_node(kind, list(map(self._get_operand_name, inputs)), outputs, name, **attributes)
        )
        return [Value(self, output) for output in outputs]

    def exp(self, x: Value) -> Value:
        return x.apply_op("Exp")

    def sigmoid(self, x: Value) -> Value:
        return x.apply_op("Sigmoid")

    def sqrt(self, x: Value) -> Value:
        return x.apply_op("Sqrt")

    def maximum(self, x: Value, y: Operand) -> Value:
        return x.apply_op("Max", _to_float_operand(y))

    def minimum(self, x: Value, y: Operand) -> Value:
        return x.apply_op("Min", _to_float_operand(y))

    def to_bytes(self, metadata: Mapping[str, str]) -> bytes:
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model_gen_version(self.proto, opset_imports=opsets, producer_name="fyolo")
        helper.set_model_props(model, dict(metadata))
        return bytes(model.SerializeToString())

    def _get_operand_name(self, operand: Operand) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Value):
            return operand.name
        array = np.asarray(operand)
        name = f"{self._prefix}constant_{len(self.proto.initializer)}"
        typed = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.proto.initializer.append(numpy_helper.from_array(typed, name))
        return name


def _to_float_operand(operand: Operand) -> Operand:
    return operand if isinstance(operand, Value) else np.asarray(operand, np.float32)

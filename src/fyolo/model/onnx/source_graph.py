"""An ONNX graph at a fixed input size: the shape of every tensor, and the value of every constant one."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fyolo.errors import ModelError
from fyolo.model.graph import MAX_ELEMENTS, MAX_SIDE, MAX_WINDOW, Size
from fyolo.model.math_ops import Array
from fyolo.model.onnx.evaluator import EVALUATED_OPS, Dims, evaluate_node
from fyolo.model.onnx.protobuf import FLOAT_TYPES, OnnxFile, OnnxNode, UnsupportedModelError

MAX_BATCH_SIZE = 64
MAX_FOLDED_OPERATIONS = 1 << 26  # besides 4 for each of the file's constant values
MAX_OPERATIONS = 1 << 34  # twice what YOLO11x needs at 1280x1280
_MACS_PER_OPERATION = 128  # a matrix product is about this much faster than an elementwise op
_MAX_SHAPE_OPERAND_ELEMENTS = 1024
_QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


class SourceGraph:
    """`nodes` are those that depend on the image's values and that an output depends on, without identities.

    Floating-point tensors count as float32. A tensor is absent from `dims` if its shape depends on the image's values,
    as after NMS, or on a node whose shape cannot be inferred.
    """

    def __init__(self, file: OnnxFile, default_imgsz: Size) -> None:
        """`default_imgsz` is the input size if the file's is dynamic."""
        self.opset, self.constants = file.opset, dict(file.constants)
        self.dims: dict[str, Dims] = {name: value.shape for name, value in self.constants.items()}
        self._element_types: dict[str, int] = {}
        self._errors: dict[str, UnsupportedModelError] = {}  # why a tensor is absent from `dims`
        self._aliases: dict[str, str] = {}
        self._folding_budget = MAX_FOLDED_OPERATIONS + 4 * file.constant_element_count
        self.image, self.has_dynamic_size = self._add_inputs(file.inputs, default_imgsz)
        self.producers: dict[str, OnnxNode] = {}
        self.quantizer: OnnxNode | None = None  # the first node that quantizes an activation
        for node in file.nodes:
            self._add_node(replace(node, inputs=tuple(self._aliases.get(name, name) for name in node.inputs)))
        self.outputs = [self._aliases.get(name, name) for name in file.outputs]
        if undefined := [name for name in self.outputs if name not in self.dims and name not in self._errors]:
            raise ModelError(f"no node computes its output {undefined[0][:100]!r}")
        self.nodes = self.find_ancestors(self.outputs)
        self.consumers: dict[str, list[OnnxNode]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(self.get_operands(node)):
                self.consumers[name].append(node)

    @property
    def imgsz(self) -> Size:
        _, _, height, width = self.dims[self.image]
        return height, width

    def get_operands(self, node: OnnxNode) -> list[str]:
        """Return the inputs of `node` that are not constants."""
        return [name for name in node.inputs if name and name not in self.constants]

    def require_dims(self, name: str) -> Dims:
        if name not in self.dims:
            raise self._errors[name]
        return self.dims[name]

    def find_ancestors(self, names: Iterable[str], boundary: Collection[str] = ()) -> list[OnnxNode]:
        """Return, in order, the nodes that compute the tensors `names` from the image or the tensors in `boundary`."""
        nodes, pending = set(), list(names)
        while pending:
            name = pending.pop()
            if name not in boundary and (node := self.producers.get(name)) and node not in nodes:
                nodes.add(node)
                pending += node.inputs
        return sorted(nodes, key=lambda node: node.index)

    def count_operations(self, node: OnnxNode) -> int:
        """Return a bound on the time and memory that evaluating `node` takes, in elementwise operations."""
        input_dims = [self.dims[name] for name in node.inputs if name]
        output_count = sum(math.prod(self.dims[name]) for name in node.outputs if name)
        count = max(output_count, sum(map(math.prod, input_dims)))
        if node.op in ("Conv", "ConvTranspose"):
            unfolded_count = output_count // max(input_dims[1][0], 1) * math.prod(input_dims[1][1:])
            return count + unfolded_count // 8 + output_count * math.prod(input_dims[1][1:]) // _MACS_PER_OPERATION
        if node.op == "MatMul":
            return count + output_count * input_dims[0][-1] // (_MACS_PER_OPERATION if self.get_operands(node) else 1)
        return count * math.prod(node.attributes.get("kernel_shape", ()))

    def check_cost(self, nodes: Iterable[OnnxNode], max_operations: int = MAX_OPERATIONS) -> None:
        total = 0
        for node in nodes:
            if (total := total + self.count_operations(node)) > max_operations:
                raise ModelError(f"at {node}, the graph exceeds the limit of {max_operations:,} operations")

    def run_node(self, node: OnnxNode, values: Mapping[str, Array]) -> dict[str, Array]:
        """Return the outputs of `node`, given the `values` of its operands."""
        inputs = [
            (self.constants[name] if name in self.constants else values[name]) if name else None for name in node.inputs
        ]
        outputs = evaluate_node(node, inputs, self.dims[node.outputs[0]], self.opset)
        return dict(zip(node.outputs, outputs, strict=True))

    def compute_tensors(self, image: Array, names: Sequence[str]) -> dict[str, Array]:
        """Return the tensors `names` for the input `image`. Each other tensor is freed after its last use."""
        nodes, values = self.find_ancestors(names), {self.image: image}
        last_uses = {name: node for node in nodes for name in node.inputs if name not in names}
        for node in nodes:
            values |= self.run_node(node, values)
            for name in node.inputs:
                if last_uses.get(name) is node:
                    values.pop(name, None)
        return values

    def _add_inputs(self, inputs: Sequence[onnx.ValueInfoProto], default_imgsz: Size) -> tuple[str, bool]:
        """Return the name of the image, and whether its size is dynamic."""
        sizes = {value.name: [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim] for value in inputs}
        images = [value for value in inputs if len(sizes[value.name]) == 4]
        if len(images) != 1 or sizes[images[0].name][1] not in (0, 1, 3):
            shapes = str(list(sizes.values()))[:200]
            raise ModelError(f"its inputs are {shapes}; expected one image, as [batch, 1 or 3, height, width]")
        image = images[0].name
        dims = tuple(size or default for size, default in zip(sizes[image], (1, 3, *default_imgsz), strict=True))
        if dims[0] > MAX_BATCH_SIZE or max(dims[2:]) > MAX_SIDE:
            raise ModelError(f"its input {dims} exceeds the limits of {MAX_BATCH_SIZE} images and {MAX_SIDE} pixels")
        self._set_type(image, images[0].type.tensor_type.elem_type, dims)
        for value in inputs:
            if value.name != image:  # Paddle's `scale_factor`, by which the graph divides its boxes
                dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                shape = [min(size, MAX_BATCH_SIZE) or dims[0] for size in sizes[value.name][:2]]
                self._add_constant(value.name, np.ones(shape, dtype))
        return image, not all(sizes[image][2:])

    def _add_node(self, node: OnnxNode) -> None:
        defined = self.dims.keys(), self._errors.keys(), self._aliases.keys()
        if not node.outputs or not node.outputs[0] or any(name in names for name in node.outputs for names in defined):
            raise ModelError(f"{node} has no output, or redefines a tensor")
        if undefined := [name for name in node.inputs if name and not any(name in names for names in defined)]:
            raise ModelError(f"{node} reads the tensor {undefined[0][:100]!r}, which no earlier node computes")
        if node.op in _QUANTIZATION_OPS and self.get_operands(node):
            self.quantizer = self.quantizer or node
        if node.op == "Constant":
            ((kind, value),) = node.attributes.items()
            self._add_constant(node.outputs[0], np.asarray(value, np.int64 if "int" in kind else None))
        elif self._is_identity(node):
            self._aliases[node.outputs[0]] = node.inputs[0]
        elif node.op in ("Shape", "Size") and node.inputs[0] in self.dims:
            dims = self.dims[node.inputs[0]][node.attributes.get("start") : node.attributes.get("end")]
            self._add_constant(node.outputs[0], np.array(dims if node.op == "Shape" else math.prod(dims), np.int64))
        elif node.op == "NonZero" and node.inputs[0] in self.constants:  # `arange` in old exports
            self._charge_folding(node, math.prod(self.dims[node.inputs[0]]) * len(self.dims[node.inputs[0]]))
            self._add_constant(node.outputs[0], np.array(self.constants[node.inputs[0]].nonzero(), np.int64))
        elif self._infer_outputs(node) and node.op in EVALUATED_OPS and not self.get_operands(node):
            self._charge_folding(node, self.count_operations(node))
            for name, value in self.run_node(node, {}).items():
                self._add_constant(name, value)
        else:
            self.producers |= {name: node for name in node.outputs if name}

    def _is_identity(self, node: OnnxNode) -> bool:
        if node.op == "Cast" and node.inputs[0] in self.dims:
            return node.attributes["to"] in FLOAT_TYPES and self._get_element_type(node.inputs[0]) == TensorProto.FLOAT
        if node.op in ("QuantizeLinear", "DequantizeLinear"):  # so that a quantized file's head can be recognized
            return bool(self.get_operands(node))
        return node.op == "Identity" or (node.op == "Dropout" and len(node.outputs) == 1)

    def _charge_folding(self, node: OnnxNode, operation_count: int) -> None:
        self._folding_budget -= operation_count
        if self._folding_budget < 0:
            raise ModelError(f"at {node}, constant folding exceeds the limit of {MAX_FOLDED_OPERATIONS:,} operations")

    def _infer_outputs(self, node: OnnxNode) -> bool:
        """Record the types of the outputs of `node`, or why they are unknown. Return whether they are known."""
        try:
            types = self._infer_types(node)
        except UnsupportedModelError as error:
            self._errors |= dict.fromkeys(node.outputs, error)
            return False
        for name, (element_type, dims) in types.items():
            if math.prod(max(size, 1) for size in dims) > MAX_ELEMENTS:
                raise ModelError(f"the output {dims} of {node} exceeds the limit of {MAX_ELEMENTS:,} elements")
            self._set_type(name, element_type, dims)
        return True

    def _infer_types(self, node: OnnxNode) -> dict[str, tuple[int, Dims]]:
        types, values = {}, {}
        for original_name, name in zip(node.proto.input, node.inputs, strict=False):
            if name:
                dims = self.require_dims(name)
                types[original_name] = helper.make_tensor_type_proto(self._get_element_type(name), dims)
                if name in self.constants and self.constants[name].size <= _MAX_SHAPE_OPERAND_ELEMENTS:
                    values[original_name] = numpy_helper.from_array(self.constants[name])
        if not onnx.defs.has(node.op, self.opset) or node.op in ("If", "Loop", "Scan"):
            raise UnsupportedModelError(node, "this op is not supported")
        steps = [*node.attributes.get("strides", ()), *node.attributes.get("dilations", ())]
        if not all(1 <= step <= MAX_SIDE for step in steps) or max(node.attributes.get("pads", [0])) > MAX_WINDOW:
            raise UnsupportedModelError(node, "its strides, dilations or pads are out of range")
        try:
            schema, opsets = onnx.defs.get_schema(node.op, self.opset), [helper.make_opsetid("", self.opset)]
            inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, values, opset_imports=opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            height, width = self.imgsz
            raise UnsupportedModelError(node, f"invalid for a {height}x{width} image ({str(error)[:200]})") from None
        results = {}
        for name in filter(None, node.outputs):
            tensor = inferred.get(name, onnx.TypeProto()).tensor_type
            dims = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
            if not tensor.HasField("shape") or min(dims, default=0) < 0:
                raise UnsupportedModelError(node, "its output has no fixed shape")
            results[name] = tensor.elem_type, dims
        return results

    def _add_constant(self, name: str, value: Array) -> None:
        is_float = helper.np_dtype_to_tensor_dtype(value.dtype) in FLOAT_TYPES
        self.constants[name], self.dims[name] = value.astype(np.float32, copy=False) if is_float else value, value.shape

    def _set_type(self, name: str, element_type: int, dims: Dims) -> None:
        self._element_types[name] = TensorProto.FLOAT if element_type in FLOAT_TYPES else element_type
        self.dims[name] = dims

    def _get_element_type(self, name: str) -> int:
        if name in self.constants:
            return helper.np_dtype_to_tensor_dtype(self.constants[name].dtype)
        return self._element_types[name]

"""Parses an ONNX file into nodes and constants. The file is untrusted, so every size and path is checked."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper

from fyolo.errors import ModelError
from fyolo.model.math_ops import Array
from fyolo.model.model import MAX_PARAMETERS

MAX_NODES = 20_000
MAX_NAME_CHARACTERS = 120  # in an error message
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_NUMERIC_TYPES = (*FLOAT_TYPES, *range(TensorProto.UINT8, TensorProto.INT64 + 1), TensorProto.BOOL)


@dataclass(frozen=True, eq=False)
class OnnxNode:
    index: int
    op: str  # with its domain, unless that is the standard one
    inputs: tuple[str, ...]  # "" for an omitted one. The tensors that its subgraphs read follow its own.
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    proto: onnx.NodeProto

    def __str__(self) -> str:
        name = f" {self.proto.name[-MAX_NAME_CHARACTERS:]!r}" if self.proto.name else ""
        return f"node {self.index}{name} ({repr(self.op[:MAX_NAME_CHARACTERS])[1:-1]})"


class UnsupportedModelError(ModelError):
    """The file is valid ONNX, but the importer cannot convert it."""

    def __init__(self, node: OnnxNode | None, reason: str) -> None:
        super().__init__(f"{node}: {reason}" if node else reason)


class OnnxFile:
    """Floating-point constants are converted to float32."""

    def __init__(self, content: bytes, path: Path) -> None:
        try:
            self.proto = onnx.load_model_from_string(content)
        except DecodeError:
            raise ModelError("not an ONNX file, or truncated or corrupt") from None
        graph, self._path, self.constant_element_count = self.proto.graph, path, 0
        if not graph.node or not graph.output:
            raise ModelError("not an ONNX file, or its graph is empty")
        if len(graph.node) > MAX_NODES:
            raise ModelError(f"it has {len(graph.node):,} nodes; the limit is {MAX_NODES:,}")
        self.opset = max((entry.version for entry in self.proto.opset_import if _is_standard(entry.domain)), default=0)
        self.metadata = {entry.key: entry.value for entry in self.proto.metadata_props}
        self.constants = {tensor.name: self._read_tensor(tensor) for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.constants]
        self.outputs = [value.name for value in graph.output]
        self.nodes = [self._read_node(index, node) for index, node in enumerate(graph.node)]

    def _read_node(self, index: int, proto: onnx.NodeProto) -> OnnxNode:
        attributes = {}
        for attribute in proto.attribute:
            value = helper.get_attribute_value(attribute)
            if isinstance(value, TensorProto):
                value = self._read_tensor(value)
            attributes[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        op = proto.op_type if _is_standard(proto.domain) else f"{proto.domain}.{proto.op_type}"
        return OnnxNode(index, op, (*proto.input, *_iter_outer_names(proto)), tuple(proto.output), attributes, proto)

    def _read_tensor(self, tensor: TensorProto) -> Array:
        """Return the value of `tensor`, and move its external data into it."""
        name, element_count = tensor.name[:MAX_NAME_CHARACTERS], math.prod(tensor.dims[:32])
        self.constant_element_count += element_count
        if min(tensor.dims, default=0) < 0 or self.constant_element_count > MAX_PARAMETERS:
            raise ModelError(f"with tensor {name!r}, its constants exceed the limit of {MAX_PARAMETERS:,} values")
        if tensor.data_type not in _NUMERIC_TYPES:
            raise ModelError(f"tensor {name!r} has the unsupported data type {tensor.data_type}")
        if tensor.data_location == TensorProto.EXTERNAL:
            byte_count = element_count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            tensor.raw_data = self._read_external_data({e.key: e.value for e in tensor.external_data}, byte_count)
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
        array = numpy_helper.to_array(tensor)
        return array.astype(np.float32, copy=False) if tensor.data_type in FLOAT_TYPES else array

    def _read_external_data(self, entries: Mapping[str, str], byte_count: int) -> bytes:
        location = entries.get("location", "")
        path = (self._path.parent / location).resolve()
        # The second directory is for a cache such as Hugging Face's, in which both files are links to one directory.
        if not any(path.is_relative_to(root) for root in (self._path.parent.resolve(), self._path.resolve().parent)):
            raise ModelError(f"its external data {location[:MAX_NAME_CHARACTERS]!r} is outside its directory")
        if not path.is_file():
            raise ModelError(f"its external data file {location[:MAX_NAME_CHARACTERS]!r} is missing")
        offset = int(entries.get("offset", 0))
        if not 0 <= offset <= path.stat().st_size - byte_count:
            raise ModelError(f"its external data file {location!r} is truncated")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(byte_count)


def _is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def _iter_outer_names(proto: onnx.NodeProto) -> Iterator[str]:
    """Yield the tensors of the enclosing graph that the subgraphs of `proto` read."""
    for graph in (attribute.g for attribute in proto.attribute if attribute.HasField("g")):
        local_names = {"", *(v.name for v in graph.input), *(tensor.name for tensor in graph.initializer)}
        for node in graph.node:
            yield from (name for name in (*node.input, *_iter_outer_names(node)) if name not in local_names)
            local_names.update(node.output)

"""Builds a TFLite file with the classes that LiteRT generates from the format's schema."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fyolo.errors import require_extra
from fyolo.interchange.common import hide_openvino_telemetry
from fyolo.model.int8 import QuantParams

hide_openvino_telemetry()  # on Windows, LiteRT imports OpenVINO
with require_extra("export"):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

__all__ = ["EDGE_TPU_OPERATOR", "Tensor", "TfliteGraph", "get_operator_name", "pack_model", "schema"]

SCHEMA_VERSION = 3
EDGE_TPU_OPERATOR = "edgetpu-custom-op"  # replaces the operators that Coral's compiler maps to the Edge TPU
_OPERATOR_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_SIGNED_OFFSET = 128  # TFLite's integer kernels take signed bytes

# An operator's options table is its name in camel case plus "Options", and its version 2 is the first to accept int8.
# These are the exceptions.
_OPTIONS_TABLES = {"LOGISTIC": None, "MAX_POOL_2D": "Pool2DOptions", "MEAN": "ReducerOptions"}
_INT8_VERSIONS = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "QUANTIZE": 1,
    "RESHAPE": 1,
    "HARD_SWISH": 1,
    "RESIZE_BILINEAR": 3,
}


class Tensor(NamedTuple):
    tensor_index: int
    shape: tuple[int, ...]  # without the batch axis
    quant_params: QuantParams | None  # None for floats


class TfliteGraph:
    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="main")
        self._buffers = [schema.BufferT()]  # by convention, the first is empty
        self._codes: list[tuple[str, int]] = []

    def add_input(
        self, name: str, shape: Sequence[int], quant_params: QuantParams | None, signed: bool = True
    ) -> Tensor:
        tensor = self._add_variable(shape, quant_params, signed)
        self._graph.tensors[tensor.tensor_index].name = name
        self._graph.inputs.append(tensor.tensor_index)
        return tensor

    def add_output(self, tensor: Tensor) -> None:
        self._graph.tensors[tensor.tensor_index].name = f"output{len(self._graph.outputs)}"
        self._graph.outputs.append(tensor.tensor_index)

    def add_constant(self, values: NDArray[Any], scales: ArrayLike | None = None, axis: int = 0) -> Tensor:
        """`scales` has one value for each index along `axis`."""
        self._buffers.append(schema.BufferT(data=values.tobytes()))
        quantization = None if scales is None else _build_quantization(scales, 0, axis)
        return Tensor(
            self._add_tensor(values.shape, values.dtype.name, quantization, len(self._buffers) - 1), values.shape, None
        )

    def add_op(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quant_params: QuantParams | None,
        **options: Any,
    ) -> Tensor:
        """Add the operator `kind` and return its result. `options` are the fields of its options table."""
        table = _OPTIONS_TABLES.get(kind, f"{kind.title().replace('_', '')}Options")
        code = kind, _INT8_VERSIONS.get(kind, 2) if inputs[0].quant_params else 1
        if kind == "CONV_2D" and inputs[0].shape[-1] != inputs[1].shape[-1]:
            code = kind, 6  # the first version with groups
        if code not in self._codes:
            self._codes.append(code)
        result = self._add_variable(shape, quant_params, signed=True)
        operator = schema.OperatorT(
            self._codes.index(code), [tensor.tensor_index for tensor in inputs], [result.tensor_index]
        )
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, f"{table}T")(**options)
        self._graph.operators.append(operator)
        return result

    def to_bytes(self, metadata: dict[str, str]) -> bytes:
        builtin_codes = [(getattr(schema.BuiltinOperator, kind), version) for kind, version in self._codes]
        model = schema.ModelT(
            version=SCHEMA_VERSION,
            operatorCodes=[
                schema.OperatorCodeT(deprecatedBuiltinCode=number, builtinCode=number, version=version)
                for number, version in builtin_codes
            ],
            subgraphs=[self._graph],
            description="fyolo",
            buffers=self._buffers,
        )
        return pack_model(model, metadata)

    def _add_variable(self, shape: Sequence[int], quant_params: QuantParams | None, signed: bool) -> Tensor:
        quantization = quant_params and _build_quantization(
            [quant_params.scale], quant_params.zero_point - _SIGNED_OFFSET * signed
        )
        element = "float32" if quant_params is None else "int8" if signed else "uint8"
        return Tensor(self._add_tensor((1, *shape), element, quantization), tuple(shape), quant_params)

    def _add_tensor(self, shape: Sequence[int], element: str, quantization: Any, buffer: int = 0) -> int:
        index, kind = len(self._graph.tensors), getattr(schema.TensorType, element.upper())
        self._graph.tensors.append(schema.TensorT(list(shape), kind, buffer, f"tensor{index}", quantization))
        return index


def get_operator_name(model: Any, operator: Any) -> str:
    """Return the name of an operator of a `schema.ModelT`. Older files have only the deprecated code."""
    code = model.operatorCodes[operator.opcodeIndex]
    builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
    return str(code.customCode, "utf-8") if code.customCode else _OPERATOR_NAMES[builtin]


def pack_model(model: Any, metadata: dict[str, str]) -> bytes:
    """Serialize a `schema.ModelT`, replacing its metadata with `metadata`."""
    contents = [buffer.data for buffer in model.buffers] + [text.encode() for text in metadata.values()]
    packed = copy(model)
    packed.buffers = [schema.BufferT() if data is None else _Buffer(data=bytes(data)) for data in contents]
    packed.metadata = [schema.MetadataT(name, buffer) for buffer, name in enumerate(metadata, len(model.buffers))]
    builder = flatbuffers.Builder()
    builder.Finish(packed.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class _Buffer(schema.BufferT):  # type: ignore[misc]
    """Runtimes read weights in place, so the schema requires 16-byte alignment. The generated class omits it."""

    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, len(self.data))
        data = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


def _build_quantization(scales: ArrayLike, zero_point: int, axis: int = 0) -> Any:
    scale = np.asarray(scales, np.float32)
    zero_points = np.full(len(scale), zero_point, np.int64)
    return schema.QuantizationParametersT(scale=scale, zeroPoint=zero_points, quantizedDimension=axis)

"""A model as TFLite, with raw (1, h, w, c) outputs: as an export, or for the `litert` engine."""

from fyolo.errors import ModelError
from fyolo.interchange.common import build_metadata
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite.converter import TfliteConverter
from fyolo.interchange.tflite.flatbuffer import EDGE_TPU_OPERATOR, TfliteGraph, schema
from fyolo.model.file import METADATA_KEY, parse_description
from fyolo.model.int8 import PIXEL_QUANT_PARAMS
from fyolo.model.model import Model


def build_portable_tflite(model: Model, int8: PerOpInt8Model | None = None, edge_tpu: bool = False) -> bytes:
    """The input is (1, H, W, channels): floats from 0 to 1 or, in INT8, pixels minus 128. Outputs have its dtype."""
    graph = TfliteGraph()
    image = graph.add_input("images", model.shapes[0], PIXEL_QUANT_PARAMS if int8 else None)
    for head in TfliteConverter(graph, model, int8, edge_tpu).convert_graph(image):
        graph.add_output(head)
    return graph.to_bytes(build_metadata(model))


def build_engine_tflite(model: Model, int8: PerOpInt8Model | None = None) -> bytes:
    """Outputs are floats. The input is uint8 pixels or, in INT8, pixels minus 128: XNNPACK cannot convert them."""
    graph = TfliteGraph()
    pixels = graph.add_input("pixels", model.shapes[0], PIXEL_QUANT_PARAMS, signed=int8 is not None)
    image = pixels if int8 else graph.add_op("DEQUANTIZE", [pixels], pixels.shape, None)
    for head in TfliteConverter(graph, model, int8).convert_graph(image):
        graph.add_output(head if head.quant_params is None else graph.add_op("DEQUANTIZE", [head], head.shape, None))
    return graph.to_bytes({})


def read_tflite(content: bytes) -> tuple[Model, str, bytes]:
    """Return the model of a fyolo export, without weights, its precision, and `content`."""
    file = schema.Model.GetRootAs(content)
    for entry in map(file.Metadata, range(file.MetadataLength())):
        if entry.Name() == METADATA_KEY.encode():
            model, graph = (
                parse_description(bytes(file.Buffers(entry.Buffer()).DataAsNumpy()).decode()),
                file.Subgraphs(0),
            )
            return model, "int8" if graph.Tensors(graph.Inputs(0)).Type() == schema.TensorType.INT8 else "fp32", content
    if needs_edge_tpu(content):
        raise ModelError(
            "it does not describe its model, because edgetpu_compiler removes the metadata unless fyolo runs it"
        )
    raise ModelError("another program wrote it")


def needs_edge_tpu(content: bytes) -> bool:
    file = schema.Model.GetRootAs(content)
    codes = map(file.OperatorCodes, range(file.OperatorCodesLength()))
    return any(code.CustomCode() == EDGE_TPU_OPERATOR.encode() for code in codes)

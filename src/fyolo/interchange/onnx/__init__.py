"""A model as ONNX: as an export, or for the `onnxruntime` and `openvino` engines."""

import json
import math
from typing import Literal

from fyolo.interchange.common import build_metadata
from fyolo.interchange.onnx.converter import add_network
from fyolo.interchange.onnx.graph_builder import FLOAT, UINT8, OnnxGraph
from fyolo.interchange.onnx.loader import HEAD_TENSORS, read_onnx
from fyolo.interchange.onnx.postprocess import Nms, add_candidates, add_decoding, add_nms
from fyolo.interchange.onnx.qdq import select_number_format
from fyolo.model.int8 import Int8Model
from fyolo.model.model import Model

__all__ = ["Nms", "Outputs", "build_engine_onnx", "build_portable_onnx", "read_onnx"]

Outputs = Literal["decoded", "raw"] | Nms


def build_portable_onnx(model: Model, outputs: Outputs = "decoded", int8: Int8Model | None = None) -> bytes:
    """The layout of Ultralytics' exports: the input is float32 (1, channels, H, W) RGB from 0 to 1."""
    graph, number_format = OnnxGraph(), select_number_format(model, int8)
    heads = add_network(
        number_format, number_format.from_floats(graph.add_input("images", FLOAT, _get_nchw_shape(model, 0)))
    )
    if isinstance(outputs, Nms):
        graph.add_output(add_nms(model, *add_decoding(model, heads), outputs), (1, outputs.max_det, 6))
    elif outputs == "decoded":
        graph.add_output(
            add_candidates(model, *add_decoding(model, heads)), (1, 4 + model.class_count, model.candidate_count)
        )
    else:
        for index, value in zip(model.graph.output_indices, heads, strict=True):
            graph.add_output(value, _get_nchw_shape(model, index))
    return graph.to_bytes(
        _build_onnx_metadata(model, outputs) | {HEAD_TENSORS: json.dumps([head.name for head in heads])}
    )


def build_engine_onnx(model: Model, int8: Int8Model | None = None, float_input: bool = False) -> bytes:
    """The layout of `Engine.forward`, with a batch axis: (1, H, W, channels) pixels in, raw (1, h, w, c) heads out.

    The pixels range from 0 to 255. They are uint8 or, in fp32 with `float_input`, float32.
    """
    graph, number_format = OnnxGraph(), select_number_format(model, int8)
    pixels = graph.add_input("pixels", FLOAT if float_input else UINT8, (1, *model.shapes[0]))
    image = number_format.from_bytes(pixels.apply_op("Transpose", perm=[0, 3, 1, 2]))
    for shape, value in zip(model.output_shapes, add_network(number_format, image), strict=True):
        graph.add_output(value.apply_op("Transpose", perm=[0, 2, 3, 1]), (1, *shape))
    return graph.to_bytes({})


def _get_nchw_shape(model: Model, index: int) -> tuple[int, ...]:
    height, width, channels = model.shapes[index]
    return 1, channels, height, width


def _build_onnx_metadata(model: Model, outputs: Outputs) -> dict[str, str]:
    # The first six are the keys of Ultralytics' exports, as Python literals.
    metadata = {
        "task": "detect",
        "batch": "1",
        "channels": str(model.shapes[0].channels),
        "stride": str(math.gcd(32, *model.imgsz)),  # readers round the size to a multiple of it
        "imgsz": str(list(model.imgsz)),
        "names": repr(dict(enumerate(model.labels))),
        "resize": model.preprocessing.resize,
        "outputs": "nms" if isinstance(outputs, Nms) else outputs,
    }
    if isinstance(outputs, Nms):
        metadata["nms"] = json.dumps(vars(outputs))
    return metadata | build_metadata(model)

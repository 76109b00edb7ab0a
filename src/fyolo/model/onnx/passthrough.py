"""Prepares an ONNX detector for another runtime, which runs its network unconverted between our resize and NMS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fyolo.errors import ModelError
from fyolo.model.graph import ChannelIds, Graph, Input, Op, Shape, Size
from fyolo.model.heads import CornerBoxCoder, Decoder, Head, SigmoidScoreCoder
from fyolo.model.math_ops import Array
from fyolo.model.model import Model
from fyolo.model.onnx import EXTERNAL_DATA_ENTRY
from fyolo.model.onnx.decoder import DecoderMatch, match_decoder
from fyolo.model.onnx.families import get_default_size, identify_exporter_family, identify_family
from fyolo.model.onnx.importer import build_model, trace_file
from fyolo.model.onnx.metadata import get_class_names
from fyolo.model.onnx.output_layouts import OutputLayout, match_output_layout
from fyolo.model.onnx.protobuf import OnnxFile, UnsupportedModelError
from fyolo.model.onnx.source_graph import SourceGraph

_MIN_SCORE = 1e-12
_MAX_SCORE = 1 - 1e-7

RunNetwork = Callable[[Array], list[Array]]


class Passthrough(NamedTuple):
    model: Model  # with a decoder, but with only `ExternalOutput` nodes and no weights
    run_network: RunNetwork  # from the normalized (channels, H, W) image to the model's outputs


@dataclass(frozen=True)
class ExternalOutput(Op):
    """A tensor that another runtime computes from the image. Model files cannot contain it."""

    input_shape: Shape
    shape: Shape
    inputs: tuple[int] = (0,)
    op: str = "external"

    quantization = "own"
    is_scale_equivariant = False

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        if input_shapes[0] != self.input_shape:
            raise ModelError(f"the file's input size is {self.input_shape.height}x{self.input_shape.width}")
        return self.shape

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        raise ModelError("Only the engine that loaded this model can run it. Open the ONNX file without --engine.")

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return []


def prepare_passthrough(
    content: bytes,
    path: Path,
    imgsz: Size | None,
    class_count: int | None,
    compile_network: Callable[[bytes, bool], RunNetwork],
) -> Passthrough:
    """`compile_network` takes a network whose input is "pixels", and whether it is quantized."""
    file = OnnxFile(content, path)
    graph = trace_file(file, imgsz)
    input_shape = Shape(*graph.imgsz, graph.dims[graph.image][1])
    try:
        decoder = match_decoder(graph)
    except UnsupportedModelError:
        run_file = compile_network(_extract_network(file, graph, file.outputs), bool(graph.quantizer))
        return _decode_outputs(file, graph, input_shape, class_count, run_file)
    family = identify_family(graph, decoder)
    if imgsz is None and graph.imgsz != (size := get_default_size(file, graph, family)):
        return prepare_passthrough(content, path, size, class_count, compile_network)
    run_body = compile_network(_extract_network(file, graph, decoder.tensors), bool(graph.quantizer))
    grids = (graph.dims[head.channels[0].tensor][2:] for head in decoder.heads)
    shapes = [
        Shape(rows, columns, head.channel_count) for (rows, columns), head in zip(grids, decoder.heads, strict=True)
    ]
    network = _build_stub_graph(input_shape, shapes)
    model = build_model(file, graph, network, decoder.build_decoder(), family, decoder.omitted_task)
    return Passthrough(model, partial(_run_heads, run_body, decoder))


def _run_heads(run_body: RunNetwork, decoder: DecoderMatch, image: Array) -> list[Array]:
    tensors = dict(zip(decoder.tensors, run_body(image), strict=True))
    return [head.gather_output(tensors) for head in decoder.heads]


def _decode_outputs(
    file: OnnxFile, graph: SourceGraph, input_shape: Shape, class_count: int | None, run_file: RunNetwork
) -> Passthrough:
    if sampler := next((node for node in graph.nodes if node.op == "GridSample"), None):
        raise UnsupportedModelError(sampler, "it belongs to a DETR, whose outputs follow other conventions")
    outputs = run_file(np.zeros(graph.dims[graph.image][1:], np.float32))
    class_count = len(get_class_names(file.metadata) or ()) or _count_nms_classes(graph) or class_count
    has_selection = any(node.op in ("TopK", "NonMaxSuppression") for node in graph.nodes)
    layout = match_output_layout([x.shape for x in outputs], graph.imgsz, file.metadata, class_count, has_selection)
    scores = layout.read_outputs(outputs)[1]
    if not ((scores >= 0) & (scores <= 1)).all():
        raise UnsupportedModelError(None, "its outputs have scores that are not from 0 to 1")
    network = _build_stub_graph(input_shape, [Shape(len(scores), 1, 4 + scores.shape[1])])
    decoder = Decoder((Head("output0", CornerBoxCoder(), SigmoidScoreCoder(None)),), scores.shape[1], layout.selector)
    task = {"segment": "segmentation", "pose": "pose"}.get(file.metadata.get("task", ""))
    model = build_model(file, graph, network, decoder, identify_exporter_family(graph, layout.exporter), task)
    return Passthrough(model, partial(_run_decoded, run_file, layout))


def _run_decoded(run_file: RunNetwork, layout: OutputLayout, image: Array) -> list[Array]:
    boxes, scores = layout.read_outputs(run_file(image))
    scores = scores.clip(_MIN_SCORE, _MAX_SCORE)
    fractions = boxes / np.tile(np.array(image.shape[:0:-1], np.float32), 2)
    return [np.hstack([fractions, np.log(scores / (1 - scores))])[:, None]]


def _count_nms_classes(graph: SourceGraph) -> int | None:
    shapes = (graph.dims.get(node.inputs[1]) for node in graph.nodes if node.op == "NonMaxSuppression")
    return next((shape[1] for shape in shapes if shape and shape[1] > 1), None)  # 1 may be a class-agnostic NMS


def _build_stub_graph(input_shape: Shape, output_shapes: Sequence[Shape]) -> Graph:
    nodes = Input(1 if input_shape.channels == 1 else 3), *(ExternalOutput(input_shape, s) for s in output_shapes)
    return Graph(nodes, {f"output{index}": index + 1 for index in range(len(output_shapes))})


def _extract_network(file: OnnxFile, graph: SourceGraph, tensors: Sequence[str]) -> bytes:
    """Return the file's nodes that compute `tensors`, from one float32 image to float32 outputs."""
    live_names, nodes = set(tensors), []
    for node in reversed(file.nodes):
        if live_names.intersection(node.outputs):
            live_names.update(filter(None, node.inputs))
            nodes.append(node.proto)
    image_dims, (image,) = graph.dims[graph.image], (value for value in file.inputs if value.name == graph.image)
    initializers = [numpy_helper.from_array(np.array(image_dims), "fyolo:shape")]
    initializers += [tensor for tensor in file.proto.graph.initializer if tensor.name in live_names]
    for value in file.inputs:
        if value is not image:
            dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            initializers.append(numpy_helper.from_array(graph.constants[value.name].astype(dtype), value.name))
    nodes.append(helper.make_node("Cast", ["fyolo:batch"], [graph.image], to=image.type.tensor_type.elem_type))
    nodes.append(helper.make_node("Expand", ["pixels", "fyolo:shape"], ["fyolo:batch"]))
    nodes.reverse()
    outputs = [helper.make_tensor_value_info(f"fyolo/{name}", TensorProto.FLOAT, None) for name in tensors]
    nodes += [helper.make_node("Cast", [name], [f"fyolo/{name}"], to=TensorProto.FLOAT) for name in tensors]
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, (1, *image_dims[1:]))
    proto = helper.make_model(
        helper.make_graph(nodes, "network", [pixels], outputs, initializers),
        opset_imports=file.proto.opset_import,
        functions=file.proto.functions,
        ir_version=max(file.proto.ir_version, 4),  # from version 4, initializers need not be inputs
    )
    network: bytes = proto.SerializeToString()
    if EXTERNAL_DATA_ENTRY.search(network):  # `OnnxFile` has inlined all that it checked
        raise ModelError("a subgraph or a function has external data, which is not supported")
    return network

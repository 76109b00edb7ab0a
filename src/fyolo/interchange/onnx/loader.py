"""Loads a fyolo ONNX export and removes its decoder, so that an engine can run the network."""

import json

from fyolo.errors import ModelError
from fyolo.interchange.onnx.graph_builder import FLOAT, UINT8, OnnxGraph, Value, onnx
from fyolo.model.file import METADATA_KEY, parse_description
from fyolo.model.model import Model

HEAD_TENSORS = "head_tensors"  # the metadata key that lists the names of the raw outputs


def read_onnx(content: bytes) -> tuple[Model, str, bytes]:
    """Return the model without weights, its precision, and the network in the layout of `build_engine_onnx`."""
    source = onnx.load_model_from_string(content)
    metadata = {entry.key: entry.value for entry in source.metadata_props}
    if METADATA_KEY not in metadata:
        raise ModelError("another program wrote it")
    model, heads = parse_description(metadata[METADATA_KEY]), json.loads(metadata[HEAD_TENSORS])
    live_names, nodes = set(heads), []
    for node in reversed(source.graph.node):
        if live_names.intersection(node.output):
            live_names.update(node.input)
            nodes.append(node)

    graph = OnnxGraph(prefix="engine_")
    pixels = graph.add_input("pixels", UINT8, (1, *model.shapes[0]))
    graph.rename_value(pixels.apply_op("Transpose", perm=[0, 3, 1, 2]).apply_op("Cast", to=FLOAT) / 255, "images")
    graph.proto.node.extend(reversed(nodes))
    graph.proto.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in live_names)
    for shape, name in zip(model.output_shapes, heads, strict=True):
        graph.add_output(Value(graph, name).apply_op("Transpose", perm=[0, 2, 3, 1]), (1, *shape))
    return model, "int8" if any(node.op_type == "QuantizeLinear" for node in nodes) else "fp32", graph.to_bytes({})

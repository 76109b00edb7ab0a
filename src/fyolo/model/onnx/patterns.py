"""Recognizes affine maps and activations by the function that their nodes compute, however an exporter spelled them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fyolo.model.activations import ACTIVATIONS, ActivationName
from fyolo.model.math_ops import Array, NumpyMath
from fyolo.model.onnx.evaluator import ELEMENTWISE_OPS
from fyolo.model.onnx.protobuf import OnnxNode
from fyolo.model.onnx.source_graph import SourceGraph

_MAX_ACTIVATION_NODES = 12
_SAMPLES = np.concatenate([np.linspace(-8, 8, 65), [-1e4, -100, -20, 20, 100, 1e4]]).astype(np.float32)
_RESPONSES = {name: activation.apply_to(_SAMPLES, NumpyMath) for name, activation in ACTIVATIONS.items()}
_TOLERANCE = 5e-4  # allows for constants that were rounded to float16


class Affine(NamedTuple):
    """`x * scale + offset`, with one value of each for every channel."""

    scale: Array
    offset: Array


class ActivationMatch(NamedTuple):
    name: ActivationName
    nodes: list[OnnxNode]  # the last computes the result


def match_affine(graph: SourceGraph, node: OnnxNode) -> Affine | None:
    """Return the affine map that `node` applies to each channel of its one NCHW operand, if it is one."""
    operands = graph.get_operands(node)
    if len(operands) != 1 or len(dims := graph.dims.get(node.outputs[0], ())) != 4 or graph.dims[operands[0]] != dims:
        return None
    constants = [graph.constants[name].astype(np.float64) for name in node.inputs if name in graph.constants]
    is_operand_first = node.inputs[0] == operands[0]
    if node.op == "BatchNormalization" and is_operand_first:
        scale, bias, mean, variance = constants
        scale = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return Affine(scale, bias - mean * scale)
    if node.op not in ("Add", "Sub", "Mul", "Div") or (node.op == "Div" and not is_operand_first):
        return None
    (constant,) = constants
    if constant.size != 1 and constant.shape not in ((dims[1], 1, 1), (1, dims[1], 1, 1)):
        return None
    values, ones = np.broadcast_to(constant.ravel(), dims[1]), np.ones(dims[1])
    if node.op in ("Mul", "Div"):
        return Affine(values if node.op == "Mul" else 1 / values, 0 * ones)
    if node.op == "Add":
        return Affine(ones, values)
    return Affine(ones, -values) if is_operand_first else Affine(-ones, values)


def get_only_consumer(graph: SourceGraph, name: str) -> OnnxNode | None:
    consumers = graph.consumers[name]
    return consumers[0] if len(consumers) == 1 and name not in graph.outputs else None


def match_activation(graph: SourceGraph, source: str, excluded: Collection[OnnxNode] = ()) -> ActivationMatch | None:
    """Return the largest group of elementwise nodes that applies a known activation to the tensor `source`.

    Only the group's last result is read outside of it. `source` itself may have other consumers.
    """
    nodes: list[OnnxNode] = []
    samples, pending, match = {source: _SAMPLES}, set(graph.consumers[source]), None
    while pending and len(nodes) < _MAX_ACTIVATION_NODES:
        pending.remove(node := min(pending, key=lambda node: node.index))
        if node in excluded or not _is_scalar_function(graph, node, samples):
            continue
        nodes.append(node)
        samples[node.outputs[0]] = response = graph.run_node(node, samples)[node.outputs[0]].ravel()
        pending.update(graph.consumers[node.outputs[0]])
        intermediates = [other.outputs[0] for other in nodes[:-1]]
        if all(name not in graph.outputs and set(graph.consumers[name]) <= set(nodes) for name in intermediates):
            for name, expected in _RESPONSES.items():
                if (abs(response - expected) <= _TOLERANCE * (1 + abs(expected))).all():
                    match = ActivationMatch(name, list(nodes))
    return match


def find_stem_activation(graph: SourceGraph) -> ActivationName | None:
    """Return the activation of the first convolution, which a bias or a batch norm may separate from it."""
    names = (node.outputs[0] for node in graph.nodes[:4] if node.outputs[0] in graph.dims)
    return next((match.name for name in names if (match := match_activation(graph, name))), None)


def _is_scalar_function(graph: SourceGraph, node: OnnxNode, operands: Collection[str]) -> bool:
    return (
        node.op in ELEMENTWISE_OPS
        and all(graph.constants[n].size == 1 if n in graph.constants else n in operands for n in node.inputs if n)
        and graph.dims.get(node.outputs[0]) == graph.dims[graph.get_operands(node)[0]]
    )

"""Splits the graph after the head convolutions, and probes what the nodes after them, the *tail*, compute.

The tail has a dense part, which decodes every cell, and may end in a selection by top-k or NMS. The selection is never
evaluated, as fyolo's own replaces it.
"""

from collections import ChainMap, defaultdict
from typing import NamedTuple

import numpy as np

from fyolo.model.graph import Size
from fyolo.model.math_ops import Array
from fyolo.model.onnx.evaluator import EVALUATED_OPS
from fyolo.model.onnx.patterns import get_only_consumer, match_affine
from fyolo.model.onnx.protobuf import OnnxNode, UnsupportedModelError
from fyolo.model.onnx.source_graph import SourceGraph

MAX_LEVELS = 8
MAX_LEVEL_TENSORS = 6
MAX_TAIL_OPERATIONS = 1 << 30
_DENSE_OPS = EVALUATED_OPS - {"Equal", "Greater", "Less", "ConvTranspose"}
_SELECTION_START_OPS = {"ArgMax", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonZero", "TopK"}
_BACKGROUND_LOGIT = -3.0  # of every element that a probe leaves alone
_MAX_PROBE_LOGIT = 2.0
_MAX_FIELD_COPIES = 4


class Level(NamedTuple):
    """The outputs of the head convolutions that share a grid."""

    grid: Size
    channel_counts: dict[str, int]  # by tensor name


class Probe(NamedTuple):
    """The tail's response to random values in one cell."""

    cell_xy: tuple[int, int]
    logits: dict[str, Array]  # the cell's channels, for each tensor of its level
    fields: dict[str, Array]  # the elements that changed, in memory order, for each result of the dense part


class Tail:
    def __init__(self, graph: SourceGraph) -> None:
        self._graph = graph
        head_tensors = _find_head_tensors(graph)
        self.levels = _group_levels(graph, head_tensors)
        self._dense_nodes: list[OnnxNode] = []
        self.selection_nodes: list[OnnxNode] = []
        dense_tensors = dict.fromkeys(head_tensors)
        for node in graph.find_ancestors(graph.outputs, head_tensors):
            has_dense_operands = all(name in dense_tensors for name in graph.get_operands(node))
            if has_dense_operands and node.op in _DENSE_OPS and node.outputs[0] in graph.dims:
                self._dense_nodes.append(node)
                dense_tensors |= dict.fromkeys(node.outputs)
            elif has_dense_operands and node.op not in _SELECTION_START_OPS and not is_nms_op(node.op):
                graph.require_dims(node.outputs[0])
                raise UnsupportedModelError(node, "this op is not supported")
            else:
                self.selection_nodes.append(node)
        graph.check_cost(self._dense_nodes, MAX_TAIL_OPERATIONS)
        read_tensors = {*graph.outputs, *(name for node in self.selection_nodes for name in node.inputs)}
        self._results = [name for name in dense_tensors if name in read_tensors]
        self._background = {name: np.full(graph.dims[name], _BACKGROUND_LOGIT, np.float32) for name in head_tensors}
        for node in self._dense_nodes:
            self._background |= graph.run_node(node, self._background)

    def probe_cell(self, level: Level, column: int, row: int) -> Probe:
        generator = np.random.default_rng([column, row])
        logits, changed = {}, {}
        for name, channel_count in level.channel_counts.items():
            logits[name] = generator.uniform(-_MAX_PROBE_LOGIT, _MAX_PROBE_LOGIT, channel_count).astype(np.float32)
            changed[name] = self._background[name].copy()
            changed[name][0, :, row, column] = logits[name]
        for node in self._dense_nodes:
            if any(name in changed for name in node.inputs):
                changed |= self._graph.run_node(node, ChainMap(changed, self._background))
        results = {name: changed[name] for name in self._results if name in changed}
        fields = {name: values[values != self._background[name]] for name, values in results.items()}
        max_count = _MAX_FIELD_COPIES * sum(level.channel_counts.values())  # if more changed, the tail mixes cells
        return Probe((column, row), logits, {name: x for name, x in fields.items() if 0 < x.size <= max_count})


def is_nms_op(op: str) -> bool:
    """Besides the standard op, this covers plugins such as TensorRT's EfficientNMS."""
    return op == "NonMaxSuppression" or "NMS" in op


def _find_head_tensors(graph: SourceGraph) -> list[str]:
    """Return the outputs of the last convolutions, after any affine maps that can be folded into them."""
    conv_outputs = {node.outputs[0] for node in graph.nodes if node.op == "Conv" and not _is_dfl_conv(graph, node)}
    read_tensors = {*graph.outputs}.union(*(node.inputs for node in graph.find_ancestors(graph.outputs, conv_outputs)))
    tensors = []
    for name in sorted(conv_outputs & read_tensors, key=lambda name: graph.producers[name].index):
        while (node := get_only_consumer(graph, name)) and match_affine(graph, node):
            name = node.outputs[0]
        tensors.append(name)
    return tensors


def _is_dfl_conv(graph: SourceGraph, node: OnnxNode) -> bool:
    """Whether `node` computes the mean index of a distribution over its input channels."""
    weight = graph.constants.get(node.inputs[1])
    return (
        weight is not None and weight.size > 1 and np.array_equal(weight, np.arange(weight.size).reshape(1, -1, 1, 1))
    )


def _group_levels(graph: SourceGraph, tensors: list[str]) -> list[Level]:
    """Return the levels, from the finest grid to the coarsest."""
    if not tensors:
        raise UnsupportedModelError(None, "its outputs depend on no convolution")
    channel_counts: dict[Size, dict[str, int]] = defaultdict(dict)
    for name in tensors:
        dims = graph.require_dims(name)
        if len(dims) != 4 or 0 in dims:
            raise UnsupportedModelError(graph.producers[name], f"its output {dims} is not a 2-D feature map")
        channel_counts[dims[2], dims[3]][name] = dims[1]
        if len(channel_counts) > MAX_LEVELS or len(channel_counts[dims[2], dims[3]]) > MAX_LEVEL_TENSORS:
            raise UnsupportedModelError(
                graph.producers[name], "more convolutions reach the outputs than in a known head"
            )
    return [Level(grid, channel_counts[grid]) for grid in sorted(channel_counts, reverse=True)]

"""Builds the imported graph. Channels are selected lazily, so splits, shuffles and concats rarely copy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fyolo.errors import ModelError
from fyolo.model.graph import MAX_CHANNELS, ChannelIds, Graph, Input, Op, Shape
from fyolo.model.math_ops import Array
from fyolo.model.model import Tensors, flush_subnormals
from fyolo.model.ops import Concat, Conv, Gather, Slice, SpaceToDepth
from fyolo.model.segments import make_channel_ids, split_into_segments

_MAX_SLICE_COUNT = 4  # for each source node; a selection with more contiguous ranges becomes a `Gather`


class NetworkBuilder:
    """Channel ids are those of `make_channel_ids`, with node indices as the sources."""

    def __init__(self, input_shape: Shape) -> None:
        self.nodes: list[Op] = [Input(1 if input_shape.channels == 1 else 3)]
        self.shapes = [input_shape]
        self._conv_weights: dict[int, tuple[Array, Array]] = {}
        self._selections: dict[bytes, int] = {}

    def get_channel_ids(self, index: int) -> ChannelIds:
        return make_channel_ids(index, self.shapes[index].channels)

    def get_shape(self, channel_ids: ChannelIds) -> Shape:
        return self.shapes[find_sources(channel_ids[:1])[0]]._replace(channels=len(channel_ids))

    def add_node(self, node: Op) -> int:
        shape = node.infer_shape([self.shapes[index] for index in node.inputs])
        if not 1 <= shape.channels <= MAX_CHANNELS:
            raise ModelError(f"it has {shape.channels:,} channels; expected from 1 to {MAX_CHANNELS:,}")
        self.nodes.append(node)
        self.shapes.append(shape)
        return len(self.nodes) - 1

    def add_conv(self, channel_ids: ChannelIds, weight: Array, bias: Array, **fields: Any) -> ChannelIds:
        """Append a `Conv` with `fields`. Where it can, it reads its input in stored order, with permuted weights."""
        order, output_order = np.argsort(channel_ids, kind="stable"), np.arange(len(weight))
        if fields.get("groups", 1) == 1:
            channel_ids, weight = channel_ids[order], weight[:, order]
        elif fields["groups"] == len(channel_ids) == len(weight):
            channel_ids, weight, bias, output_order = channel_ids[order], weight[order], bias[order], order.argsort()
        index = self.add_node(Conv((self.select_channels(channel_ids),), len(weight), **fields))
        self._conv_weights[index] = weight, bias
        return self.get_channel_ids(index)[output_order]

    def add_channelwise_node(self, node: Any, *operands: ChannelIds) -> ChannelIds:
        """Append `node`, which treats all channels alike, with `operands` as its inputs in the first's stored order."""
        order = np.argsort(max(operands, key=len), kind="stable")
        inputs = tuple(self.select_channels(ids[order] if len(ids) == len(order) else ids) for ids in operands)
        return self.get_channel_ids(self.add_node(replace(node, inputs=inputs)))[order.argsort()]

    def add_space_to_depth(self, channel_ids: ChannelIds, factor: int) -> ChannelIds:
        """Return the ids of the result, indexed by the row and column within a block, and the input's channel."""
        node = SpaceToDepth((self.select_channels(channel_ids),), factor)
        index = self.nodes.index(node) if node in self.nodes else self.add_node(node)
        return self.get_channel_ids(index).reshape(factor, factor, -1)

    def select_channels(self, channel_ids: ChannelIds) -> int:
        """Return the index of a node whose channels are `channel_ids`."""
        key = channel_ids.tobytes()
        if key not in self._selections:
            self._selections[key] = self._add_selection(channel_ids)
        return self._selections[key]

    def copy_filters(self, channel_ids: ChannelIds, gains: Array | float = 1.0) -> int | None:
        """Append a copy of a dense convolution with only `channel_ids`, times `gains`. Return None for other nodes."""
        index, *others = find_sources(channel_ids)
        if others or not isinstance(conv := self.nodes[index], Conv) or conv.groups > 1:
            return None
        (weight, bias), channels = self._conv_weights[index], channel_ids - self.get_channel_ids(index)[0]
        copy = self.add_node(replace(conv, channels=len(channels)))
        self._conv_weights[copy] = weight[channels] * np.reshape(gains, (-1, 1, 1, 1)), bias[channels] * gains
        return copy

    def build_graph(self, outputs: Mapping[str, int]) -> tuple[Graph, Tensors]:
        """Return the graph and the weights of the nodes that `outputs` depend on."""
        live_indices = Graph(tuple(self.nodes), outputs).live_indices
        new_indices = {index: new_index for new_index, index in enumerate(live_indices)}
        nodes, weights = [], {}
        for index, new_index in new_indices.items():
            node: Any = self.nodes[index]
            nodes.append(replace(node, inputs=tuple(new_indices[source] for source in node.inputs)))
            for name, tensor in zip(("weight", "bias"), self._conv_weights.get(index, ()), strict=False):
                weights[f"{new_index}.{name}"] = flush_subnormals(np.ascontiguousarray(tensor, np.float32))
        return Graph(tuple(nodes), {name: new_indices[index] for name, index in outputs.items()}), weights

    def _add_selection(self, channel_ids: ChannelIds) -> int:
        segments, sources = split_into_segments(channel_ids), find_sources(channel_ids)
        if len(segments) == 1:
            ((source, start, stop),) = segments
            return (
                source if stop - start == self.shapes[source].channels else self.add_node(Slice((source,), start, stop))
            )
        if (copy := self.copy_filters(channel_ids)) is not None:  # such as the queries of a fused projection
            return copy
        if len(segments) <= _MAX_SLICE_COUNT * len(sources):
            return self._concatenate_parts(
                [self.get_channel_ids(source)[start:stop] for source, start, stop in segments]
            )
        source_ids = [self.get_channel_ids(source) for source in sources]
        indices = np.searchsorted(np.concatenate(source_ids), channel_ids)
        return self.add_node(Gather((self._concatenate_parts(source_ids),), tuple(indices.tolist())))

    def _concatenate_parts(self, parts: Sequence[ChannelIds]) -> int:
        inputs = tuple(map(self.select_channels, parts))
        return self.add_node(Concat(inputs)) if len(inputs) > 1 else inputs[0]


def find_sources(channel_ids: ChannelIds) -> list[int]:
    """Return the indices of the nodes that `channel_ids` belong to, in ascending order."""
    return sorted({segment.source for segment in split_into_segments(channel_ids)})

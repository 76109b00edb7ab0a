"""Channel groups: sets of channels, across tensors, that pruning removes together and equalization scales together."""

from collections.abc import Callable

import numpy as np

from fyolo.model.graph import ChannelIds
from fyolo.model.model import Model
from fyolo.model.ops import Conv

FIXED_GROUP = 0  # the channels that must not change


def find_channel_groups(model: Model, is_boundary: Callable[[Conv], bool]) -> list[ChannelIds]:
    """Return the group id of each channel of each node.

    A convolution for which `is_boundary` is true absorbs changes to its input in its weights, and starts one group for
    each output channel. Every other node propagates groups by `Op.map_channels`. `FIXED_GROUP` contains the image, the
    outputs, and the inputs and output of any other node that mixes channels.
    """
    parents = [FIXED_GROUP]  # a union-find forest
    group_ids: list[ChannelIds] = []

    def find_root(group_id: int) -> int:
        while parents[group_id] != group_id:
            group_id = parents[group_id]
        return group_id

    def merge_groups(first: ChannelIds, second: ChannelIds | int) -> None:
        for pair in np.broadcast(first, second):
            low, high = sorted(map(find_root, pair))
            parents[high] = low

    for node, shape in zip(model.graph, model.shapes, strict=True):
        operand_ids = [group_ids[operand] for operand in node.operands]
        if isinstance(node, Conv) and is_boundary(node):
            output_ids = np.arange(len(parents), len(parents) + shape.channels)
            parents += output_ids.tolist()
        elif sources := node.map_channels(operand_ids):
            output_ids = sources[0]
            for ids in sources[1:]:
                merge_groups(output_ids, ids)
        else:
            output_ids = np.full(shape.channels, FIXED_GROUP)
            for ids in operand_ids:
                merge_groups(ids, FIXED_GROUP)
        group_ids.append(output_ids)
    for index in model.graph.output_indices:
        merge_groups(group_ids[index], FIXED_GROUP)

    roots = np.array([find_root(group_id) for group_id in range(len(parents))])
    return [roots[ids] for ids in group_ids]

"""Channel equalization: scales each channel so that it fills the quantization range that it shares with others.

A channel can be multiplied by any positive scale if the weights that read it are divided by the same, provided that
every op between them is scale-equivariant. Per-filter weight scales absorb much of the change. The scale is folded into
the float weights, unless the channel comes from an activation such as SiLU: then only INT8 applies it, after that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fyolo.model.activations import ACTIVATIONS
from fyolo.model.channel_groups import FIXED_GROUP, find_channel_groups
from fyolo.model.channel_scales import ChannelScales
from fyolo.model.graph import ChannelIds
from fyolo.model.int8 import LEVELS, Int8Model, QuantParams
from fyolo.model.model import Floats, Model
from fyolo.model.ops import Add, Conv, Mul, Requantize
from fyolo.quantization.observer import MinMax, apply_ranges

# A channel that is inactive on the calibration images may be active on others, so its scale exceeds the first limit
# only as far as a consumer amplifies its rounding error.
SCALE_LIMITS = 16, 256
_MIN_SPREAD = 4  # in quantized units, so that a nearly constant channel does not determine the zero point


class Equalization(NamedTuple):
    folded_scales: ChannelScales  # for `apply_channel_scales`
    int8_scales: dict[int, Floats]  # for the tensors that have some; see `Int8Model.get_channel_scales`

    @property
    def total_scales(self) -> ChannelScales:
        return [scales * self.int8_scales.get(index, 1) for index, scales in enumerate(self.folded_scales)]


def compute_equalization(model: Model, min_max: MinMax) -> Equalization:
    """Return the scales with which the channels of each quantization group best fill its range."""
    ungated, gates = _remove_gates(model)
    group_ids = find_channel_groups(ungated, lambda conv: True)
    scales = np.full(max(map(np.max, group_ids)) + 1, SCALE_LIMITS[1], np.float32)
    gains = _compute_consumer_gains(model, min_max, group_ids, len(scales))
    int8 = Int8Model(apply_ranges(model, min_max, use_full_range=True))
    quantization_groups: dict[QuantParams, list[int]] = {}
    for index in sorted(min_max.keys() - int8.unrounded):
        quantization_groups.setdefault(int8.quant_params[index], []).append(index)
    for params, indices in quantization_groups.items():
        ids = np.concatenate([group_ids[index] for index in indices])
        limits = (2 * LEVELS * params.scale * gains[ids]).clip(*SCALE_LIMITS)
        max_scales = _compute_max_scales(np.concatenate([min_max[i] for i in indices], 2) / params.scale, limits)
        if any(isinstance(model.graph[index], Add) for index in indices):
            # The inputs of an Add limit how far its narrow channels can be scaled up, so its widest channels are scaled
            # down. That costs them resolution in those inputs, hence the square root.
            max_scales /= np.sqrt(np.median(max_scales))
        np.minimum.at(scales, ids, max_scales)
    scales[gains == 0] = 1  # no convolution reads these
    scales[FIXED_GROUP] = 1
    is_foldable = np.ones(len(scales), bool)
    for index, (node, ids) in enumerate(zip(ungated.graph, group_ids, strict=True)):
        activation = ACTIVATIONS[node.activation]
        if index in gates or not node.is_scale_equivariant:
            scales[ids] = 1
        elif not activation.is_scale_equivariant:
            is_foldable[ids] = False
            if not isinstance(node, Conv) or activation.output_range[1] < math.inf:  # a bounded one fills its range
                scales[ids] = 1
    folded_scales, int8_scales = np.where(is_foldable, scales, 1), np.where(is_foldable, 1, scales)
    return Equalization(
        [folded_scales[ids] for ids in group_ids],
        {index: int8_scales[ids] for index, ids in enumerate(group_ids) if (int8_scales[ids] != 1).any()},
    )


def _remove_gates(model: Model) -> tuple[Model, set[int]]:
    """Return `model` with each `Mul` as a copy of its larger operand, and the indices of the other operands.

    A product is scale-equivariant in one operand if the other, such as a squeeze-and-excitation gate, is not scaled.
    """
    nodes, gates = list(model.graph), set()
    for index, node in enumerate(model.graph):
        if isinstance(node, Mul):
            source, gate = sorted(node.inputs, key=lambda operand: -math.prod(model.shapes[operand]))
            if model.shapes[source] == model.shapes[index]:
                nodes[index] = Requantize((source,), model.graph.dtypes[index])
                gates.add(gate)
    return replace(model, graph=replace(model.graph, nodes=tuple(nodes))), gates


def _compute_consumer_gains(model: Model, min_max: MinMax, group_ids: Sequence[ChannelIds], group_count: int) -> Floats:
    """Return, for each channel group, the largest fraction of its range by which an error of 1 moves a filter."""
    gains = np.zeros(group_count, np.float32)
    for index, conv in model.iter_convs():
        if index in min_max:
            spreads = min_max[index][1].max(0) - min_max[index][0].min(0)
            norms = np.linalg.norm(model.fold_batch_norm(index)[0], axis=(2, 3))
            filter_gains = norms / spreads.clip(max(spreads.max() / SCALE_LIMITS[1], 1e-6))[:, None]
            channel_gains = filter_gains.reshape(conv.groups, -1, norms.shape[1]).max(1).ravel()
            np.maximum.at(gains, group_ids[conv.inputs[0]], channel_gains)
    return gains


def _compute_max_scales(min_max: Floats, limits: Floats) -> Floats:
    """Return the largest scale of each channel, for the zero point that best resolves the channels' mean spreads.

    `min_max` is in quantized units. After a leaky ReLU the zero point is low, so without this search a channel that is
    always negative would get only a few levels.
    """
    negative_extents, positive_extents = -min_max[0].min(0), min_max[1].max(0)
    zero_points = np.arange(LEVELS + 1)[:, None]
    step_sizes = np.maximum(
        negative_extents / zero_points.clip(0.5), positive_extents / (LEVELS - zero_points).clip(0.5)
    ).clip(1 / limits)
    spreads = (min_max[1] - min_max[0]).mean(0).clip(_MIN_SPREAD * SCALE_LIMITS[0] / limits)
    return np.asarray(1 / step_sizes[np.square(step_sizes / spreads).sum(1).argmin()], np.float32)

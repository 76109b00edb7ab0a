"""Filter pruning (Li et al., 2016): removes the least important filters and the weights that read them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.errors import OptionError
from fyolo.model.channel_groups import FIXED_GROUP, find_channel_groups
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.graph import ChannelIds, ChannelMask
from fyolo.model.model import Model

TILE = 16  # channels in the widest vector: fewer channels cost about as much


class PruningCandidate(NamedTuple):
    """The removal of the least important remaining tile of a pool."""

    importance_loss: float  # the fraction of the pool's importance that is lost, including earlier removals
    pool_index: int
    group_ids: ChannelIds


def prune_filters(model: Model, macs: float, tile: int = TILE) -> Model:
    """Return `model` with at most the fraction `macs` of its MACs. Pruned widths are multiples of `tile`."""
    if not 0 < macs < 1 or tile < 1:
        raise OptionError(f"macs ({macs}) must be a fraction between 0 and 1, and tile ({tile}) at least 1.")
    model = remove_calibration(model)
    group_ids = find_prunable_groups(model)
    is_kept = np.ones(max(map(np.max, group_ids)) + 1, bool)

    def get_mac_fraction() -> float:
        return _count_macs(model, [is_kept[ids] for ids in group_ids]) / model.macs

    removed = []
    for candidate in _list_candidates(model, group_ids, tile):
        if get_mac_fraction() <= macs:
            break
        is_kept[candidate.group_ids] = False
        removed.append(candidate)
    if get_mac_fraction() > macs:
        raise OptionError(
            f"With a tile of {tile}, this model keeps at least {get_mac_fraction():.0%} of its MACs. "
            "Raise --macs or lower --tile."
        )
    # The last removal may overshoot. Restore earlier ones, most important first, while the budget allows.
    blocked_pools = set()
    for candidate in reversed(removed):
        is_kept[candidate.group_ids] = True
        if candidate.pool_index in blocked_pools or get_mac_fraction() > macs:
            is_kept[candidate.group_ids] = False
            blocked_pools.add(candidate.pool_index)
    return keep_channels(model, [is_kept[ids] for ids in group_ids])


def find_prunable_groups(model: Model) -> list[ChannelIds]:
    """Each filter of an ungrouped convolution starts a channel group. A depthwise filter follows its input channel."""
    return find_channel_groups(model, lambda conv: conv.groups == 1)


def find_pools(group_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
    """Return the sets of groups that occur in the same nodes. If each pool keeps a group, no tensor becomes empty."""
    node_indices: dict[int, list[int]] = {}
    for index, ids in enumerate(group_ids):
        for group_id in set(ids.tolist()) - {FIXED_GROUP}:
            node_indices.setdefault(group_id, []).append(index)
    pools: dict[tuple[int, ...], list[int]] = {}
    for group_id, indices in sorted(node_indices.items()):
        pools.setdefault(tuple(indices), []).append(group_id)
    return [np.array(pool) for pool in pools.values()]


def keep_channels(model: Model, masks: Sequence[ChannelMask]) -> Model:
    """Return `model` with only the channels that each node's mask selects."""
    weights = {name: tensor[masks[int(name.partition(".")[0])]] for name, tensor in model.require_weights().items()}
    for index, conv in model.iter_convs():
        if conv.groups == 1:
            weights[f"{index}.weight"] = np.ascontiguousarray(weights[f"{index}.weight"][:, masks[conv.inputs[0]]])
    nodes = tuple(
        node.keep_channels([masks[operand] for operand in node.operands], mask)
        for node, mask in zip(model.graph, masks, strict=True)
    )
    return model.with_weights(weights, replace(model.graph, nodes=nodes))


def _list_candidates(model: Model, group_ids: Sequence[ChannelIds], tile: int) -> list[PruningCandidate]:
    """Return every removal that leaves its pool at least one tile, in order of increasing `importance_loss`."""
    importance, candidates = _compute_importance(model, group_ids), []
    for pool_index, pool in enumerate(find_pools(group_ids)):
        ranked = pool[np.argsort(-importance[pool], kind="stable")]
        for width in reversed(range(tile, len(pool), tile)):
            importance_loss = importance[ranked[width:]].sum() / (importance[pool].sum() or 1)
            candidates.append(PruningCandidate(importance_loss, pool_index, ranked[width : width + tile]))
    return sorted(candidates, key=lambda candidate: candidate.importance_loss)


def _count_macs(model: Model, masks: Sequence[ChannelMask]) -> float:
    return sum(
        model.count_node_macs(index) * masks[index].mean() * (masks[conv.inputs[0]].mean() if conv.groups == 1 else 1)
        for index, conv in model.iter_convs()
    )


def _compute_importance(model: Model, group_ids: Sequence[ChannelIds]) -> NDArray[np.float64]:
    """Return, for each group, the L1 norm of the filters that produce it times that of the weights that read it.

    Either norm alone is arbitrary, since the other can compensate. With batch norm, a filter's norm is its scale.
    """
    weights = model.require_weights()
    producer_norms, consumer_norms = np.zeros((2, max(map(np.max, group_ids)) + 1))
    for index, conv in model.iter_convs():
        if conv.groups == 1:
            magnitudes = np.abs(weights[f"{index}.weight"])
            output_norms = np.abs(weights[f"{index}.scale"]) if conv.batch_norm else magnitudes.sum((1, 2, 3))
            input_norms = np.abs(model.fold_batch_norm(index)[0]).sum((0, 2, 3))
            np.add.at(producer_norms, group_ids[index], output_norms / (output_norms.mean() or 1))
            np.add.at(consumer_norms, group_ids[conv.inputs[0]], input_norms / (input_norms.mean() or 1))
    return np.asarray(producer_norms * consumer_norms)

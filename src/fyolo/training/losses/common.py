"""The result type, class weighting and conflict resolution that the losses share."""

from typing import NamedTuple

import torch
from torch import Tensor

from fyolo.training.losses.box_ops import EPSILON


class LossTerms(NamedTuple):
    """The parts of a loss, whose sum is minimized."""

    box: Tensor
    objectness: Tensor
    classes: Tensor


def compute_class_weights(
    class_id: Tensor, class_count: int, power: float, is_positive: Tensor | None = None
) -> Tensor:
    """Return weights that favor rare classes, because mAP weights all classes equally.

    They average 1 where `is_positive` (default: everywhere), and are 0 elsewhere. All shapes are static.
    """
    mask = torch.ones_like(class_id, dtype=torch.float32) if is_positive is None else is_positive.float()
    counts = mask.new_zeros(class_count).scatter_add(0, class_id.flatten(), mask.flatten())
    weight = mask * counts.clamp(min=1)[class_id] ** -power
    return weight * mask.sum() / weight.sum().clamp(min=EPSILON)


def select_highest_priority(slot: Tensor, priority: Tensor) -> Tensor:
    """Return, for each distinct value of `slot`, the index of its entry with the highest `priority`."""
    by_priority = priority.argsort(descending=True, stable=True)
    slots, order = slot[by_priority].sort(stable=True)
    first = torch.ones_like(slots, dtype=torch.bool)
    first[1:] = slots[1:] != slots[:-1]
    return by_priority[order[first]]

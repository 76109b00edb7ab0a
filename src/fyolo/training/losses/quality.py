"""The default loss for YOLO heads: several candidates learn each box, and objectness learns how well they fit it."""

import torch
from torch import Tensor
from torch.nn import functional

from fyolo.training.batch import Targets
from fyolo.training.losses.box_ops import box_iou, generalized_box_iou, to_center_and_size
from fyolo.training.losses.candidates import Candidates, Predictions
from fyolo.training.losses.common import LossTerms, compute_class_weights, select_highest_priority

SCALE_XY = 2.0  # lets a candidate max_offset the boxes in the near half of the next cell
MAX_STRETCH = 4.0  # between an anchor's side and that of a box that it learns
BOX_GAIN = 2.0
CLASS_BALANCE_POWER = 0.5


def quality_loss(candidates: Candidates, predicted: Predictions, targets: Targets) -> LossTerms:
    boxes, objectness = predicted.xyxy.flatten(0, 1), predicted.objectness.flatten()
    slot, target = assign_targets(candidates, boxes.detach(), targets)
    iou, giou = generalized_box_iou(boxes.index_select(0, slot), targets.xyxy[target])
    quality = torch.zeros_like(objectness).index_copy_(0, slot, iou.detach())
    class_id = targets.class_id[target]
    classes = candidates.compute_class_loss(predicted.classes.flatten(0, 1).index_select(0, slot), class_id)
    weight = compute_class_weights(class_id, predicted.classes.shape[2], CLASS_BALANCE_POWER)
    weights = torch.ones_like(objectness).index_copy_(0, slot, weight)
    count = max(len(slot), len(predicted.xyxy))
    return LossTerms(
        BOX_GAIN * (weight * (1 - giou)).sum() / count,
        functional.binary_cross_entropy_with_logits(objectness, quality, weights, reduction="sum") / count,
        (weight * classes).sum() / count,
    )


def assign_targets(candidates: Candidates, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Pair candidates, numbered through the batch, with the targets that they learn.

    A target claims the anchors of about its shape in its own cell and, if it touches them, the two nearest.
    A candidate that is claimed twice goes to the target that it already fits best, unless it is another's first choice.
    """
    center, size = to_center_and_size(targets.xyxy[:, None, None])
    stretch = (size / candidates.prior).log().abs().amax(3)  # (targets, 1, anchors)
    best = stretch == stretch.amin(2, keepdim=True)
    position = center * candidates.grid_size
    own = position.floor().minimum(candidates.grid_size - 1)
    steps = own.new_tensor([[0, 0], [1, 0], [0, 1]])[:, None]
    cell = own + steps * torch.where(position - own < 0.5, -1, 1)  # (targets, 3, anchors, 2)
    max_offset = candidates.max_center_offset.minimum((1 + size * candidates.grid_size) / 2)
    reachable = (cell >= 0) & (cell < candidates.grid_size) & ((position - cell - 0.5).abs() <= max_offset)
    claimed = reachable.all(3) & (best | (stretch.exp() < MAX_STRETCH))
    target, step, anchor = claimed.nonzero(as_tuple=True)
    slot = targets.image_index[target] * candidates.count + candidates.get_indices(cell)[target, step, anchor]
    iou, _ = box_iou(boxes.index_select(0, slot), targets.xyxy.index_select(0, target))
    selected = select_highest_priority(slot, iou + (best[target, 0, anchor] & (step == 0)))
    return slot[selected], target[selected]

"""The loss for anchor-free heads: each box is assigned to the cells that already predict it best (Feng et al., 2021).

All shapes are independent of tensor values, so the loss can be captured in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fyolo.training.batch import LabelCoverage, Targets
from fyolo.training.losses.box_ops import EPSILON, box_iou, generalized_box_iou, to_center_and_size
from fyolo.training.losses.candidates import Candidates, Predictions
from fyolo.training.losses.common import LossTerms, compute_class_weights

SCORE_POWER, IOU_POWER = 0.5, 6.0  # the alignment metric is score ** SCORE_POWER * iou ** IOU_POWER
TOP_K = 10  # candidates for each box
WINDOW_RADIUS = 2  # cells around a box's center, on each head
MIN_HALF_SIDE = 6  # pixels; smaller boxes are widened for the assignment, so that each contains a cell center
BOX_GAIN, OBJECTNESS_GAIN = 7.0, 0.3
CLASS_BALANCE_POWER = 0.25
MAX_PROBABILITY = 1 - 1e-5
_IOU_LEVELS = 1 << 16
_EXCLUDED = -1e4  # the logarithm of the metric of a pair that cannot be assigned


class Assignment(NamedTuple):
    """For each (image, candidate): the index of its target, and its target score, which is 0 for background."""

    target_index: Tensor
    score: Tensor


def task_aligned_loss(candidates: Candidates, predicted: Predictions, targets: Targets) -> LossTerms:
    """GIoU, cross-entropy on objectness times class probability, and a smaller one on objectness alone.

    The last term keeps objectness low on background, where the decoder then skips the class logits.
    """
    targets = targets.pad_to(1)  # background candidates index the first target, also in a batch without boxes
    target_index, score = assign_targets(candidates, predicted, targets)
    _, giou = generalized_box_iou(predicted.xyxy, targets.xyxy[target_index])

    objectness, classes = predicted.objectness, predicted.classes.float()
    negative = torch.log1p((objectness.sigmoid() * -MAX_PROBABILITY)[..., None] * classes.sigmoid())
    objectness_loss = functional.softplus(objectness) - score * objectness
    assigned_class = targets.class_id[target_index]
    assigned_logit = classes.gather(2, assigned_class[..., None])[..., 0]
    log_probability = functional.logsigmoid(objectness) + functional.logsigmoid(assigned_logit)
    log_complement = torch.log1p(log_probability.exp() * -MAX_PROBABILITY)
    weight = compute_class_weights(assigned_class, classes.shape[2], CLASS_BALANCE_POWER, score > 0)
    # For an assigned class, this replaces its term in `negative` with the weighted soft-target one.
    positive = weight * (score * log_probability + (1 - score) * log_complement) - (score > 0) * log_complement
    if targets.coverage is not None:
        is_labeled = _get_labeled_classes(candidates, targets.coverage)
        negative, objectness_loss = negative * is_labeled, objectness_loss * is_labeled.all(2)

    total_score = score.sum().clamp(min=1)
    return LossTerms(
        BOX_GAIN * (weight * score * (1 - giou)).sum() / total_score,
        OBJECTNESS_GAIN * objectness_loss.sum() / total_score,
        -(negative.sum(2) + positive).sum() / total_score,
    )


@torch.no_grad()
def assign_targets(candidates: Candidates, predicted: Predictions, targets: Targets) -> Assignment:
    """Assign each target its `TOP_K` best candidates. A candidate that several select goes to the highest IoU.

    A target's scores are proportional to the alignment metric, and the highest equals its best IoU.
    """
    slot, is_eligible = _list_eligible_candidates(candidates, targets)
    iou, _ = box_iou(predicted.xyxy.flatten(0, 1)[slot], targets.xyxy[:, None])
    logits = predicted.objectness.flatten()[slot], predicted.classes.flatten(0, 1)[slot, targets.class_id[:, None]]
    log_score = functional.logsigmoid(logits[0]) + functional.logsigmoid(logits[1].float())
    log_metric = SCORE_POWER * log_score + IOU_POWER * (iou + EPSILON).log()
    log_metric, column = torch.where(is_eligible, log_metric, _EXCLUDED).topk(min(TOP_K, slot.shape[1]))
    slot, iou, is_selected = slot.gather(1, column), iou.gather(1, column), is_eligible.gather(1, column)

    # The priority encodes the IoU and then the pair's index, so its maximum identifies one pair.
    pair_count = slot.numel()
    pair_index = torch.arange(pair_count, device=slot.device).view_as(slot)
    priority = ((iou.nan_to_num() * _IOU_LEVELS).long() + 1) * pair_count + pair_index
    priority = torch.where(is_selected, priority, 0)
    winner = priority.new_zeros(predicted.objectness.numel()).scatter_reduce(
        0, slot.flatten(), priority.flatten(), "amax"
    )
    is_selected = is_selected & (winner[slot] == priority)

    log_metric = torch.where(is_selected, log_metric, _EXCLUDED)
    score = (log_metric - log_metric.amax(1, keepdim=True)).exp() * (iou * is_selected).amax(1, keepdim=True)
    winner = winner.view_as(predicted.objectness)
    pair = winner % pair_count
    return Assignment(pair // slot.shape[1], score.flatten()[pair] * (winner > 0))


def _list_eligible_candidates(candidates: Candidates, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return, for each target, the batch-wide indices of the candidates near its center, and which may predict it."""
    center, size = to_center_and_size(targets.xyxy[:, None, None])
    position = center * candidates.grid_size
    steps = torch.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1, device=position.device)
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2).view(-1, 1, 2)
    cell = position.floor() + offsets  # (targets, window, heads, 2)
    half_side = (size / 2).maximum(MIN_HALF_SIDE / candidates.input_size) * candidates.grid_size
    is_near = (position - cell - 0.5).abs() < half_side.minimum(candidates.max_center_offset)
    is_eligible = (is_near & (cell >= 0) & (cell < candidates.grid_size)).all(3).flatten(1)
    is_eligible = is_eligible & (targets.xyxy[:, 2:3] > targets.xyxy[:, :1])
    slot = targets.image_index[:, None] * candidates.count + candidates.get_indices(cell).flatten(1)
    return slot * is_eligible, is_eligible


def _get_labeled_classes(candidates: Candidates, coverage: LabelCoverage) -> Tensor:
    """Return (batch, candidates, classes): whether the class is annotated in the tile of the candidate's cell."""
    is_right, is_lower = (candidates.center >= coverage.split_xy[:, None]).long().unbind(2)
    image_index = torch.arange(len(is_right), device=is_right.device)[:, None]
    return coverage.is_labeled[image_index, is_right + 2 * is_lower]

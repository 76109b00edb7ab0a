"""SSD's multibox loss with hard negatives (Liu et al., 2016)."""

import torch
from torch import Tensor
from torch.nn import functional

from fyolo.model.heads import SSD_CENTER_VARIANCE, SSD_SIZE_VARIANCE
from fyolo.training.batch import Targets
from fyolo.training.losses.box_ops import box_iou, to_center_and_size
from fyolo.training.losses.candidates import Candidates, Predictions
from fyolo.training.losses.common import LossTerms, select_highest_priority

MATCH_IOU = 0.5
NEGATIVES_PER_POSITIVE = 3


def multibox_loss(candidates: Candidates, predicted: Predictions, targets: Targets) -> LossTerms:
    candidate, target = match_priors(candidates, targets)
    positives = targets.image_index[target], candidate

    predicted_center, predicted_size = to_center_and_size(predicted.xyxy[positives])
    center, size = to_center_and_size(targets.xyxy[target])
    shift = (predicted_center - center) / (candidates.prior[candidates.anchor[candidate]] * SSD_CENTER_VARIANCE)
    errors = torch.cat([shift, (predicted_size / size).log() / SSD_SIZE_VARIANCE])
    box = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum")

    cross_entropy = -torch.cat([predicted.objectness[..., None], predicted.classes.float()], 2).log_softmax(2)
    positive = torch.zeros_like(predicted.objectness, dtype=torch.bool)
    positive[positives] = True
    hardest = cross_entropy[..., 0].masked_fill(positive, 0).sort(1, descending=True).values
    # An image without objects still teaches something.
    quota = NEGATIVES_PER_POSITIVE * positive.sum(1, keepdim=True).clamp(min=1)
    negatives = (hardest * (torch.arange(candidates.count, device=quota.device) < quota)).sum()
    classes = cross_entropy[*positives, targets.class_id[target] + 1].sum()
    return LossTerms(*(term / max(len(target), 1) for term in (box, negatives, classes)))


def match_priors(candidates: Candidates, targets: Targets) -> tuple[Tensor, Tensor]:
    """Pair candidates with targets: each target's best prior, and every prior that overlaps one well."""
    center = candidates.center
    half = candidates.prior[candidates.anchor] / 2
    iou, _ = box_iou(targets.xyxy[:, None], torch.cat([center - half, center + half], 1))
    # Every prior that wholly covers a small box has the same IoU with it. The nearest should win.
    distance = (to_center_and_size(targets.xyxy)[0][:, None] - center).abs().sum(2)
    priority = iou.scatter(1, (iou - 1e-3 * distance).argmax(1, keepdim=True), 2.0)
    target, candidate = (priority >= MATCH_IOU).nonzero(as_tuple=True)
    selected = select_highest_priority(
        targets.image_index[target] * candidates.count + candidate, priority[target, candidate]
    )
    return candidate[selected], target[selected]

"""The first paper's loss, in the form that Darknet's region layer gives it (YOLOv2): one candidate learns each box."""

import torch

from fyolo.training.batch import Targets
from fyolo.training.losses.box_ops import box_iou, compute_area, to_center_and_size
from fyolo.training.losses.candidates import Candidates, Predictions
from fyolo.training.losses.common import LossTerms, select_highest_priority

OBJECT_SCALE = 5.0
IGNORE_IOU = 0.5  # a candidate that overlaps a box this well is not taught that it is background


def region_loss(candidates: Candidates, predicted: Predictions, targets: Targets) -> LossTerms:
    """Squared errors are halved, so that the gradients are Darknet's deltas."""
    center, size = to_center_and_size(targets.xyxy)
    intersection = compute_area(size[:, None].minimum(candidates.prior))
    shape_iou, anchor = (
        intersection / (compute_area(size)[:, None] + compute_area(candidates.prior) - intersection)
    ).max(1)
    cell = (center[:, None] * candidates.grid_size).floor().minimum(candidates.grid_size - 1)
    candidate = candidates.get_indices(cell).gather(1, anchor[:, None])[:, 0]
    selected = select_highest_priority(targets.image_index * candidates.count + candidate, shape_iou)
    positives = targets.image_index[selected], candidate[selected]

    predicted_center, predicted_size = to_center_and_size(predicted.xyxy[positives])
    errors = ((predicted_center - center[selected]) * candidates.grid_size[anchor[selected]]) ** 2 + (
        predicted_size / size[selected]
    ).log() ** 2
    box = ((2 - compute_area(size[selected])) * errors.sum(1)).sum() / 2

    iou, _ = box_iou(predicted.xyxy.detach()[targets.image_index], targets.xyxy[:, None])
    background = (
        torch.zeros_like(predicted.objectness).index_add_(0, targets.image_index, (iou > IGNORE_IOU).float()) == 0
    )
    background[positives] = False
    confidence = predicted.objectness.sigmoid()
    objectness = (OBJECT_SCALE * ((1 - confidence[positives]) ** 2).sum() + (confidence**2 * background).sum()) / 2

    classes = candidates.compute_class_loss(predicted.classes[positives], targets.class_id[selected]).sum()
    return LossTerms(*(term / len(predicted.xyxy) for term in (box, objectness, classes)))

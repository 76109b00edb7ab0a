"""How far a model's detections are from those in fp32. It needs no labels."""

from collections.abc import Iterable, Sequence

import numpy as np

from fyolo.model.heads import box_iou
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model
from fyolo.model.reference import decode_heads

_MIN_SCORE = 0.05  # lower scores are mostly background
_MAX_CANDIDATES = 300  # for each image
_MIN_IOU = 0.6
_SCORE_LIMITS = 0.01, 0.99
_BOX_WEIGHT = 20  # an edge that moves by 1/20 of its box counts like an error of 1 in a logit
_MAX_EDGE_ERROR = 0.1  # as a fraction of the box


def measure_error_variance(
    model: Model, fp32_outputs: Iterable[Sequence[Floats]], outputs: Iterable[Sequence[Floats]]
) -> float:
    """Return the mean squared error of the score logits plus that of the box edges, weighted by the scores.

    `fp32_outputs` and `outputs` have the output tensors of each image. A candidate counts with the highest score of
    those that overlap it, because it does not matter which cell reports an object.
    """
    total_error = total_weight = 0.0
    for image_outputs in zip(fp32_outputs, outputs, strict=True):
        (fp32_boxes, fp32_scores), (boxes, scores) = (decode_heads(model, each) for each in image_outputs)
        max_scores = np.maximum(fp32_scores, scores)
        rows, class_ids = np.nonzero(max_scores > _MIN_SCORE)
        top = np.argsort(-max_scores[rows, class_ids])[:_MAX_CANDIDATES]
        rows, class_ids = rows[top], class_ids[top]
        fp32_boxes, boxes, weights = fp32_boxes[rows], boxes[rows], max_scores[rows, class_ids]

        is_neighbor = (box_iou(fp32_boxes, fp32_boxes) >= _MIN_IOU) & (class_ids[:, None] == class_ids)
        np.fill_diagonal(is_neighbor, True)
        fp32_logits, logits = (
            _compute_logits((is_neighbor * each[rows, class_ids]).max(1, initial=0)) for each in (fp32_scores, scores)
        )
        weights = weights / is_neighbor.sum(1)  # so that an object counts once
        sizes = np.tile(fp32_boxes[:, 2:] - fp32_boxes[:, :2], 2).clip(1e-3)
        edge_errors = (np.abs(boxes - fp32_boxes) / sizes).clip(max=_MAX_EDGE_ERROR)
        total_error += weights @ (np.square(logits - fp32_logits) + np.square(_BOX_WEIGHT * edge_errors).mean(1))
        total_weight += weights.sum()
    return float(total_error / total_weight) if total_weight else 0.0


def _compute_logits(scores: Array) -> Array:
    clipped = scores.clip(*_SCORE_LIMITS)
    return np.asarray(np.log(clipped / (1 - clipped)))

"""
Average precision at IoU 0.5, by the rules of the Pascal VOC development kit.

Images are matched one by one and ranked afterwards, so a resampled set of images needs no second matching.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.sample import Sample
from fyolo.evaluation.prediction import Prediction
from fyolo.model.heads import box_iou

MIN_IOU = 0.5
ELEVEN_RECALLS = np.arange(11) / 10
_MAX_BOX_PAIRS = 1 << 20  # whose IoU is in memory at once


class Matches(NamedTuple):
    """The scored predictions of one image, and the class of each ground-truth object that is not ignored."""

    confidence: NDArray[np.floating]
    class_id: NDArray[np.integer]
    true_positive: NDArray[np.bool_]
    target_class_id: NDArray[np.integer]


class Assignment(NamedTuple):
    """The predictions of one image in descending confidence, and the outcome of each."""

    ranked: Prediction
    object_index: NDArray[np.intp]  # valid for true positives
    true_positive: NDArray[np.bool_]
    is_scored: NDArray[np.bool_]  # False for a detection of a difficult object or a crowd


class PrecisionRecallCurve(NamedTuple):
    """One class's precision and recall at each true positive, in descending confidence."""

    recall: NDArray[np.floating]
    precision: NDArray[np.floating]  # the maximum at this recall or any higher one

    def interpolate_precision(self, recalls: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.append(self.precision, 0)[np.searchsorted(self.recall, recalls)]

    @property
    def eleven_point(self) -> float:
        """The AP of VOC2007."""
        return float(self.interpolate_precision(ELEVEN_RECALLS).mean())

    @property
    def all_point(self) -> float:
        """The AP of VOC2010 and later: the area under the curve."""
        return float(np.diff(self.recall, prepend=0) @ self.precision)


def assign_predictions(sample: Sample, prediction: Prediction) -> Assignment:
    """Assign each prediction to the same-class object of highest IoU.

    Only an object's first match is a true positive.
    """
    ranked = prediction.select_rows(np.argsort(-prediction.confidence, kind="stable"))
    count = len(ranked.confidence)
    object_index, (true_positive, is_matched, is_ignored) = np.zeros(count, np.intp), np.zeros((3, count), bool)
    if len(sample.xyxy):
        step = max(1, _MAX_BOX_PAIRS // len(sample.xyxy))
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            iou = box_iou(ranked.xyxy[rows], sample.xyxy, sample.crowd) * (
                ranked.class_id[rows, None] == sample.class_id
            )
            non_crowd_iou = iou * ~sample.crowd
            object_index[rows], is_matched[rows] = non_crowd_iou.argmax(1), non_crowd_iou.max(1) >= MIN_IOU
            in_crowd = (iou[:, sample.crowd] >= MIN_IOU).any(1)
            is_ignored[rows] = np.where(is_matched[rows], sample.difficult[object_index[rows]], in_crowd)
        true_positive[np.flatnonzero(is_matched)[np.unique(object_index[is_matched], return_index=True)[1]]] = True
    return Assignment(ranked, object_index, true_positive, ~is_ignored)


def match_predictions(sample: Sample, prediction: Prediction) -> Matches:
    ranked, _, true_positive, is_scored = assign_predictions(sample, prediction)
    target_class_id = sample.class_id[~(sample.difficult | sample.crowd)]
    return Matches(ranked.confidence[is_scored], ranked.class_id[is_scored], true_positive[is_scored], target_class_id)


def concatenate_matches(matches: Sequence[Matches]) -> Matches:
    return Matches(*map(np.concatenate, zip(*matches, strict=True)))


def compute_curves(matches: Sequence[Matches]) -> dict[int, PrecisionRecallCurve]:
    """Return the curve of each class that has a ground-truth object."""
    confidence, class_id, true_positive, target_class_id = concatenate_matches(matches)
    order = np.lexsort((-confidence, class_id))
    class_id, true_positive = class_id[order], true_positive[order]
    curves = {}
    for current_class, object_count in zip(*np.unique(target_class_id, return_counts=True), strict=True):
        start, stop = np.searchsorted(class_id, [current_class, current_class + 1])
        ranks = np.flatnonzero(true_positive[start:stop]) + 1
        true_positive_counts = np.arange(1, len(ranks) + 1)
        curves[int(current_class)] = PrecisionRecallCurve(
            true_positive_counts / object_count, np.maximum.accumulate((true_positive_counts / ranks)[::-1])[::-1]
        )
    return curves

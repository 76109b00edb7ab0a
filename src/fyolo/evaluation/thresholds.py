"""Precision, recall and F1 by confidence threshold, at IoU 0.5."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fyolo.evaluation.voc import Matches

# Two decimals, so that passing a printed threshold as `conf` reproduces its scores.
CANDIDATE_THRESHOLDS = np.arange(1, 100) / 100


class OperatingPoint(NamedTuple):
    """The scores of the boxes whose confidence exceeds `conf`. A ratio is None if its denominator is 0."""

    conf: float
    precision: float | None
    recall: float | None
    f1: float
    true_positives: int
    false_positives: int
    false_negatives: int


class ThresholdCurve(NamedTuple):
    """The matched predictions of one class, or of all classes together."""

    true_positive_confidence: NDArray[np.floating]  # ascending, like `false_positive_confidence`
    false_positive_confidence: NDArray[np.floating]
    object_count: int

    @classmethod
    def from_matches(cls, matches: Matches, class_id: int | None = None) -> Self:
        confidence, true_positive, object_count = (
            matches.confidence,
            matches.true_positive,
            len(matches.target_class_id),
        )
        if class_id is not None:
            rows = matches.class_id == class_id
            confidence, true_positive = confidence[rows], true_positive[rows]
            object_count = int((matches.target_class_id == class_id).sum())
        return cls(np.sort(confidence[true_positive]), np.sort(confidence[~true_positive]), object_count)

    def score_threshold(self, conf: float) -> OperatingPoint:
        true_positives, false_positives = (
            # `conf` is rounded to the dtype of the confidences, as in the detector.
            len(confidence) - int(confidence.searchsorted(confidence.dtype.type(conf), "right"))
            for confidence in (self.true_positive_confidence, self.false_positive_confidence)
        )
        prediction_count = true_positives + false_positives
        return OperatingPoint(
            conf,
            true_positives / prediction_count if prediction_count else None,
            true_positives / self.object_count if self.object_count else None,
            2 * true_positives / max(1, prediction_count + self.object_count),
            true_positives,
            false_positives,
            self.object_count - true_positives,
        )

    def score_candidates(self) -> list[OperatingPoint]:
        return [self.score_threshold(conf) for conf in CANDIDATE_THRESHOLDS.tolist()]

    def find_best_threshold(self) -> OperatingPoint | None:
        """Return the candidate with the highest F1 (the median one of a tie), or None if F1 is always 0."""
        points = self.score_candidates()
        max_f1 = max(point.f1 for point in points)
        best_points = [point for point in points if point.f1 == max_f1]
        return best_points[len(best_points) // 2] if max_f1 else None

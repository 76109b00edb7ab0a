"""What a detector gets right and wrong at a confidence threshold, and which thresholds are best."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.sample import Sample
from fyolo.evaluation import voc
from fyolo.evaluation.confusion import BACKGROUND, ImageErrors, find_errors
from fyolo.evaluation.prediction import Prediction
from fyolo.evaluation.thresholds import OperatingPoint, ThresholdCurve

MAX_WORST_IMAGES = 16


class ThresholdScores(NamedTuple):
    at_conf: OperatingPoint
    best: OperatingPoint | None  # None if there is no true positive at any threshold

    def to_dict(self) -> dict[str, Any]:
        return {**self.at_conf._asdict(), "best": self.best._asdict() if self.best else None}


class Confusion(NamedTuple):
    """A nonzero cell of the confusion matrix. None is the background."""

    actual: str | None
    predicted: str | None
    boxes: int


@dataclass(frozen=True, eq=False, repr=False)
class ThresholdAnalysis:
    """Scores at the threshold `conf`, by VOC's matching at IoU 0.5. Each is computed on first access."""

    samples: Sequence[Sample]
    predictions: Sequence[Prediction]  # one for each sample, including the boxes below `conf`
    names: Sequence[str]
    conf: float

    def __repr__(self) -> str:
        return f"<ThresholdAnalysis at conf={self.conf:g}: f1={self.overall.at_conf.f1:.3f}>"

    @cached_property
    def curve(self) -> ThresholdCurve:
        """The boxes of all classes together."""
        return ThresholdCurve.from_matches(self._matches)

    @cached_property
    def overall(self) -> ThresholdScores:
        return self._score_curve(self.curve)

    @cached_property
    def per_class(self) -> dict[str, ThresholdScores]:
        """The classes that have an object, or a false positive at `conf`."""
        matches = self._matches
        class_ids = np.union1d(matches.target_class_id, matches.class_id[matches.confidence > self.conf])
        return {
            self.names[class_id]: self._score_curve(ThresholdCurve.from_matches(matches, class_id))
            for class_id in class_ids.tolist()
        }

    @cached_property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """Box counts by actual class (row) and predicted class (column). The last of each is the background."""
        matrix = np.zeros((len(self.names) + 1,) * 2, np.int64)
        for pair, count in self.class_pair_counts.items():
            matrix[pair] = count
        return matrix

    @property
    def confusions(self) -> list[Confusion]:
        """The nonzero cells of `confusion_matrix`, largest first."""
        names = {BACKGROUND: None, **dict(enumerate(self.names))}
        cells = self.class_pair_counts.most_common()
        return [Confusion(names[actual], names[predicted], count) for (actual, predicted), count in cells]

    @cached_property
    def class_pair_counts(self) -> Counter[tuple[int, int]]:
        return Counter(pair for image in self._errors for pair in image.iter_class_pairs())

    @property
    def worst_images(self) -> list[ImageErrors]:
        """Up to `MAX_WORST_IMAGES` images, in descending number of false positives plus false negatives."""
        images = [image for image in self._errors if image.error_count]
        return sorted(images, key=lambda image: -image.error_count)[:MAX_WORST_IMAGES]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.overall.to_dict(),
            "per_class": {name: scores.to_dict() for name, scores in self.per_class.items()},
            "confusions": [cell._asdict() for cell in self.confusions],
            "worst_images": [
                {
                    "path": str(image.sample.path),
                    "false_positives": len(image.false_positives.class_id),
                    "false_negatives": len(image.missed_indices),
                }
                for image in self.worst_images
            ],
        }

    @cached_property
    def _matches(self) -> voc.Matches:
        return voc.concatenate_matches(list(map(voc.match_predictions, self.samples, self.predictions, strict=True)))

    @cached_property
    def _errors(self) -> list[ImageErrors]:
        predictions = (prediction.apply_threshold(self.conf) for prediction in self.predictions)
        return list(map(find_errors, self.samples, predictions, strict=True))

    def _score_curve(self, curve: ThresholdCurve) -> ThresholdScores:
        return ThresholdScores(curve.score_threshold(self.conf), curve.find_best_threshold())

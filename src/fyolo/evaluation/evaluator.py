"""Run a detector over labeled images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fyolo.data.sample import Sample
from fyolo.errors import ImageError
from fyolo.evaluation.class_mapping import match_classes
from fyolo.evaluation.coco import MAX_DETECTIONS, get_detection_limit
from fyolo.evaluation.metrics import Scores
from fyolo.evaluation.prediction import Prediction
from fyolo.parallel import ordered_map
from fyolo.runtime.detections import Detections

# Darknet's evaluation settings, which the papers' results use. `max_det` is raised for crowded images.
EVALUATION_SETTINGS: dict[str, Any] = {"conf": 0.005, "iou": 0.45, "max_det": MAX_DETECTIONS}


class DetectorProtocol(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    def __call__(self, image: Path, /, *, conf: float, iou: float, max_det: int) -> Detections: ...


def evaluate(detector: DetectorProtocol, samples: Sequence[Sample], names: Sequence[str]) -> Scores:
    """Score `detector` on `samples`, whose classes are `names`, with `EVALUATION_SETTINGS`."""
    predictions = []
    for outcome in predict_samples(detector, samples, names):
        if isinstance(outcome, ImageError):
            raise outcome
        predictions.append(outcome)
    return Scores(samples, predictions, names)


def predict_samples(
    detector: DetectorProtocol,
    samples: Sequence[Sample],
    names: Sequence[str],
    workers: int | None = None,
    **settings: Any,
) -> Iterator[Prediction | ImageError]:
    """Yield each sample's prediction, with class ids that index `names`, or the error from reading its image.

    `settings` override `EVALUATION_SETTINGS`.
    """
    settings = EVALUATION_SETTINGS | {"max_det": get_detection_limit(samples)} | settings
    to_data = np.array(
        [-1 if class_id is None else class_id for class_id in match_classes(detector.names, names).to_data]
    )

    def predict_sample(sample: Sample) -> Prediction | ImageError:
        try:
            detections = detector(sample.path, **settings)
        except ImageError as error:
            return error
        class_id = to_data[detections.class_id]
        is_mapped = class_id >= 0
        return Prediction(detections.xyxy[is_mapped], detections.confidence[is_mapped], class_id[is_mapped])

    return ordered_map(predict_sample, samples, workers)

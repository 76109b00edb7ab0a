"""The metrics of one set of predictions. Each is computed on first access."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.sample import Sample
from fyolo.errors import DataError
from fyolo.evaluation import coco, voc
from fyolo.evaluation.prediction import Prediction

IOU_50, IOU_75 = 0, 5  # indices into COCO's ten IoU thresholds


class ClassScore(NamedTuple):
    boxes: int
    ap50_voc07: float
    ap50_all_point: float
    ap50: float
    ap: float


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """Scores from 0 to 1. Means are over the classes that have a ground-truth object, detected or not."""

    samples: Sequence[Sample]
    predictions: Sequence[Prediction]  # one for each sample
    names: Sequence[str]

    def __post_init__(self) -> None:
        if all((sample.difficult | sample.crowd).all() for sample in self.samples):
            raise DataError("There is nothing to score: no readable image has a box that is not difficult or a crowd.")

    def __repr__(self) -> str:
        return f"<Scores on {len(self.samples):,} images: map50_voc07={self.map50_voc07:.3f}>"

    @property
    def map50_voc07(self) -> float:
        """VOC2007's 11-point mAP, the papers' metric. Like `map50_all_point`, it is fast and needs no extra."""
        return float(np.mean([curve.eleven_point for curve in self.curves.values()]))

    @property
    def map50_all_point(self) -> float:
        return float(np.mean([curve.all_point for curve in self.curves.values()]))

    @property
    def map50(self) -> float:
        return float(np.nanmean(self._coco["all"][IOU_50]))

    @property
    def map75(self) -> float:
        return float(np.nanmean(self._coco["all"][IOU_75]))

    @property
    def map(self) -> float:
        """COCO's primary metric: the mean over IoU 0.5 to 0.95."""
        return float(np.nanmean(self._coco["all"]))

    @property
    def map_by_size(self) -> dict[str, float | None]:
        """`map` for small, medium and large objects; None where there are none."""
        sized = {size: table for size, table in self._coco.items() if size != "all"}
        return {size: None if np.isnan(table).all() else float(np.nanmean(table)) for size, table in sized.items()}

    @cached_property
    def per_class(self) -> dict[str, ClassScore]:
        box_counts, table = (
            np.bincount(np.concatenate([image.target_class_id for image in self.matches])),
            self._coco["all"],
        )
        return {
            self.names[class_id]: ClassScore(
                int(box_counts[class_id]),
                curve.eleven_point,
                curve.all_point,
                float(table[IOU_50, class_id]),
                float(table[:, class_id].mean()),
            )
            for class_id, curve in self.curves.items()
        }

    @cached_property
    def matches(self) -> list[voc.Matches]:
        return [voc.match_predictions(*pair) for pair in zip(self.samples, self.predictions, strict=True)]

    @cached_property
    def curves(self) -> dict[int, voc.PrecisionRecallCurve]:
        return voc.compute_curves(self.matches)

    @cached_property
    def _coco(self) -> dict[str, NDArray[np.float64]]:
        return coco.compute_average_precision(self.samples, self.predictions, len(self.names))

    def to_dict(self) -> dict[str, Any]:
        return {
            "images": len(self.samples),
            **{key: getattr(self, key) for key in ("map50_voc07", "map50_all_point", "map50", "map75", "map")},
            **{f"map_{size}": score for size, score in self.map_by_size.items()},
            "per_class": {name: score._asdict() for name, score in self.per_class.items()},
        }

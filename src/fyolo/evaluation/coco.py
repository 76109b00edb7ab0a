"""COCO average precision, computed by faster-coco-eval, and the COCO results format."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.data.sample import Sample
from fyolo.errors import require_extra
from fyolo.evaluation.prediction import Prediction

Table = NDArray[np.float64]

IOU_THRESHOLD_COUNT = 10
MAX_DETECTIONS = 100
DETECTIONS_PER_OBJECT = 2  # beyond `MAX_DETECTIONS`, so that false positives do not displace true ones
AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
# The evaluator has no flag for VOC's difficult objects, but it likewise ignores objects outside every area range.
IGNORED_AREA = -1.0


def get_detection_limit(samples: Sequence[Sample]) -> int:
    """Return the number of boxes to detect per image: COCO's 100, unless one of `samples` has more objects."""
    max_object_count = max((len(sample.xyxy) for sample in samples), default=0)
    return MAX_DETECTIONS if max_object_count <= MAX_DETECTIONS else DETECTIONS_PER_OBJECT * max_object_count


def compute_average_precision(
    samples: Sequence[Sample], predictions: Sequence[Prediction], class_count: int
) -> dict[str, Table]:
    """Return AP by IoU threshold (0.5 to 0.95) and class for each of `AREAS`. It is NaN without ground truth."""
    ground_truth = _group_by_class(
        [(s.class_id, s.xyxy, np.where(s.difficult, IGNORED_AREA, s.area), s.crowd) for s in samples], class_count
    )
    detections = _group_by_class([(p.class_id, p.xyxy, p.confidence) for p in predictions], class_count)
    if (max_detections := get_detection_limit(samples)) > MAX_DETECTIONS:  # COCO's protocol does not apply
        max_detections = max(max_detections, *(len(prediction.xyxy) for prediction in predictions))
    table = np.full((len(AREAS), IOU_THRESHOLD_COUNT, class_count), np.nan)
    # One class at a time: otherwise the evaluator takes time and memory for every (image, class) pair.
    for class_id, (objects, boxes) in enumerate(zip(ground_truth, detections, strict=True)):
        if len(objects):
            table[..., class_id] = _score_class(objects, boxes, max_detections)
    return dict(zip(AREAS, table, strict=True))


def to_coco_results(
    prediction: Prediction, image_id: int | str, category_ids: Sequence[int | str | None]
) -> Iterator[dict[str, Any]]:
    """Yield one image's rows of a results file, skipping classes whose entry in `category_ids` is None."""
    columns = _to_coco_bbox(prediction.xyxy).tolist(), prediction.confidence.tolist(), prediction.class_id.tolist()
    for bbox, score, class_id in zip(*columns, strict=True):
        if (category_id := category_ids[class_id]) is not None:
            yield {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score}


def _group_by_class(images: list[tuple[NDArray[Any], ...]], class_count: int) -> list[Table]:
    """Convert each image's columns (class_id, xyxy, others) to each class's rows (image, x, y, w, h, others)."""
    class_id, xyxy, *others = map(np.concatenate, zip(*images, strict=True))
    # Images are identified by index, so that one that is sampled twice counts twice.
    image = np.repeat(np.arange(len(images)), [len(columns[0]) for columns in images])
    rows = np.column_stack([image, _to_coco_bbox(xyxy), *others])[np.argsort(class_id, kind="stable")]
    return np.split(rows, np.bincount(class_id, minlength=class_count).cumsum()[:-1])


def _score_class(objects: Table, boxes: Table, max_detections: int) -> Table:
    with require_extra("eval"):
        from faster_coco_eval import COCO, COCOeval_faster

    images = [{"id": int(image)} for image in np.union1d(objects[:, 0], boxes[:, 0]).tolist()]

    def build_coco(rows: Table, **columns: NDArray[Any]) -> Any:
        columns |= {"id": np.arange(len(rows)) + 1, "image_id": rows[:, 0].astype(int), "bbox": rows[:, 1:5]}
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        records = [dict(zip(columns, row, strict=True), category_id=0) for row in values]
        return COCO(
            {"images": images, "categories": [{"id": 0}], "annotations": records}, print_function=_discard_output
        )

    ground_truth = build_coco(objects, area=objects[:, 5], iscrowd=objects[:, 6].astype(int))
    detections = build_coco(boxes, area=boxes[:, 3] * boxes[:, 4], score=boxes[:, 5])
    evaluator = COCOeval_faster(ground_truth, detections, "bbox", print_function=_discard_output)
    evaluator.params.maxDets = [max_detections]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [list(span) for span in AREAS.values()], list(AREAS)
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, 0, :, 0].mean(1).T  # from (threshold, recall, class, area, limit)
    return np.where(precision < 0, np.nan, precision)


def _to_coco_bbox(xyxy: NDArray[np.floating]) -> Table:
    boxes = xyxy.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _discard_output(*_: object) -> None:
    pass

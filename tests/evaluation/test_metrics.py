"""The metrics against pycocotools, and against a naive implementation of VOC's rules."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fyolo.data import Sample
from fyolo.errors import DataError
from fyolo.evaluation import Prediction, Scores

NAMES = ("a", "b", "c", "never labeled")
A, B, ELSEWHERE = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]


def sample(xyxy, class_id=0, difficult=False, crowd=False, area=100):
    xyxy = np.array(xyxy, float).reshape(-1, 4)
    columns = (np.full(len(xyxy), column) for column in (class_id, difficult, crowd, area))
    return Sample(Path("a.jpg"), (500, 500), xyxy, *columns, image_id=0)


def ranked(*xyxy):
    return Prediction(
        np.array(xyxy, np.float32).reshape(-1, 4), -np.arange(len(xyxy)) / 100 + 1, np.zeros(len(xyxy), int)
    )


def scene(seed, difficult=0.0, crowd=0.0):
    """Objects of all sizes, and predictions that are near, repeated, wrong, and tied in confidence."""
    rng = np.random.default_rng(seed)
    samples, predictions = [], []
    for count in [8, *rng.integers(0, 9, 12)]:
        corner, sides = rng.integers(0, 150, (count, 2)), rng.integers(4, 150, (count, 2))
        xyxy, class_id = np.hstack([corner, corner + sides]), rng.integers(0, 3, count)
        flags = rng.random((2, count)) < [[difficult], [crowd]]
        samples.append(sample(xyxy, class_id, *flags, area=sides.prod(1) * rng.uniform(0.4, 1, count)))
        rows = rng.integers(0, max(count, 1), rng.integers(0, 3 * count + 1))
        near = xyxy[rows] + np.tile(sides[rows], 2) * rng.normal(0, 0.1, (len(rows), 4))
        classes = np.where(rng.random(len(rows)) < 0.8, class_id[rows], rng.integers(0, 4, len(rows)))
        predictions.append(Prediction(near.round().astype(np.float32), rng.random(len(rows)).round(1), classes))
    return samples, predictions


def compute_naive_voc_ap(samples, predictions, class_id):
    """The 11-point and the all-point AP of one class, one prediction at a time."""

    def compute_iou(p, q):
        intersection = max(0, min(p[2], q[2]) - max(p[0], q[0])) * max(0, min(p[3], q[3]) - max(p[1], q[1]))
        return intersection / ((p[2] - p[0]) * (p[3] - p[1]) + (q[2] - q[0]) * (q[3] - q[1]) - intersection)

    ground_truth = [
        [
            (box.tolist(), is_difficult)
            for box, c, is_difficult in zip(s.xyxy, s.class_id, s.difficult, strict=True)
            if c == class_id
        ]
        for s in samples
    ]
    object_count = sum(not is_difficult for objects in ground_truth for _, is_difficult in objects)
    detections = [
        (score, image, box.tolist())
        for image, p in enumerate(predictions)
        for box, score, c in zip(*p, strict=True)
        if c == class_id
    ]
    matched, points = set(), []
    for _, image, box in sorted(detections, key=lambda row: -row[0]):
        ious = [compute_iou(box, other) for other, _ in ground_truth[image]]
        if max(ious, default=0) >= 0.5:
            best = ious.index(max(ious))
            if ground_truth[image][best][1]:
                continue
            matched.add((image, best))
        points.append((len(matched) / object_count, len(matched) / (len(points) + 1)))

    def compute_mean_precision(recalls):
        return np.mean([max((p for r, p in points if r >= recall), default=0) for recall in recalls])

    return compute_mean_precision([n / 10 for n in range(11)]), compute_mean_precision(
        [n / object_count for n in range(1, object_count + 1)]
    )


@given(st.integers(0, 1 << 30))
def test_voc_scores_equal_the_naive_implementation(seed):
    samples, predictions = scene(seed, difficult=0.2)
    scores = Scores(samples, predictions, NAMES)
    expected = np.array([compute_naive_voc_ap(samples, predictions, class_id) for class_id in range(3)])
    assert list(scores.per_class) == ["a", "b", "c"]
    np.testing.assert_allclose([(row.ap50_voc07, row.ap50_all_point) for row in scores.per_class.values()], expected)
    assert (scores.map50_voc07, scores.map50_all_point) == pytest.approx(expected.mean(0))


@pytest.mark.parametrize("seed", range(10))
def test_coco_scores_equal_pycocotools(seed):
    samples, predictions = scene(seed, crowd=0.2)

    def make_record(image, box, class_id, **more):
        left, top, right, bottom = box.tolist()
        return {
            "image_id": image,
            "category_id": int(class_id),
            "bbox": [left, top, right - left, bottom - top],
            **more,
        }

    objects = [
        make_record(image, box, class_id, area=area, iscrowd=int(crowd))
        for image, s in enumerate(samples)
        for box, class_id, area, crowd in zip(s.xyxy, s.class_id, s.area, s.crowd, strict=True)
    ]
    detections = [
        make_record(i, box, c, score=score) for i, p in enumerate(predictions) for box, score, c in zip(*p, strict=True)
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": index} for index in range(len(NAMES))],
        "annotations": [record | {"id": index} for index, record in enumerate(objects, 1)],
    }
    ground_truth.createIndex()
    official = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    official.evaluate(), official.accumulate(), official.summarize()

    scores = Scores(samples, predictions, NAMES)
    actual = [scores.map, scores.map50, scores.map75, *scores.map_by_size.values()]
    assert [-1 if score is None else score for score in actual] == pytest.approx(official.stats[:6], abs=1e-12)
    by_class = official.eval["precision"][:, :, :3, 0, -1]
    np.testing.assert_allclose([row.ap for row in scores.per_class.values()], by_class.mean((0, 1)))
    np.testing.assert_allclose([row.ap50 for row in scores.per_class.values()], by_class[0].mean(0))


@pytest.mark.parametrize(
    ("ground_truth", "prediction", "expected"),
    [
        pytest.param(sample([A]), ranked(), 0, id="nothing found"),
        pytest.param(sample([A]), ranked([0, 0, 10, 5]), 1, id="IoU of just 0.5"),
        pytest.param(sample([A]), ranked([5, 5, 5, 5], A), 0.5, id="a box without area"),
        pytest.param(sample([A, B], [0, 1]), ranked(A), 0.5, id="an unfound class counts"),
        pytest.param(sample([A, B], difficult=[False, True]), ranked(A), 1, id="difficult, missed"),
        pytest.param(sample([A, B], difficult=[False, True]), ranked(B, A), 1, id="difficult, found"),
        pytest.param(
            sample([A, B], difficult=[False, True]),
            ranked([21, 1, 24, 4], A),
            0.5,
            id="inside difficult",
        ),
        pytest.param(
            sample([A, B], crowd=[False, True]),
            ranked([21, 1, 24, 4], B, A),
            1,
            id="inside a crowd",
        ),
        pytest.param(
            sample([A, [0, 0, 40, 40]], crowd=[False, True]),
            ranked(ELSEWHERE, A),
            0.5,
            id="in front of one",
        ),
    ],
)
def test_known_scores(ground_truth, prediction, expected):
    scores = Scores([ground_truth], [prediction], NAMES)
    assert (scores.map50_voc07, scores.map50_all_point, scores.map50) == pytest.approx([expected] * 3)


def test_an_image_sampled_twice_counts_twice():
    image, missed, detections = sample([A]), ranked(), ranked(A)
    scores = Scores([image] * 3, [detections, detections, missed], NAMES)
    assert (scores.map50_all_point, scores.map50) == pytest.approx((2 / 3, 67 / 101))


def test_voc_scores_need_no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "faster_coco_eval", None)
    scores = Scores([sample([A])], [ranked(A)], NAMES)
    assert scores.map50_voc07 == 1
    with pytest.raises(ImportError, match="'eval' extra"):
        _ = scores.map50


def test_a_dataset_without_scorable_objects_is_rejected():
    with pytest.raises(DataError, match="nothing to score"):
        Scores([sample([A], difficult=True), sample([])], [ranked(A)] * 2, NAMES)

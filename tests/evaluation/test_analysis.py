"""Scores by threshold, against pycocotools' matches and a scene with known errors."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fyolo.evaluation import Prediction, ThresholdAnalysis
from fyolo.evaluation.coco import to_coco_results
from tests.evaluation.test_metrics import ELSEWHERE, NAMES, A, B, sample, scene


def make_disjoint_scene(seed):
    """Objects that do not overlap, on which the matching rules of VOC and COCO agree."""
    rng = np.random.default_rng(seed)
    xyxy = np.arange(10)[:, None] * [40, 0, 40, 0] + [0, 0, 20, 20]
    samples, predictions = [sample(xyxy, rng.integers(0, 3, 10)) for _ in range(8)], []
    for each in samples:
        rows = rng.integers(0, 10, 15)
        class_id = np.where(rng.random(15) < 0.8, each.class_id[rows], rng.integers(0, 3, 15))
        predictions.append(Prediction(xyxy[rows] + rng.normal(0, 2, (15, 4)), rng.random(15), class_id))
    return samples, predictions


def count_with_pycocotools(samples, predictions):
    """Return a function from (class_id, conf) to the true positive, false positive and false negative counts."""
    ground_truth = COCO()
    objects = [
        row | {"area": 400, "iscrowd": 0}
        for image_id, each in enumerate(samples)
        for row in to_coco_results(Prediction(each.xyxy, each.area, each.class_id), image_id, range(3))
    ]
    ground_truth.dataset = {
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": index} for index in range(3)],
        "annotations": [row | {"id": index} for index, row in enumerate(objects, 1)],
    }
    ground_truth.createIndex()
    results = [row for image_id, each in enumerate(predictions) for row in to_coco_results(each, image_id, range(3))]
    official = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    official.params.areaRng, official.params.iouThrs = [[0, 1e10]], [0.5]
    official.evaluate()

    def count_outcomes(class_id, conf):
        images = [image for image in official.evalImgs if image and image["category_id"] == class_id]
        is_matched = np.concatenate([image["dtMatches"][0][np.array(image["dtScores"]) > conf] > 0 for image in images])
        return is_matched.sum(), (~is_matched).sum(), sum(len(image["gtIds"]) for image in images) - is_matched.sum()

    return count_outcomes


@pytest.mark.parametrize("seed", range(3))
def test_counts_and_best_thresholds_equal_pycocotools(seed):
    samples, predictions = make_disjoint_scene(seed)
    count_outcomes = count_with_pycocotools(samples, predictions)
    analysis = ThresholdAnalysis(samples, predictions, NAMES, 0.4)
    for class_id, (point, best) in enumerate(analysis.per_class.values()):
        tp, fp, fn = count_outcomes(class_id, 0.4)
        assert point == pytest.approx((0.4, tp / (tp + fp), tp / (tp + fn), 2 * tp / (2 * tp + fp + fn), tp, fp, fn))
        counts = np.array([count_outcomes(class_id, conf / 100) for conf in range(1, 100)])
        assert best.f1 == pytest.approx((2 * counts[:, 0] / (counts @ [2, 1, 1])).max())
        assert best[4:] == count_outcomes(class_id, best.conf)
    assert list(analysis.overall.at_conf[4:]) == sum(np.array(count_outcomes(i, 0.4)) for i in range(3)).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_the_confusion_matrix_agrees_with_precision_and_recall(seed):
    analysis = ThresholdAnalysis(*scene(seed, difficult=0.2, crowd=0.1), NAMES, 0.3)
    matrix = analysis.confusion_matrix
    for name, (point, _) in analysis.per_class.items():
        index = NAMES.index(name)
        diagonal = matrix[index, index]
        assert (diagonal, matrix[:, index].sum() - diagonal, matrix[index].sum() - diagonal) == point[4:]


def test_each_kind_of_error_has_its_cell():
    samples = [sample([A]), sample([A, B], [0, 1]), sample([A], 1), sample([A], difficult=True)]
    predictions = [
        Prediction(np.float32(xyxy), np.float32(confidence), np.array(class_id))
        for xyxy, confidence, class_id in [
            ([A], [0.9], [0]),
            ([A, A, B, ELSEWHERE], [0.9, 0.8, 0.7, 0.6], [0, 0, 2, 1]),  # correct, repeated, wrong class, no object
            ([A], [0.3], [1]),  # does not exceed the threshold
            ([A], [0.9], [0]),
        ]
    ]
    analysis = ThresholdAnalysis(samples, predictions, NAMES, 0.3)
    expected = {("a", "a", 2), (None, "a", 1), ("b", "c", 1), (None, "b", 1), ("b", None, 1)}
    assert set(analysis.confusions) == expected
    assert [(image.sample, image.error_count) for image in analysis.worst_images] == [(samples[1], 4), (samples[2], 1)]
    assert analysis.per_class["c"] == ((0.3, 0, None, 0, 0, 1, 0), None)

from types import SimpleNamespace

import numpy as np
import pytest

from fyolo.evaluation import Prediction, Scores, evaluate
from tests.evaluation.test_metrics import ELSEWHERE, A, sample


class PerfectDetector:
    names = ("a",)

    def __init__(self, xyxy):
        self.xyxy = xyxy

    def __call__(self, image, conf, iou, max_det):
        xyxy = self.xyxy[:max_det]
        return SimpleNamespace(xyxy=xyxy, confidence=np.linspace(1, 0.5, len(xyxy)), class_id=np.zeros(len(xyxy), int))


@pytest.mark.parametrize("object_count", [100, 101, 300, 1100])
def test_a_perfect_detector_scores_1_on_crowded_images(object_count):
    xyxy = np.arange(object_count)[:, None] * [12.0, 0, 12, 0] + A
    scores = evaluate(PerfectDetector(xyxy), [sample(xyxy)], ("a",))
    assert [scores.map, scores.map50, scores.map50_voc07, scores.map50_all_point] == pytest.approx([1] * 4)


def test_coco_metrics_keep_100_detections_where_no_image_has_more_objects():
    prediction = Prediction(np.float32([ELSEWHERE] * 100 + [A]), np.linspace(1, 0.5, 101), np.zeros(101, int))
    assert Scores([sample([A])], [prediction], ("a",)).map50 == 0

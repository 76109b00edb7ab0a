from dataclasses import replace

import numpy as np
import pytest

from fyolo.model.architectures import build_architecture
from fyolo.training.anchors import cluster_sizes, compute_anchor_fit, fit_anchors
from fyolo.training.model_init import choose_imgsz
from tests.training.synthetic_dataset import make_shape_samples

KINDS = np.array([[0.03, 0.03], [0.05, 0.2], [0.3, 0.08], [0.2, 0.3], [0.4, 0.5], [0.9, 0.7]], np.float32)


def scattered(kinds):
    return (kinds.repeat(100, 0) * np.random.default_rng(0).uniform(0.95, 1.05, (100 * len(kinds), 2))).astype("f")


def test_finds_the_kinds_of_box():
    np.testing.assert_allclose(cluster_sizes(scattered(KINDS), 6), KINDS, rtol=0.02)


def test_one_box_is_enough():
    np.testing.assert_allclose(cluster_sizes(KINDS[:1], 5), KINDS[:1].repeat(5, 0))


@pytest.mark.parametrize(("arch", "count"), [("yolo-lite", 5), ("m1", 5), ("tiny-yolov4", 6)])
def test_anchors_are_in_the_units_of_their_head(arch, count):
    model, sizes = build_architecture(arch, 1, (96, 160)), scattered(KINDS[:count])
    assert compute_anchor_fit(model, sizes) < 0.7 < 0.9 < compute_anchor_fit(fit_anchors(model, sizes), sizes)


def test_the_finest_head_gets_the_smallest():
    coarse, fine = fit_anchors(build_architecture("tiny-yolov4", 1, 100), scattered(KINDS)).heads
    np.testing.assert_allclose([*fine.anchors, *coarse.anchors], KINDS * 100, rtol=0.02)


@pytest.mark.parametrize(
    ("photo", "smallest", "imgsz"), [(640, 100, 224), (640, 60, 320), (640, 10, 416), (200, 4, 224)]
)
def test_the_input_size_suits_the_smallest_class(tmp_path, photo, smallest, imgsz):
    boxes = np.array([[0, 0, 190, 190], [0, 0, 190, 190], [0, 0, smallest, smallest]])
    samples = [
        replace(sample, size_hw=(photo, photo), xyxy=box[None], class_id=np.array([number // 2]))
        for number, (sample, box) in enumerate(zip(make_shape_samples(tmp_path, train=3), boxes, strict=True))
    ]
    assert choose_imgsz(samples) == imgsz

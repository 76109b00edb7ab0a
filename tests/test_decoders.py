"""Combinations of every box coder, score coder and selector, on the compiled decoder and in ONNX."""

from itertools import product
from typing import get_args, get_type_hints

import numpy as np
import pytest

import fyolo
from fyolo.errors import ModelError, OutputError
from fyolo.exporters.onnx import export_onnx
from fyolo.exporters.verification import check_boxes, make_probe
from fyolo.interchange.onnx import Nms
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import parse_description, serialize_stable_description
from fyolo.model.heads import (
    CornerBoxCoder,
    Decoder,
    DflBoxCoder,
    DistanceBoxCoder,
    GeometricMeanScoreCoder,
    Head,
    SigmoidScoreCoder,
    SoftmaxScoreCoder,
    SsdBoxCoder,
    YoloBoxCoder,
    Yolov5BoxCoder,
    YoloxBoxCoder,
)
from fyolo.model.model import Model
from fyolo.model.preprocessing import Preprocessing
from fyolo.training.losses import choose_loss
from tests.random_models import randomize_weights

CLASS_COUNT, IMGSZ = 3, (24, 40)
BOX_CODERS = [
    YoloBoxCoder(((6, 9), (20, 14))),
    SsdBoxCoder(((0.3, 0.4),)),
    DistanceBoxCoder(),
    DflBoxCoder(),
    Yolov5BoxCoder(((6, 9), (20, 14))),
    YoloxBoxCoder(stride=4),
    CornerBoxCoder(),
]
SCORE_CODERS = [
    SigmoidScoreCoder("objectness"),
    SigmoidScoreCoder(None),
    SoftmaxScoreCoder("objectness"),
    SoftmaxScoreCoder("background"),
    GeometricMeanScoreCoder(),
]


def build_model(box_coder=BOX_CODERS[0], score_coder=SCORE_CODERS[0], selector="nms", **fields):
    g, head = GraphBuilder(), Head("output0", box_coder, score_coder)
    g.add_output(g.conv(g.conv(0, 8, 3, 4), head.count_channels(CLASS_COUNT)))
    model = randomize_weights(Model(g.graph, IMGSZ, Decoder((head,), CLASS_COUNT, selector), **fields))
    if isinstance(box_coder, CornerBoxCoder):  # random corners would give empty boxes
        model.weights["2.weight"][:4] *= 0.1
        model.weights["2.bias"][:4] = 0.3, 0.3, 0.7, 0.7
    return model


def detect_rows(model, probe, iou=0.3):
    """Return normalized xyxy, score and class id."""
    detections = fyolo.load(model)(probe.pixels, conf=probe.low_conf, iou=iou, pixel_format="rgb")
    return np.column_stack([detections.xyxy / (IMGSZ[::-1] * 2), detections.confidence, detections.class_id])


def test_every_box_coder_is_tested():
    assert set(map(type, BOX_CODERS)) == set(get_args(get_type_hints(Head)["box_coder"]))


@pytest.mark.parametrize(
    ("box_coder", "score_coder"),
    [*product(BOX_CODERS[:4], SCORE_CODERS[:4]), *zip(BOX_CODERS[4:], SCORE_CODERS[::-1], strict=False)],
    ids=lambda coder: f"{coder.type}-{getattr(coder, 'extra_logit', 'box')}",
)
def test_every_back_end_decodes_as_the_reference_does(box_coder, score_coder, tmp_path):
    model = build_model(box_coder, score_coder)
    probe = make_probe(model)
    rows = detect_rows(model, probe)
    assert len(rows) > 0
    check_boxes(rows, probe, probe.low_conf, 0.3, 300)
    export_onnx(model, tmp_path / "model.onnx")  # verifies every candidate
    assert parse_description(serialize_stable_description(model)).decoder == model.decoder


def test_top_k_keeps_overlapping_boxes(tmp_path):
    model = build_model(selector="top_k")
    probe = make_probe(model)
    rows = detect_rows(model, probe)
    np.testing.assert_array_equal(rows, detect_rows(build_model(), probe, iou=1))
    check_boxes(rows, probe, probe.low_conf, 0.3, 300)
    with pytest.raises(OutputError, match="overlap"):
        check_boxes(rows, make_probe(build_model()), probe.low_conf, 0.3, 300)
    export_onnx(model, tmp_path / "model.onnx", Nms(iou=0.3))


@pytest.mark.parametrize("bin_count", [1, 65])
def test_an_invalid_bin_count_is_rejected(bin_count):
    with pytest.raises(ModelError, match="bin_count must be from 2 to 64"):
        build_model(DflBoxCoder(bin_count))


def test_the_letterbox_has_the_fill_value():
    detector = fyolo.load(build_model(preprocessing=Preprocessing("letterbox", fill=114)))
    pixels = detector.preprocess_image(np.zeros((24, 24, 3), np.uint8))
    assert (pixels[:, :8] == 114).all() and (pixels[:, 8:32] == 0).all()


def test_training_rejects_a_head_that_has_no_loss():
    with pytest.raises(ModelError, match=r"cannot be trained.*fyolo label"):
        choose_loss(build_model(score_coder=SigmoidScoreCoder(None)), None)

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import fyolo
from benchmarks.input_shape import score_crops
from fyolo.data import open_dataset
from fyolo.errors import ModelError
from fyolo.model.architectures import build_architecture
from fyolo.model.builder import GraphBuilder
from fyolo.model.opening import open_model
from fyolo.model.preprocessing import compute_placement
from fyolo.runtime.input_size import can_follow_frame, choose_input_size, resize_input
from fyolo.runtime.native import NativeEngine
from tests.random_models import build_with_heads


def build_model(imgsz, resize, stride=16):
    g = GraphBuilder()
    return build_with_heads(g, [g.conv(0, 8, 3, stride)], imgsz, 2, resize=resize)


def test_a_wide_frame_scores_higher_than_at_the_square_input(shared):
    dataset, detectors = open_dataset(shared / "data/voc07"), [fyolo.load(imgsz="256x256"), fyolo.load()]
    (square, _), (followed, _) = score_crops(detectors, dataset.split("val")[:60], dataset.names, 32 / 9)
    assert followed.map50 > square.map50 + 0.05


@pytest.mark.parametrize(
    ("frame_hw", "expected"),
    [((480, 640), (256, 256)), ((600, 400), (256, 256)), ((1080, 1920), (224, 288)), ((1920, 1080), (288, 224))],
)
def test_the_bundled_model_keeps_its_shape_for_usual_photos(frame_hw, expected):
    assert choose_input_size(open_model("m3-fast"), frame_hw) == expected


def test_a_stretched_model_keeps_the_distortion_that_it_was_trained_with():
    model = build_model((256, 256), "stretch")
    assert not can_follow_frame(model)
    model = replace(model, aspect_ratio_range=(16 / 9, 16 / 9))
    assert [choose_input_size(model, frame_hw) for frame_hw in ((1080, 1920), (480, 640))] == [(256, 256), (288, 224)]


def test_a_letterboxed_model_loses_only_padding():
    model, frame_sizes = build_model((640, 640), "letterbox"), np.random.default_rng(0).integers(1, 3000, (300, 2))
    input_sizes = [choose_input_size(model, frame_hw) for frame_hw in frame_sizes.tolist()]
    assert len(set(input_sizes)) == 7 and choose_input_size(model, (1080, 1920)) == (384, 640)
    for frame_hw, imgsz in zip(frame_sizes.tolist(), input_sizes, strict=True):
        fitted, square = (compute_placement(frame_hw, size, "letterbox")[2:] for size in (imgsz, model.imgsz))
        np.testing.assert_allclose(fitted, square, atol=2)


@pytest.mark.parametrize(("imgsz", "expected"), [(None, (96, 128)), (128, (96, 128)), ("128x128", (128, 128))])
def test_only_an_explicit_height_and_width_fix_the_shape(imgsz, expected):
    assert fyolo.load(build_model((128, 128), "letterbox"), imgsz=imgsz).get_model((480, 640)).imgsz == expected


def test_a_letterboxed_model_compiles_only_the_shapes_that_it_runs(monkeypatch):
    model, engine_spy = (
        build_model((128, 128), "letterbox"),
        mock.create_autospec(NativeEngine, side_effect=NativeEngine),
    )
    with pytest.raises(ModelError, match="not calibrated"):
        fyolo.load(model, precision="int8")
    monkeypatch.setattr("fyolo.runtime.detector.NativeEngine", engine_spy)
    fyolo.load(model)([np.zeros((48 * scale, 64 * scale), np.uint8) for scale in (1, 2, 3)])
    assert [call.args[0].imgsz for call in engine_spy.call_args_list] == [(96, 128)]


def test_heads_that_depend_on_the_input_size_fix_the_shape():
    assert resize_input(build_model((144, 144), "letterbox", stride=24), (128, 144)) is None
    assert not can_follow_frame(
        replace(build_architecture("mobilenetv2-ssd", 2, 224, cm=0.25), aspect_ratio_range=(1, 1))
    )

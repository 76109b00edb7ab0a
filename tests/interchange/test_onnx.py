import ast
import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fyolo
from fyolo.interchange.onnx import Nms, build_engine_onnx, build_portable_onnx
from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.preprocessing import Preprocessing
from fyolo.runtime.engines.onnxruntime import create_session
from tests.random_models import build_with_heads, make_random_model, make_random_pixels, replace_box_coder

seeds = st.integers(0, 9999)


def to_nchw(pixels):
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / np.float32(255))


def run_onnx(content, pixels):
    onnx.checker.check_model(content, full_check=True)
    return create_session(content).run(None, {"images": to_nchw(pixels)})


def read_metadata(content):
    return create_session(content).get_modelmeta().custom_metadata_map


def decode_candidates(model, pixels):
    xyxy, scores = reference.decode_heads(model, reference.forward(model, pixels))
    left, top, right, bottom = xyxy.T * np.array(model.imgsz[::-1] * 2)[:, None]
    return np.vstack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, scores.T])[None]


@given(seeds)
def test_decoded_candidates(seed):
    model = make_random_model(seed, steps=3)
    pixels = make_random_pixels(model)
    (actual,) = run_onnx(build_portable_onnx(model), pixels)
    assert actual.shape == (1, 4 + model.class_count, model.candidate_count)
    np.testing.assert_allclose(actual, decode_candidates(model, pixels), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))  # these include every kind of head
def test_opencv_runs_the_export(seed):
    model = make_random_model(seed, steps=3)
    pixels = make_random_pixels(model)
    net = cv2.dnn.readNetFromONNX(np.frombuffer(build_portable_onnx(model), np.uint8))
    net.setInput(to_nchw(pixels))
    np.testing.assert_allclose(net.forward(), decode_candidates(model, pixels), rtol=1e-3, atol=1e-3)


@given(seeds)
def test_raw_heads(seed):
    model = make_random_model(seed)
    pixels = make_random_pixels(model)
    for head, expected in zip(
        run_onnx(build_portable_onnx(model, "raw"), pixels), reference.forward(model, pixels), strict=True
    ):
        np.testing.assert_allclose(head[0].transpose(1, 2, 0), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "scale_xy"), [("region", 1), ("ssd", 1), ("yolo", 1), ("yolo", 30)])
def test_nms_output_matches_the_detector(kind, scale_xy):
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 8, 3, 4)], (24, 40), classes=3, kind=kind)
    model = model if kind == "ssd" else replace_box_coder(model, scale_xy=scale_xy)  # 30 moves boxes out of the image
    pixels, detector = make_random_pixels(model), fyolo.load(model)
    for nms in Nms(), Nms(0.1, 0.7, 5), Nms(0.3, 0.2, 2000), Nms(conf=1):
        (rows,) = run_onnx(build_portable_onnx(model, nms), pixels)[0]
        actual = detector(pixels, **vars(nms), pixel_format="rgb")
        expected = np.zeros((nms.max_det, 6))
        expected[: len(actual)] = np.column_stack([actual.xyxy, actual.confidence, actual.class_id])
        np.testing.assert_allclose(rows, expected, atol=2e-3)


@given(st.text() | st.sampled_from(['it\'s "x"', "<script>*/\n=1", "caf\xe9\\"]))
def test_class_names_are_escaped(name):
    model = make_random_model(0, steps=0)
    actual = read_metadata(build_portable_onnx(replace(model, names=(name,) * model.class_count)))
    assert ast.literal_eval(actual["names"]) == dict.fromkeys(range(model.class_count), name)


def test_metadata_describes_the_input_and_outputs():
    model = replace(make_random_model(0, steps=0), imgsz=(16, 40), preprocessing=Preprocessing("letterbox"))
    raw, final = (
        read_metadata(build_portable_onnx(model, "raw")),
        read_metadata(build_portable_onnx(model, Nms(iou=0.6))),
    )
    assert (raw["imgsz"], raw["resize"], raw["outputs"], final["outputs"]) == ("[16, 40]", "letterbox", "raw", "nms")
    assert json.loads(raw["fyolo"])["heads"][0]["anchors"] == list(map(list, model.heads[0].anchors))
    assert json.loads(final["nms"]) == {"conf": 0.25, "iou": 0.6, "max_det": 300}


def test_the_engines_graph_is_valid_and_takes_bytes():
    content = build_engine_onnx(make_random_model(0))
    onnx.checker.check_model(content, full_check=True)
    assert create_session(content).get_inputs()[0].type == "tensor(uint8)"

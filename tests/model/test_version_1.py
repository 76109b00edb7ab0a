"""Files and results of fyolo 0.1.0 (commit 8ecb4ab), like those that users have. Never regenerate them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import fyolo
from fyolo.errors import ModelError
from fyolo.model import int8_reference, reference
from fyolo.model.file import load_model, parse_description, save_model, serialize_stable_description
from fyolo.model.preprocessing import Preprocessing
from tests.model.test_file import FIXTURES, VERSION_1

EXPECTED = load_file(FIXTURES / "version-1-outputs.safetensors") | load_file(FIXTURES / "version-1-int8.safetensors")


def read_description(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["fyolo"]


def flatten_outputs(outputs):
    return np.concatenate([output.ravel() for output in outputs])


@pytest.fixture(params=["as released", "saved as version 2"])
def model(request, tmp_path):
    if request.param == "as released":
        return load_model(VERSION_1)
    save_model(load_model(VERSION_1), tmp_path / "model.safetensors")
    assert json.loads(read_description(tmp_path / "model.safetensors"))["version"] == 2
    return load_model(tmp_path / "model.safetensors")


def test_fields_and_fp32_results_are_unchanged(model):
    assert (model.names, model.imgsz, model.preprocessing) == (("ball",), (7, 10), Preprocessing("letterbox"))
    assert model.notes == {"Source": "seeded random weights"}
    assert model.calibration["0.range"].tolist() == [0, 1]
    outputs = reference.forward(model, EXPECTED["pixels"])
    np.testing.assert_allclose(flatten_outputs(outputs), EXPECTED["heads"], atol=1e-5)
    candidates = np.hstack(reference.decode_heads(model, outputs))
    np.testing.assert_allclose(candidates, EXPECTED["candidates"], rtol=1e-4, atol=1e-5)


def test_int8_results_are_bit_identical(model):
    for outputs in int8_reference.forward(model, EXPECTED["pixels"]), fyolo.load(model).forward(EXPECTED["pixels"]):
        np.testing.assert_array_equal(flatten_outputs(outputs), EXPECTED["int8_heads"])


def test_the_stable_description_is_byte_identical(model):
    assert serialize_stable_description(model) == read_description(VERSION_1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: replace(model, preprocessing=Preprocessing(fill=114)),
        lambda model: replace(model, decoder=replace(model.decoder, selector="top_k")),
        lambda model: replace(model, decoder=None, names=None),
    ],
)
def test_the_stable_description_is_version_2_if_version_1_would_lose_a_field(change):
    assert json.loads(serialize_stable_description(change(load_model(VERSION_1))))["version"] == 2


@pytest.mark.parametrize("name", ["version-1.onnx", "version-1.tflite"])
def test_exports_load(name):
    detector = fyolo.load(FIXTURES / name)
    assert (detector.names, detector.model.decoder) == (("ball",), load_model(VERSION_1).decoder)
    np.testing.assert_allclose(flatten_outputs(detector.forward(EXPECTED["pixels"])), EXPECTED["heads"], atol=1e-4)


def test_notes_become_typed_fields_and_back():
    notes = {"Data": "x", "architecture": "m3", "backbone": "ImageNet", "weights": "untrained", "int8": "calibrated"}
    description = json.loads(read_description(VERSION_1)) | {"notes": notes}
    model = parse_description(json.dumps(description))
    assert (model.architecture, model.backbone, model.int8_report) == ("m3", "ImageNet", "calibrated")
    assert model.has_random_weights and model.notes == {"Data": "x"}
    assert list(json.loads(serialize_stable_description(model))["notes"].items()) == list(notes.items())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.pop("heads"), "needs graph, heads"),
        (lambda d: d.update(mean=0.5), "fyolo.mean"),
        (lambda d: d["graph"].append(7), r"nodes\.\d+"),
        (lambda d: d["graph"][1]["window"].update(round="up"), "window.round"),
        (lambda d: d["heads"][0].update(bins=16), "heads.0.bins"),
        (lambda d: d["heads"][0].update(kind="dfl"), "heads.0 needs"),
        (lambda d: d["heads"][0].update(anchors="wide"), "anchors"),
        (lambda d: d["heads"][0].update(node=99), "is node 99"),
    ],
)
def test_an_invalid_description_is_rejected(edit, message):
    description = json.loads(read_description(VERSION_1))
    edit(description)
    with pytest.raises(ModelError, match=message):
        parse_description(json.dumps(description))

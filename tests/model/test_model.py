from dataclasses import replace

import numpy as np
import pytest

import fyolo
from fyolo.errors import ModelError
from fyolo.model.builder import GraphBuilder
from fyolo.model.preprocessing import Preprocessing
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_model, replace_box_coder


@pytest.fixture(scope="module")
def model():
    g = GraphBuilder()
    return build_with_heads(g, [g.maxpool(g.conv(0, 6, 3, groups=3, batch_norm=True), 2, 2)], (8, 10))


def test_parameter_mac_and_candidate_counts(model):
    assert model.parameter_count == (6 * 9 + 6 + 6) + (14 * 6 + 14)
    assert model.macs == 8 * 10 * 6 * 9 + 4 * 5 * 14 * 6
    assert model.candidate_count == 4 * 5 * 2


def test_labels_default_to_class_ids(model):
    assert (model.labels, replace(model, names=("a", "b")).labels) == (("0", "1"), ("a", "b"))


def test_missing_weights_raise_with_a_hint(model):
    with pytest.raises(ModelError, match="--weights"):
        replace(model, weights=None).fold_batch_norm(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"preprocessing": Preprocessing(fill=256)}, "fill=256"),
        ({"preprocessing": Preprocessing(mean=(0.5, 0.5))}, "each of the 3 channels"),
        ({"preprocessing": Preprocessing(std=(0.0,))}, "std="),
        ({"preprocessing": Preprocessing(mean=(np.nan,))}, "mean="),
        ({"names": ("a",)}, "2 classes, but 1 names"),
        ({"weights": {}}, "is missing"),
        ({"calibration": {}}, "0.range is missing"),
    ],
)
def test_inconsistent_fields_are_rejected(model, change, message):
    with pytest.raises(ModelError, match=message):
        replace(model, **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"anchors": ((1, 0), (1, 1))}, "positive"),
        ({"anchors": ((1, np.nan), (1, 1))}, "positive"),
        ({"scale_xy": np.inf}, "positive"),
    ],
)
def test_invalid_box_coders_are_rejected(model, change, message):
    with pytest.raises(ModelError, match=message):
        replace_box_coder(model, **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"heads": ()}, "one head for each output"), ({"class_count": 0}, "one class"), ({"class_count": 3}, "needs 16")],
)
def test_a_decoder_must_match_the_outputs(model, change, message):
    with pytest.raises(ModelError, match=message):
        replace(model, decoder=replace(model.decoder, **change))


@pytest.mark.parametrize(
    ("outputs", "message"), [({}, "no outputs"), ({"x": 4}, "'x' is node 4"), ({"x": -1}, "node -1")]
)
def test_invalid_outputs_are_rejected(model, outputs, message):
    with pytest.raises(ModelError, match=message):
        replace(model, graph=replace(model.graph, outputs=outputs), decoder=None)


def test_a_model_without_a_decoder_cannot_detect(model):
    with pytest.raises(ModelError, match="no decoder"):
        fyolo.load(replace(model, decoder=None))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("2.bias", np.zeros(6, np.float32), "not part of the graph"),
        ("1.bias", np.zeros(5, np.float32), r"needs float32 \(6,\)"),
        ("1.bias", np.zeros(6), "float64"),
        ("1.bias", np.full(6, np.inf, np.float32), "invalid"),
        ("1.variance", np.full(6, -1, np.float32), "invalid"),
    ],
)
def test_invalid_tensors_are_rejected(model, name, tensor, message):
    with pytest.raises(ModelError, match=f"{name}.*{message}"):
        replace(model, weights=model.weights | {name: tensor})


def test_a_huge_model_is_rejected_before_weights_are_allocated():
    g = GraphBuilder()
    with pytest.raises(ModelError, match="parameters; the limit"):
        build_with_heads(g, [g.conv(g.conv(0, 16_000), 16_000, 3)], (8, 8))


def test_new_weights_drop_the_calibration_and_its_report():
    model = replace(calibrate_on_noise(make_random_model(0)), int8_report="costs 0.1", architecture="random")
    changed = model.with_weights(model.weights)
    assert (changed.calibration, changed.int8_report, changed.architecture) == (None, None, "random")

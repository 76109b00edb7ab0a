import json
import pickle
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from fyolo.errors import ModelError, OutputError
from fyolo.model.file import load_model, save_model, serialize_description
from fyolo.model.model import Model
from tests.random_models import make_random_model

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = FIXTURES / "version-1.safetensors"


def assert_models_equal(first, second):
    for field in fields(Model):
        np.testing.assert_equal(getattr(first, field.name), getattr(second, field.name))


@given(seed=st.integers(0, 999), name=st.text(), notes=st.dictionaries(st.text(), st.text(), max_size=2))
def test_a_model_round_trips(tmp_path, seed, name, notes):
    model = make_random_model(seed, steps=4)
    model = replace(model, names=(name,) * model.class_count, notes=notes, architecture=name, has_random_weights=True)
    save_model(model, tmp_path / "model.safetensors")
    assert_models_equal(load_model(tmp_path / "model.safetensors"), model)


def test_half_rounds_the_filters_and_nothing_else(tmp_path):
    model = make_random_model(1)
    save_model(model, tmp_path / "model.safetensors", half=True)
    rounded = {name: w.astype(np.float16 if w.ndim == 4 else np.float32) for name, w in model.weights.items()}
    np.testing.assert_equal(load_model(tmp_path / "model.safetensors").weights, rounded)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: replace(model, calibration=None),
        lambda model: replace(model, weights=None, calibration=None, names=None),
        lambda model: replace(model, weights={name: np.asfortranarray(w)[::-1] for name, w in model.weights.items()}),
    ],
    ids=["calibrated", "float", "bare", "strided"],
)
def test_tensors_round_trip(tmp_path, change):
    model = change(load_model(VERSION_1))
    save_model(model, tmp_path / "model.safetensors")
    assert_models_equal(load_model(tmp_path / "model.safetensors"), model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d, t: d.update(version=3, nodes="anything"), "version 3.*Upgrade"),
        (lambda d, t: d.pop("version"), "version: Field required"),
        (lambda d, t: d.update(mean=0.5), "fyolo.mean"),
        (lambda d, t: d["nodes"][1].update(dilation=2), "nodes.1.conv.dilation"),
        (lambda d, t: d["nodes"][1]["window"].update(round="up"), "window.round"),
        (lambda d, t: d["decoder"]["heads"][0].update(bins=16), "heads.0.bins"),
        (lambda d, t: d["decoder"]["heads"][0].update(output="other"), "one head for each output"),
        (lambda d, t: d["preprocessing"].update(std=[0]), "std="),
        (lambda d, t: d["nodes"][1].update(op="attention"), "nodes.1.*attention"),
        (lambda d, t: d["nodes"][1].update(channels="4"), "valid integer"),
        (lambda d, t: d["nodes"][1].update(inputs=[5]), "does not precede"),
        (lambda d, t: d["nodes"][1].update(channels=6), "node 2"),
        (lambda d, t: d.update(imgsz=[10**6, 10**6]), "from 1 to 4096"),
        (lambda d, t: d.update(names=["a", "b"]), "2 names"),
        (lambda d, t: d.update(notes={"a": "b" * 5_000_000}), "limit"),
        (lambda d, t: t.pop("1.bias"), "1.bias is missing"),
        (lambda d, t: t.pop("calibration.0.range"), "0.range is missing"),
        (lambda d, t: t.update({"1.bias": np.zeros(9, np.float32)}), r"1.bias is float32 \(9,\)"),
        (lambda d, t: t.update({"1.bias": t["1.bias"].astype(np.float64)}), "not float32"),
    ],
)
def test_an_invalid_description_or_tensor_is_rejected(tmp_path, edit, message):
    description, tensors = json.loads(serialize_description(load_model(VERSION_1))), load_file(VERSION_1)
    edit(description, tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"fyolo": json.dumps(description)})
    with pytest.raises(ModelError, match=f"model.safetensors: .*{message}"):
        load_model(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps({"model": 1})), "never a pickle"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:100]), "truncated"),
        (lambda path: path.touch(), "not a valid"),
        (lambda path: save_file({"a": np.zeros(1)}, path), "no fyolo graph"),
        (lambda path: save_file({}, path, {"fyolo": "[" * 10_000}), "invalid JSON"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_file_of_another_format_is_rejected(tmp_path, write, message):
    write(tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"model.safetensors: .*{message}"):
        load_model(tmp_path / "model.safetensors")


def test_a_failed_save_leaves_no_file(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(OutputError, match="existing"):
        save_model(load_model(VERSION_1), tmp_path / "existing")
    assert [path.name for path in tmp_path.rglob("*")] == ["existing"]

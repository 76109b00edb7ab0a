import shutil
from pathlib import Path

import numpy as np
import pytest

import fyolo
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import load_model, save_model
from tests.cli.runner import run_cli
from tests.quantization.metrics import compute_head_error
from tests.random_models import build_with_heads
from tests.training.synthetic_dataset import write_shapes


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = GraphBuilder()
    x = g.conv(0, 8, 3, 2, batch_norm=True, activation="leaky")
    save_model(
        model := build_with_heads(g, [g.conv(x, 8, 3, 2, groups=8, activation="relu")], (24, 32)), "m.safetensors"
    )
    write_shapes(Path("data"))
    shutil.copytree("data/images/train", "photos/day1")
    return model


def run_quantize(data, *arguments):
    return run_cli("quantize", "--model", "m.safetensors", "--data", data, "--out", "q.safetensors", *arguments)


def test_reports_what_val_reports(model):
    result = run_quantize("data", "--names", "red,green")
    assert (result.exit_code, "4 images of val" in result.stdout, "on 12 images" in result.stderr) == (0, True, True)
    for line in result.stdout.splitlines()[1:3]:
        precision, map50, *_ = line.split()
        [scores] = run_cli("val", "-m", "q.safetensors", "-d", "data", "--precision", precision, "--json").records
        assert map50 == f"{100 * scores['map50']:.1f}"
    assert "in INT8" in run_cli("info", "-m", "q.safetensors").stdout


def test_an_image_directory_calibrates_an_int8_model(model):
    assert "no labels" in run_quantize("photos").stderr
    detector = fyolo.load("q.safetensors")
    pixels = detector.preprocess_image("data/images/val/frame1.png")
    assert "int8" in detector.engine.detail
    assert compute_head_error(detector.model, [pixels]) < 0.03
    actual, expected = (fyolo.load(each, precision="fp32").forward(pixels) for each in ("q.safetensors", model))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_calibration_uses_only_the_train_split():
    run_quantize("data", "--names", "red,green")
    run_quantize("photos", "--out", "p.safetensors")
    np.testing.assert_equal(*(dict(load_model(f"{name}.safetensors").calibration) for name in "pq"))


def test_images_limits_the_image_count():
    assert "on 5 images" in run_quantize("photos", "--images", 5).stderr


def test_a_corrupt_image_is_reported_and_skipped():
    Path("photos/broken.jpg").write_bytes(b"not a photo")
    result = run_quantize("photos")
    assert (result.exit_code, "broken.jpg" in result.stderr, "on 12 images" in result.stderr) == (0, True, True)


def test_a_model_without_names_is_calibrated_but_not_scored():
    result = run_quantize("data")
    assert (result.exit_code, result.stdout, "--names" in result.stderr) == (0, "", True)
    assert load_model("q.safetensors").calibration


def test_a_dataset_without_val_is_scored_on_its_holdout():
    assert "1 image of holdout" in run_quantize(write_shapes(Path("small"), val=0), "--names", "red,green").stdout


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, ["missing"], "no such file"),
        ({"empty/notes.md": ""}, ["empty"], "holds no images"),
        ({"bad/a.jpg": "text"}, ["bad"], "no readable image"),
        ({"data/data.yaml": "train: ["}, ["data"], "data.yaml"),
        ({}, ["data", "--out", "./m.safetensors"], "lost"),
        ({}, ["data", "--out", "q.onnx"], ".safetensors"),
    ],
)
def test_invalid_options_are_rejected(files, arguments, message):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = Path("m.safetensors").read_bytes()
    result = run_quantize(*arguments)
    assert (result.exit_code, message in result.stderr, Path("q.safetensors").exists()) == (1, True, False)
    assert Path("m.safetensors").read_bytes() == before


def test_never_calibrates_on_test():
    for kind in ("images", "labels"):
        shutil.copytree(f"data/{kind}/val", f"held/test/{kind}")
    assert "no train or val" in run_quantize("held").stderr

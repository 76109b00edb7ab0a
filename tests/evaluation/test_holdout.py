"""`val` and `quantize` score the images that `train` validated on."""

from dataclasses import replace
from pathlib import Path

import pytest

import fyolo
from fyolo.data import open_dataset
from fyolo.errors import OutputError
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import save_model
from fyolo.training.splits import get_training_splits
from tests.cli.runner import run_cli
from tests.random_models import build_with_heads
from tests.training.synthetic_dataset import COLORS, write_shapes


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(Path("data"), train=20, val=3)
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 8, 5, 8)], (32, 32), classes=2)
    save_model(replace(model, names=tuple(COLORS)), Path("m.safetensors"))
    return "m.safetensors"


def write_splits(text):
    Path("data/data.yaml").write_text(f"{text}\nnames: {list(COLORS)}")


def get_file_names(samples):
    return [sample.path.name for sample in samples]


@pytest.mark.parametrize("splits", ["train: images/train", "train: images/train\ntest: images/val"])
def test_without_val_the_holdout_is_scored(model, splits):
    write_splits(splits)
    result, quantized = fyolo.val(model, "data"), fyolo.quantize(model, "data", "q.safetensors")
    for samples in (result.samples, quantized.int8.samples, get_training_splits(open_dataset("data"))[1].samples):
        assert get_file_names(samples) == ["frame9.png", "frame10.png"]
    assert (result.split, quantized.split, quantized.image_count) == ("holdout", "holdout", 18)
    assert len(fyolo.val(model, "data", "train").samples) == 20


@pytest.mark.parametrize("splits", ["val: images/train", "train: images/train\nval: images/train"])
def test_a_model_trained_on_a_val_split_is_scored_on_its_holdout(model, splits):
    write_splits(splits)
    assert len(fyolo.val(model, "data").samples) == 20
    trained = fyolo.train("data", model=model, out="run", epochs=1, quiet=True, device="cpu", threads=1).best
    assert get_file_names(fyolo.val(trained, "data").samples) == ["frame9.png", "frame10.png"]

    write_splits("train: images/train")
    assert run_cli("val", "-m", trained, "-d", "data").exit_code == 0
    for index in range(4):
        Path(f"data/images/train/frame{index}.png").unlink()
    result = run_cli("val", "-m", trained, "-d", "data")
    assert (result.exit_code, result.stdout) == (1, "") and "other held-out images" in result.stderr


COMMANDS = {"val": [], "quantize": ["--out", "q.safetensors"], "train": ["--out", "run", "--epochs", 1, "--threads", 1]}


@pytest.mark.parametrize("command", COMMANDS)
def test_dataset_warnings_are_printed(model, command):
    Path("data/labels/val/frame0.txt").rename("data/labels/val/unclaimed.txt")
    result = run_cli(command, "--model", model, "--data", "data", *COMMANDS[command])
    assert (result.exit_code, "unclaimed.txt" in result.stderr) == (0, True)


@pytest.mark.parametrize("out", ["data/images/val", "data/images/val/plots", "data/images/train"])
def test_an_output_directory_among_the_images_is_rejected(model, out):
    before = set(Path("data").rglob("*"))
    for command in ("val", "train"):
        result = run_cli(command, "--model", model, "--data", "data", "--out", out)
        assert (result.exit_code, result.stdout, "--out" in result.stderr) == (1, "", True)
    with pytest.raises(OutputError, match="image directory"):
        fyolo.val(model, "data").save(out)
    assert set(Path("data").rglob("*")) == before


def test_validation_images_are_never_trained_on(model):
    write_splits("train: [images/train, images/val]\nval: images/val")
    train, validation = get_training_splits(open_dataset("data"))
    assert [len(train), len(validation.samples)] == [20, 3]

import csv
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fyolo
from fyolo.errors import DataError, ModelError, OptionError, OutputError
from fyolo.model.architectures import build_architecture
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.file import load_model, save_model
from fyolo.training import checkpoint, device, loop, progress
from fyolo.training.checkpoint import TrainingError
from fyolo.training.train_step import TrainStep
from tests.training.synthetic_dataset import write_shapes

SMALL = {"arch": "m1", "cm": 0.25, "imgsz": 64, "batch": 4, "threads": 1, "patience": 0}
SMALL_FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]
EPOCHS = 80


def read_results(directory):
    with (directory / "results.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_run(first, second):
    for name in ("best", "last", "checkpoint"):
        np.testing.assert_equal(*(load_file(directory / f"{name}.safetensors") for directory in (first, second)))
    assert [row | {"seconds": 0} for row in read_results(first)] == [
        row | {"seconds": 0} for row in read_results(second)
    ]


@pytest.fixture(scope="module")
def reference_run(shapes, tmp_path_factory):
    return fyolo.train(shapes, out=tmp_path_factory.mktemp("run"), epochs=EPOCHS, **SMALL)


def test_a_run_trains_and_leaves_its_files(reference_run):
    directory = reference_run.best.parent
    assert reference_run.map50 > 0.8
    model = load_model(reference_run.best)
    assert model.names == ("red", "green")
    assert (model.calibration is None) == model.int8_report.startswith("not calibrated")
    assert [int(row["epoch"]) for row in read_results(directory)] == list(range(1, EPOCHS + 1))
    assert float(read_results(directory)[reference_run.epoch - 1]["map50"]) == pytest.approx(
        reference_run.map50, abs=1e-5
    )
    models = {f"{name}.safetensors" for name in ("best", "last", "checkpoint")}
    assert {path.name for path in directory.iterdir()} == models | {
        "results.csv",
        "curves.png",
        "batch.jpg",
        "predictions.jpg",
    }


def test_a_killed_and_resumed_run_ends_as_an_uninterrupted_one(shapes, reference_run, tmp_path):
    command = [sys.executable, "-m", "fyolo", "train", f"--data={shapes}", f"--out={tmp_path}", f"--epochs={EPOCHS}"]
    with subprocess.Popen([*command, *SMALL_FLAGS]) as process:
        while not (tmp_path / "results.csv").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(read_results(tmp_path)) < EPOCHS
    fyolo.train(out=tmp_path, resume=True)
    assert_same_run(tmp_path, reference_run.best.parent)


def test_a_run_resumes_exactly_in_mid_epoch(shapes, reference_run, tmp_path, monkeypatch, capsys):
    step = TrainStep.step

    def step_until_interrupt(train_step, batch, learning_rate, step_count):
        if step_count == 9:
            raise KeyboardInterrupt
        return step(train_step, batch, learning_rate, step_count)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
        patch.setattr(TrainStep, "step", step_until_interrupt)
        fyolo.train(shapes, out=tmp_path, epochs=EPOCHS, **SMALL)
    assert re.search(r"epoch +3 .* step 2 of 3", capsys.readouterr().err)
    fyolo.train(out=tmp_path, resume=True)
    assert "Resuming at epoch 3, step 3." in capsys.readouterr().err
    assert_same_run(tmp_path, reference_run.best.parent)


def test_a_full_disk_leaves_a_checkpoint_to_resume_from(shapes, reference_run, tmp_path, monkeypatch):
    saves, save, fsync = iter(range(100)), loop.save_checkpoint, os.fsync

    def save_with_full_disk(*arguments):
        with mock.patch("os.fsync", fsync if next(saves) < 2 else mock.Mock(side_effect=OSError(28, "No space left"))):
            save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OutputError, match=r"checkpoint.*No space left"):
        patch.setattr(loop, "save_checkpoint", save_with_full_disk)
        fyolo.train(shapes, out=tmp_path, epochs=EPOCHS, **SMALL)
    fyolo.train(shapes, out=tmp_path, epochs=EPOCHS, resume=True, **SMALL)
    assert_same_run(tmp_path, reference_run.best.parent)


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(shapes, tmp_path, monkeypatch):
    step = TrainStep.step

    def step_with_nan(train_step, batch, rate, step_count):
        return step(train_step, batch, float("nan") if step_count == 9 else rate, step_count)

    monkeypatch.setattr(TrainStep, "step", step_with_nan)
    with pytest.raises(TrainingError, match="NaN or infinite in epoch 3"):
        fyolo.train(shapes, out=tmp_path, epochs=4, **SMALL)
    assert len(checkpoint.read_state(tmp_path / "checkpoint.safetensors").history) == 2
    assert all(np.isfinite(tensor).all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())


@pytest.mark.usefixtures("skip_calibration")
def test_a_time_budget_sets_the_schedule(shapes, tmp_path, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            self.now += 30
            return self.now

    monkeypatch.setattr(loop, "time", Clock())
    monkeypatch.setattr(loop, "PLOT_INTERVAL_SECONDS", 1e9)
    fyolo.train(shapes, out=tmp_path, hours=1, **SMALL)
    last = read_results(tmp_path)[-1]
    assert 3600 <= float(last["seconds"]) < 3800
    assert float(last["rate"]) < 0.1 * max(float(row["rate"]) for row in read_results(tmp_path))
    assert last["map50"]


@pytest.mark.usefixtures("skip_calibration")
def test_stops_early_when_validation_stops_improving(shapes, tmp_path, monkeypatch):
    scores = iter([0.1, 0.5, 0.4, 0.9])
    monkeypatch.setattr(loop, "evaluate", lambda *_: type("Scores", (), {"map50": next(scores), "map": 0}))
    trained = fyolo.train(shapes, out=tmp_path, epochs=50, **SMALL | {"patience": 2})
    assert (trained.epoch, len(read_results(tmp_path))) == (4, 6)


def test_two_processes_train_together(shapes, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    train = [
        "-m",
        "fyolo",
        "train",
        f"--data={shapes}",
        f"--epochs={EPOCHS}",
        "--hours=1",
        "--device=cpu",
        *SMALL_FLAGS,
    ]
    done = subprocess.run(torchrun + train, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "2 x cpu" in done.stderr
    assert len(done.stdout.splitlines()) == 1
    [directory] = (tmp_path / "runs").iterdir()
    assert max(float(row["map50"] or 0) for row in read_results(directory)) > 0.8


def test_fine_tuning_matches_classes_by_name(shapes, reference_run, tmp_path):
    other = write_shapes(tmp_path / "data", names=("red", "green", "blue"))
    trained = fyolo.train(other, model=reference_run.best, out=tmp_path / "run", epochs=1, lr=1e-9)
    old, new = (remove_calibration(load_model(path)) for path in (reference_run.best, trained.best))
    bias = f"{old.graph.output_indices[0]}.bias"
    assert new.names == ("red", "green", "blue")
    np.testing.assert_allclose(new.weights[bias].reshape(5, 8)[:, :7], old.weights[bias].reshape(5, 7), atol=1e-6)
    np.testing.assert_allclose(new.weights["1.weight"], old.weights["1.weight"], atol=1e-6)


def test_a_run_that_only_gets_worse_keeps_its_start(shapes, reference_run, tmp_path, monkeypatch):
    def zero_weights(train_step, *_):
        for tensor in train_step.ema.values():
            tensor.zero_()
        return torch.zeros(3)

    monkeypatch.setattr(TrainStep, "step", zero_weights)
    fyolo.train(shapes, model=reference_run.best, out=tmp_path, epochs=1)
    trained = fyolo.train(out=tmp_path, resume=True, epochs=2)
    assert (trained.epoch, trained.map50) == (0, pytest.approx(reference_run.map50, abs=0.01))
    kept, start = (remove_calibration(load_model(path)).weights for path in (trained.best, reference_run.best))
    torch.testing.assert_close(kept, start)


@pytest.mark.usefixtures("skip_calibration")
def test_a_model_trains_slowly_what_it_already_knows(shapes, reference_run, tmp_path):
    pretrained = replace(load_model(reference_run.best), backbone="any")

    def get_peak_learning_rate(data, out):
        fyolo.train(data, model=pretrained, out=out, epochs=4, batch=4, patience=0)
        return max(float(row["rate"]) for row in read_results(out))

    other = write_shapes(tmp_path / "data", names=("a", "b"))
    assert get_peak_learning_rate(shapes, tmp_path / "known") < get_peak_learning_rate(other, tmp_path / "new") / 2


@pytest.mark.usefixtures("skip_calibration")
def test_by_default_the_bundled_model_is_fine_tuned_and_resumes(shapes, tmp_path):
    fyolo.train(shapes, out=tmp_path, epochs=1, batch=4, imgsz=96, threads=1)
    trained = fyolo.train(out=tmp_path, resume=True, epochs=15)
    assert load_model(trained.best).architecture == "m3"
    assert trained.map50 > 0.7


@pytest.mark.parametrize(("cfg", "fine_tuning"), [("trial3-noBatch", True), ("trial6", False)])
@pytest.mark.usefixtures("skip_calibration")
def test_trains_a_darknet_cfg_on_new_classes(shared, shapes, tmp_path, cfg, fine_tuning):
    path = shared / f"models/yolo-lite/tiny-yolov2-{cfg}.cfg"
    trained = fyolo.train(shapes, model=path, imgsz=96, out=tmp_path, epochs=40, batch=4, patience=0)
    assert checkpoint.read_state(tmp_path / "checkpoint.safetensors").fine_tuning == fine_tuning
    assert trained.map50 > 0.7


def test_an_imported_model_is_rejected_with_an_alternative(shared, shapes, tmp_path):
    with pytest.raises(ModelError, match=r"cannot be trained.* run `fyolo label`"):
        fyolo.train(shapes, model=shared / "models/onnx/yolov5n-b.onnx", imgsz=64, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("skip_calibration")
def test_a_second_run_never_overwrites_the_first(shapes, reference_run, tmp_path, monkeypatch):
    with pytest.raises(OutputError, match="--resume"):
        fyolo.train(shapes, out=reference_run.best.parent, **SMALL)
    save_model(build_architecture("m1", 1), tmp_path / "best.safetensors")
    with pytest.raises(OutputError, match="no checkpoint"):
        fyolo.train(shapes, out=tmp_path, resume=True, **SMALL)
    monkeypatch.chdir(tmp_path)
    assert [fyolo.train(shapes, epochs=1, **SMALL).best.parent.name for _ in range(2)] == ["train", "train-2"]


def test_resuming_rejects_another_recipe_or_other_classes(reference_run, tmp_path):
    with pytest.raises(OptionError, match=r"started with --cm at 0\.25"):
        fyolo.train(out=reference_run.best.parent, resume=True, cm=1)
    with pytest.raises(DataError, match="classes"):
        fyolo.train(write_shapes(tmp_path, names=("a", "b")), out=reference_run.best.parent, resume=True)


def test_a_corrupt_checkpoint_is_named(reference_run, tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes(
        (reference_run.best.parent / "checkpoint.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(TrainingError, match="checkpoint is corrupt"):
        fyolo.train(out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs: .*greater than 0"),
        ({"low_light": 2}, "--low-light: .*less than or equal to 1"),
        ({"imgsz": "big"}, "Expected N or HxW"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"loss": "multibox"}, "does not suit"),
        ({"model": replace(build_architecture("m1", 1), weights=None), "cm": 2}, "fixes the architecture"),
        ({"resume": True}, "requires the run directory"),
    ],
)
def test_an_invalid_option_is_rejected_before_anything_is_written(shapes, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OptionError, match=message):
        fyolo.train(shapes, **options)
    assert not list(tmp_path.iterdir())


def test_cuda_falls_back_to_gloo_where_torch_has_no_nccl(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    distributed = mock.Mock(**{"is_nccl_available.return_value": False, "is_initialized.return_value": False})
    monkeypatch.setattr(device, "distributed", distributed)
    with device.open_device_context("cuda", 1, amp=False):
        distributed.init_process_group.assert_called_once_with("gloo")

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fyolo
from fyolo.errors import ModelError, OptionError, OutputError
from fyolo.exporters.edgetpu import export_edgetpu
from fyolo.interchange.common import build_metadata
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_portable_tflite, needs_edge_tpu
from fyolo.interchange.tflite.flatbuffer import pack_model, schema
from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import save_model
from fyolo.runtime.engines import litert
from tests.cli.runner import run_cli
from tests.exporters.edgetpu import mocks
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_pixels

ROOT = Path(__file__).parents[3]


def make_two_head_model(activation="relu"):
    g = GraphBuilder()
    fine = g.conv(0, 8, 3, 2, activation=activation)
    coarse = g.conv(fine, 8, 3, 2, groups=8, activation=activation)
    return calibrate_on_noise(
        build_with_heads(g, [coarse, g.concat(g.upsample(coarse, 2, like=fine), fine)], (14, 20), names=("a", "b"))
    )


MODEL = make_two_head_model()
SOURCE = build_portable_tflite(MODEL, PerOpInt8Model(MODEL, float_heads=False), edge_tpu=True)


@pytest.fixture(autouse=True)
def install_mocks(tmp_path_factory, monkeypatch):
    """No test finds a real compiler or device. This installs mocks, for the processes that an export starts."""
    directory = tmp_path_factory.mktemp("coral")
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setattr(litert, "EDGE_TPU_LIBRARY", str(directory / "libedgetpu.so.1"))

    def install_mocks(fault="", device="absent"):
        start = f"import sys; sys.path.append({str(ROOT)!r}); from tests.exporters.edgetpu import mocks\n"
        (directory / "edgetpu_compiler").write_text(f"#!{sys.executable} -E\n{start}mocks.run_mock_compiler({fault!r})")
        (directory / "edgetpu_compiler").chmod(0o755)
        (directory / "sitecustomize.py").write_text(f"{start}mocks.install_mock_device({device!r})")
        monkeypatch.setenv("PYTHONPATH", str(directory))

    return install_mocks


def assert_matches_reference(detector, model):
    pixels = make_random_pixels(model)
    for head, expected in zip(detector.forward(pixels), reference.forward(model, pixels), strict=True):
        np.testing.assert_allclose(head, expected, atol=0.1 * abs(expected).max())


@pytest.mark.parametrize("activation", ["relu", "leaky"])
def test_without_the_compiler_the_file_runs_on_the_cpu(tmp_path, monkeypatch, activation):
    monkeypatch.chdir(tmp_path)
    save_model(model := make_two_head_model(activation), "ball.safetensors")
    result = run_cli("export", "--model", "ball.safetensors", "--format", "edgetpu")
    assert result[:2] == (0, "ball-edgetpu.tflite\n") and "Not compiled" in result.stderr
    assert ("--activation relu" in result.stderr) == (activation == "leaky")
    assert_matches_reference(fyolo.load("ball-edgetpu.tflite"), model)


@pytest.mark.parametrize(("options", "message"), [([], "fyolo quantize"), (["--precision", "fp32"], "int8 only")])
def test_int8_is_required(tmp_path, options, message):
    save_model(replace(MODEL, calibration=None), source := tmp_path / "model.safetensors")
    result = run_cli("export", "--model", source, "--format", "edgetpu", "--out", tmp_path / "a.tflite", *options)
    assert result.exit_code and message in result.stderr and list(tmp_path.iterdir()) == [source]


def test_a_compiled_file_keeps_its_description_and_runs_on_the_delegate(tmp_path, install_mocks, monkeypatch):
    install_mocks(device="works")
    report = export_edgetpu(MODEL, path := tmp_path / "model.tflite")
    assert report == ("Compiled, and checked against the model on the Edge TPU", [])
    assert needs_edge_tpu(path.read_bytes()) and list(tmp_path.iterdir()) == [path]
    mocks.install_mock_device("works", monkeypatch.setattr)
    detector = fyolo.load(path)
    assert detector.engine.detail.endswith("Edge TPU int8") and list(detector.names) == ["a", "b"]
    with ThreadPoolExecutor(1) as other:  # which gets an interpreter of its own
        other.submit(assert_matches_reference, detector, MODEL).result()


@pytest.mark.parametrize("device", ["absent", "crashes"])
def test_reports_a_missing_device_and_ops_left_on_the_cpu(tmp_path, install_mocks, device):
    install_mocks("partial", device)
    verdict, (warning,) = export_edgetpu(MODEL, tmp_path / "model.tflite")
    assert "No Edge TPU here" in verdict and "1 x CONV_2D" in warning
    assert needs_edge_tpu((tmp_path / "model.tflite").read_bytes())


@pytest.mark.parametrize(
    ("fault", "device", "message"),
    [
        ("aborts", "works", "Internal compiler error"),
        ("silent", "works", "no readable file"),
        ("cut", "works", "no readable file"),
        ("unmapped", "works", "every operation to the CPU"),
        ("reordered", "works", "changed the input or the outputs"),
        ("", "wrong", "heads differ"),
    ],
)
def test_a_failure_keeps_the_previous_export(tmp_path, install_mocks, fault, device, message):
    install_mocks(fault, device)
    (tmp_path / "model.tflite").write_text("last")
    with pytest.raises(OutputError, match=message):
        export_edgetpu(MODEL, tmp_path / "model.tflite")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last"]


@pytest.mark.parametrize(
    ("device", "hint"), [(None, "Install libedgetpu"), ("absent", "Connect one"), ("mismatched", "for this LiteRT")]
)
def test_loading_without_a_working_device(tmp_path, monkeypatch, device, hint):
    file = schema.ModelT.InitFromPackedBuf(mocks.make_compiled_model(SOURCE))
    (tmp_path / "model.tflite").write_bytes(pack_model(file, build_metadata(MODEL)))
    if device:
        mocks.install_mock_device(device, monkeypatch.setattr)
    with pytest.raises(OptionError, match=hint):
        fyolo.load(tmp_path / "model.tflite")


def test_a_manually_compiled_file_is_rejected(tmp_path):
    (tmp_path / "model.tflite").write_bytes(mocks.make_compiled_model(SOURCE))
    with pytest.raises(ModelError, match="edgetpu_compiler removes"):
        fyolo.load(tmp_path / "model.tflite")

import pytest

from fyolo.model.file import save_model
from fyolo.runtime.engines.exported import load_export
from fyolo.runtime.engines.onnxruntime import create_session
from tests.cli.runner import run_cli
from tests.model.test_file import VERSION_1
from tests.random_models import calibrate_on_noise, make_random_model


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ([], [[1, 5, 32]]),
        (["--imgsz", "4x8"], [[1, 5, 12]]),
        (["--raw"], [[1, 6, 4, 5], [1, 6, 2, 3], [1, 6, 2, 3]]),
        (["--nms"], [[1, 300, 6]]),
        (["--nms", "--conf", 0, "--max-det", 7], [[1, 7, 6]]),
    ],
)
def test_output_shapes(tmp_path, options, shapes):
    out = tmp_path / "new directory" / "model.onnx"
    assert run_cli("export", "--model", VERSION_1, "--format", "onnx", "--out", out, *options)[:2] == (0, f"{out}\n")
    assert [output.shape for output in create_session(out.read_bytes()).get_outputs()] == shapes


@pytest.mark.parametrize(
    ("format", "options", "precision"),
    [
        ("onnx", [], "fp32"),
        ("onnx", ["--precision", "int8"], "int8"),
        ("tflite", [], "int8"),
        ("tflite", ["--precision", "fp32"], "fp32"),
    ],
)
def test_the_precision_of_a_calibrated_models_export(tmp_path, format, options, precision):
    source, out = tmp_path / "model.safetensors", tmp_path / f"model.{format}"
    save_model(calibrate_on_noise(make_random_model(1, steps=2)), source)
    assert (
        f"It is {precision}" in run_cli("export", "--model", source, "--format", format, "--out", out, *options).stderr
    )
    assert load_export(out)[1].detail.endswith(precision)


def test_int8_needs_a_calibration(tmp_path):
    save_model(make_random_model(1, steps=2), source := tmp_path / "model.safetensors")
    assert (
        "fyolo quantize"
        in run_cli("export", "--model", source, "--precision", "int8", "--out", tmp_path / "a.onnx").stderr
    )


def test_the_default_path_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("export", "--model", VERSION_1).stdout == "version-1.onnx\n"
    assert "version-1.onnx exists" in run_cli("export", "--model", VERSION_1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nms", "--raw"], "Choose one"),
        (["--conf", 0.5], "Add --nms"),
        (["--nms", "--conf", 25], "from 0 to 1"),
        (["--format", "coreml"], "onnx"),
        (["--format", "tflite", "--nms"], "raw heads only"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    result = run_cli("export", "--model", VERSION_1, "--out", tmp_path / "model.onnx", *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not any(tmp_path.iterdir())

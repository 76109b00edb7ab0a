from pathlib import Path

import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import OutputError
from fyolo.exporters.tflite import export_tflite
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_portable_tflite
from fyolo.model.opening import open_model
from fyolo.quantization import calibrate
from tests.random_models import calibrate_on_noise, make_random_model, randomize_weights


def build_tflite(model, precision):
    return build_portable_tflite(model, PerOpInt8Model(model, False, "worst") if precision == "int8" else None)


@given(seed=st.integers(0, 9999), precision=st.sampled_from(["fp32", "int8"]))
def test_a_valid_export_passes_verification(tmp_path, seed, precision):
    model = calibrate_on_noise(make_random_model(seed, steps=4))
    export_tflite(model, tmp_path / "model.tflite", precision)
    assert (tmp_path / "model.tflite").read_bytes() == build_tflite(model, precision)


@pytest.mark.parametrize("cfg", ["yolo-lite/coco.cfg", "darknet/yolo-fastest-voc.cfg"])
def test_published_models_pass_verification_and_are_smaller_in_int8(shared, tmp_path, cfg):
    image_paths = [Path(skimage.data.data_dir) / name for name in ("astronaut.png", "chelsea.png")]
    model = calibrate(open_model(shared / "models" / cfg, imgsz="96x160"), image_paths)
    for precision in "fp32", "int8":
        export_tflite(model, tmp_path / precision, precision)
    # Narrow layers store more bytes of scales than of weights, and split layers store both twice.
    assert (tmp_path / "int8").stat().st_size < 0.7 * (tmp_path / "fp32").stat().st_size


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_failed_verification_keeps_the_previous_file(tmp_path, monkeypatch, precision):
    model = calibrate_on_noise(make_random_model(2, steps=2))
    monkeypatch.setattr(
        "fyolo.exporters.tflite.build_portable_tflite", lambda *_: build_tflite(randomize_weights(model, 9), precision)
    )
    (tmp_path / "model.tflite").write_text("last")
    with pytest.raises(OutputError, match="heads differ"):
        export_tflite(model, tmp_path / "model.tflite", precision)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last"]


def test_a_file_of_another_type_is_never_overwritten(tmp_path):
    (tmp_path / "model.weights").write_text("mine")
    with pytest.raises(OutputError, match=r"not a \.tflite file"):
        export_tflite(make_random_model(0), tmp_path / "model.weights")
    assert (tmp_path / "model.weights").read_text() == "mine"

from dataclasses import replace

import numpy as np
import pytest

import fyolo
from fyolo.errors import FyoloError, ModelError
from fyolo.interchange.common import build_metadata
from fyolo.interchange.onnx import Nms, build_engine_onnx, build_portable_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_engine_tflite, build_portable_tflite
from fyolo.model import reference
from fyolo.runtime.engines.exported import load_export
from tests.random_models import calibrate_on_noise, make_random_model, make_random_pixels

MODEL = calibrate_on_noise(make_random_model(2, steps=4))
MODEL = replace(MODEL, names=tuple(f"caf\xe9 {index}" for index in range(MODEL.class_count)))
WRITERS = {".onnx": build_portable_onnx, ".tflite": build_portable_tflite}


def write_model_file(directory, suffix, content):
    (path := directory / f"model{suffix}").write_bytes(content)
    return path


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("suffix", "layout", "requested_engine", "engine"),
    [
        (".onnx", ["decoded"], None, "onnxruntime"),
        (".ONNX", ["raw"], None, "onnxruntime"),
        (".onnx", [Nms()], "openvino", "openvino"),
        (".tflite", [], None, "litert"),
    ],
)
def test_an_export_matches_the_heads_of_its_model(tmp_path, suffix, layout, requested_engine, engine, precision):
    int8 = PerOpInt8Model(MODEL, float_heads=bool(layout)) if precision == "int8" else None
    path = write_model_file(tmp_path, suffix, WRITERS[suffix.lower()](MODEL, *layout, int8))
    detector = fyolo.load(path, engine=requested_engine)
    model, runner = detector.model, detector.engine
    assert (runner.name, runner.detail.split()[-1]) == (engine, precision)
    assert build_metadata(model) == build_metadata(MODEL)
    pixels = make_random_pixels(MODEL)
    for head, expected in zip(runner.forward(pixels), reference.forward(MODEL, pixels), strict=True):
        np.testing.assert_allclose(head, expected, atol=0.1 * abs(expected).max() if int8 else 1e-4)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "native"}, "cannot run this format"),
        ({"imgsz": 64}, "export again"),
        ({"precision": "int8"}, "in fp32"),
        ({"weights": "a.weights"}, "Omit --weights"),
    ],
)
def test_options_that_conflict_with_the_file_are_rejected(tmp_path, suffix, options, message):
    with pytest.raises(FyoloError, match=message):
        load_export(write_model_file(tmp_path, suffix, WRITERS[suffix](MODEL)), **options)


@pytest.mark.parametrize(("suffix", "foreign"), [(".onnx", build_engine_onnx), (".tflite", build_engine_tflite)])
def test_invalid_files_are_rejected(tmp_path, suffix, foreign):
    with pytest.raises(ModelError, match="Check the path"):
        load_export(tmp_path / f"missing{suffix}")
    with pytest.raises(ModelError, match=r"another program wrote it|expected one image"):
        load_export(write_model_file(tmp_path, suffix, foreign(MODEL)))
    valid_content = WRITERS[suffix](MODEL)
    other_size = valid_content.replace(b'"imgsz":[%d,%d]' % MODEL.imgsz, b'"imgsz":[96,96]')
    for content in b"", b"version https://git-lfs", valid_content[: len(valid_content) // 2], other_size:
        with pytest.raises(ModelError, match=f"model{suffix}: .*(fyolo export|export the file again)"):
            load_export(write_model_file(tmp_path, suffix, content))

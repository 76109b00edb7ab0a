from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import OutputError
from fyolo.exporters.onnx import export_onnx
from fyolo.interchange.onnx import Nms, build_portable_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model.builder import GraphBuilder
from fyolo.model.opening import open_model
from tests.random_models import (
    build_with_heads,
    calibrate_on_noise,
    make_random_model,
    randomize_weights,
    replace_box_coder,
)

LAYOUTS = ["decoded", "raw", Nms()]


@given(seed=st.integers(0, 9999), outputs=st.sampled_from([*LAYOUTS, Nms(0, 0, 3), Nms(1, 1, 1)]))
def test_a_valid_export_passes_verification(tmp_path, seed, outputs):
    model = make_random_model(seed, steps=4)
    export_onnx(model, tmp_path / "model.onnx", outputs)
    assert (tmp_path / "model.onnx").read_bytes() == build_portable_onnx(model, outputs)


@pytest.mark.parametrize("outputs", LAYOUTS)
@pytest.mark.parametrize("cfg", ["yolo-lite/coco.cfg", "darknet/yolo-fastest-voc.cfg"])
def test_published_models_pass_verification(shared, tmp_path, cfg, outputs):
    export_onnx(open_model(shared / "models" / cfg, imgsz="160x288"), tmp_path / "model.onnx", outputs)
    assert (tmp_path / "model.onnx").stat().st_size > 1_000_000


@given(seed=st.integers(0, 9999), outputs=st.sampled_from(LAYOUTS))
def test_a_valid_int8_export_passes_verification(tmp_path, seed, outputs):
    model = calibrate_on_noise(make_random_model(seed, steps=4))
    export_onnx(model, tmp_path / "model.onnx", outputs, "int8")
    assert (tmp_path / "model.onnx").read_bytes() == build_portable_onnx(
        model, outputs, PerOpInt8Model(model, True, "worst")
    )


def test_incorrect_int8_weights_fail_verification(tmp_path, monkeypatch):
    model = calibrate_on_noise(make_random_model(2, steps=2))
    other = PerOpInt8Model(randomize_weights(model, 9), True)
    monkeypatch.setattr(
        "fyolo.exporters.onnx.build_portable_onnx", lambda model, outputs, _: build_portable_onnx(model, outputs, other)
    )
    with pytest.raises(OutputError, match="more than rounding explains"):
        export_onnx(model, tmp_path / "model.onnx", precision="int8")


@pytest.mark.parametrize(
    ("outputs", "corrupt", "message"),
    [
        ("raw", lambda model, outputs: (randomize_weights(model, 9), outputs), "heads differ"),
        ("decoded", lambda model, outputs: (replace_box_coder(model, scale_xy=1.1), outputs), "boxes differ"),
        (Nms(), lambda model, outputs: (replace_box_coder(model, scale_xy=1.1), outputs), "does not propose"),
        (Nms(conf=1), lambda model, outputs: (replace_box_coder(model, scale_xy=1.1), outputs), "does not propose"),
        (Nms(), lambda model, outputs: (model, replace(outputs, iou=0.9)), "overlap"),
        (Nms(), lambda model, outputs: (model, replace(outputs, iou=0.1)), "loses a box"),
        (Nms(), lambda model, outputs: (model, replace(outputs, conf=0.1)), "below conf"),
    ],
)
def test_failed_verification_keeps_the_previous_file(tmp_path, monkeypatch, outputs, corrupt, message):
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 8, 3, 4)], (24, 32))
    monkeypatch.setattr(
        "fyolo.exporters.onnx.build_portable_onnx", lambda *arguments: build_portable_onnx(*corrupt(*arguments[:2]))
    )
    (tmp_path / "model.onnx").write_text("last")
    with pytest.raises(OutputError, match=message):
        export_onnx(model, tmp_path / "model.onnx", outputs)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last"]


def test_a_file_of_another_type_is_never_overwritten(tmp_path):
    (tmp_path / "model.weights").write_text("mine")
    with pytest.raises(OutputError, match=r"not a \.onnx file"):
        export_onnx(make_random_model(0), tmp_path / "model.weights")
    assert (tmp_path / "model.weights").read_text() == "mine"

"""The ONNX export, verified on ONNX Runtime."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fyolo.compiler.layers import Precision
from fyolo.exporters import verification
from fyolo.files import StrPath, write_bytes
from fyolo.interchange.onnx import Nms, Outputs, build_portable_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model import reference
from fyolo.model.model import Floats, Model, Pixels
from fyolo.runtime.engines.onnxruntime import create_session


def export_onnx(model: Model, path: StrPath, outputs: Outputs = "decoded", precision: Precision = "fp32") -> None:
    verification.check_destination(Path(path), ".onnx")
    int8 = PerOpInt8Model(model, float_heads=True, split="worst") if precision == "int8" else None
    expected = verification.make_probe(model)
    if int8:
        # The INT8 network has a loose tolerance, so postprocessing is verified tightly against its actual heads.
        heads = [
            head.transpose(1, 2, 0) for head in _run_onnx(build_portable_onnx(model, "raw", int8), expected.pixels)
        ]
        verification.check_integer_heads(heads, int8, expected)
        expected = verification.Probe(expected.pixels, heads, *reference.decode_heads(model, heads), expected.decoder)
    onnx = build_portable_onnx(model, outputs, int8)
    _verify_outputs(onnx, model, outputs, expected)
    if isinstance(outputs, Nms):
        low_conf_nms = replace(outputs, conf=expected.low_conf)
        _verify_outputs(build_portable_onnx(model, low_conf_nms, int8), model, low_conf_nms, expected)
    write_bytes(Path(path), onnx)


def _run_onnx(onnx: bytes, pixels: Pixels) -> list[Floats]:
    image = pixels.transpose(2, 0, 1)[None] / np.float32(255)
    return [batch[0] for batch in create_session(onnx).run(None, {"images": image})]


def _verify_outputs(onnx: bytes, model: Model, outputs: Outputs, expected: verification.Probe) -> None:
    actual, extent = _run_onnx(onnx, expected.pixels), model.imgsz[::-1] * 2
    if isinstance(outputs, Nms):
        rows = actual[0][actual[0][:, 4] > 0] / (*extent, 1, 1)
        verification.check_boxes(rows, expected, outputs.conf, outputs.iou, outputs.max_det)
    elif outputs == "decoded":
        top_left, bottom_right = np.split(expected.xyxy, 2, axis=1)
        boxes, sizes = (
            np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left]),
            np.tile(bottom_right - top_left, 2),
        )
        verification.check_close("boxes", actual[0][:4].T / extent, boxes, sizes.clip(0.1))
        verification.check_close(
            "scores", actual[0][4:].T, expected.scores, expected.scores.clip(verification.SMALL_SCORE)
        )
    else:
        verification.check_heads([head.transpose(1, 2, 0) for head in actual], expected)

"""The TFLite export, verified on LiteRT."""

from pathlib import Path

from fyolo.compiler.layers import Precision
from fyolo.exporters import verification
from fyolo.files import StrPath, write_bytes
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_portable_tflite
from fyolo.model.model import Model
from fyolo.runtime.engines.litert import Session


def export_tflite(model: Model, path: StrPath, precision: Precision = "fp32") -> None:
    verification.check_destination(Path(path), ".tflite")
    int8 = PerOpInt8Model(model, float_heads=False, split="worst") if precision == "int8" else None
    tflite, expected = build_portable_tflite(model, int8), verification.make_probe(model)
    heads = Session(tflite).run(expected.pixels)
    if int8:
        verification.check_integer_heads(heads, int8, expected)
    else:
        verification.check_heads(heads, expected)
    write_bytes(Path(path), tflite)

"""LiteRT, with the whole graph delegated to XNNPACK."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.suite.baselines.variant import Runner, Runners
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_engine_tflite, build_portable_tflite
from fyolo.model.model import Model
from fyolo.runtime.engines.litert import Session

PRECISIONS = ("fp32", "int8")


def build_runners(model: Model, precision: str, cache_directory: Path) -> Runners:
    if precision == "fp32":
        files = {"f32 NHWC": build_portable_tflite(model), "u8 NHWC": build_engine_tflite(model)}
    else:
        files = {"i8 NHWC": build_portable_tflite(model, PerOpInt8Model(model, float_heads=False))}
    for layout, tflite in files.items():
        yield layout, _create_runner(model, Session(tflite))
        latest_session = Session(tflite, experimental_default_delegate_latest_features=True)
        yield f"{layout}, latest features", _create_runner(model, latest_session)


def _create_runner(model: Model, session: Session) -> Runner:
    pixels = np.zeros(model.shapes[0], np.uint8)
    return Runner(pixels, partial(session.run, pixels), session.interpreter.invoke)

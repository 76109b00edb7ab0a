"""ONNX Runtime, with its inputs and outputs bound once."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.suite.baselines.variant import Runner, Runners, make_onnx_runner
from fyolo.interchange.onnx import build_engine_onnx, build_portable_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model.model import Model
from fyolo.runtime.engines.onnxruntime import create_session

PRECISIONS = ("fp32", "int8")


def build_runners(model: Model, precision: str, cache_directory: Path) -> Runners:
    if precision == "fp32":
        yield "u8 NHWC", _create_runner(build_engine_onnx(model))
        yield "f32 NCHW", _create_runner(build_portable_onnx(model, "raw"))
    else:  # its integer kernels are NHWC, so a float input would only add a conversion
        yield "u8 NHWC, float heads", _create_runner(build_engine_onnx(model, PerOpInt8Model(model, float_heads=True)))
        yield "u8 NHWC, 8-bit heads", _create_runner(build_engine_onnx(model, PerOpInt8Model(model, float_heads=False)))


def _create_runner(onnx: bytes) -> Runner:
    session = create_session(onnx)
    (source,), binding = session.get_inputs(), session.io_binding()
    image = np.zeros(source.shape, np.uint8 if source.type == "tensor(uint8)" else np.float32)
    binding.bind_input(source.name, "cpu", 0, image.dtype, image.shape, image.ctypes.data)
    heads = {output.name: np.zeros(output.shape, np.float32) for output in session.get_outputs()}
    for name, head in heads.items():
        binding.bind_output(name, "cpu", 0, head.dtype, head.shape, head.ctypes.data)
    return make_onnx_runner(image, list(heads.values()), partial(session.run_with_iobinding, binding))

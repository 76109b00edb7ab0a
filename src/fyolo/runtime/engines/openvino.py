"""The OpenVINO engine. Import `openvino` only through this module, which disables its telemetry."""

import threading
from functools import partial

import numpy as np

from fyolo.errors import OptionError, require_extra
from fyolo.interchange.common import hide_openvino_telemetry
from fyolo.model.int8 import Int8Model
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels

hide_openvino_telemetry()
with require_extra("engines"):
    import openvino as openvino

from fyolo.interchange.onnx import build_engine_onnx, read_onnx  # noqa: E402 (after OpenVINO, whose extra brings both)

PRECISIONS = ("fp32", "bf16", "int8")
read_export = read_onnx


def has_bfloat16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def get_config(threads: int = 1, bfloat16: bool = False) -> dict[str, object]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",  # the default is 16 bits if the CPU supports it
        "ENABLE_CPU_PINNING": False,  # pinning is no faster, and would put every process on the first core
    }


class _Request:
    """An inference request and views of its buffers. Copying a frame into them is cheaper than wrapping it."""

    def __init__(self, compiled: openvino.CompiledModel) -> None:
        self.request = compiled.create_infer_request()
        self.pixels = self.request.get_input_tensor().data[0]
        self._outputs: list[Array] = []
        if all(output.partial_shape.is_static for output in compiled.outputs):  # else each run reallocates them
            self._outputs = self.get_outputs()

    def get_outputs(self) -> list[Array]:
        return self._outputs or [tensor.data for tensor in self.request.output_tensors]


def convert_model(model: Model, precision: str) -> bytes:
    if precision == "int8":
        return build_engine_onnx(model, Int8Model(model))
    return build_engine_onnx(model, float_input=True)  # NumPy turns bytes into floats faster than OpenVINO does


class Runner:
    name = "openvino"

    def __init__(self, network: bytes, precision: str, threads: int) -> None:
        self.detail = f"{openvino.__version__.partition('-')[0]} {precision}"
        if precision == "bf16" and not has_bfloat16():
            raise OptionError("This CPU has no bfloat16 instructions. Choose the precision fp32.")
        core, config = openvino.Core(), get_config(threads, bfloat16=precision == "bf16")
        self._compile = partial(core.compile_model, core.read_model(network), "CPU", config)
        self._compile_lock = threading.Lock()
        self._idle_requests = [_Request(self._compile())]

    def forward(self, pixels: Pixels) -> list[Floats]:
        return [head[0] for head in self.run_network(pixels)]

    def run_network(self, pixels: Array) -> list[Array]:
        """Return the outputs with their batch axes, for `pixels` without one."""
        try:
            request = self._idle_requests.pop()
        except IndexError:
            with self._compile_lock:  # compile again, because the requests of one latency-mode model run sequentially
                request = _Request(self._compile())
        np.copyto(request.pixels, pixels)
        request.request.infer(share_outputs=True)
        outputs = [output.copy() for output in request.get_outputs()]
        self._idle_requests.append(request)
        return outputs

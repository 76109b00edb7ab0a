"""The ONNX Runtime engine. Import `onnxruntime` only through this module, which disables its telemetry."""

import os

from fyolo.errors import require_extra
from fyolo.interchange.onnx import build_engine_onnx, read_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels

# Its official builds write a device id and report to Microsoft as they start, before any call could stop them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
with require_extra("export"):
    import onnxruntime
onnxruntime.disable_telemetry_events()  # for the Windows builds that ignore the variable

PRECISIONS = ("fp32", "int8")
read_export = read_onnx


def create_session(onnx: bytes, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3  # errors only: old files cause a warning for each weight
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spin within a frame, not between frames
    return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])


def convert_model(model: Model, precision: str) -> bytes:
    return build_engine_onnx(model, PerOpInt8Model(model, float_heads=True) if precision == "int8" else None)


class Runner:
    name = "onnxruntime"

    def __init__(self, network: bytes, precision: str, threads: int) -> None:
        self.detail = f"{onnxruntime.__version__} {precision}"
        self._session = create_session(network, threads)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def forward(self, pixels: Pixels) -> list[Floats]:
        return [head[0] for head in self.run_network(pixels)]

    def run_network(self, pixels: Array) -> list[Array]:
        """Return the outputs with their batch axes, for `pixels` without one."""
        return list(self._session.run(self._outputs, {"pixels": pixels[None]}))

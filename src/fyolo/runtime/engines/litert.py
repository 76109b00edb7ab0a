"""The LiteRT engine, which delegates to XNNPACK or, for a compiled file, to an Edge TPU. It has no telemetry."""

import ctypes
import platform
import threading
from typing import Any

import numpy as np

from fyolo.errors import OptionError, require_extra
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_engine_tflite, needs_edge_tpu, read_tflite
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels

with require_extra("export"):
    import ai_edge_litert
    from ai_edge_litert.interpreter import Interpreter, load_delegate

PRECISIONS = ("fp32", "int8")
EDGE_TPU_LIBRARY = {"Darwin": "libedgetpu.1.dylib", "Windows": "edgetpu.dll"}.get(platform.system(), "libedgetpu.so.1")
read_export = read_tflite


class Session(threading.local):
    """A loaded TFLite model. An interpreter is not thread-safe, so each thread gets its own."""

    def __init__(self, tflite: bytes, threads: int = 1, **options: Any) -> None:
        self.interpreter = Interpreter(model_content=tflite, num_threads=threads, **options)
        self.interpreter.allocate_tensors()
        (self.input,), self.outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()

    def run(self, pixels: Pixels) -> list[Floats]:
        """Run the model on `pixels`. Return the dequantized outputs, without the batch axis."""
        self.interpreter.set_tensor(self.input["index"], _convert_pixels(pixels, self.input["dtype"])[None])
        self.interpreter.invoke()
        heads = []
        for output in self.outputs:
            head, (scale, zero_point) = self.interpreter.get_tensor(output["index"])[0], output["quantization"]
            heads.append((head.astype(np.float32) - zero_point) * scale if scale else head)
        return heads


def create_session(tflite: bytes, threads: int = 1) -> Session:
    if not needs_edge_tpu(tflite):
        return Session(tflite, threads)
    try:
        ctypes.CDLL(EDGE_TPU_LIBRARY)  # if it is missing, LiteRT's loader would print its own traceback
        return Session(tflite, threads, experimental_delegates=[load_delegate(EDGE_TPU_LIBRARY)])
    except OSError as error:
        reason = f"its library does not load ({error}). Install libedgetpu"
    except ValueError:
        reason = "no device responds. Connect one, and check its permissions and that no other process uses it"
    except RuntimeError as error:
        reason = f"LiteRT cannot start it there ({error}). Install a libedgetpu that was built for this LiteRT"
    raise OptionError(f"This file is compiled for an Edge TPU, and {reason}. For a CPU, export with --format tflite.")


def convert_model(model: Model, precision: str) -> bytes:
    return build_engine_tflite(model, PerOpInt8Model(model, float_heads=True) if precision == "int8" else None)


class Runner:
    name = "litert"

    def __init__(self, network: bytes, precision: str, threads: int) -> None:
        self.detail = f"{ai_edge_litert.__version__} {'Edge TPU ' * needs_edge_tpu(network)}{precision}"
        self._session = create_session(network, threads)

    def forward(self, pixels: Pixels) -> list[Floats]:
        return self._session.run(pixels)


def _convert_pixels(pixels: Pixels, element: type) -> Array:
    if element is np.int8:
        return (pixels ^ 0x80).view(np.int8)  # subtracts 128
    return pixels / np.float32(255) if element is np.float32 else pixels

"""The native engine: runs a model with the code that fyolo's compiler generates."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from fyolo.compiler import jit
from fyolo.compiler.compiled_network import compile_network
from fyolo.compiler.heads_layout import HeadsLayout
from fyolo.compiler.layers import Precision
from fyolo.compiler.memory import AlignedBuffer
from fyolo.compiler.program import REGIONS
from fyolo.compiler.targets import Target
from fyolo.errors import OptionError
from fyolo.model.model import Floats, Model, Pixels
from fyolo.runtime.postprocess import get_min_logit, split_heads
from fyolo.runtime.thread_pool import ThreadPool


def choose_precision(model: Model, precision: str | None) -> Precision:
    if precision is None:
        return "fp32" if model.calibration is None else "int8"
    if precision not in ("fp32", "int8"):
        raise OptionError(f"The native engine has no precision {precision!r}. Choose fp32 or int8.")
    return "int8" if precision == "int8" else "fp32"


class NativeEngine:
    name = "native"

    def __init__(self, model: Model, target: Target, precision: str | None = None, threads: int = 1) -> None:
        precision = choose_precision(model, precision)
        self.detail = f"{target.name} {precision}"
        network = compile_network(model, target, precision, threads)
        self.heads_layout = HeadsLayout(tuple(model.output_shapes), network.gated_indices)
        self._min_logit_offset = self.heads_layout.min_logit_offset
        self._constants = AlignedBuffer(len(network.constants))
        self._constants.bytes[:] = np.frombuffer(network.constants, np.uint8)
        argument_count = len(REGIONS) + (ThreadPool.ARGUMENTS if threads > 1 else 0)
        function = jit.link_function(network.objects, target, "network", argument_count)
        self._workspace = _Workspace(function, network.workspace_bytes, threads, network.sync_bytes)

    def forward(self, pixels: Pixels) -> list[Floats]:
        heads = np.empty(self.heads_layout.size, np.uint8).view(np.float32)
        self.run(pixels.ctypes.data, heads.ctypes.data, conf=0)
        return split_heads(heads, self.heads_layout.shapes)

    def run(self, pixels: int, heads: int, conf: float) -> None:
        """Run the network on the input at address `pixels`, and fill the buffer of `heads_layout` at address `heads`.

        Rows in which no score can exceed `conf` may be skipped.
        """
        ctypes.c_float.from_address(heads + self._min_logit_offset).value = get_min_logit(conf)
        workspace = self._workspace
        workspace.function(pixels, heads, workspace.memory.address, self._constants.address)


class _Workspace(threading.local):
    """The memory and worker threads of one calling thread."""

    def __init__(self, function: Callable[..., None], size: int, thread_count: int, sync_bytes: int) -> None:
        self.memory = AlignedBuffer(size)
        self.function = function if thread_count == 1 else ThreadPool(function, thread_count, sync_bytes)

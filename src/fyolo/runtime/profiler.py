"""Per-layer timing of the native engine, and the peak throughput of a core."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fyolo.compiler import jit
from fyolo.compiler.driver import plan_network
from fyolo.compiler.kernels.peak_throughput import PeakProgram
from fyolo.compiler.memory import AlignedBuffer
from fyolo.compiler.program import REGIONS
from fyolo.compiler.targets import get_host_target
from fyolo.model.model import Model
from fyolo.runtime.native import choose_precision


class LayerTime(NamedTuple):
    description: str
    macs: int
    seconds: float


def profile_layers(
    model: Model, precision: str | None = None, target: str | None = None, runs: int = 100
) -> list[LayerTime]:
    """Return the median time of each fused layer over `runs` runs of the network, from the CPU's cycle counter."""
    network = plan_network(model, get_host_target(target), choose_precision(model, precision))
    function = jit.load_function(replace(network.program, mode="timed"), "network", len(REGIONS) + 1)
    pixels = np.random.default_rng(0).integers(0, 256, model.shapes[0], np.uint8)
    heads = AlignedBuffer(4 * sum(map(math.prod, model.output_shapes)))
    workspace = AlignedBuffer(network.workspace_bytes)
    addresses = pixels.ctypes.data, heads.address, workspace.address, network.constants.address
    ticks, seconds = np.zeros((runs, len(network.layers)), np.int64), []
    for counters in ticks:
        arguments = *addresses, counters.ctypes.data
        start = time.perf_counter()
        function(*arguments)
        seconds.append(time.perf_counter() - start)
    times = np.median(ticks, axis=0) * np.median(seconds) / np.median(ticks.sum(1))
    return [
        LayerTime(f"{layer.label} -> {'x'.join(map(str, layer.output.shape))}", layer.macs, float(layer_seconds))
        for layer, layer_seconds in zip(network.layers, times, strict=True)
    ]


def measure_peak_macs_per_second(precision: str | None = "fp32", target: str | None = None) -> float:
    """Return the best rate of a loop of only multiply-adds, with the instructions that the kernels use."""
    program = PeakProgram(get_host_target(target), integer=precision == "int8")
    function, memory = jit.load_function(program, "peak", 2), AlignedBuffer(program.memory_bytes)
    iteration_count, min_seconds = 50_000, math.inf
    for _ in range(20):
        start = time.perf_counter()
        function(memory.address, iteration_count)
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return iteration_count * program.macs_per_iteration / min_seconds

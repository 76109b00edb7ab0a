"""Answers each target name on standard input with a time in ms. It uses only names that older versions have too."""

import atexit
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.mca_throughput import build_calibrated_model
from fyolo.compiler.codegen import create_target_machine, lower_to_llvm
from fyolo.compiler.driver import plan_network
from fyolo.compiler.targets import TARGETS, get_host_target
from fyolo.model.model import Model
from fyolo.model.opening import open_model
from fyolo.runtime.native import NativeEngine

BUNDLED_MODEL = "m3-fast"
_RUN_COUNT = 5

Timer = Callable[[], float]


def create_native_timer(model: Model, target: str) -> Timer:
    engine = NativeEngine(model, get_host_target(target), "int8")
    pixels = np.random.default_rng(0).integers(0, 256, model.shapes[0], np.uint8)

    def measure_ms() -> float:
        start = time.thread_time()
        engine.forward(pixels)
        return 1000 * (time.thread_time() - start)

    return measure_ms


def create_wasm_timer(model: Model, directory: Path) -> Timer:
    network = plan_network(model, TARGETS["wasm"], "int8")
    machine = create_target_machine(TARGETS["wasm"], "wasm32-unknown-unknown")
    (directory / "network.wasm").write_bytes(
        machine.emit_object(lower_to_llvm(network.program.build_functions(), machine))
    )
    (directory / "constants").write_bytes(network.constants.bytes.tobytes())
    region_bytes = max(network.workspace_bytes, *(8 * math.prod(shape) for shape in model.shapes))
    command = ["node", "--no-liftoff", str(Path(__file__).with_name("worker.mjs")), str(directory), str(region_bytes)]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(node.communicate)

    def measure_ms() -> float:
        assert node.stdin and node.stdout
        print(file=node.stdin, flush=True)
        return float(node.stdout.readline())

    return measure_ms


def main(name: str) -> None:
    model = open_model(name) if name == BUNDLED_MODEL else build_calibrated_model(name)
    with tempfile.TemporaryDirectory() as directory:

        @cache
        def get_timer(target: str) -> Timer:
            return create_wasm_timer(model, Path(directory)) if target == "wasm" else create_native_timer(model, target)

        for line in sys.stdin:
            print(min(get_timer(line.strip())() for _ in range(_RUN_COUNT)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

from dataclasses import replace

import pytest

from benchmarks.mca_throughput import main_loops, papers_model
from fyolo.compiler.targets import TARGETS, UNCONSTRAINED
from tests.compiler.assertions import both_precisions
from tests.compiler.target_runner import TARGET_RUNNERS

# A browser allocates its own registers, `generic` may be any CPU, and `ssse3` is tighter in 32 bits.
FIXED_REGISTER_RUNNERS = [runner for runner in TARGET_RUNNERS if runner.name not in ("wasm", "generic", "ssse3")]


def find_spilling_layers(target, triple, precision):
    loops = [
        loop for name in ("YOLO-LITE", "M1-1-1") for loop in main_loops(papers_model(name), target, triple, precision)
    ]
    assert len(loops) == 7 + 11
    return [layer.label for layer, loop in loops if loop.spills]


@both_precisions
@pytest.mark.parametrize("runner", FIXED_REGISTER_RUNNERS, ids=lambda runner: runner.name)
def test_the_main_loops_keep_their_vectors_in_registers(runner, precision):
    assert find_spilling_layers(runner.target, runner.triple, precision) == []


def test_llvm_spills_without_scheduling_barriers():
    target = replace(TARGETS["armv7"], fp32_order=UNCONSTRAINED)
    assert find_spilling_layers(target, "armv7-unknown-linux-gnueabihf", "fp32")

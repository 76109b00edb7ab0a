"""The guard pages of the target runners detect out-of-bounds accesses."""

from types import SimpleNamespace

import numpy as np
import pytest

from fyolo.compiler.ir import INDEX, POINTER, U8, Function
from tests.compiler.target_runner import TARGET_RUNNERS, OutputBuffer

RUNNERS_BY_NAME = {runner.name: runner for runner in TARGET_RUNNERS}


def copy_byte(runner, source, destination):
    f = Function("copy", [POINTER, POINTER, INDEX, INDEX], exported=True)
    input_pointer, output, read_offset, write_offset = f.parameters
    output.store(input_pointer.load(U8, read_offset), write_offset)
    arguments = [np.arange(10, dtype=np.uint8), OutputBuffer(3), source, destination]
    (runs,) = RUNNERS_BY_NAME[runner].run(SimpleNamespace(build_functions=lambda: [f]), "copy", [arguments])
    return [output.tolist() for (output,) in runs]


@pytest.mark.parametrize("runner", ["neon", "wasm"])
def test_outputs_start_as_garbage(runner):
    assert copy_byte(runner, 9, 1) == [[0xFF, 9, 0xFF], [0x7F, 9, 0x7F]]


@pytest.mark.parametrize(
    ("runner", "source", "destination"),
    [("neon", -1, 0), ("neon", 10, 0), ("neon", 0, -1), ("neon", 0, 3), ("wasm", 0, -1), ("wasm", 0, 3)],
)
def test_out_of_bounds_access_is_detected(runner, source, destination):
    with pytest.raises(AssertionError, match="exited with"):
        copy_byte(runner, source, destination)

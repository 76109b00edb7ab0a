"""Build a C export, measure its memory use, and verify it against its model."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fyolo.compiler.layers import Precision
from fyolo.compiler.targets import Target
from fyolo.exporters import verification
from fyolo.exporters.c.codegen import FileNames
from fyolo.exporters.c.toolchain import find_toolchain, run_command
from fyolo.model.model import Model
from fyolo.runtime.detector import DEFAULT_IOU, DEFAULT_MAX_DET

_MAX_CALL_DEPTH = 6  # self-test, wrapper, detect, network, task, kernel


class VerificationResult(NamedTuple):
    compiler: str
    ran: bool
    flash_bytes: int | None
    stack_bytes: int


def verify_c_export(
    directory: Path, names: FileNames, model: Model, target: Target, precision: Precision
) -> VerificationResult | None:
    """Compile the export in `directory`, and run it if this machine can. Return None if there is no compiler."""
    toolchain = find_toolchain(target, directory)
    if toolchain is None:
        return None
    run_command(directory, *toolchain.compiler, "-O2", "-fstack-usage", "-c", names.source, "-o", "detector.o")
    run_command(directory, *toolchain.compiler, "-O2", names.example, "detector.o", "-o", "example")
    if toolchain.launcher is not None:
        _check_boxes(directory, toolchain.launcher, model, precision)
    flash_bytes = (
        int(run_command(directory, "size", "detector.o").splitlines()[1].split()[0]) if shutil.which("size") else None
    )
    stack_frame_sizes = sorted(
        int(line.split(b"\t")[1]) for line in (directory / "detector.su").read_bytes().splitlines()
    )
    return VerificationResult(
        toolchain.compiler[0], toolchain.launcher is not None, flash_bytes, sum(stack_frame_sizes[-_MAX_CALL_DEPTH:])
    )


def _check_boxes(directory: Path, launcher: list[str], model: Model, precision: Precision) -> None:
    """Run the example, which also runs the self-test, and verify the boxes that it prints."""
    expected = verification.make_probe(model, precision)
    pixels, conf = expected.pixels, expected.low_conf
    Image.fromarray(np.broadcast_to(pixels, (*model.imgsz, 3))).save(directory / "probe.ppm")
    stdout, rows = run_command(directory, *launcher, directory / "example", "probe.ppm", repr(conf)), []
    while stdout:
        *numbers, rest = stdout.split(b" ", 6)
        rows.append([float(number) for number in numbers])
        stdout = rest.split(b"\n", model.labels[int(numbers[-1])].partition("\0")[0].count("\n") + 1)[-1]
    verification.check_boxes(
        np.reshape(rows, (-1, 6)) / (*model.imgsz[::-1] * 2, 1, 1), expected, conf, DEFAULT_IOU, DEFAULT_MAX_DET
    )

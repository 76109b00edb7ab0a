"""Build C exports with `driver.c`, and send requests to the executable."""

import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fyolo.compiler.kernels.resize import PIXEL_FORMATS
from fyolo.compiler.targets import TARGETS
from fyolo.exporters.c.codegen import generate_sources
from fyolo.exporters.output_directory import write_export
from fyolo.model.builder import GraphBuilder
from tests.programs import require_programs
from tests.random_models import build_with_heads, calibrate_on_noise

STRICT_FLAGS = "-Wall", "-Wextra", "-Werror"


class Request(NamedTuple):
    content: bytes = bytes(48)
    start: int = 0
    chroma: int = -1
    width: int = 4
    height: int = 4
    stride: int = 0
    format: str | int = "rgb"
    classes: list[int] | None = None
    max_boxes: int = 20
    missing_workspace_bytes: int = 0
    conf: float = 0.1
    iou: float = 0.45

    def to_bytes(self):
        format = list(PIXEL_FORMATS).index(self.format) if isinstance(self.format, str) else self.format
        count = -1 if self.classes is None else len(self.classes)
        fields = struct.pack("<10i2f", len(self.content), *self[1:6], format, count, *self[8:])
        return fields + np.array(self.classes or [], "<i4").tobytes() + self.content


def make_small_model(**fields):
    g = GraphBuilder()
    return calibrate_on_noise(build_with_heads(g, [g.conv(0, 4, 3, 2, activation="leaky")], (12, 16), **fields))


def run_command(directory, *command, request=b"", check=True):
    require_programs(command[0])
    process = subprocess.run(command, cwd=directory, input=request, capture_output=True, timeout=600)
    assert not check or process.returncode == 0, (
        f"{command} ended with {process.returncode}: {process.stderr.decode()[-3000:]}"
    )
    return process


def write_sources(directory, model, target, precision, prefix="fyolo"):
    write_export(directory, generate_sources(model, TARGETS[target], precision, prefix).files)


def build_with_cmake(directory, *options):
    require_programs("cmake", "make", "g++")
    run_command(directory, "cmake", "-S", ".", "-B", "build", *options)
    run_command(directory, "cmake", "--build", "build")


def build_driver(directory, compiler, launcher=""):
    """Return a function from requests to responses: each an error code, or rows of xyxy, score and class id."""
    run_command(
        directory,
        *compiler.split(),
        *STRICT_FLAGS,
        "-I.",
        "fyolo.c",
        Path(__file__).with_name("driver.c"),
        "-o",
        "driver",
    )

    def send_requests(requests):
        request = b"".join(each.to_bytes() for each in requests)
        words = np.frombuffer(
            run_command(directory, *launcher.split(), directory / "driver", request=request).stdout, "<i4"
        )
        for _ in requests:
            count, (rows, words) = words[0], np.split(words[1:], [7 * max(words[0], 0)])
            rows = rows.reshape(-1, 7)
            yield count if count < 0 else np.column_stack([rows[:, :5].view("<f4"), rows[:, 5]])

    return lambda requests: list(send_requests(requests))

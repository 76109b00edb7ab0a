"""Runs a program in a subprocess, on the oldest CPU that its target supports, with guard pages around its buffers.

The drivers read 32-bit integers and bytes: the call count, and for each call whether buffers end or start at a guard
page, the buffer and argument counts, each buffer (size, whether writable, content), and each argument (a buffer index
or -1, and an offset to add). They respond with the content of the writable buffers.
"""

import atexit
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from fyolo.compiler.codegen import create_target_machine, lower_to_llvm
from fyolo.compiler.targets import TARGETS, Target, get_host_target, list_runnable_targets
from tests.programs import require_programs

TEST_DIRECTORY = Path(__file__).parent
GARBAGE = (0xFF, 0x7F)  # as floats, a NaN and a value larger than any activation


class ArrayPointer(NamedTuple):
    """An argument that points into a read-only array."""

    array: np.ndarray
    offset: int


class OutputBuffer(NamedTuple):
    """An argument that points at writable garbage, which follows any `content`."""

    size: int
    content: bytes = b""


@dataclass(frozen=True)
class TargetRunner:
    name: str
    target: Target
    triple: str
    launcher: str = ""

    def run(self, program, name, calls):
        """Call `name` with each argument list in `calls`, once per `GARBAGE` value. Return the output bytes."""
        require_programs(*self.launcher.split()[:1], *[self._compiler] * (self.target.arch != "wasm32"))
        machine = create_target_machine(self.target, self.triple)
        request = [_encode_call(arguments, variant) for arguments in calls for variant in range(len(GARBAGE))]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "program.o")
            path.write_bytes(machine.emit_object(lower_to_llvm(program.build_functions(), machine)))
            response = _run_command(self._build_command(path, name), b"".join([_pack_int32(len(request)), *request]))
        sizes = [[argument.size for argument in arguments if isinstance(argument, OutputBuffer)] for arguments in calls]
        ends = np.cumsum([size for call in sizes for size in call * len(GARBAGE)])
        assert ends[-1] == len(response)
        parts = iter(np.split(np.frombuffer(response, np.uint8), ends))
        return [[[next(parts) for _ in call] for _ in GARBAGE] for call in sizes]

    @property
    def _compiler(self):
        return self.triple.replace("armv7", "arm").replace("-unknown", "") + "-gcc"

    def _build_command(self, path, name):
        if self.target.arch == "wasm32":
            return [self.launcher, TEST_DIRECTORY / "driver.mjs", path, name]
        executable, compiler = path.with_suffix(""), self._compiler
        _run_command(
            [compiler, "-static", f"-Wl,--defsym=entry={name}", _compile_driver(compiler), path, "-o", executable]
        )
        return [*self.launcher.split(), executable]


X86_64 = "x86_64-unknown-linux-gnu"
TARGET_RUNNERS = [
    TargetRunner("avx2", TARGETS["avx2"], X86_64, "qemu-x86_64 -cpu Haswell"),
    TargetRunner("sse4", TARGETS["sse4"], X86_64, "qemu-x86_64 -cpu Penryn"),
    TargetRunner("ssse3", TARGETS["ssse3"], X86_64, "qemu-x86_64 -cpu Conroe"),
    TargetRunner("ssse3-i686", TARGETS["ssse3"], "i686-unknown-linux-gnu", "qemu-i386 -cpu n270"),
    TargetRunner("neon-dot", TARGETS["neon-dot"], "aarch64-unknown-linux-gnu", "qemu-aarch64 -cpu cortex-a76"),
    TargetRunner("neon", TARGETS["neon"], "aarch64-unknown-linux-gnu", "qemu-aarch64 -cpu cortex-a53"),
    TargetRunner("armv7", TARGETS["armv7"], "armv7-unknown-linux-gnueabihf", "qemu-arm -cpu cortex-a8"),
    TargetRunner("wasm", TARGETS["wasm"], "wasm32-unknown-unknown", "node"),
    TargetRunner("generic", TARGETS["generic"], X86_64, "qemu-x86_64 -cpu Opteron_G1"),
    # qemu does not emulate these, so they run where this machine can.
    *(TargetRunner(name, TARGETS[name], X86_64) for name in ("avx512", "avx2-vnni") if name in list_runnable_targets()),
]
HOST_RUNNER = TargetRunner("host", get_host_target(), X86_64)  # includes the target's optional features
every_target = pytest.mark.parametrize("runner", TARGET_RUNNERS, ids=lambda runner: runner.name)


def _encode_call(arguments, variant):
    buffers, fields, seen = [], [], {}
    for argument in arguments:
        if isinstance(argument, OutputBuffer):
            fields += [len(buffers), 0]
            buffers.append(
                _pack_int32(argument.size, 1) + argument.content.ljust(argument.size, bytes([GARBAGE[variant]]))
            )
        elif isinstance(argument, ArrayPointer | np.ndarray):
            array, offset = argument if isinstance(argument, ArrayPointer) else (argument, 0)
            if id(array) not in seen:
                seen[id(array)] = len(buffers)
                buffers.append(_pack_int32(array.nbytes, 0) + array.tobytes())
            fields += [seen[id(array)], offset]
        else:
            fields += [-1, argument]
    return b"".join([_pack_int32(variant, len(buffers), len(arguments)), *buffers, _pack_int32(*fields)])


def _pack_int32(*values):
    return struct.pack(f"<{len(values)}i", *values)


@cache
def _compile_driver(compiler):
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    _run_command([compiler, "-O2", "-c", TEST_DIRECTORY / "driver.c", "-o", path := Path(directory, "driver.o")])
    return path


def _run_command(command, request=b""):
    result = subprocess.run(command, input=request, capture_output=True, timeout=600)
    assert result.returncode == 0, f"{command[0]} exited with {result.returncode}: {result.stderr.decode()[-2000:]}"
    return result.stdout

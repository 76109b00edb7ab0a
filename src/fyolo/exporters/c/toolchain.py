"""Find a C compiler for a target, and a launcher that runs its output."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fyolo.compiler.render.c_dialects import get_dialect
from fyolo.compiler.targets import Target, list_runnable_targets
from fyolo.errors import OutputError
from fyolo.files import StrPath

#: Debian's names for the cross compilers and the emulators.
_CROSS_TOOLS = {
    "x86_64": ("x86_64-linux-gnu-gcc", "qemu-x86_64"),
    "aarch64": ("aarch64-linux-gnu-gcc", "qemu-aarch64"),
    "armv7": ("arm-linux-gnueabihf-gcc", "qemu-arm"),
}
_UNEMULATED_FEATURES = {"avx512f", "avxvnni"}
_TIMEOUT_SECONDS = 1800  # a large model may need this long in an emulator


class Toolchain(NamedTuple):
    compiler: list[str]
    launcher: list[str] | None  # None where programs can be built but not run


def find_toolchain(target: Target, directory: Path) -> Toolchain | None:
    """Return the first toolchain that works in `directory`. A compiler may lack libc, and CC may be for another CPU."""
    (directory / "empty.c").write_text("#include <stdio.h>\nint main(void) { return 0; }\n")
    for toolchain in _iter_candidates(target):
        with suppress(OutputError):
            run_command(directory, *toolchain.compiler, "empty.c", "-o", "empty")
            if toolchain.launcher is not None:
                run_command(directory, *toolchain.launcher, directory / "empty")
            return toolchain
    return None


def run_command(directory: Path, *command: StrPath) -> bytes:
    arguments = [os.fspath(argument) for argument in command]
    try:
        process = subprocess.run(
            arguments, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OutputError(f"The export could not be checked, and nothing was written: {error}") from error
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()[-2000:]
        raise OutputError(
            f"The export failed its check, and nothing was written. `{shlex.join(arguments)}` exited with "
            f"{process.returncode}:\n{stderr}\nTo check it with another compiler, set CC."
        )
    return process.stdout


def _iter_candidates(target: Target) -> Iterator[Toolchain]:
    if target.name in list_runnable_targets():
        requirements = get_dialect(target).clang_requirements
        flags = requirements[1].split() if requirements else []
        for compiler in filter(None, (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"])):
            yield Toolchain([*compiler, *flags], [])
    elif target.arch in _CROSS_TOOLS and platform.system() == "Linux":
        cross_compiler, emulator = _CROSS_TOOLS[target.arch]
        emulated = shutil.which(emulator) and _UNEMULATED_FEATURES.isdisjoint(target.features)
        yield Toolchain([cross_compiler, "-static"], [emulator, "-cpu", "max"] if emulated else None)

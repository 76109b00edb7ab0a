import mmap
import platform
import shutil
import subprocess
import sys

import pytest

from fyolo.compiler import host_features, targets
from fyolo.errors import OptionError

GETAUXVAL_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
int main(int argc, char **argv) { printf("%lu", getauxval(atoi(argv[1]))); }
"""
SKYLAKE_X = "ssse3 sse4.1 avx2 fma avx512f avx512bw avx512dq avx512vl"


@pytest.fixture
def mock_cpu(monkeypatch):
    def set_cpu(machine, features):
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(targets, "get_host_features", lambda: frozenset(features.split()))

    return set_cpu


@pytest.mark.parametrize(
    ("machine", "features", "best"),
    [
        ("x86_64", f"{SKYLAKE_X} avx512vnni", "avx512"),
        ("x86_64", SKYLAKE_X, "avx2"),
        ("AMD64", "ssse3 sse4.1 avx2 fma avxvnni", "avx2-vnni"),
        ("x86_64", "ssse3 sse4.1 avx", "sse4"),
        ("x86_64", "ssse3", "ssse3"),
        ("x86_64", "sse2", "generic"),
        ("arm64", "neon", "neon"),
        ("riscv64", "", "generic"),
    ],
)
def test_the_default_is_the_best_that_the_cpu_has(mock_cpu, machine, features, best):
    mock_cpu(machine, features)
    assert targets.get_host_target() == targets.TARGETS[best]


@pytest.mark.parametrize(
    ("name", "message"), [("avx2", "cannot run.*Supported targets: ssse3, generic"), ("AVX", "Choose from")]
)
def test_unsupported_targets_are_rejected(mock_cpu, name, message):
    mock_cpu("x86_64", "ssse3")
    with pytest.raises(OptionError, match=message):
        targets.get_host_target(name)


@pytest.fixture(scope="module")
def aarch64_getauxval(tmp_path_factory):
    """An aarch64 executable that prints the entry of its auxiliary vector whose type is its argument."""
    for tool in "aarch64-linux-gnu-gcc", "qemu-aarch64":
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    path = tmp_path_factory.mktemp("auxv") / "getauxval"
    command = ["aarch64-linux-gnu-gcc", "-static", "-xc", "-", "-o", path]
    subprocess.run(command, input=GETAUXVAL_PROGRAM, text=True, check=True)
    return path


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("cortex-a76", "neon-dot"), ("cortex-a72", "neon"), ("cortex-a53", "neon")],  # Raspberry Pi 5, 4 and 3
)
def test_linux_on_arm_selects_by_the_auxiliary_vector(aarch64_getauxval, monkeypatch, cpu, expected):
    def read_emulated_vector(entry_type):
        return int(subprocess.check_output(["qemu-aarch64", "-cpu", cpu, aarch64_getauxval, str(entry_type)]))

    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(host_features, "_read_auxiliary_vector", read_emulated_vector)
    monkeypatch.setattr(targets, "get_host_features", host_features.get_host_features.__wrapped__)  # uncached
    assert targets.get_host_target().name == expected


@pytest.mark.skipif(sys.platform != "linux", reason="getauxval is specific to Linux")
def test_the_auxiliary_vector_of_this_process_is_read():
    at_pagesz = 6
    assert host_features._read_auxiliary_vector(at_pagesz) == mmap.PAGESIZE

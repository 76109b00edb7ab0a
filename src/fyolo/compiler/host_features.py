"""Detect the features of this machine's CPU, by their LLVM names."""

import ctypes
import platform
import sys
from functools import cache

# From the Linux kernel: include/uapi/linux/auxvec.h, and HWCAP_ASIMD and HWCAP_ASIMDDP in arm64's uapi/asm/hwcap.h.
_AT_HWCAP = 16
_AARCH64_HWCAP_BITS = {"neon": 1, "dotprod": 20}


def get_host_arch() -> str:
    """Return the architecture of this process, as in an LLVM triple."""
    machine = platform.machine().lower()
    arch = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    # 32-bit Raspberry Pi OS runs on a 64-bit kernel, which reports its own architecture.
    return "arm" if arch == "aarch64" and sys.maxsize < 2**32 else arch


@cache
def get_host_features() -> frozenset[str]:
    system_and_arch = platform.system(), get_host_arch()
    if system_and_arch == ("Darwin", "aarch64"):  # LLVM lists no features there; every Apple chip has these
        return frozenset(_AARCH64_HWCAP_BITS)
    if system_and_arch == ("Linux", "aarch64"):  # LLVM's list omits dotprod there
        hwcap = _read_auxiliary_vector(_AT_HWCAP)
        return frozenset(feature for feature, bit in _AARCH64_HWCAP_BITS.items() if hwcap >> bit & 1)

    import llvmlite.binding as llvm

    return frozenset(feature for feature, present in llvm.get_host_cpu_features().items() if present)


def _read_auxiliary_vector(entry_type: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(entry_type))

"""JIT compilation: load generated machine code into this process."""

import ctypes
import marshal
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import llvmlite.binding as llvm

from fyolo.compiler.cache import get_or_build
from fyolo.compiler.codegen import compile_objects, create_target_machine
from fyolo.compiler.ir import Function
from fyolo.compiler.targets import Target


class Program(Protocol):
    """A description of code to generate. Its `repr` is the cache key, so it must be unique."""

    @property
    def target(self) -> Target: ...

    def build_functions(self) -> list[Function]: ...


def load_function(program: Program, name: str, argument_count: int) -> Callable[..., None]:
    """Return the exported function `name` of `program`, compiled or loaded from the cache."""
    return link_function(compile_program(program), program.target, name, argument_count)


def compile_function(function: Function, target: Target) -> Callable[..., None]:
    """Like `load_function`, without the disk cache: for small functions, which would evict whole networks from it."""
    return link_function(compile_objects([function], target), target, function.name, len(function.parameters))


def compile_program(program: Program) -> list[bytes]:
    """Return the object files of `program`, from the cache if it has them."""
    key = f"{describe_toolchain()} {program!r}"
    entry = get_or_build(key, lambda: marshal.dumps(compile_objects(program.build_functions(), program.target)))
    return list(marshal.loads(entry))


def describe_toolchain() -> str:
    """Return the part of a cache key that identifies LLVM and the platform."""
    return f"{llvm.llvm_version_info} {llvm.get_process_triple()}"


def link_function(objects: Sequence[bytes], target: Target, name: str, argument_count: int) -> Callable[..., None]:
    """Load `objects`, and return their function `name`. It takes addresses and indices, and releases the GIL."""
    # LLVM's default memory manager maps each section separately, and aborts if code is over 2 GB from its constants.
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(target), use_lmm=True)
    for code in objects:
        linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(linker.get_function_address(name))
    function.linker = linker  # keeps the code's memory alive
    return function  # type: ignore[no-any-return]

"""Compile IR functions to object files with LLVM."""

import copy
import ctypes
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from fyolo.compiler.ir import POINTER, Function
from fyolo.compiler.render.llvm import render_llvm
from fyolo.compiler.targets import Target
from fyolo.parallel import ordered_map

_INSTRUCTIONS_PER_MODULE = 4_000  # about 0.2 s of compile time
_THUNK_TEMPLATE = """
declare void @{name}({parameters})
@{name}_address = internal global ptr @{name}
define internal void @{name}_thunk({parameters}) nounwind {{
%callee = load ptr, ptr @{name}_address
tail call void %callee({parameters})
ret void
}}"""


def create_target_machine(target: Target, triple: str | None = None, cpu: str = "") -> Any:
    """Return an LLVM target machine for this process or, given a four-part `triple`, for cross-compilation."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    backend = llvm.Target.from_triple(triple or llvm.get_process_triple())
    # A browser does its own register allocation, and spills if LLVM has reordered a tile for a stack machine.
    level = 0 if target.arch == "wasm32" else 2
    return backend.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small", jit=triple is None)


def compile_objects(program: Sequence[Function], target: Target) -> list[bytes]:
    """Compile `program` for this process on all cores. The object files must be linked together."""
    modules = _partition_functions(program)
    return list(ordered_map(lambda functions: _emit_object(functions, create_target_machine(target)), modules))


def lower_to_llvm(program: Sequence[Function], machine: Any) -> Any:
    """Return the LLVM module for `program`, ready for `machine.emit_object` or `machine.emit_assembly`.

    Kernels are already tiled, unrolled and vectorized. LLVM's optimizer would only spend seconds hoisting values out of
    loops until they spill, so the only pass that runs is SROA, which promotes variables to registers.
    """
    pointer_bits = 32 if machine.triple.startswith(("armv7", "i686", "wasm32")) else 64
    text = render_llvm(program, pointer_bits, wasm=machine.triple.startswith("wasm32"))
    module = llvm.parse_assembly(_link_external_calls(text, program, pointer_bits), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _partition_functions(program: Sequence[Function]) -> list[list[Function]]:
    """Split `program` into modules of similar size. Every function is exported, so that other modules can call it."""
    modules: list[list[Function]] = [[]]
    for function in map(copy.copy, program):
        if sum(len(each.body) for each in modules[-1]) >= _INSTRUCTIONS_PER_MODULE:
            modules.append([])
        function.exported = True
        modules[-1].append(function)
    return modules


def _link_external_calls(text: str, program: Sequence[Function], pointer_bits: int) -> str:
    """Return the LLVM IR `text` of `program`, with a thunk for each function that it calls but does not define.

    A thunk jumps through an absolute address, because another object file may be loaded out of a direct call's range.
    """
    defined_names = {function.name for function in program}
    callees = {
        name: operands
        for function in program
        for op, _, operands, name in function.body
        if op == "call" and name not in defined_names
    }
    thunks = []
    for name, operands in callees.items():
        types = ("ptr" if operand.type == POINTER else f"i{pointer_bits}" for operand in operands)
        parameters = ", ".join(f"{type} %v{index}" for index, type in enumerate(types))
        text = text.replace(f"@{name}(", f"@{name}_thunk(")
        thunks.append(_THUNK_TEMPLATE.format(name=name, parameters=parameters))
    return text + "".join(thunks)


def _emit_object(program: Sequence[Function], machine: Any) -> bytes:
    """Like `machine.emit_object`, without llvmlite's global lock.

    LLVM is thread-safe as long as each thread has its own context and target machine.
    """
    module, library = lower_to_llvm(program, machine), llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)):
            raise RuntimeError(f"LLVM cannot emit an object file: {error}")
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code

"""Compile a detector to one WebAssembly file. Its data is in custom sections, so it always matches the code."""

import json
from collections.abc import Sequence
from dataclasses import replace

from fyolo.compiler.codegen import create_target_machine, lower_to_llvm
from fyolo.compiler.intrinsics import WASM_RELAXED_DOT
from fyolo.compiler.ir import I8, I32, INDEX, POINTER, U8, Function
from fyolo.compiler.kernels.nms import RESULT_WORDS
from fyolo.compiler.kernels.resize import PIXEL_FORMATS
from fyolo.compiler.layers import Precision
from fyolo.compiler.standalone import REQUEST, Standalone
from fyolo.compiler.targets import TARGETS, Target
from fyolo.model.model import Model

FORMATS = ("rgba", "bgra", "rgb", "bgr", "grey", "yuyv", "uyvy")
MAX_SIDE = 16384  # a canvas's limit; an RGBA square of this size takes half of the signed 32-bit address range

FIXED = TARGETS["wasm"]
RELAXED = replace(FIXED, features=(*FIXED.features, "relaxed-simd"), dot=WASM_RELAXED_DOT)


def compile_wasm(model: Model, precision: Precision) -> bytes:
    """Return a module for any browser. In INT8 it embeds a faster relaxed SIMD build that shares its constants."""
    program = Standalone.from_model(model, FIXED, precision, FORMATS, MAX_SIDE)
    metadata = {
        "names": model.labels,
        "height": model.imgsz[0],
        "width": model.imgsz[1],
        "precision": precision,
        "pixelBytes": {name: PIXEL_FORMATS[name].samples[0].step for name in FORMATS},
        "maxSide": MAX_SIDE,
        "workspaceBytes": program.workspace_bytes,
        "request": REQUEST,
        "resultWords": RESULT_WORDS,
        "maxBoxes": model.candidate_count * model.class_count,
    }
    sections = {"about": json.dumps(metadata).encode(), "constants": program.network.constants.bytes.tobytes()}
    if precision == "int8":
        relaxed_program = Standalone.from_model(model, RELAXED, precision, FORMATS, MAX_SIDE)
        assert relaxed_program.network.constants.bytes.tobytes() == sections["constants"], (
            "the fixed and relaxed builds selected different tiles"
        )
        assert relaxed_program.workspace_bytes == program.workspace_bytes
        sections["relaxed"] = _compile_module([*relaxed_program.build_functions(), _build_dot_probe()], RELAXED)
    custom = (
        b"\0" + _prefix_length(_prefix_length(f"fyolo.{name}".encode()) + content) for name, content in sections.items()
    )
    return _compile_module(program.build_functions(), FIXED) + b"".join(custom)


def _compile_module(functions: Sequence[Function], target: Target) -> bytes:
    """LLVM's object file needs no linking: all data is passed by pointer, and calls already have function indices."""
    machine = create_target_machine(target, "wasm32-unknown-unknown")
    return bytes(machine.emit_object(lower_to_llvm(functions, machine)))


def _build_dot_probe() -> Function:
    """Build `dot(result, x, w)`, with which the loader tests how a browser implements the relaxed dot product."""
    f = Function("dot", [POINTER, INDEX, INDEX], exported=True)
    result, x, w = f.parameters
    result.store(
        RELAXED.dot.apply(f.coerce_operand(0, I32.with_lanes(4)), x.cast_to(U8).splat(16), w.cast_to(I8).splat(16))
    )
    return f


def _prefix_length(content: bytes) -> bytes:
    """Return `content` prefixed with its length, in LEB128 padded to five bytes."""
    return bytes(len(content) >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7)) + content

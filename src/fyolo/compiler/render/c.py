"""Render a program as C, with the vector extensions of GCC and Clang. Every function is static.

Integers are stored unsigned, so that they wrap, and are cast where their sign matters.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import wrap

from fyolo.compiler.ir import Function, Instruction, Type, Value
from fyolo.compiler.render.c_dialects import get_dialect
from fyolo.compiler.render.c_legalize import legalize_function
from fyolo.compiler.render.c_peephole import apply_peepholes
from fyolo.compiler.render.c_prelude import render_epilogue, render_prelude
from fyolo.compiler.targets import Target

_WRAPPING_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
_SIGNED_OPERATORS = {"div": "/", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="}
_UNSIZED_TYPES = {"bool": "int", "index": "ptrdiff_t", "pointer": "ptr"}


def render_c(program: Sequence[Function], target: Target) -> str:
    printer = _Printer(get_dialect(target).intrinsics)
    called = {detail for function in program for op, _, _, detail in function.body if op == "call"}
    reachable = (function for function in program if function.exported or function.name in called)
    functions = (legalize_function(apply_peepholes(function, printer.intrinsics), target) for function in reachable)
    lines = [line for function in functions for line in printer.render_function(function)]
    return "\n".join([render_prelude(target), *lines, render_epilogue(target)])


class _Printer:
    def __init__(self, intrinsics: dict[str, str]) -> None:
        self.intrinsics = intrinsics

    def render_function(self, function: Function) -> Iterator[str]:
        parameters = ", ".join(
            f"{_render_storage_type(value.type)} {_render_value(value)}" for value in function.parameters
        )
        yield f"KERNEL {function.name}({parameters}) {{"
        yield from _render_declarations(function)
        depth = 1
        for instruction in function.body:
            op, result = instruction.op, instruction.result
            depth -= op in ("end", "while")
            if result is None:
                yield "  " * depth + self.render_statement(instruction)
            elif op != "variable":
                yield f"{'  ' * depth}{_render_value(result)} = {self.render_expression(instruction, result.type)};"
            depth += op in ("if", "do")
        yield "}\n"

    def render_statement(self, instruction: Instruction) -> str:
        op, _, operands, detail = instruction
        names = [_render_value(operand) for operand in operands]
        match op:
            case "store" if detail and detail[0] < operands[1].type.bytes:
                return self.intrinsics[f"store {detail[0]}"].format(*names, detail[1]) + ";"
            case "store":
                return f"AT({_render_storage_type(operands[1].type)}, {names[0]}) = {names[1]};"
            case "set":
                return f"{names[0]} = {names[1]};"
            case "prefetch":
                return f"__builtin_prefetch({names[0]});"
            case "barrier":
                return 'HOLD("" :: {});'.format(", ".join(f'"{detail}"({name})' for name in names))
            case "clobber":  # the same source also compiles for 32 bits, where half of these registers do not exist
                return ";"
            case "call":
                return f"{detail}({', '.join(names)});"
            case "if":
                return f"if ({names[0]}) {{"
            case "do":
                return "LOOP {"
            case "end":
                return "}"
            case "while":
                return f"}} while ({names[0]});"
        raise NotImplementedError(op)

    def render_expression(self, instruction: Instruction, type: Type) -> str:
        op, _, operands, detail = instruction
        storage_type, names, signed_values = (
            _render_storage_type(type),
            [_render_value(operand) for operand in operands],
            [_render_signed_value(operand) for operand in operands],
        )
        if template := self.render_intrinsic(instruction, type):
            return f"({storage_type}){template.format(*names)}"
        if op == "shr" and type.lanes > 1 and operands[1].literal is not None:
            return f"({storage_type})({signed_values[0]} >> {int(operands[1].literal)})"
        if op in _WRAPPING_OPERATORS:
            promotion = "(u32)" * (type.lanes == 1 and type.bits in (8, 16))  # or C would make them signed
            return f"{promotion}{names[0]} {_WRAPPING_OPERATORS[op]} {names[1]}"
        if op in _SIGNED_OPERATORS:
            return f"({storage_type})({signed_values[0]} {_SIGNED_OPERATORS[op]} {signed_values[1]})"
        match op:
            case "get":
                return names[0]
            case "load":
                return f"AT({storage_type}, {names[0]})"
            case "advance":
                return f"{names[0]} + {names[1]}"
            case "fma":
                return "{} * {} + {}".format(*names)
            case "select":
                return "{} ? {} : {}".format(*names)
            case "max" | "min":
                comparison = f"{signed_values[0]} {'>' if op == 'max' else '<'} {signed_values[1]}"
                return (
                    "{} ? {} : {}".format(comparison, *names)
                    if type.lanes == 1
                    else f"BLEND({storage_type}, {comparison}, {', '.join(names)})"
                )
            case "convert" if type.lanes > 1:
                return f"({storage_type})__builtin_convertvector({signed_values[0]}, {_render_type(type)})"
            case "convert":
                return f"({_render_type(type)}){signed_values[0]}"
            case "bitcast" if type.lanes == 1 and "float" in (type.kind, operands[0].type.kind):
                return f"as_{storage_type}({names[0]})"
            case "bitcast":
                return f"({storage_type}){names[0]}"
            case "splat":
                return _render_splat(type, names[0])
            case "lowest":
                return f"({storage_type}){{{names[0]}}}"
            case "constant":
                return f"({storage_type}){{{', '.join(map(str, detail))}}}"
            case "lane":
                return f"{names[0]}[{detail}]"
            case "shuffle":
                return f"SHUFFLE{len(names)}(u{type.bits}v, {', '.join([*names, *map(str, detail)])})"
        raise NotImplementedError(f"{op} {detail}")

    def render_intrinsic(self, instruction: Instruction, type: Type) -> str | None:
        op, _, _, detail = instruction
        if op == "intrinsic":
            return next((text for name, text in self.intrinsics.items() if name in detail), None)
        if type.lanes == 1:
            return None
        return self.intrinsics.get(f"{op} {detail if op == 'load' else _render_type(type.with_lanes(1))}")


def _render_declarations(function: Function) -> Iterator[str]:
    """Declare all values at the top of `function`, because a value computed in a loop may be read after it."""
    names = defaultdict(list)
    for result in (instruction.result for instruction in function.body if instruction.result is not None):
        names[_render_storage_type(result.type)].append(_render_value(result))
    for type, group in names.items():
        yield from wrap(f"{type} {', '.join(group)};", 120, initial_indent="  ", subsequent_indent="    ")
    read = {operand for instruction in function.body for operand in instruction.operands}
    yield from (f"  (void){_render_value(parameter)};" for parameter in function.parameters if parameter not in read)


def _render_type(type: Type) -> str:
    """Return the C name of `type`, with its signedness."""
    return _UNSIZED_TYPES.get(type.kind) or f"{type.kind[0]}{type.bits}{'v' * (type.lanes > 1)}"


def _render_storage_type(type: Type) -> str:
    return _render_type(type._replace(kind="uint") if type.kind == "int" else type)


def _render_signed_value(value: Value) -> str:
    return f"({_render_type(value.type)}){_render_value(value)}" if value.type.kind == "int" else _render_value(value)


def _render_value(value: Value) -> str:
    type = value.type
    if value.literal is None:
        return f"v{value.register_id}"
    if type.kind == "float":  # nine digits round-trip a float32
        text = f"{struct.unpack('f', struct.pack('f', value.literal))[0]:.8e}f"
    elif type.kind in _UNSIZED_TYPES:
        text = str(int(value.literal))
    else:
        text = f"{int(value.literal) % (1 << type.bits)}{'ull' if type.bits == 64 else 'u'}"
    return text if type.lanes == 1 else _render_splat(type, text)


def _render_splat(type: Type, scalar: str) -> str:
    return f"(({_render_storage_type(type)}){{X{type.lanes}({scalar})}})"

"""Render a program as LLVM IR."""

import struct
from collections.abc import Iterator, Sequence

from fyolo.compiler.ir import BOOL, I32, U8, Function, Instruction, Type, Value

# For floats, signed integers and unsigned integers.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
}
_OPCODE_COLUMNS = {"float": 0, "int": 1, "index": 1, "uint": 2, "bool": 2, "pointer": 2}


def render_llvm(program: Sequence[Function], pointer_bits: int, wasm: bool = False) -> str:
    printer = _Printer(pointer_bits, wasm)
    functions = [line for function in program for line in printer.render_function(function)]
    return "\n".join([*functions, *sorted(printer.declarations)])


class _Printer:
    def __init__(self, pointer_bits: int, wasm: bool) -> None:
        self.pointer_bits, self.wasm = pointer_bits, wasm
        self.declarations: set[str] = set()
        self.open_blocks: list[int] = []

    def render_function(self, function: Function) -> Iterator[str]:
        linkage, export = ("", f'"wasm-export-name"="{function.name}"') if function.exported else ("internal", "")
        attributes = f'nounwind noinline "min-legal-vector-width"="512" "no-builtins" {export}'
        yield f"define {linkage} void @{function.name}({self.render_typed(*function.parameters)}) {attributes} {{"
        for op, result, _, _ in function.body:
            if op == "variable" and result is not None:
                yield f"{self.render_value(result)} = alloca {self.render_type(result.type)}"
        for position, instruction in enumerate(function.body):
            if instruction.result is None:
                yield self.render_statement(instruction, position)
            elif instruction.op != "variable":
                *steps, last = self.render_expression(instruction, instruction.result)
                yield from steps
                yield f"{self.render_value(instruction.result)} = {last}"
        yield "ret void\n}"

    def render_statement(self, instruction: Instruction, position: int) -> str:
        op, _, operands, detail = instruction
        match op:
            case "store" | "set":
                return f"store {self.render_typed(operands[1])}, ptr {self.render_value(operands[0])}" + ", align 1" * (
                    op == "store"
                )
            case "prefetch":
                read, keep, data = (operands[0].function.coerce_operand(flag, I32) for flag in (0, 3, 1))
                return self.render_intrinsic("prefetch.p0", "void", (*operands, read, keep, data))
            case "call":
                return f"call void @{detail}({self.render_typed(*operands)})"
            case "call_pointer":
                return f"call void {self.render_value(operands[0])}()"
            case "barrier":
                return (
                    f'call void asm sideeffect "", "{",".join(detail * len(operands))}"({self.render_typed(*operands)})'
                )
            case "clobber":
                return f'call void asm sideeffect "", "{",".join(f"~{{{name}}}" for name in detail)}"()'
            case "if":
                self.open_blocks.append(position)
                return (
                    f"br {self.render_typed(*operands)}, label %begin{position}, label %end{position}\nbegin{position}:"
                )
            case "do":
                self.open_blocks.append(position)
                return f"br label %begin{position}\nbegin{position}:"
            case "end":
                block = self.open_blocks.pop()
                return f"br label %end{block}\nend{block}:"
            case "while":
                block = self.open_blocks.pop()
                return f"br {self.render_typed(*operands)}, label %begin{block}, label %end{block}\nend{block}:"
        raise NotImplementedError(op)

    def render_expression(self, instruction: Instruction, result: Value) -> list[str]:
        """Return any preparatory lines for `result`, followed by the right-hand side of its assignment."""
        op, _, operands, detail = instruction
        type, temporary = self.render_type(result.type), f"%t{result.register_id}"
        if op in _ARITHMETIC:
            return [self.render_arithmetic(op, *operands)]
        match op:
            case "load" | "get":
                return [
                    f"load {type}, ptr {self.render_value(operands[0])}" + f", align {detail or 1}" * (op == "load")
                ]
            case "advance":
                # Only an offset that cannot wrap around becomes part of a wasm load or store.
                flags = "inbounds nuw " * (self.wasm and (operands[1].literal or 0) > 0)
                return [f"getelementptr {flags}i8, {self.render_typed(*operands)}"]
            case "max" | "min":
                a, b = operands
                # Without these flags ARM needs two instructions. Scalars control branches, so they get no flags.
                flags = "nnan nsz" if result.type.kind == "float" and result.type.lanes > 1 else ""
                comparison = self.render_arithmetic("lt", b, a) if op == "max" else self.render_arithmetic("lt", a, b)
                mask = self.render_type(BOOL.with_lanes(result.type.lanes))
                return [f"{temporary} = {comparison}", f"select {flags} {mask} {temporary}, {self.render_typed(a, b)}"]
            case "select":
                return [f"select {self.render_typed(*operands)}"]
            case "convert":
                return [
                    f"{self.render_conversion(operands[0].type, result.type)} {self.render_typed(*operands)} to {type}"
                ]
            case "bitcast":
                return [f"bitcast {self.render_typed(*operands)} to {type}"]
            case "shuffle":
                return self.render_shuffle(operands, detail, temporary)
            case "fma":
                vector = f"v{result.type.lanes}" * (result.type.lanes > 1)
                return [self.render_intrinsic(f"fmuladd.{vector}f32", type, operands)]
            case "intrinsic":
                return [self.render_intrinsic(detail, type, operands)]
            case "call_pointer":
                return [f"call {type} {self.render_value(operands[0])}()"]
            case "atomic_update":
                return [f"atomicrmw {detail} {self.render_typed(*operands)} acq_rel"]
            case "atomic_load":
                return [f"load atomic {type}, {self.render_typed(*operands)} acquire, align 8"]
        raise NotImplementedError(op)

    def render_arithmetic(self, op: str, a: Value, b: Value) -> str:
        return f"{_ARITHMETIC[op][_OPCODE_COLUMNS[a.type.kind]]} {self.render_typed(a)}, {self.render_value(b)}"

    def render_conversion(self, source: Type, result: Type) -> str:
        signed = _OPCODE_COLUMNS[source.kind] == 1
        if source.kind == "float":
            return "fptosi"
        if result.kind == "float":
            return "sitofp" if signed else "uitofp"
        width_change = (result.bits or self.pointer_bits) - (source.bits or self.pointer_bits)
        return "bitcast" if width_change == 0 else "trunc" if width_change < 0 else "sext" if signed else "zext"

    def render_shuffle(self, operands: Sequence[Value], lanes: Sequence[int], temporary: str) -> list[str]:
        """Render a shuffle. LLVM distinguishes scalars from one-lane vectors, so either side may need a conversion."""
        a, b = operands
        if len(lanes) == 1:
            return [
                f"extractelement {self.render_typed(operands[lanes[0] // a.type.lanes])}, i32 {lanes[0] % a.type.lanes}"
            ]
        if self.wasm and a.type.bytes == 16 and len(lanes) == a.type.lanes and len(set(lanes)) > 1 and -1 not in lanes:
            return self.render_pinned_shuffle(a, b, lanes, temporary)
        mask = f"<{len(lanes)} x i32> <{', '.join('i32 poison' if lane < 0 else f'i32 {lane}' for lane in lanes)}>"
        if a.type.lanes > 1:
            return [f"shufflevector {self.render_typed(a, b)}, {mask}"]
        pair = self.render_type(a.type.with_lanes(2))
        return [
            f"{temporary}a = insertelement {pair} poison, {self.render_typed(a)}, i32 0",
            f"{temporary}b = insertelement {pair} {temporary}a, {self.render_typed(b)}, i32 1",
            f"shufflevector {pair} {temporary}b, {pair} poison, {mask}",
        ]

    def render_pinned_shuffle(self, a: Value, b: Value, lanes: Sequence[int], temporary: str) -> list[str]:
        """Render an exact wasm shuffle. LLVM would change unread lanes, and a browser would not recognize a zip."""
        size, bytes = a.type.bits // 8, self.render_type(U8.with_lanes(16))
        indices = ", ".join(f"i32 {lane * size + byte}" for lane in lanes for byte in range(size))
        self.declarations.add(f"declare {bytes} @llvm.wasm.shuffle({bytes}, {bytes}{', i32' * 16})")
        return [
            f"{temporary}a = bitcast {self.render_typed(a)} to {bytes}",
            f"{temporary}b = bitcast {self.render_typed(b)} to {bytes}",
            f"{temporary}c = call {bytes} @llvm.wasm.shuffle({bytes} {temporary}a, {bytes} {temporary}b, {indices})",
            f"bitcast {bytes} {temporary}c to {self.render_type(a.type)}",
        ]

    def render_intrinsic(self, name: str, type: str, operands: Sequence[Value]) -> str:
        self.declarations.add(
            f"declare {type} @llvm.{name}({', '.join(self.render_type(operand.type) for operand in operands)})"
        )
        return f"call {type} @llvm.{name}({self.render_typed(*operands)})"

    def render_type(self, type: Type) -> str:
        element = {"float": "float", "pointer": "ptr"}.get(type.kind) or f"i{type.bits or self.pointer_bits}"
        return element if type.lanes == 1 else f"<{type.lanes} x {element}>"

    def render_value(self, value: Value) -> str:
        if value.literal is None:
            return f"%v{value.register_id}"
        if value.type.kind == "float":  # written as the double that equals the float
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", value.literal))).hex()
        else:
            text = str(int(value.literal))
        return text if value.type.lanes == 1 else f"splat ({self.render_type(value.type.with_lanes(1))} {text})"

    def render_typed(self, *values: Value) -> str:
        return ", ".join(f"{self.render_type(value.type)} {self.render_value(value)}" for value in values)

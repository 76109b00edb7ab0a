"""Legalization: rewrite a function so that every vector is one register wide. GCC passes other sizes through memory.

A wider vector takes several registers. With AVX, a narrower one is broadcast to the whole register, which costs no more
than a plain load and saves most of the shuffles that would spread it.
"""

from collections.abc import Sequence

from fyolo.compiler.ir import F32, Function, Instruction, Type, Value
from fyolo.compiler.render.c_shuffles import BLOCK_BYTES, Byte, Bytes, gather_bytes, get_register_bytes
from fyolo.compiler.targets import Target

_MAX_SCALAR_BYTES = 8


def legalize_function(function: Function, target: Target) -> Function:
    """Legalize `function` for `target`.

    The result also uses the operations `splat`, `lowest`, `lane` and `constant`, and partial loads and stores.
    """
    rewriter = _Rewriter(function, target)
    for instruction in function.body:
        rewriter.rewrite_instruction(instruction)
    rewriter.f.body = _eliminate_dead_code(rewriter.f.body)
    return rewriter.f


class _Rewriter:
    def __init__(self, function: Function, target: Target) -> None:
        self.f = Function(function.name, [parameter.type for parameter in function.parameters])
        self.width, self.words_only = target.vector_bytes, not target.features
        self.scalars = dict(zip(function.parameters, self.f.parameters, strict=True))
        self.vectors: dict[Value, Bytes] = {}

    def rewrite_instruction(self, instruction: Instruction) -> None:
        op, result, operands, detail = instruction
        if all(value.type.lanes == 1 for value in (*operands, result) if value is not None) and op != "shuffle":
            if result is None:
                self.f.emit_statement(op, *map(self.get_scalar, operands), detail=detail)
            else:
                self.scalars[result] = self.f.emit_value(
                    op, result.type, *map(self.get_scalar, operands), detail=detail
                )
        elif op == "store":
            self.rewrite_store(self.get_scalar(operands[0]), self.get_bytes(operands[1]))
        elif result is None:
            for registers in zip(*map(self.get_registers, operands), strict=True):
                self.f.emit_statement(op, *registers, detail=detail)
        elif result.type.lanes == 1:
            self.scalars[result] = self.extract_lane(self.rewrite_vector(instruction, result.type), result.type)
        else:
            self.vectors[result] = self.rewrite_vector(instruction, result.type)

    def rewrite_vector(self, instruction: Instruction, type: Type) -> Bytes:
        op, _, operands, detail = instruction
        match op:
            case "load":
                return self.rewrite_load(self.get_scalar(operands[0]), type)
            case "bitcast":
                return self.get_bytes(operands[0])
            case "shuffle":
                return self.rewrite_shuffle(operands[0], operands[1], detail)
            case "convert" if type.bits != operands[0].type.bits:
                return self.resize_lanes(operands[0], type)
        count = max(1, type.bytes // self.width)
        columns = [
            self.get_registers(value) if value.type.lanes > 1 else [self.get_scalar(value)] * count
            for value in operands
        ]
        results = [
            self.f.emit_value(op, self.get_register_type(type), *(value[n] for value in columns), detail=detail)
            for n in range(count)
        ]
        return _concat_register_bytes(results, type.bytes)

    def rewrite_load(self, pointer: Value, type: Type) -> Bytes:
        if type.bytes > _MAX_SCALAR_BYTES:
            size = min(type.bytes, self.width)
            loaded = [
                self.f.emit_value("load", self.get_register_type(type), pointer + offset, detail=size)
                for offset in range(0, type.bytes, size)
            ]
            return _concat_register_bytes(loaded, type.bytes, size)
        scalar = pointer.load(Type("uint", 8 * type.bytes))
        if self.width == BLOCK_BYTES:  # at this width, a broadcast is a separate instruction
            return get_register_bytes(self.f.emit_value("lowest", self.get_register_type(scalar.type), scalar))[
                : type.bytes
            ]
        return self.splat_scalar(scalar)

    def rewrite_store(self, pointer: Value, content: Bytes) -> None:
        if len(content) <= _MAX_SCALAR_BYTES:
            pointer.store(self.extract_lane(content, Type("uint", 8 * len(content))))
            return
        size = min(len(content), self.width)
        for offset in range(0, len(content), size):
            register, index = self.find_register(content[offset : offset + size])
            self.f.emit_statement("store", pointer + offset, register, detail=(size, index))

    def rewrite_shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Bytes:
        size, both = a.type.bits // 8, [*self.get_bytes(a), *self.get_bytes(b)]
        required_bytes = [both[lane * size + n] if lane >= 0 else None for lane in lanes for n in range(size)]
        if len({lane - n for n, lane in enumerate(lanes) if lane >= 0}) == 1 and max(lanes) < a.type.lanes:
            return required_bytes  # a slice of a vector is not moved until it is used
        if len(required_bytes) < self.width and all(
            byte is None or byte.period <= len(required_bytes) for byte in required_bytes
        ):
            return get_register_bytes(
                self.gather_registers(required_bytes * (self.width // len(required_bytes)))[0], len(required_bytes)
            )[: len(required_bytes)]
        return _concat_register_bytes(self.gather_registers(required_bytes), len(required_bytes))

    def resize_lanes(self, value: Value, type: Type) -> Bytes:
        """Convert `value` to the lane width of `type`.

        Narrowing drops the high bytes; widening puts the bytes at the top of each lane and shifts right.
        """
        content, old, new = self.get_bytes(value), value.type.bits // 8, type.bits // 8
        if "float" in (value.type.kind, type.kind):
            raise NotImplementedError(f"convert {value.type} to {type}")
        lanes = [content[offset : offset + min(old, new)] for offset in range(0, len(content), old)]
        registers = self.gather_registers([byte for lane in lanes for byte in (*[None] * (new - old), *lane)])
        if new > old:
            registers = [
                register.bitcast_to(Type(value.type.kind, type.bits)) >> 8 * (new - old) for register in registers
            ]
        return _concat_register_bytes(registers, type.bytes)

    def extract_lane(self, content: Bytes, type: Type) -> Value:
        register, index = self.find_register(content)
        return self.f.emit_value("lane", type, register.bitcast_to(type), detail=index)

    def find_register(self, content: Bytes) -> tuple[Value, int]:
        """Return a register that contains `content`, and its index there, in units of `len(content)` bytes."""
        if first := content[0]:
            run = get_register_bytes(first.register, first.period)[first.offset : first.offset + len(content)]
            if first.offset % len(content) == 0 and run == list(content):
                return first.register, first.offset % max(first.period, len(content)) // len(content)
        return self.gather_registers(content)[0], 0

    def gather_registers(self, content: Bytes) -> list[Value]:
        padded = [*content, *[None] * (self.width - len(content))]
        parts = [padded[offset : offset + self.width] for offset in range(0, len(padded), self.width)]
        return [
            gather_bytes(part, self.words_only) if any(part) else self.f.coerce_operand(0, self.get_register_type(F32))
            for part in parts
        ]

    def get_registers(self, value: Value) -> list[Value]:
        return [
            register.bitcast_to(value.type.with_lanes(1)) for register in self.gather_registers(self.get_bytes(value))
        ]

    def get_bytes(self, value: Value) -> Bytes:
        if value in self.vectors:
            return self.vectors[value]
        if value.literal is None:
            return self.splat_scalar(self.scalars[value])
        size = value.type.bits // 8
        return (
            get_register_bytes(self.f.coerce_operand(value.literal, self.get_register_type(value.type)), size)[:size]
            * value.type.lanes
        )

    def splat_scalar(self, scalar: Value) -> Bytes:
        return get_register_bytes(
            self.f.emit_value("splat", self.get_register_type(scalar.type), scalar), scalar.type.bytes
        )[: scalar.type.bytes]

    def get_scalar(self, value: Value) -> Value:
        return self.scalars[value] if value.literal is None else self.f.coerce_operand(value.literal, value.type)

    def get_register_type(self, type: Type) -> Type:
        return type.with_lanes(self.width * 8 // type.bits)


def _concat_register_bytes(registers: Sequence[Value], size: int, period: int = 0) -> list[Byte]:
    return [byte for register in registers for byte in get_register_bytes(register, period)][:size]


def _eliminate_dead_code(body: Sequence[Instruction]) -> list[Instruction]:
    """Remove unused instructions from `body`, which cause compiler warnings.

    It iterates to a fixed point, because a loop may read a variable above its last write.
    """
    read: set[Value] = set()
    while True:
        previous_count, kept = len(read), []
        for instruction in reversed(body):
            written = instruction.operands[0] if instruction.op == "set" else instruction.result
            if written is None or written in read:
                kept.append(instruction)
                read.update(instruction.operands)
        if len(read) == previous_count:
            return kept[::-1]

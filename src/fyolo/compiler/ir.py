"""The vector intermediate representation (IR) in which kernels are written.

Running a kernel's Python code appends instructions to a `Function`, which a renderer prints. Python loops unroll, and
`for i in f.for_range(n)` emits a run-time loop. A lane is one element of a SIMD vector.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike


class Type(NamedTuple):
    kind: Literal["float", "int", "uint", "bool", "index", "pointer"]  # an index is as wide as a pointer
    bits: int = 0
    lanes: int = 1

    def with_lanes(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes


F32 = Type("float", 32)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
BOOL, INDEX, POINTER = Type("bool", 1), Type("index"), Type("pointer")

_IDENTITY_OPERANDS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "shl": 0, "shr": 0}


def _make_operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply_operator(self: Value, other: Operand) -> Value:
        return self.function.emit_binary(op, other, self) if reflected else self.function.emit_binary(op, self, other)

    return apply_operator


class Value:
    """An SSA register (assigned once), or a literal with the same value in every lane."""

    __slots__ = ("function", "literal", "register_id", "type")

    def __init__(self, function: Function, type: Type, register_id: int = -1, literal: float | None = None) -> None:
        self.function, self.type, self.register_id, self.literal = function, type, register_id, literal

    __add__, __radd__ = _make_operator("add"), _make_operator("add")
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", reflected=True)
    __mul__, __rmul__ = _make_operator("mul"), _make_operator("mul")
    __truediv__, __rtruediv__ = _make_operator("div"), _make_operator("div", reflected=True)
    __floordiv__ = _make_operator("div")  # of integers, toward zero
    __and__, __or__, __xor__ = _make_operator("and"), _make_operator("or"), _make_operator("xor")
    __lshift__, __rshift__ = _make_operator("shl"), _make_operator("shr")
    __lt__, __gt__ = _make_operator("lt"), _make_operator("lt", reflected=True)
    __le__, __ge__ = _make_operator("le"), _make_operator("le", reflected=True)
    equals = _make_operator("eq")

    def __bool__(self) -> bool:
        raise TypeError("A Value has no truth value at compile time: use Function.if_then or Function.select")

    def cast_to(self, element: Type) -> Value:
        """Convert each lane to the type `element`. Integers wrap, and floats truncate toward zero."""
        type = element.with_lanes(self.type.lanes)
        return self if type == self.type else self.function.emit_value("convert", type, self)

    def bitcast_to(self, element: Type) -> Value:
        """Reinterpret the same bits as lanes of the type `element`."""
        type = element.with_lanes(self.type.bytes * 8 // element.bits)
        return self if type == self.type else self.function.emit_value("bitcast", type, self)

    def view(self, dtype: DTypeLike) -> Value:
        """`bitcast_to` under NumPy's name, for formulas that run on both arrays and registers."""
        kind, size = np.dtype(dtype).kind, np.dtype(dtype).itemsize
        return self.bitcast_to(Type("float" if kind == "f" else "uint" if kind == "u" else "int", 8 * size))

    def splat(self, lanes: int) -> Value:
        return self.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Select the indices `lanes` from this value concatenated with `other`. An index of -1 is undefined."""
        if list(lanes) == list(range(self.type.lanes)):
            return self
        sources = (self, self if other is None else other)
        return self.function.emit_value("shuffle", self.type.with_lanes(len(lanes)), *sources, detail=tuple(lanes))

    def load(self, type: Type, offset: Value | int = 0) -> Value:
        """Load a value of `type` from this pointer plus `offset` bytes. No alignment is required."""
        return self.function.emit_value("load", type, self + offset)

    def load_aligned(self, type: Type, offset: Value | int = 0) -> Value:
        """Like `load`, from a multiple of the size of `type`. Only then can SSE use memory as an operand."""
        return self.function.emit_value("load", type, self + offset, detail=type.bytes)

    def store(self, value: Value, offset: Value | int = 0) -> None:
        self.function.emit_statement("store", self + offset, value)

    def prefetch(self) -> None:
        self.function.emit_statement("prefetch", self)


Operand = Value | float
Index = Value | int


class Instruction(NamedTuple):
    op: str
    result: Value | None
    operands: tuple[Value, ...]
    detail: Any


class Variable:
    """A mutable register, which carries a value across loop iterations or out of a branch."""

    def __init__(self, initial: Value) -> None:
        self._slot = initial.function.emit_value("variable", initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.function.emit_value("get", self._slot.type, self._slot)

    def set(self, value: Operand) -> None:
        function = self._slot.function
        function.emit_statement("set", self._slot, function.coerce_operand(value, self._slot.type))


class Function:
    """An IR function with no return value. Only an `exported` one can be called from outside its program."""

    def __init__(self, name: str, parameters: Sequence[Type], exported: bool = False) -> None:
        self.name, self.exported = name, exported
        self.parameters = [Value(self, type, register_id) for register_id, type in enumerate(parameters)]
        self.body: list[Instruction] = []

    def emit_value(self, op: str, type: Type, *operands: Value, detail: Any = None) -> Value:
        result = Value(self, type, len(self.parameters) + len(self.body))
        self.body.append(Instruction(op, result, operands, detail))
        return result

    def emit_statement(self, op: str, *operands: Value, detail: Any = None) -> None:
        self.body.append(Instruction(op, None, operands, detail))

    def map_interleaved[T](self, emit: Callable[[T], Value], items: Iterable[T]) -> list[Value]:
        """Return `emit` of each of `items`, with their instructions alternating. They must not depend on each other.

        A long run of dependent instructions fills a CPU's scheduler, which then finds too few that are ready.
        """
        start, results, runs = len(self.body), [], []
        for item in items:
            run_start = len(self.body)
            results.append(emit(item))
            runs.append(self.body[run_start:])
        self.body[start:] = filter(None, chain.from_iterable(zip_longest(*runs)))
        return results

    def coerce_operand(self, operand: Operand, type: Type) -> Value:
        """Return `operand` as a value of `type`: a number becomes a literal, and a scalar is broadcast."""
        if not isinstance(operand, Value):
            return Value(self, type, literal=operand)
        value = operand.splat(type.lanes) if operand.type.lanes == 1 else operand
        if value.type != type:
            raise TypeError(f"expected {type}, got {operand.type}")
        return value

    def emit_binary(self, op: str, a: Operand, b: Operand) -> Value:
        if isinstance(a, Value):
            if not isinstance(b, Value) and _IDENTITY_OPERANDS.get(op) == b:
                return a
            if a.type == POINTER and op == "add":
                return self.emit_value("advance", POINTER, a, self.coerce_operand(b, INDEX))
        type = _get_widest_type(a, b)
        result = BOOL.with_lanes(type.lanes) if op in ("lt", "le", "eq") else type
        return self.emit_value(op, result, self.coerce_operand(a, type), self.coerce_operand(b, type))

    def maximum(self, a: Operand, b: Operand) -> Value:
        return self.emit_binary("max", a, b)

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.emit_binary("min", a, b)

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        type = _get_widest_type(a, b)
        return self.emit_value("select", type, condition, self.coerce_operand(a, type), self.coerce_operand(b, type))

    def fma(self, a: Value, b: Operand, addend: Operand) -> Value:
        """Return `a * b + addend`, fused where the CPU supports it. Plain operators are never fused."""
        return self.emit_value("fma", a.type, a, *(self.coerce_operand(operand, a.type) for operand in (b, addend)))

    def call_intrinsic(self, name: str, type: Type, *operands: Value) -> Value:
        """Emit the target-specific LLVM intrinsic `name`, whose result has `type`."""
        return self.emit_value("intrinsic", type, *operands, detail=name)

    def call_function(self, callee: Function, *arguments: Index) -> None:
        pairs = zip(arguments, callee.parameters, strict=True)
        self.emit_statement(
            "call",
            *(self.coerce_operand(argument, parameter.type) for argument, parameter in pairs),
            detail=callee.name,
        )

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        self.emit_statement("if", condition)
        yield
        self.emit_statement("end")

    @contextmanager
    def do_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a loop that runs the block once, and repeats it while `condition` is true."""
        self.emit_statement("do")
        yield
        self.emit_statement("while", condition())

    @contextmanager
    def while_loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.if_then(condition()), self.do_while(condition):
            yield

    def for_range(self, count: Index) -> Iterator[Index]:
        """Emit a loop from 0 up to `count`. The generator yields its counter once."""
        if isinstance(count, int) and count <= 1:
            yield from range(count)
            return
        counter = Variable(self.coerce_operand(0, INDEX))
        with (self.do_while if isinstance(count, int) else self.while_loop)(lambda: counter.get() < count):
            index = counter.get()
            yield index
            counter.set(index + 1)

    def for_tiles(self, total: int, size: int) -> Iterator[tuple[Index, int]]:
        """Cover `total` with tiles of `size`. Yield (start, length) once for the loop, and once for any remainder."""
        for index in self.for_range(total // size):
            yield index * size, size
        if remainder := total % size:
            yield total - remainder, remainder


def _get_widest_type(*operands: Operand) -> Type:
    return max((operand.type for operand in operands if isinstance(operand, Value)), key=lambda type: type.lanes)

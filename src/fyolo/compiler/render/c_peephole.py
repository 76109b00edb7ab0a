"""Peephole optimization: instruction sequences that LLVM combines by itself, but GCC only as a named intrinsic."""

from collections.abc import Container, Iterator

from fyolo.compiler.ir import I16, I32, INDEX, Function, Instruction, Type, Value

_Idiom = tuple[str, tuple[Value, ...]]  # the name of an intrinsic, and its operands


def apply_peepholes(function: Function, supported: Container[str]) -> Function:
    """Replace the last instruction of each `supported` idiom with its intrinsic. The others become dead code."""
    matcher = _IdiomMatcher(function)
    rewritten = Function(function.name, [])
    rewritten.parameters = function.parameters
    for instruction in function.body:
        if instruction.result is not None:
            for name, operands in matcher.match_idioms(instruction, instruction.result):
                if name in supported:
                    instruction = Instruction("intrinsic", instruction.result, operands, name)
        rewritten.body.append(instruction)
    return rewritten


class _IdiomMatcher:
    def __init__(self, function: Function) -> None:
        self._definitions = {instruction.result: instruction for instruction in function.body}

    def match_idioms(self, instruction: Instruction, result: Value) -> Iterator[_Idiom]:
        op, _, operands, detail = instruction
        if op == "fma" and (lane := self._match_lane_broadcast(operands[0])):
            yield "fma by lane", (operands[2], operands[1], *lane)
        if op == "intrinsic" and "sdot" in detail and (lane := self._match_lane_broadcast(operands[2])):
            yield "dot by lane", (*operands[:2], *lane)
        for half_index, half in enumerate(("low", "high")):
            if factors := self._match_widening_multiply(result, half_index):
                yield f"multiply {half} i{factors[0].type.bits}", factors
            if op == "add" and (factors := self._match_widening_multiply(operands[1], half_index)):
                yield f"accumulate {half} i{factors[0].type.bits}", (operands[0], *factors)
                if factors[0].type.bits == 16 and (lane := self._match_element_broadcast(factors[0])):
                    yield f"accumulate by lane {half}", (operands[0], factors[1], *lane)
        if op == "add" and (pairs := self._get_definition(operands[1], "intrinsic")) and "saddlp" in pairs.detail:
            yield "add long pairs", (operands[0], *pairs.operands)
        if op == "convert" and (halves := self._match_saturation(operands[0], result)):
            yield f"saturate to {result.type.kind}{result.type.bits}", halves

    def _get_definition(self, value: Value, op: str) -> Instruction | None:
        definition = self._definitions.get(value)
        return definition if definition is not None and definition.op == op else None

    def _match_lane_broadcast(self, value: Value) -> tuple[Value, Value] | None:
        """Return the vector and the lane of which `value` is four copies, or None."""
        while cast := self._get_definition(value, "bitcast"):
            value = cast.operands[0]
        shuffle = self._get_definition(value, "shuffle")
        if shuffle and shuffle.operands[0].type == value.type and any(shuffle.detail == (n,) * 4 for n in range(4)):
            return shuffle.operands[0], value.function.coerce_operand(shuffle.detail[0], INDEX)
        return None

    def _match_element_broadcast(self, value: Value) -> tuple[Value, Value] | None:
        """Return the vector and the lane that one or two shuffles copy to all lanes of `value`, or None."""
        outer = self._get_definition(value, "shuffle")
        if not outer or len(set(outer.detail)) > 1:
            return None
        source, lane = outer.operands[0], outer.detail[0]
        if (inner := self._get_definition(source, "shuffle")) and inner.operands[0].type == value.type:
            source, lane = inner.operands[0], inner.detail[lane]
        is_first_operand = source.type == value.type and 0 <= lane < value.type.lanes
        return (source, value.function.coerce_operand(lane, INDEX)) if is_first_operand else None

    def _match_widening_multiply(self, value: Value, half_index: int) -> tuple[Value, ...]:
        """Return the two signed vectors whose low (0) or high (1) halves give the double-width product `value`."""
        product, sources, count = self._get_definition(value, "mul"), [], value.type.lanes
        source_type, lanes = (
            Type("int", value.type.bits // 2, 2 * count),
            range(half_index * count, (half_index + 1) * count),
        )
        for factor in product.operands if product and value.type.bytes == 16 else ():
            widened = self._get_definition(factor, "convert")
            half = widened and self._get_definition(widened.operands[0], "shuffle")
            if half and half.operands[0].type == source_type and half.detail == tuple(lanes):
                sources.append(half.operands[0])
        return tuple(sources) if len(sources) == 2 else ()

    def _match_saturation(self, value: Value, result: Value) -> tuple[Value, ...]:
        """Return the two vectors that `value` concatenates and clamps to the range of the lanes of `result`."""
        bits = result.type.bits
        low = -(1 << bits - 1) if result.type.kind == "int" else 0
        upper = (
            self._get_definition(value, "min")
            if value.type in (I32.with_lanes(8), I16.with_lanes(16)) and value.type.bits == 2 * bits
            else None
        )
        lower = upper and self._get_definition(upper.operands[0], "max")
        concat = lower and self._get_definition(lower.operands[0], "shuffle")
        if not (upper and lower and concat) or concat.detail != tuple(range(2 * concat.operands[0].type.lanes)):
            return ()
        exact = (lower.operands[1].literal, upper.operands[1].literal) == (low, low + (1 << bits) - 1)
        return concat.operands if exact else ()

"""The integer operations that differ between instruction sets: dot products, rounding and saturating pack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fyolo.compiler.ir import I8, I16, I32, U8, U16, Operand, Type, Value
from fyolo.compiler.vector_ops import concat_vectors, extract_lanes

ROUNDING_LIMIT = 2.0**21  # every `Round` is exact up to this magnitude

Round = Callable[[Value], Value]  # floats to the nearest integers, ties to even
Lookup = Callable[[Value, Value, Value], Value]  # (low table, high table, byte indices) to the selected bytes
#: Four I32 vectors to one vector of the byte type, saturating. Each 128-bit block gets that block of all four.
Pack = Callable[[Sequence[Value], Type], Value]


class PartialSums(NamedTuple):
    """A dot product in two parts, so that several can share the second. See `fyolo.model.partial_sums`."""

    #: (partial sums or None, x, w): adds the products of bytes 0 and 1, and of 2 and 3, to two 16-bit sums per lane.
    multiply_add: Callable[[Value | None, Value, Value], Value]
    #: (accumulator, partial sums): adds both sums of each lane to it.
    widen: Callable[[Value, Value], Value]
    products_per_instruction: int = 1  # for each 16-bit sum
    weight_order: tuple[int, ...] = (0,)  # as in `DotProduct`

    def apply_dot(self, accumulator: Value, x: Value, w: Value) -> Value:
        return self.widen(accumulator, self.multiply_add(None, x, w))


@dataclass(frozen=True)
class DotProduct:
    """`apply(accumulator, x, w)` adds to each 32-bit lane the products of that lane's elements in `x` and `w`."""

    apply: Callable[[Value, Value, Value], Value]
    byte: Type = U8  # element type of x; w is always signed
    spare_registers: int = 0
    cost: float = 1  # in vector multiplies
    by_lane: bool = False  # whether x can be one lane of a register, with no broadcast
    weight_order: tuple[int, ...] = (0,)  # the permutation applied to each run of this many weights when packing
    partial_sums: PartialSums | None = None
    #: Converts a vector of weights to a form of twice the size, which `apply` accepts too and is faster with.
    expand_weights: Callable[[Value], Value] | None = None
    reserves_expansion: bool = False  # whether tiles and scratch memory leave room for `expand_weights`
    #: The dot product of two 16-bit integers per lane, if it is fast enough for Winograd's algorithm to beat this one.
    wide: DotProduct | None = None


def _get_x86_intrinsic_name(name: str, vector: Value) -> str:
    """Return LLVM's name for the x86 instruction `name` at the width of `vector`."""
    if vector.type.bytes == 16:
        return "x86.ssse3.pmadd.ub.sw.128" if name == "pmadd.ub.sw" else f"x86.sse2.{name}" + ".128" * ("pack" in name)
    if vector.type.bytes == 32:
        return f"x86.avx2.{name}"
    return f"x86.avx512.{name}.512"


def _dot_vnni(accumulator: Value, x: Value, w: Value) -> Value:
    return accumulator.function.call_intrinsic(
        f"x86.avx512.vpdpbusd.{accumulator.type.bytes * 8}", accumulator.type, accumulator, x, w
    )


def _multiply_add_pmaddubsw(partial_sums: Value | None, x: Value, w: Value) -> Value:
    """Exact, because `fyolo.model.int8` bounds each pair of weights so that the 16-bit sum cannot saturate."""
    pairs = x.function.call_intrinsic(
        _get_x86_intrinsic_name("pmadd.ub.sw", x), I16.with_lanes(x.type.lanes // 2), x, w
    )
    return pairs if partial_sums is None else partial_sums + pairs


def _dot_pmaddwd(accumulator: Value, x: Value, w: Operand) -> Value:
    f = accumulator.function
    name = _get_x86_intrinsic_name("pmadd.wd", accumulator)
    return accumulator + f.call_intrinsic(name, accumulator.type, x, f.coerce_operand(w, x.type))


def _dot_sdot(accumulator: Value, x: Value, w: Value) -> Value:
    # Only the last operand can be a lane of a register.
    return accumulator.function.call_intrinsic("aarch64.neon.sdot.v4i32.v16i8", accumulator.type, accumulator, w, x)


def _multiply_add_long(addend: Value | None, x: Value, w: Value, half: int) -> Value:
    """Return `addend` plus the double-width products of the low (0) or high (1) `half` of the signed `x` and `w`."""
    count, element = x.type.lanes // 2, Type("int", 2 * x.type.bits)
    first, second = (extract_lanes(factor, half * count, count).cast_to(element) for factor in (x, w))
    return first * second if addend is None else addend + first * second


def _multiply_pairs_neon(x: Value, w: Value) -> Value:
    """Return two 16-bit sums of two products for each lane. Products of signed bytes cannot overflow them."""
    low, high = (x.bitcast_to(I16).shuffle([*range(n, 8, 2)] * 2).bitcast_to(I8) for n in range(2))
    return _multiply_add_long(_multiply_add_long(None, low, w, 0), high, w, 1)


def _multiply_add_neon(partial_sums: Value | None, x: Value, w: Value) -> Value:
    even_then_odd = x.shuffle([*range(0, 16, 2), *range(1, 16, 2)])
    return _multiply_add_long(_multiply_add_long(partial_sums, even_then_odd, w, 0), even_then_odd, w, 1)


def _dot_wide_neon(accumulator: Value, x: Value, w: Value) -> Value:
    """Every lane of `x` must be equal, so that each factor is one element of a register."""
    return _multiply_add_long(_multiply_add_long(accumulator, x.shuffle([0] * 8), w, 0), x.shuffle([1] * 8), w, 1)


def _widen_aarch64(accumulator: Value, partial_sums: Value) -> Value:
    return accumulator + accumulator.function.call_intrinsic(
        "aarch64.neon.saddlp.v4i32.v8i16", accumulator.type, partial_sums
    )


def _widen_armv7(accumulator: Value, partial_sums: Value) -> Value:
    return accumulator.function.call_intrinsic(
        "arm.neon.vpadals.v4i32.v8i16", accumulator.type, accumulator, partial_sums
    )


def _multiply_pairs_wasm(x: Value, w: Value) -> Value:
    return x.function.call_intrinsic("wasm.dot", I32.with_lanes(4), x, w)


def _dot_wasm_relaxed(accumulator: Value, x: Value, w: Value) -> Value:
    """Correct only where the browser treats `x` as unsigned, as on x86. The caller must test that first."""
    return accumulator.function.call_intrinsic(
        "wasm.relaxed.dot.i8x16.i7x16.add.signed", accumulator.type, w, x, accumulator
    )


def _expand_weights(w: Value) -> Value:
    """Return the even bytes of `w` and then the odd ones, extended to 16 bits."""
    words = w.bitcast_to(I16)
    return concat_vectors([(words << 8) >> 8, words >> 8])


def _make_dot_from_pairs(multiply_pairs: Callable[[Value, Value], Value]) -> Callable[[Value, Value, Value], Value]:
    """Return a byte dot product that applies the 16-bit `multiply_pairs` to the even bytes and to the odd bytes."""

    def apply_dot(accumulator: Value, x: Value, w: Value) -> Value:
        x, w = x.bitcast_to(U16), w if w.type.bits == 16 else _expand_weights(w)
        for n, inputs in enumerate((x & 255, x >> 8)):
            accumulator += multiply_pairs(inputs.bitcast_to(I16), extract_lanes(w, n * x.type.lanes, x.type.lanes))
        return accumulator

    return apply_dot


def _multiply_pairs_generic(x: Value, w: Value) -> Value:
    products = (x * w).bitcast_to(I32)
    return ((products << 16) >> 16) + (products >> 16)


def _make_neon_dot(widen: Callable[[Value, Value], Value], spare_registers: int) -> DotProduct:
    def order_by_half(run_length: int, count: int) -> tuple[int, ...]:
        """Alternate runs of weights go to the low half of a vector and to the high half."""
        return tuple(sorted(range(count), key=lambda index: index // run_length % 2))

    return DotProduct(
        lambda accumulator, x, w: widen(accumulator, _multiply_pairs_neon(x, w)),
        I8,
        spare_registers,
        cost=3,
        weight_order=order_by_half(2, 16),
        partial_sums=PartialSums(_multiply_add_neon, widen, weight_order=order_by_half(1, 16)),
        wide=DotProduct(_dot_wide_neon, I16, spare_registers, cost=2, by_lane=True, weight_order=order_by_half(1, 8)),
    )


_X86_SUMS = PartialSums(_multiply_add_pmaddubsw, lambda accumulator, sums: _dot_pmaddwd(accumulator, sums, 1), 2)
# A multiply and an add can start in every cycle, which leaves no idle pipeline: they run at 85% of the nominal rate.
_PMADDWD = DotProduct(_dot_pmaddwd, I16, spare_registers=1, cost=1.15)
_WASM_WIDE = DotProduct(lambda accumulator, x, w: accumulator + _multiply_pairs_wasm(x, w), I16, 1, cost=1.15)

VNNI = DotProduct(_dot_vnni)
PMADDUBSW = DotProduct(_X86_SUMS.apply_dot, spare_registers=2, cost=2, partial_sums=_X86_SUMS, wide=_PMADDWD)
SDOT = DotProduct(_dot_sdot, I8, by_lane=True)
SMLAL = _make_neon_dot(_widen_aarch64, spare_registers=11)
VMLAL = _make_neon_dot(_widen_armv7, spare_registers=4)
# Both get the same tiles and workspace, so that they can share one copy of the weights.
WASM_DOT = DotProduct(
    _make_dot_from_pairs(_multiply_pairs_wasm),
    cost=2.5,
    reserves_expansion=True,
    expand_weights=_expand_weights,
    wide=_WASM_WIDE,
)
WASM_RELAXED_DOT = replace(WASM_DOT, apply=_dot_wasm_relaxed, expand_weights=None)
PLAIN_DOT = DotProduct(_make_dot_from_pairs(_multiply_pairs_generic), spare_registers=6, cost=4)


def round_by_adding(x: Value) -> Value:
    """Round `x` by adding 1.5 * 2**23, where floats are 1 apart: the low bits of the sum are the integer."""
    return (x + 12582912.0).bitcast_to(I32) - 0x4B400000


def round_x86(x: Value) -> Value:
    f, integers = x.function, I32.with_lanes(x.type.lanes)
    if x.type.bytes == 64:
        lane_mask, current_mode = f.coerce_operand(-1, I16), f.coerce_operand(4, I32)
        return f.call_intrinsic(
            "x86.avx512.mask.cvtps2dq.512", integers, x, f.coerce_operand(0, integers), lane_mask, current_mode
        )
    return f.call_intrinsic("x86.avx.cvt.ps2dq.256" if x.type.bytes == 32 else "x86.sse2.cvtps2dq", integers, x)


def round_aarch64(x: Value) -> Value:
    return x.function.call_intrinsic("aarch64.neon.fcvtns.v4i32.v4f32", I32.with_lanes(4), x)


def pack_by_clamping(vectors: Sequence[Value], byte: Type) -> Value:
    """Saturate four `vectors` to `byte`, in the form that LLVM compiles to narrowing instructions on ARM."""
    f, low = vectors[0].function, -128 if byte == I8 else 0
    words = [f.clamp(concat_vectors(pair), -32768, 32767).cast_to(I16) for pair in (vectors[:2], vectors[2:])]
    return f.clamp(concat_vectors(words), low, low + 255).cast_to(byte)


def pack_wasm(vectors: Sequence[Value], byte: Type) -> Value:
    f = vectors[0].function
    words = [
        f.call_intrinsic("wasm.narrow.signed.v8i16.v4i32", I16.with_lanes(8), *pair)
        for pair in (vectors[:2], vectors[2:])
    ]
    return f.call_intrinsic("wasm.narrow.unsigned.v16i8.v8i16", byte.with_lanes(16), *words)


def pack_x86(vectors: Sequence[Value], byte: Type) -> Value:
    first = vectors[0]
    f, lanes = first.function, first.type.lanes
    words = [
        f.call_intrinsic(_get_x86_intrinsic_name("packssdw", first), I16.with_lanes(2 * lanes), *pair)
        for pair in (vectors[:2], vectors[2:])
    ]
    return f.call_intrinsic(_get_x86_intrinsic_name("packuswb", first), byte.with_lanes(4 * lanes), *words)


def select_byte_lookup(features: Sequence[str]) -> Lookup | None:
    """Return the two-vector byte permute with run-time indices, or None if `features` has no such instruction."""

    def lookup_vbmi(low: Value, high: Value, indices: Value) -> Value:
        return low.function.call_intrinsic("x86.avx512.vpermi2var.qi.512", low.type, low, indices, high)

    return lookup_vbmi if "avx512vbmi" in features else None

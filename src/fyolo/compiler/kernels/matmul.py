"""The matrix-multiply microkernel of direct convolution: broadcast inputs times weight vectors, in a register tile."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from fyolo.compiler.ir import Index, Value, Variable
from fyolo.compiler.kernels.conv_base import Arithmetic, loop_with_carried_values
from fyolo.compiler.kernels.instruction_scheduling import schedule_instructions
from fyolo.compiler.vector_ops import ceil_div, load_broadcast

_UNROLLED_MULTIPLIES = 64  # enough to amortize the loop overhead; more only slows compilation
_MIN_INDEPENDENT_ACCUMULATORS = 10  # needed to keep two pipelines with a latency of four cycles full
_MAX_TILE_VECTORS, _MAX_CHAIN_VECTORS = 6, 8
_MAX_ACCUMULATORS = 28
_SHORT_LOOP_STEPS, _SHORT_LOOP_ACCUMULATORS = 32, 16
_L1_CACHE_BYTES = 24 << 10


class Axis(NamedTuple):
    """A loop over inputs."""

    trip_count: Index
    stride: int  # bytes


class _Product(NamedTuple):
    input: int  # offsets in bytes
    weight: int
    accumulator: int


def accumulate_products(
    arithmetic: Arithmetic,
    initial: Sequence[Value],
    inputs: Value,
    pixels: Sequence[int],
    axes: Sequence[Axis],
    weights: Value,
    taps: Sequence[int] = (0,),
    words: int = 1,
    zero_offsets: Container[int] = (),
) -> list[list[Value]]:
    """Return the accumulators of each pixel: the vectors `initial` plus the products over `axes` and `taps`.

    `pixels` are byte offsets from `inputs`.
    `weights` are ordered by axes, then taps, then vectors. `taps` are further input offsets whose weights stay in
    registers together, so that adjacent pixels share their loads. `words` input lanes are broadcast at a time. The
    inputs at `zero_offsets` are skipped.
    """
    f, target, vectors = inputs.function, arithmetic.target, len(initial)
    products = sorted(
        _Product(offset + shift, (tap * vectors + vector) * arithmetic.weight_type.bytes, pixel * vectors + vector)
        for (pixel, offset), (tap, shift), vector in product(enumerate(pixels), enumerate(taps), range(vectors))
        if offset + shift not in zero_offsets
    )
    *outer, inner = axes
    assert isinstance(inner.trip_count, int)
    lines = len({term.input - 4 * _get_lane_index(term.input) for term in products})
    by_lane = (
        arithmetic.by_lane and words == 1 and len(pixels) * vectors <= arithmetic.count_accumulator_registers(lines)
    )
    max_unroll = max(target.lanes if by_lane else 1, int(_UNROLLED_MULTIPLIES / arithmetic.cost) // len(products))
    chain_length = arithmetic.chain_length
    chain_count = max(1, inner.trip_count // chain_length)
    unroll = chain_length * max(n for n in range(1, max(1, max_unroll // chain_length) + 1) if chain_count % n == 0)
    step_bytes = len(taps) * vectors * arithmetic.weight_type.bytes
    accumulators = [vector for _ in pixels for vector in initial]
    weight_pointer = Variable(weights)

    def emit_steps(origin: Value, step_count: int) -> None:
        current, input = weight_pointer.get(), _make_input_loader(arithmetic, origin, words, by_lane)
        with schedule_instructions(f, arithmetic) as results:
            for first in range(0, step_count, chain_length):
                steps = [
                    (step * inner.stride, current + step * step_bytes)
                    for step in range(first, min(first + chain_length, step_count))
                ]
                if chain_length > 1:
                    results.update(_emit_chains(arithmetic, accumulators, products, input, steps))
                else:
                    results.update(_emit_step(arithmetic, accumulators, products, input, *steps[0], by_lane))
        weight_pointer.set(current + step_count * step_bytes)

    for counters in loop_with_carried_values(f, [axis.trip_count for axis in outer], accumulators):
        outer_offset = sum(counter * axis.stride for counter, axis in zip(counters, outer, strict=True))
        for (counter,) in loop_with_carried_values(f, [inner.trip_count // unroll], accumulators):
            emit_steps(inputs + (outer_offset + counter * (inner.stride * unroll)), unroll)
        if remainder := inner.trip_count % unroll:
            emit_steps(inputs + (outer_offset + (inner.trip_count - remainder) * inner.stride), remainder)
    return [accumulators[start : start + vectors] for start in range(0, len(accumulators), vectors)]


def _make_input_loader(arithmetic: Arithmetic, origin: Value, words: int, by_lane: bool) -> Callable[[int], Value]:
    """Return a function that broadcasts the input at an offset. With `by_lane`, one load serves several steps."""
    lanes = arithmetic.target.lanes
    if not by_lane:
        return lambda offset: load_broadcast(origin + offset, words, lanes)
    depth = arithmetic.depth if arithmetic.wide else 1  # LLVM merges shuffles only if they have one element type
    line = cache(lambda start: origin.load(arithmetic.weight_type if depth > 1 else arithmetic.accumulator_type, start))

    def broadcast_lane(offset: int) -> Value:
        lane = _get_lane_index(offset)
        return line(offset - 4 * lane).shuffle([lane * depth + n for n in range(depth)] * lanes)

    return broadcast_lane


def _get_lane_index(offset: int) -> int:
    return offset // 4 % 4


def _emit_step(
    arithmetic: Arithmetic,
    accumulators: list[Value],
    products: Sequence[_Product],
    inputs: Callable[[int], Value],
    shift: int,
    weights: Value,
    by_lane: bool,
) -> Iterator[Value]:
    """Emit one reduction step, whose inputs are `shift` bytes further on. Yield each updated accumulator.

    The smaller set, inputs or weights, stays in registers while the other is streamed.
    """
    input = cache(lambda offset: inputs(offset + shift))
    weight = cache(lambda offset: weights.load(arithmetic.weight_type, offset))
    input_offsets, weight_offsets = {term.input for term in products}, {term.weight for term in products}
    if by_lane or len(input_offsets) < len(weight_offsets):
        preload, offsets, products = input, input_offsets, sorted(products, key=lambda term: term.weight)
    else:
        preload, offsets = weight, weight_offsets
    for offset in sorted(offsets):
        preload(offset)
    for term in products:
        accumulators[term.accumulator] = arithmetic.multiply_add(
            accumulators[term.accumulator], input(term.input), weight(term.weight)
        )
        yield accumulators[term.accumulator]


def _emit_chains(
    arithmetic: Arithmetic,
    accumulators: list[Value],
    products: Sequence[_Product],
    inputs: Callable[[int], Value],
    steps: Sequence[tuple[int, Value]],
) -> Iterator[Value]:
    """Emit the `steps` (input shift, weight pointer) that share 16-bit sums. Yield each updated accumulator.

    One pixel's inputs stay in registers. So do the weights if they fit; otherwise each multiply loads its own.
    """
    sums, input = arithmetic.partial_sums, cache(lambda offset: inputs(offset).bitcast_to(arithmetic.dot.byte))

    def load_weights(pointer: Value, offset: int) -> Value:
        return pointer.load_aligned(arithmetic.weight_type, offset)

    vectors = len({term.weight for term in products})
    held_registers = len(steps) * (vectors + (vectors > 1))  # with one vector, each input is used only once
    if len(accumulators) <= arithmetic.count_accumulator_registers(held_registers):
        load_weights = cache(load_weights)
    for term in products:
        partial_sums = None
        for shift, weights in steps:
            partial_sums = sums.multiply_add(
                partial_sums, input(term.input + shift), load_weights(weights, term.weight)
            )
        assert partial_sums is not None
        accumulators[term.accumulator] = sums.widen(accumulators[term.accumulator], partial_sums)
        yield accumulators[term.accumulator]


def enumerate_register_tiles(
    arithmetic: Arithmetic, pixels: int, vectors: int, accumulators_per_pixel: int = 1, taps: int = 1
) -> set[tuple[int, int]]:
    """Return the (pixels, vectors) of each tile that fits the registers.

    A pixel needs `accumulators_per_pixel` accumulators for every vector.
    """

    def count_held_operands(tile_pixels: int, tile_vectors: int) -> int:
        if arithmetic.chain_length > 1:
            return arithmetic.chain_length
        return min(tile_vectors, tile_pixels * accumulators_per_pixel) if taps == 1 else tile_vectors * taps

    tiles, max_vectors = set(), _MAX_CHAIN_VECTORS if arithmetic.chain_length > 1 else _MAX_TILE_VECTORS
    for tile_vectors in enumerate_tile_sizes(vectors, max_vectors):
        # With one load per multiply, more accumulators only spill.
        max_accumulators = _SHORT_LOOP_ACCUMULATORS if tile_vectors == taps == 1 else _MAX_ACCUMULATORS
        fitting = [
            tile_pixels
            for tile_pixels in range(1, max_accumulators // (tile_vectors * accumulators_per_pixel) + 1)
            if tile_pixels * accumulators_per_pixel * tile_vectors
            <= arithmetic.count_accumulator_registers(count_held_operands(tile_pixels, tile_vectors))
        ]
        tiles |= (
            {(tile_pixels, tile_vectors) for tile_pixels in enumerate_tile_sizes(pixels, max(fitting))}
            if fitting
            else set()
        )
    return tiles


def estimate_tile_cost(
    arithmetic: Arithmetic, pixels: int, vectors: int, steps: int, taps: int = 1, inputs: int = 0
) -> float:
    """Return the time of one tile, in multiplies, on a core that issues as many loads as multiplies per cycle."""
    vector_bytes, weights, inputs = arithmetic.target.vector_bytes, vectors * taps, inputs or pixels
    shuffles = inputs / 2 if vector_bytes == 16 else 0  # there, a broadcast is a load and then a shuffle
    if arithmetic.by_lane and pixels * vectors <= arithmetic.count_accumulator_registers(inputs):
        shuffles, inputs = 0, ceil_div(inputs, arithmetic.target.lanes)
    multiplies, loads = pixels * weights * arithmetic.cost + shuffles, inputs + weights
    if arithmetic.chain_length > 1:  # no vector pipeline is idle, and a broadcast needs one on some CPUs
        multiplies += inputs / 3
    stall_cost = weights * vector_bytes / 12 if steps * weights * vector_bytes > _L1_CACHE_BYTES else 0
    latency = _MIN_INDEPENDENT_ACCUMULATORS * taps if arithmetic.chain_length == 1 else 0
    step = max(multiplies, 1.2 * loads, latency, stall_cost) + 0.15 * loads + 0.3 * stall_cost
    # A large tile with a short loop is nearly all straight code, which LLVM interleaves until it spills.
    may_spill = steps * taps <= _SHORT_LOOP_STEPS and pixels * vectors > _SHORT_LOOP_ACCUMULATORS
    return (steps * step + 12) * (1.25 if may_spill else 1)


def count_tiles(total: int, size: int) -> list[tuple[int, int]]:
    """Return (count, length) for each tile length that `Function.for_tiles(total, size)` produces."""
    return [(count, length) for count, length in ((total // size, size), (1, total % size)) if count and length]


def enumerate_tile_sizes(total: int, max_size: int) -> list[int]:
    """Return the candidate sizes up to `max_size`: the smallest for each tile count, and the largest."""
    return sorted(
        {ceil_div(total, ceil_div(total, size)) for size in range(1, max_size + 1)} | {min(total, max(max_size, 1))}
    )

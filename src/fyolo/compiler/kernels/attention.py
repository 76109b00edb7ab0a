"""Multi-head attention, a tile of queries at a time, so that the tile's weights stay in the L1 cache.

In INT8 both matrix products are exact, in 16-bit integers or in floats, whichever the target multiplies faster. In the
softmax a lane is a query, so its sum has the same order on every target. The results are therefore bit-identical.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from fyolo.compiler.ir import F32, I16, I32, Function, Index, Value, Variable
from fyolo.compiler.kernels.base import InputRegion, Steps
from fyolo.compiler.kernels.conv_base import Arithmetic, loop_with_carried_values
from fyolo.compiler.kernels.data_movement import zero_channels
from fyolo.compiler.kernels.float_base import FloatKernel, Quantizer
from fyolo.compiler.kernels.matmul import Axis, accumulate_products
from fyolo.compiler.layout import ALIGNMENT, Cursor
from fyolo.compiler.vector_ops import ceil_div, round_up
from fyolo.model.math_ops import PortableMath
from fyolo.model.ops import Attention

_QUERIES, _KEYS, _VALUES = range(3)
_TILE_VECTORS, _MAX_TILE_ROWS = 2, 8
_WORD_BYTES = 4  # a word is one lane: a float, or two 16-bit integers that are consecutive along the summed axis


class _Scratch[Field](NamedTuple):
    """The arrays of one head of one area, in quantized units."""

    keys: Field  # [key, channel]
    values: Field  # [block of channels, key word, channel]
    queries: Field  # [query of the tile, channel]
    transposed_queries: Field  # [channel word, query]
    weights: Field  # [key, query]: the logits, then their exponentials, and in INT8 then [key word, query]
    normalizers: Field  # [query]


@dataclass(frozen=True)
class AttentionKernel(FloatKernel):
    node: Attention
    height: int

    @property
    def scratch_bytes(self) -> int:
        return sum(self._scratch_sizes)

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion.from_all_rows(self.height)

    def emit_steps(self, f: Function, steps: Steps, output: Cursor, quantizer: Quantizer, *scratch: Value) -> None:
        arrays = _Scratch(*(scratch[0] + offset for offset in accumulate(self._scratch_sizes[:-1], initial=0)))
        width, key_count, origin = self.output.width, self._key_count, output.offset_by(0 - steps.first)
        for area in f.for_range(self.node.area_count):
            start = f.maximum(steps.first * width, area * key_count)
            stop = f.minimum((steps.first + steps.count) * width, (area + 1) * key_count)
            with f.if_then(start < stop):
                for head in f.for_range(self.node.head_count):
                    self._unpack_keys_and_values(f, quantizer, arrays, area * key_count, head)
                    for tile in f.for_range((stop - start + (self._tile_size - 1)) // self._tile_size):
                        self._emit_tile(quantizer, arrays, origin, head, start + tile * self._tile_size, stop)
        for row in f.for_range(steps.count):
            for x in f.for_range(width):
                zero_channels(self.target, output.offset_by(row, x), self.output.channels)

    def _emit_tile(
        self, quantizer: Quantizer, arrays: _Scratch[Value], origin: Cursor, head: Index, first: Value, stop: Value
    ) -> None:
        """Compute `head` for a tile of queries from pixel `first`. Those from `stop` on repeat the last one."""
        f = first.function

        def locate_query(cursor: Cursor, query: Index) -> Cursor:
            return self._locate_head(cursor, f.minimum(first + query, stop - 1), head)

        for query in f.for_range(self._tile_size):
            pixel = locate_query(quantizer.sources[_QUERIES], query)
            self._unpack_row(quantizer, _QUERIES, pixel, arrays.queries + query * self._key_bytes)
        for word in f.for_range(self._count_words(self._key_channels)):
            column, row = arrays.queries + word * _WORD_BYTES, arrays.transposed_queries + word * self._tile_bytes
            for query in range(self._tile_size):
                row.store(column.load(I32, query * self._key_bytes), query * _WORD_BYTES)
        self._emit_logits(f, arrays)
        self._emit_softmax(f, quantizer, arrays)
        self._emit_weighted_sums(f, quantizer, arrays, lambda query: locate_query(origin, query))

    def _unpack_keys_and_values(
        self, f: Function, quantizer: Quantizer, arrays: _Scratch[Value], first_pixel: Index, head: Index
    ) -> None:
        lanes, depth = self.target.lanes, self._arithmetic.depth
        for key in f.for_range(self._key_count):
            pixel = self._locate_head(quantizer.sources[_KEYS], first_pixel + key, head)
            self._unpack_row(quantizer, _KEYS, pixel, arrays.keys + key * self._key_bytes)
        for key, count in f.for_tiles(self._key_count, depth):
            pixels = [self._locate_head(quantizer.sources[_VALUES], first_pixel + key + n, head) for n in range(count)]
            for block, channels in f.for_tiles(self._value_channels, self._tile_size):
                row = block * self._count_words(self._key_count) + key // depth * round_up(channels, lanes)
                for start in range(0, channels, lanes):
                    vectors = [pixel.offset_by(channel=block + start).load(lanes) for pixel in pixels]
                    words = self._pack_words([quantizer.subtract_zero_point(_VALUES, vector) for vector in vectors])
                    arrays.values.store(words, (row + start) * _WORD_BYTES)

    def _unpack_row(self, quantizer: Quantizer, source: int, pixel: Cursor, row: Value) -> None:
        """Convert one query or key to the type that is multiplied."""
        f, lanes, element = row.function, self.target.lanes, I16 if self._arithmetic.integer else F32
        for n in f.for_range(ceil_div(self._key_channels, lanes)):
            vector = quantizer.subtract_zero_point(source, pixel.offset_by(channel=n * lanes).load(lanes), element)
            row.store(vector, n * vector.type.bytes)
        if self._key_channels % self._arithmetic.depth:
            row.store(f.coerce_operand(0, element), self._key_channels * element.bytes)

    def _pack_words(self, vectors: Sequence[Value]) -> Value:
        """Combine one vector of 32-bit numbers for each element of a word. A missing element is zero."""
        if not self._arithmetic.integer:
            return vectors[0].cast_to(F32)
        low = vectors[0] & 0xFFFF
        return low | vectors[1] << 16 if vectors[1:] else low

    def _emit_logits(self, f: Function, arrays: _Scratch[Value]) -> None:
        zeros = [f.coerce_operand(0, self._arithmetic.accumulator_type)] * _TILE_VECTORS
        axes = [Axis(self._count_words(self._key_channels), _WORD_BYTES)]
        for key, count in f.for_tiles(self._key_count, self._max_tile_rows):
            keys, offsets = arrays.keys + key * self._key_bytes, range(0, count * self._key_bytes, self._key_bytes)
            tile = accumulate_products(self._arithmetic, zeros, keys, offsets, axes, arrays.transposed_queries)
            for row, logits in enumerate(tile):
                for n, vector in enumerate(logits):
                    self._locate_weights(arrays, key + row, n).store(vector)

    def _emit_softmax(self, f: Function, quantizer: Quantizer, arrays: _Scratch[Value]) -> None:
        """Replace the logits by weights. The division by their sum is left to `normalizers`."""
        logit_type, float_type = self._arithmetic.accumulator_type, F32.with_lanes(self.target.lanes)
        maxima = [self._locate_weights(arrays, 0, n).load(logit_type) for n in range(_TILE_VECTORS)]
        for (key,) in loop_with_carried_values(f, [self._key_count], maxima):
            for n, maximum in enumerate(maxima):
                maxima[n] = f.maximum(maximum, self._locate_weights(arrays, key, n).load(logit_type))
        is_quantized, math = self.output.element != F32, PortableMath(f)
        scale = (
            self.node.get_exponent_scale(quantizer.load_scale(_QUERIES), quantizer.load_scale(_KEYS))
            if is_quantized
            else self.node.scale
        )
        scale, sums = f.coerce_operand(scale, float_type), [f.coerce_operand(0, float_type)] * _TILE_VECTORS
        for (key,) in loop_with_carried_values(f, [self._key_count], sums):
            for n, maximum in enumerate(maxima):
                pointer = self._locate_weights(arrays, key, n)
                exponent = (pointer.load(logit_type) - maximum).cast_to(F32) * scale
                weights = math.approximate_exp2(exponent) if is_quantized else math.exp(exponent)
                pointer.store(weights)
                sums[n] += weights
        for n, total in enumerate(self._quantize_weights(f, arrays, sums) if is_quantized else sums):
            arrays.normalizers.store(quantizer.load_scale(_VALUES) / total, n * self.target.vector_bytes)

    def _quantize_weights(self, f: Function, arrays: _Scratch[Value], sums: Sequence[Value]) -> list[Value]:
        """Round the weights, whose totals are `sums`, to integers. Return their new totals."""
        depth, factors = self._arithmetic.depth, [Attention.WEIGHT_TOTAL / total for total in sums]
        totals = [Variable(f.coerce_operand(0, I32.with_lanes(self.target.lanes))) for _ in sums]
        for key, count in f.for_tiles(self._key_count, depth):
            for n, (factor, total) in enumerate(zip(factors, totals, strict=True)):
                weights = (self._locate_weights(arrays, key + row, n).load(factor.type) for row in range(count))
                integers = [self.target.round(vector * factor) for vector in weights]
                self._locate_weights(arrays, key // depth, n).store(self._pack_words(integers))
                total.set(sum(integers, total.get()))
        return [total.get().cast_to(F32) for total in totals]

    def _emit_weighted_sums(
        self, f: Function, quantizer: Quantizer, arrays: _Scratch[Value], locate_output: Callable[[Index], Cursor]
    ) -> None:
        arithmetic, word_count = self._arithmetic, self._count_words(self._key_count)
        axes = [Axis(word_count, self._tile_bytes)]
        query_count = ceil_div(self._tile_size, ceil_div(self._tile_size, self._max_tile_rows))
        for block, channels in f.for_tiles(self._value_channels, self._tile_size):
            zeros = [f.coerce_operand(0, arithmetic.accumulator_type)] * ceil_div(channels, self.target.lanes)
            values = arrays.values + block * word_count * _WORD_BYTES
            for query, count in f.for_tiles(self._tile_size, query_count):
                weights, offsets = arrays.weights + query * _WORD_BYTES, range(0, count * _WORD_BYTES, _WORD_BYTES)
                for n, sums in enumerate(accumulate_products(arithmetic, zeros, weights, offsets, axes, values)):
                    normalizer = arrays.normalizers.load(F32, (query + n) * F32.bytes)
                    tile = self.locate_vectors([total.cast_to(F32) * normalizer for total in sums], channels)
                    quantizer.store_results(tile, locate_output(query + n).offset_by(channel=block))

    def _locate_head(self, origin: Cursor, pixel: Index, head: Index) -> Cursor:
        """Return the first channel of `head` at `pixel`, which counts in row-major order from `origin`."""
        row, head_channels = pixel // self.output.width, origin.view.channels // self.node.head_count
        return origin.offset_by(row, pixel - row * self.output.width, head * head_channels)

    def _locate_weights(self, arrays: _Scratch[Value], row: Index, vector: int) -> Value:
        return arrays.weights + (row * self._tile_bytes + vector * self.target.vector_bytes)

    def _count_words(self, element_count: int) -> int:
        return ceil_div(element_count, self._arithmetic.depth)

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        wide = self.target.dot.wide
        is_integer = self.output.element != F32 and wide is not None and not wide.by_lane  # NEON's is no faster
        return Arithmetic(self.target, integer=is_integer, wide=is_integer)

    @cached_property
    def _scratch_sizes(self) -> _Scratch[int]:
        value_row_bytes = round_up(self._value_channels, self.target.lanes) * _WORD_BYTES
        sizes = _Scratch(
            keys=self._key_count * self._key_bytes,
            values=self._count_words(self._key_count) * value_row_bytes,
            queries=self._tile_size * self._key_bytes,
            transposed_queries=self._count_words(self._key_channels) * self._tile_bytes,
            weights=self._key_count * self._tile_bytes,
            normalizers=self._tile_bytes,
        )
        return _Scratch(*(round_up(size, ALIGNMENT) for size in sizes))

    @property
    def _max_tile_rows(self) -> int:
        accumulator_count = self._arithmetic.count_accumulator_registers(_TILE_VECTORS)
        return max(1, min(_MAX_TILE_ROWS, accumulator_count // _TILE_VECTORS))

    @property
    def _key_count(self) -> int:
        return self.height * self.output.width // self.node.area_count

    @property
    def _key_channels(self) -> int:
        return self.sources[_KEYS].channels // self.node.head_count

    @property
    def _value_channels(self) -> int:
        return self.output.channels // self.node.head_count

    @property
    def _key_bytes(self) -> int:
        return self._count_words(round_up(self._key_channels, self.target.lanes)) * _WORD_BYTES

    @property
    def _tile_size(self) -> int:
        """The number of queries in a tile, and of value channels in a block."""
        return _TILE_VECTORS * self.target.lanes

    @property
    def _tile_bytes(self) -> int:
        return self._tile_size * _WORD_BYTES

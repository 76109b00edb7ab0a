"""INT8 depthwise convolution with 16-bit partial sums, for targets without dot-product instructions.

Each 16-bit lane is one channel. The columns of one chain (see `fyolo.model.partial_sums`) are added modulo 2**16. With
signed inputs their sum fits a signed lane. With unsigned inputs it starts from an offset that makes it fit an unsigned
lane, and the bias compensates.

Shuffles are cheap only within a block of 128 bits, so each block of a vector works alone on 16 channels: it widens to
two halves of 8 partial sums, then to four quarters of 4 accumulators, and packs back to 16 bytes. The blocks of a
vector have consecutive channels or, where too few are left, the same channels of different pixels.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import F32, I8, I16, I32, U8, Function, Index, Type, Value
from fyolo.compiler.kernels.base import Steps
from fyolo.compiler.kernels.depthwise import DepthwiseConv, choose_tile_width
from fyolo.compiler.kernels.epilogue import Epilogue
from fyolo.compiler.kernels.instruction_scheduling import schedule_instructions
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.vector_ops import ceil_div, concat_vectors, extract_lanes, next_power_of_two, pad_lanes, store_lanes
from fyolo.model.int8 import LEVELS
from fyolo.model.partial_sums import split_into_sums

_BLOCK_CHANNELS, _HALF_CHANNELS, _QUARTER_CHANNELS = 16, 8, 4
_MAX_TILE_PIXELS = 8
_WORKING_REGISTERS = 12  # for inputs, sums and the epilogue


class _Span(NamedTuple):
    """The outputs that one vector of bytes covers: the same `channels` consecutive channels at each of `columns`."""

    channels: int
    columns: tuple[int, ...]


@dataclass(frozen=True)
class ChainedDepthwiseConv(DepthwiseConv):
    chain_length: int

    def is_supported(self) -> bool:
        is_plain = len(self.sources) == 1 and self.output.element != F32 and self.pixels_per_vector == 1
        return is_plain and super().is_supported()

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        weight, bias = self.get_weight_and_bias(layer)
        size, depth = self.window.size, self._rows_per_step
        negative_totals = split_into_sums(weight, self.chain_length).clip(max=0).sum(2, np.int32)
        offsets = -LEVELS * negative_totals * self._has_offsets
        steps = np.pad(weight[:, 0], ((0, 0), (0, -size % depth), (0, 0))).reshape(len(weight), -1, depth, size)
        return [
            self._arrange_by_block(steps, _HALF_CHANNELS)
            .transpose(0, 5, 3, 1, 2, 4)
            .astype(f"i{self._weight_element.bytes}"),
            self._arrange_by_block(offsets.astype(np.uint16), _HALF_CHANNELS).transpose(0, 3, 1, 2),
            self._arrange_by_block(bias - offsets.sum(1, np.int32), _QUARTER_CHANNELS),
            Epilogue.pack_constants(layer, self.target, lambda each: self._arrange_by_block(each, _QUARTER_CHANNELS)),
        ]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        weights, offsets, bias, epilogue_constants = extra_pointers
        size, stride = self.window.size, self.window.stride
        for row in f.for_range(steps.count):
            for channel, channels in f.for_tiles(self.output.pixel_stride, self.target.vector_bytes):
                span = self._get_span(channels)
                width = self.output.width - span.columns[-1]
                for x, pixels in f.for_tiles(width, choose_tile_width(width, _MAX_TILE_PIXELS)):
                    source = sources[0].offset_by(
                        row * stride, x * stride - self.window.pad_begin, channel // self.multiplier
                    )
                    finished_pixels = self._emit_pixels(
                        source,
                        weights + channel * (size * self._step_count * self._weight_lane_bytes),
                        offsets + channel * (ceil_div(size, self.chain_length) * I16.bytes),
                        bias + channel * I32.bytes,
                        span,
                        pixels,
                    )
                    origin = output.offset_by(row, x, channel)
                    results = (self._pack_pixel(each, epilogue_constants, channel) for each in finished_pixels)
                    for pixel, packed in enumerate(list(results) if self.target.defers_stores else results):
                        for block, column in enumerate(span.columns):
                            pointer = origin.offset_by(x=pixel + column).pointer
                            store_lanes(pointer, packed, block * _BLOCK_CHANNELS, span.channels)

    def _get_span(self, channels: int) -> _Span:
        """With an odd width, both blocks compute the middle pixel."""
        is_split = channels <= _BLOCK_CHANNELS < self.target.vector_bytes
        return _Span(channels, (0, self.output.width // 2) if is_split else (0,))

    def _arrange_by_block(self, values: NDArray[Any], run_length: int) -> NDArray[Any]:
        """Return per-channel `values` as (span, vector, lane, ...), where each block has `run_length` lanes."""
        indices = np.arange(0, self.output.pixel_stride, self.target.vector_bytes)[:, None]
        indices = indices + np.arange(self.target.vector_bytes)
        if len(self._get_span(self.output.pixel_stride - indices[-1, 0]).columns) > 1:
            indices[-1, _BLOCK_CHANNELS:] -= _BLOCK_CHANNELS
        runs = indices.reshape(len(indices), -1, _BLOCK_CHANNELS // run_length, run_length).transpose(0, 2, 1, 3)
        return np.take(values, runs.reshape(*runs.shape[:2], -1), axis=0, mode="clip")

    def _emit_pixels(
        self, source: Cursor, weights: Value, offsets: Value, bias: Value, span: _Span, pixels: int
    ) -> Iterator[list[Value]]:
        """Load each input column once, and yield the accumulators of each pixel as soon as they are complete."""
        halves = range(1 + (span.channels > _HALF_CHANNELS))
        size, stride, vector_bytes = self.window.size, self.window.stride, self.target.vector_bytes
        load_weights = self._make_weight_loader(weights)
        partial_sums: dict[tuple[int, int], Value] = {}
        accumulators: dict[tuple[int, int], Value] = {}
        for column in range((pixels - 1) * stride + size):
            taps = {pixel: tap for pixel in range(pixels) if 0 <= (tap := column - pixel * stride) < size}
            with schedule_instructions(bias.function, self.arithmetic) as results:
                for step in range(self._step_count if taps else 0):
                    rows = self._load_step_rows(source.offset_by(x=column), step, span)
                    for half in halves:
                        inputs = self._unpack_inputs(rows, half, span)
                        for pixel, tap in taps.items():
                            sums = partial_sums.get((pixel, half))
                            if sums is None and self._has_offsets:
                                offset = (2 * (tap // self.chain_length) + half) * vector_bytes
                                sums = offsets.load_aligned(I16.with_lanes(vector_bytes // 2), offset)
                            partial_sums[pixel, half] = self._multiply_add(sums, inputs, load_weights(tap, step, half))
                            if not self.target.defers_stores:
                                results.add(partial_sums[pixel, half])
            for pixel, tap in taps.items():
                if (tap + 1) % self.chain_length and tap + 1 < size:
                    continue
                widened = [value for half in halves for value in self._widen_sums(partial_sums.pop((pixel, half)))]
                for quarter, value in enumerate(widened):
                    is_first = tap < self.chain_length
                    addend = (
                        bias.load_aligned(value.type, quarter * vector_bytes)
                        if is_first
                        else accumulators[pixel, quarter]
                    )
                    accumulators[pixel, quarter] = value + addend
                if tap + 1 == size:
                    yield [accumulators[pixel, quarter] for quarter in range(len(widened))]

    def _make_weight_loader(self, weights: Value) -> Callable[[int, int, int], Value]:
        """Return a function of (filter column, step, half). The weights stay in registers if they all fit."""
        type = self._weight_element.with_lanes(self.target.vector_bytes // self._weight_element.bytes)

        def load_vector(index: int) -> Value:
            return weights.load_aligned(type, index * type.bytes)

        if self._weight_lane_bytes * self.window.size * self._step_count + _WORKING_REGISTERS <= self.target.registers:
            load_vector = cache(load_vector)

        def load_weights(tap: int, step: int, half: int) -> Value:
            index = tap * self._step_count + step
            if self._weight_lane_bytes == 2:
                return load_vector(2 * index + half)
            return extract_lanes(load_vector(index), half * _HALF_CHANNELS, _HALF_CHANNELS)

        return load_weights

    def _load_step_rows(self, source: Cursor, step: int, span: _Span) -> list[Value]:
        """Load the input channels of `span` from each row of `step`. Each column fills an equal part of a vector."""
        part_width = self.target.vector_bytes // len(span.columns)
        count = next_power_of_two(ceil_div(span.channels, self.multiplier))  # the workspace allows overreads

        def load_pixel(row: int, x: int) -> Value:
            return pad_lanes(source.offset_by(row, x * self.window.stride).load(count), part_width)

        rows = range(self.window.size)[step * self._rows_per_step :][: self._rows_per_step]
        return [concat_vectors([load_pixel(row, x) for x in span.columns]) for row in rows]

    def _unpack_inputs(self, rows: Sequence[Value], half: int, span: _Span) -> Value:
        """Return the inputs for `half` of each block: one byte for each 16-bit lane or, interleaved, two."""
        width = self.target.vector_bytes
        part_width = width // len(span.columns)
        outputs = [n for n in range(width) if n // _HALF_CHANNELS % 2 == half]
        lanes = [n - n % part_width + n % part_width // self.multiplier for n in outputs]
        if self._rows_per_step == 2:
            return _zip_lanes(rows[0], rows[-1], lanes)
        return self._extend_lanes(rows[0], lanes, I16)

    def _multiply_add(self, partial_sums: Value | None, inputs: Value, weights: Value) -> Value:
        if self._rows_per_step == 2:
            return self.arithmetic.partial_sums.multiply_add(partial_sums, inputs, weights)
        products = inputs * weights.cast_to(I16)
        return products if partial_sums is None else partial_sums + products

    def _widen_sums(self, sums: Value) -> Iterator[Value]:
        """Yield the low and then the high four sums of each block, in 32 bits."""
        for quarter in range(2):
            lanes = [n for n in range(sums.type.lanes) if n // _QUARTER_CHANNELS % 2 == quarter]
            yield self._extend_lanes(sums, lanes, I32)

    def _extend_lanes(self, vector: Value, lanes: Sequence[int], element: Type) -> Value:
        """Return `lanes` of `vector` in the double-width `element`, as signed or unsigned as the inputs are."""
        if self._has_offsets:
            return _zip_lanes(vector, vector.function.coerce_operand(0, vector.type), lanes).bitcast_to(element)
        return vector.shuffle(lanes).cast_to(element)

    def _pack_pixel(self, accumulators: Sequence[Value], constants: Value, channel: Index) -> Value:
        target, epilogue = self.target, self.epilogue

        def get_result(n: int) -> Value:
            y = epilogue.apply_to(target, accumulators[n], constants, channel, n * target.lanes)
            return epilogue.round_result(target, y, constants)

        results = constants.function.map_interleaved(get_result, range(len(accumulators)))
        return epilogue.pack_results(target, (results * 2)[:4], self.output.element)

    @property
    def _has_offsets(self) -> bool:
        return self.sources[0].element == U8

    @property
    def _weight_element(self) -> Type:
        """Weights are stored in 16 bits for a target that cannot multiply bytes."""
        return I8 if self.target.dot.partial_sums else I16

    @property
    def _weight_lane_bytes(self) -> int:
        """The bytes of weights for one channel in one step."""
        return self._rows_per_step * self._weight_element.bytes

    @property
    def _rows_per_step(self) -> int:
        sums = self.target.dot.partial_sums
        return sums.products_per_instruction if sums else 1

    @property
    def _step_count(self) -> int:
        """The multiplies for one column of the filter."""
        return ceil_div(self.window.size, self._rows_per_step)


def _zip_lanes(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Interleave `lanes` of `first` with the same lanes of `second`."""
    return first.shuffle([lane + side for lane in lanes for side in (0, first.type.lanes)], second)

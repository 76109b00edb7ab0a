"""Depthwise convolution, with any channel multiplier that divides the lane count.

Each lane is one channel. In INT8 a lane contains one channel's bytes from up to four rows, so a 3x3 filter takes three
dot products and a 5x5 filter takes ten.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import I16, I32, U8, Function, Value
from fyolo.compiler.kernels.base import InputRegion, Steps
from fyolo.compiler.kernels.conv_base import ConvKernel, loop_with_carried_values
from fyolo.compiler.kernels.epilogue import Accumulator, Epilogue
from fyolo.compiler.kernels.instruction_scheduling import schedule_instructions
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.vector_ops import ceil_div, concat_vectors, pad_lanes, round_up

_MAX_ACCUMULATORS = 16


@dataclass(frozen=True)
class DepthwiseConv(ConvKernel):
    @property
    def multiplier(self) -> int:
        return self.output.channels // self.sources[0].channels

    def is_supported(self) -> bool:
        return self.target.lanes // self.pixels_per_vector % self.multiplier == 0

    def get_input_region(self, source: int) -> InputRegion:
        return (
            super().get_input_region(source)
            if source
            else InputRegion.from_window(self.window, 1, self.output.width, self.sources[0])
        )

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        weight, bias = self.get_weight_and_bias(layer)
        size, lanes, depth = self.window.size, self.target.lanes, self.arithmetic.depth
        rows = np.zeros((len(weight), round_up(size, depth), size), weight.dtype)
        rows[:, :size] = weight[:, 0]
        packed = self.arrange_by_lane(rows).reshape(-1, lanes, rows.shape[1] // depth, depth, size)
        epilogue_constants = Epilogue.pack_constants(layer, self.target, self.arrange_by_lane)
        return [
            self.arithmetic.reorder_weights(packed.transpose(0, 2, 4, 1, 3)),
            self.arrange_by_lane(bias),
            epilogue_constants,
        ]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        weights, bias, epilogue_constants = extra_pointers
        stride, (tile_pixels, tile_vectors) = self.window.stride, self._tile_shape
        for row in f.for_range(steps.count):
            for x, pixels in f.for_tiles(self.output.width, tile_pixels):
                for channel, channels in f.for_tiles(self.output.pixel_stride, tile_vectors * self.target.lanes):
                    source = sources[0].offset_by(
                        row * stride, x * stride - self.window.pad_begin, channel // self.multiplier
                    )
                    tile = self._emit_accumulators(
                        source, weights + channel * self._weight_vector_count * 4, bias + channel * 4, pixels, channels
                    )
                    origin, *residuals = (cursor.offset_by(row, x, channel) for cursor in (output, *sources[1:]))
                    self.epilogue.emit_tile(self.target, tile, origin, residuals, epilogue_constants, channel)

    def _emit_accumulators(
        self, source: Cursor, weights: Value, bias: Value, pixels: int, channels: int
    ) -> list[Accumulator]:
        arithmetic, size, vector_bytes = self.arithmetic, self.window.size, self.target.vector_bytes
        columns, vectors = range(0, pixels, self.pixels_per_vector), ceil_div(channels, self.target.lanes)
        uses = defaultdict(list)
        for n, x in enumerate(columns):
            for tap in range(size):
                uses[x * self.window.stride + tap].append((n, tap))

        accumulators = [
            bias.load(arithmetic.accumulator_type, vector * vector_bytes) for vector in range(vectors)
        ] * len(columns)
        full_groups, remainder = divmod(size, arithmetic.depth)
        for first, count, rows in ((0, full_groups, arithmetic.depth), (full_groups, int(remainder > 0), remainder)):
            for (counter,) in loop_with_carried_values(bias.function, [count], accumulators):
                row_group = counter + first
                input_row, taps = (
                    source.offset_by(row_group * arithmetic.depth),
                    weights + row_group * (size * vector_bytes),
                )
                weight_vectors = [
                    [
                        taps.load(arithmetic.weight_type, (vector * self._weight_vector_count + tap) * vector_bytes)
                        for vector in range(vectors)
                    ]
                    for tap in range(size)
                ]
                with schedule_instructions(bias.function, arithmetic) as results:
                    for column in sorted(uses):
                        for vector, inputs in enumerate(
                            self._load_inputs(input_row.offset_by(x=column), rows, vectors)
                        ):
                            for n, tap in uses[column]:
                                index = n * vectors + vector
                                accumulators[index] = arithmetic.multiply_add(
                                    accumulators[index], inputs, weight_vectors[tap][vector]
                                )
                                results.add(accumulators[index])
        return [
            self.locate_accumulator(accumulators[n * vectors + vector], 0, x, vector, pixels, channels)
            for n, x in enumerate(columns)
            for vector in range(vectors)
        ]

    def _load_inputs(self, source: Cursor, rows: int, vectors: int) -> list[Value]:
        """Load the input vectors for one column of the filter."""
        lanes = self.target.lanes
        input_rows = [self._load_row(source.offset_by(row), vectors * lanes // self.multiplier) for row in range(rows)]
        channel_lists = [[(vector * lanes + n) // self.multiplier for n in range(lanes)] for vector in range(vectors)]
        if not self.arithmetic.integer:
            return [input_rows[0].shuffle(channels) for channels in channel_lists]
        return (_stack_by_zipping if lanes == 4 else _stack_by_words)(input_rows, channel_lists)

    def _load_row(self, source: Cursor, count: int) -> Value:
        """Load `count` inputs of one row. They come from several pixels if an output vector contains several."""
        lanes_per_pixel = count // self.pixels_per_vector
        if self.pixels_per_vector == 1 or self.window.stride * source.view.pixel_stride == lanes_per_pixel:
            return source.load(max(count, self.arithmetic.depth))
        return concat_vectors(
            [source.offset_by(x=n * self.window.stride).load(lanes_per_pixel) for n in range(self.pixels_per_vector)]
        )

    @property
    def _weight_vector_count(self) -> int:
        """The number of weight vectors per output vector."""
        return self.window.size * ceil_div(self.window.size, self.arithmetic.depth)

    @cached_property
    def _tile_shape(self) -> tuple[int, int]:
        """(pixels, vectors) per tile. Bytes are shuffled more cheaply two vectors at a time, if registers allow."""
        arithmetic, size = self.arithmetic, self.window.size
        spare = 4 if arithmetic.integer else 1
        wide = arithmetic.integer and self.output.pixel_stride > self.target.lanes
        vectors = 2 if wide and arithmetic.count_accumulator_registers(2 * size) - spare >= 12 else 1
        max_columns = max(
            1, min(_MAX_ACCUMULATORS, arithmetic.count_accumulator_registers(vectors * size) - spare) // vectors
        )
        columns = ceil_div(self.output.width, self.pixels_per_vector)
        return choose_tile_width(columns, max_columns) * self.pixels_per_vector, vectors


def choose_tile_width(total: int, max_width: int) -> int:
    """Return a divisor of `total` above half of `max_width`, which needs no remainder tile, or else an even split."""
    divisor = next((n for n in range(max_width, max_width // 2, -1) if total % n == 0), None)
    return divisor or ceil_div(total, ceil_div(total, max_width))


def _stack_by_zipping(input_rows: Sequence[Value], channel_lists: Sequence[Sequence[int]]) -> list[Value]:
    """Return, for each of `channel_lists`, a vector with one channel's bytes from all `input_rows` in each lane.

    The unused bytes of a 32-bit lane are undefined, and are multiplied by zero weights.
    """

    def zip_lanes(a: Value, b: Value, first: int = 0) -> Value:
        return a.shuffle([side + first + n for n in range(a.type.lanes // 2) for side in (0, a.type.lanes)], b)

    first, second, third, fourth = (
        [pad_lanes(input_row, 16) for input_row in input_rows] + [pad_lanes(input_rows[-1], 16)] * 3
    )[:4]
    upper = zip_lanes(first, second).bitcast_to(I16)
    lower = zip_lanes(third, fourth).bitcast_to(I16) if len(input_rows) > 2 else upper
    stacks = [zip_lanes(upper, lower, channels[0] // 4 * 4).bitcast_to(I32) for channels in channel_lists]
    return [stack.shuffle([c % 4 for c in channels]) for stack, channels in zip(stacks, channel_lists, strict=True)]


def _stack_by_words(input_rows: Sequence[Value], channel_lists: Sequence[Sequence[int]]) -> list[Value]:
    """Like `_stack_by_zipping`, for wider vectors. Bytes move cheaply only within 128 bits, so words move first."""
    words = [pad_lanes(input_row, max(4, input_row.type.lanes)).bitcast_to(I32) for input_row in input_rows]
    words = (words + words[-1:] * 3)[:4]
    count, rows = words[0].type.lanes, [min(row, len(input_rows) - 1) for row in range(4)]
    low, high = (
        concat_vectors(words[:2]),
        concat_vectors(words[2:]) if len(input_rows) == 4 else pad_lanes(words[2], 2 * count),
    )
    stacked = []
    for channels in channel_lists:
        blocks = low.shuffle([row * count + first // 4 for first in channels[::4] for row in rows], high).bitcast_to(U8)
        stacked.append(blocks.shuffle([n // 4 * 16 + row * 4 + c % 4 for n, c in enumerate(channels) for row in rows]))
    return stacked

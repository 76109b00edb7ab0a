"""Bilinear resize from a camera frame of any size and pixel format to the network's input.

For each output row, two source rows are blended byte by byte, regardless of the pixel format. Each output pixel then
reads the eight bytes of the blended row that contain its two neighbors. Weights have eight bits, so the error is at
most two levels. Color is converted last, on the fewest pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fyolo.compiler.intrinsics import Lookup, select_byte_lookup
from fyolo.compiler.ir import F32, I32, INDEX, POINTER, U8, U16, U64, Function, Index, Value
from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import concat_vectors, round_up, store_lanes
from fyolo.model.graph import Shape
from fyolo.model.preprocessing import LETTERBOX_GRAY

_PIXEL_TYPE = U16.with_lanes(4)  # one pixel during interpolation
LUMA = (0.299, 0.587, 0.114)


class Yuv(NamedTuple):
    """A YUV color space. The default is limited-range BT.601, as in cameras and OpenCV."""

    red: float = LUMA[0]  # the weight of red in Y
    blue: float = LUMA[2]
    full_range: bool = False

    @property
    def black(self) -> tuple[int, int, int]:
        return 0 if self.full_range else 16, 128, 128

    @property
    def to_rgb(self) -> tuple[tuple[float, float, float], ...]:
        """The matrix from Y, U and V, each minus its black level, to red, green and blue."""
        y, chroma = (1, 1) if self.full_range else (255 / 219, 255 / 224)
        u, v, green = 2 * (1 - self.blue) * chroma, 2 * (1 - self.red) * chroma, 1 - self.red - self.blue
        return (y, 0, v), (y, -u * self.blue / green, -v * self.red / green), (y, u, 0)


class Samples(NamedTuple):
    """A set of channels that are sampled at the same positions."""

    plane: int
    step: int  # bytes from one sample to the next
    offsets: tuple[int, ...]  # of each channel
    subsampling_x: int = 1  # pixels for each sample
    subsampling_y: int = 1


class PixelFormat(NamedTuple):
    samples: tuple[Samples, ...]  # together: R, G and B; or Y, U and V; or gray alone
    yuv: Yuv | None = None


#: The order is that of the C export's enum, so append new formats.
PIXEL_FORMATS = {
    "bgr": PixelFormat((Samples(0, 3, (2, 1, 0)),)),
    "rgb": PixelFormat((Samples(0, 3, (0, 1, 2)),)),
    "bgra": PixelFormat((Samples(0, 4, (2, 1, 0)),)),
    "rgba": PixelFormat((Samples(0, 4, (0, 1, 2)),)),
    "grey": PixelFormat((Samples(0, 1, (0,)),)),
    "yuyv": PixelFormat((Samples(0, 2, (0,)), Samples(0, 4, (1, 3), subsampling_x=2)), Yuv()),
    "nv12": PixelFormat((Samples(0, 1, (0,)), Samples(1, 2, (0, 1), subsampling_x=2, subsampling_y=2)), Yuv()),
    "uyvy": PixelFormat((Samples(0, 2, (1,)), Samples(0, 4, (0, 2), subsampling_x=2)), Yuv()),
}


@dataclass(frozen=True)
class ResizeProgram:
    """Exports `resize(output, scratch, plane 0, plane 1, row stride, height, width, *placement)`.

    The output is (h, w, c) bytes of `shape`. The planes share one row stride, in bytes, which may be negative.
    A format of three planes takes two more arguments: plane 2, and the row stride of planes 1 and 2.
    """

    target: Target
    shape: Shape
    format: PixelFormat
    max_width: int  # of a frame, in pixels
    fill: int = LETTERBOX_GRAY

    @property
    def scratch_bytes(self) -> int:
        return len(self.format.samples) * self._section_bytes

    @property
    def _columns(self) -> int:
        return round_up(self.shape.width, ALIGNMENT)

    @property
    def _section_bytes(self) -> int:
        """The scratch per set of samples: each column's offset, weights and byte indices, then one blended row."""
        return (
            self._columns * (I32.bytes + 2 * _PIXEL_TYPE.bytes)
            + round_up(self.max_width * 4, ALIGNMENT)
            + 2 * ALIGNMENT
        )

    def build_functions(self) -> list[Function]:
        third_plane_parameters = [POINTER, INDEX] if self.format.samples[-1].plane == 2 else []
        f = Function("resize", [POINTER] * 4 + [INDEX] * 7 + third_plane_parameters, exported=True)
        output, scratch, first, second, stride, height, width, top, left, rows, columns, *extra_parameters = (
            f.parameters
        )
        planes = [
            (first, stride),
            *(
                [(second, extra_parameters[1]), (extra_parameters[0], extra_parameters[1])]
                if extra_parameters
                else [(second, stride)]
            ),
        ]
        shape, pixels = self.shape, self.target.vector_bytes // 8
        with f.if_then(rows * columns < shape.height * shape.width):
            _fill_letterbox(output, shape.height * shape.width * shape.channels, self.fill)
        samplers = [
            _Sampler(samples, scratch + n * self._section_bytes, self._columns, width, columns, pixels)
            for n, samples in enumerate(self.format.samples)
        ]
        for y in f.for_range(rows):
            for n, sampler in enumerate(samplers):
                if n and sampler.samples.plane == samplers[n - 1].samples.plane:
                    sampler.blend = samplers[n - 1].blend
                else:
                    sampler.blend_rows(*planes[sampler.samples.plane], height, y, rows, self.target.vector_bytes)
            row = output + ((top + y) * shape.width + left) * shape.channels
            group_count = columns // pixels
            for lookup, count in self._select_sampling_paths(group_count, width, columns, pixels):
                for group in f.for_range(count):
                    self._emit_pixels(row, samplers, group * pixels, pixels, lookup)
            for x in f.for_range(columns - group_count * pixels):
                self._emit_pixels(row, samplers, group_count * pixels + x, 1)
        return [f]

    def _select_sampling_paths(
        self, groups: Value, width: Value, columns: Value, pixels: int
    ) -> list[tuple[Lookup | None, Value]]:
        """Return (lookup, group count) per code path. A lookup handles a pixel group whose sources fit two vectors."""
        if (lookup := select_byte_lookup(self.target.features)) is None:
            return [(None, groups)]
        step = max(samples.step for samples in self.format.samples)
        fits_lookup = (width * (pixels - 1) // columns + 3) * step <= 2 * self.target.vector_bytes
        return [
            (lookup, groups.function.select(fits_lookup, groups, 0)),
            (None, groups.function.select(fits_lookup, 0, groups)),
        ]

    def _emit_pixels(
        self, row: Value, samplers: Sequence[_Sampler], x: Index, pixels: int, lookup: Lookup | None = None
    ) -> None:
        f, channels = row.function, self.shape.channels
        groups = [sampler.sample_pixels(x, pixels, lookup) for sampler in samplers]
        count = sum(len(sampler.samples.offsets) for sampler in samplers)
        if self.format.yuv or count > channels:
            planar = [
                group.shuffle(range(channel, 4 * pixels, 4)).cast_to(I32).cast_to(F32)
                for group, sampler in zip(groups, samplers, strict=True)
                for channel in range(len(sampler.samples.offsets))
            ]
            if self.format.yuv:
                centered = [
                    value - black_level for value, black_level in zip(planar, self.format.yuv.black, strict=True)
                ]
                planar = [
                    f.clamp(_compute_weighted_sum(centered, weights), 0, 255) for weights in self.format.yuv.to_rgb
                ]
            planar = [_compute_weighted_sum(planar, LUMA)] if channels == 1 else planar
            values = concat_vectors([(value + 0.5).cast_to(I32).cast_to(U8) for value in (planar * 4)[:4]])
            order = [channel * pixels + pixel for pixel in range(pixels) for channel in range(channels)]
        else:
            values = groups[0].bitcast_to(U8)
            order = [8 * pixel + 2 * min(channel, count - 1) for pixel in range(pixels) for channel in range(channels)]
        padded = order + [-1] * (4 * pixels - len(order))
        store_lanes(row + x * channels, values.shuffle(padded), 0, len(order))


class _Sampler:
    """Samples one set of channels. The constructor emits the code that fills its per-column tables."""

    def __init__(
        self, samples: Samples, scratch: Value, capacity: int, width: Value, columns: Value, pixels: int
    ) -> None:
        self.samples, self._width = samples, width // samples.subsampling_x
        self._offsets, self._weights = scratch, scratch + capacity * I32.bytes
        self._byte_indices = self._weights + capacity * _PIXEL_TYPE.bytes
        self.blend = self._byte_indices + capacity * _PIXEL_TYPE.bytes
        for x in scratch.function.for_range(columns):
            first, weight = _compute_sample_position(x, self._width, columns)
            self._offsets.store((first * samples.step).cast_to(I32), x * I32.bytes)
            self._weights.store(weight.splat(4), x * _PIXEL_TYPE.bytes)
            # Relative to the group's first pixel: each channel's left neighbor in the low byte, its right in the high.
            relative_offset = (first * samples.step).cast_to(U16) - self._offsets.load(
                I32, x // pixels * (pixels * I32.bytes)
            ).cast_to(U16)
            for lane, offset in enumerate((samples.offsets * 4)[:4]):
                self._byte_indices.store(
                    (relative_offset + offset) * 0x101 + (samples.step << 8), x * _PIXEL_TYPE.bytes + lane * U16.bytes
                )

    def blend_rows(self, plane: Value, stride: Value, height: Value, y: Index, rows: Value, vector_bytes: int) -> None:
        f, height = plane.function, height // self.samples.subsampling_y
        (first, weight), (next_row, _) = (
            _compute_sample_position(y, height, rows),
            _compute_sample_position(y + 1, height, rows),
        )
        upper, lower, *next_rows = (
            plane + f.minimum(row + n, height - 1) * stride for row in (first, next_row) for n in (0, 1)
        )
        size = self._width * self.samples.step

        def blend_bytes(offset: Index, lanes: int) -> None:
            above, below = (row.load(U8.with_lanes(lanes), offset) for row in (upper, lower))
            if lanes == 1:
                self.blend.store(
                    (_interpolate_linear(above.cast_to(U16), below.cast_to(U16), weight) >> 8).cast_to(U8), offset
                )
                return
            for row in next_rows:  # the hardware prefetcher cannot predict which rows are skipped
                (row + offset).prefetch()
            # Even and odd bytes are blended separately, which needs no shuffle on any target.
            above, below = above.bitcast_to(U16), below.bitcast_to(U16)
            even, odd = (
                _interpolate_linear(above & 255, below & 255, weight),
                _interpolate_linear(above >> 8, below >> 8, weight),
            )
            self.blend.store((even >> 8) | (odd & 0xFF00), offset)

        with f.if_then(size >= vector_bytes):
            for n in f.for_range((size + (vector_bytes - 1)) // vector_bytes):
                blend_bytes(f.minimum(n * vector_bytes, size - vector_bytes), vector_bytes)
        with f.if_then(size < vector_bytes):
            for n in f.for_range(size):
                blend_bytes(n, 1)

    def sample_pixels(self, x: Index, pixels: int, lookup: Lookup | None) -> Value:
        """Sample `pixels` pixels from column `x`. Each gets four 16-bit lanes, starting with its channels."""
        f, offsets = self.blend.function, self._offsets + x * I32.bytes
        weights = self._weights.load(U16.with_lanes(4 * pixels), x * _PIXEL_TYPE.bytes)
        if lookup:
            vector, table = U8.with_lanes(8 * pixels), self.blend + offsets.load(I32).cast_to(INDEX)
            byte_indices = self._byte_indices.load(vector, x * _PIXEL_TYPE.bytes)
            both = lookup(table.load(vector), table.load(vector, vector.bytes), byte_indices).bitcast_to(U16)
            return _interpolate_linear(both & 255, both >> 8, weights) >> 8
        pairs = concat_vectors(
            [self.blend.load(U64, offsets.load(I32, n * I32.bytes).cast_to(INDEX)) for n in range(pixels)]
        ).bitcast_to(U8)
        channels, zero = (self.samples.offsets * 4)[:4], f.coerce_operand(0, pairs.type)

        def gather_neighbor(step: int) -> Value:
            bytes = [8 * pixel + step + offset for pixel in range(pixels) for offset in channels]
            return pairs.shuffle([lane for byte in bytes for lane in (byte, 8 * pixels)], zero).bitcast_to(U16)

        return _interpolate_linear(gather_neighbor(0), gather_neighbor(self.samples.step), weights) >> 8


def _compute_sample_position(index: Index, source: Value, count: Value) -> tuple[Value, Value]:
    """Return the source sample at or before the center of output `index`, and the next one's weight out of 256."""
    f = source.function
    center = (f.coerce_operand(index, INDEX).cast_to(F32) + 0.5) * (source.cast_to(F32) / count.cast_to(F32)) - 0.5
    fixed = (f.clamp(center, 0, (source - 1).cast_to(F32)) * 256 + 0.5).cast_to(INDEX)
    return fixed >> 8, (fixed & 255).cast_to(U16)


def _interpolate_linear(a: Value, b: Value, weight: Value) -> Value:
    """Return 256 times the weighted mean, biased for rounding by a shift. `b - a` may wrap; the sum does not."""
    return (a << 8) + (b - a) * weight + 128


def _compute_weighted_sum(values: Sequence[Value], weights: Sequence[float]) -> Value:
    first, *others = (value * weight for value, weight in zip(values, weights, strict=True) if weight)
    return sum(others, first)


def _fill_letterbox(output: Value, size: int, fill: int) -> None:
    f = output.function
    for start, length in f.for_tiles(size, ALIGNMENT):
        store_lanes(output + start, f.coerce_operand(fill, U8.with_lanes(ALIGNMENT)), 0, length)

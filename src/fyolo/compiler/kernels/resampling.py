"""Kernels that compute weighted means of pixels: global average pooling and bilinear upsampling."""

from dataclasses import dataclass

from fyolo.compiler.ir import F32, I32, Function, Index, Value
from fyolo.compiler.kernels.base import InputRegion, Steps
from fyolo.compiler.kernels.conv_base import loop_with_carried_values
from fyolo.compiler.kernels.float_base import TILE_VECTORS, FloatKernel, Quantizer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.vector_ops import ceil_div
from fyolo.model.graph import Window
from fyolo.model.ops import BilinearUpsample, interpolate_linearly


@dataclass(frozen=True)
class GlobalAveragePoolKernel(FloatKernel):
    source_height: int

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion.from_all_rows(self.source_height)

    def emit_steps(self, f: Function, steps: Steps, output: Cursor, quantizer: Quantizer, *scratch: Value) -> None:
        (source,), lanes = quantizer.sources, self.target.lanes
        element, pixel_count = F32 if source.view.element == F32 else I32, self.source_height * source.view.width
        for channel, count in f.for_tiles(self.output.pixel_stride, 2 * TILE_VECTORS * lanes):
            sums = [f.coerce_operand(0, element.with_lanes(lanes))] * ceil_div(count, lanes)
            for row, x in loop_with_carried_values(f, [self.source_height, source.view.width], sums):
                for n, total in enumerate(sums):
                    sums[n] = total + source.offset_by(row, x, channel + n * lanes).load(lanes).cast_to(element)
            if element == I32:
                sums = [(total - quantizer.load_zero_point(0) * pixel_count).cast_to(F32) for total in sums]
            means = [total * (1 / pixel_count) * quantizer.load_scale(0) for total in sums]
            quantizer.store_results(self.locate_vectors(means, count), output.offset_by(channel=channel))


@dataclass(frozen=True)
class BilinearUpsampleKernel(FloatKernel):
    """Slides along a row of the source. Each column is interpolated vertically once, and kept in registers."""

    node: BilinearUpsample
    source_height: int

    @property
    def rows(self) -> int:
        return self.node.factor

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window(3, 1, 1))

    def emit_steps(self, f: Function, steps: Steps, output: Cursor, quantizer: Quantizer, *scratch: Value) -> None:
        (source,), factor, taps, lanes = quantizer.sources, self.node.factor, self.node.taps, self.target.lanes

        def interpolate_column(step: Index, x: Index, channel: Index) -> list[Value]:
            rows = (f.clamp(steps.first + step + dy, 0, self.source_height - 1) - steps.first + 1 for dy in (-1, 0, 1))
            values = [quantizer.dequantize_values(0, source.offset_by(row, x, channel).load(lanes)) for row in rows]
            return [interpolate_linearly(values[1], values[1 + offset], weight) for offset, weight in taps]

        for step in f.for_range(steps.count):
            for channel, count in f.for_tiles(self.output.pixel_stride, lanes):
                carried = interpolate_column(step, 0, channel) * 2  # the left column, then the center one
                for (x,) in loop_with_carried_values(f, [source.view.width], carried):
                    next_x = f.minimum(x + 1, source.view.width - 1) if isinstance(x, Value) else 0
                    columns = carried[:factor], carried[factor:], interpolate_column(step, next_x, channel)
                    tile = [
                        entry
                        for dy, values in enumerate(zip(*columns, strict=True))
                        for dx, (offset, weight) in enumerate(taps)
                        for entry in self.locate_vectors(
                            [interpolate_linearly(values[1], values[1 + offset], weight)], count, dy, dx
                        )
                    ]
                    quantizer.store_results(tile, output.offset_by(step * factor, x * factor, channel))
                    carried[:] = [*columns[1], *columns[2]]

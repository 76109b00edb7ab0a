"""The kernel of every `ElementwiseOp`: dequantize the operands, evaluate the op's formula, and quantize the result."""

from dataclasses import dataclass

from fyolo.compiler.ir import Function, Index, Value
from fyolo.compiler.kernels.base import InputRegion, Steps
from fyolo.compiler.kernels.float_base import TILE_VECTORS, FloatKernel, Quantizer
from fyolo.compiler.layout import Cursor
from fyolo.model.graph import Shape, Window
from fyolo.model.math_ops import PortableMath
from fyolo.model.ops import ElementwiseOp


@dataclass(frozen=True)
class ElementwiseKernel(FloatKernel):
    node: ElementwiseOp
    source_shapes: tuple[Shape, ...]

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window(stride=0 if self.source_shapes[source].height == 1 else 1))

    def emit_steps(self, f: Function, steps: Steps, output: Cursor, quantizer: Quantizer, *scratch: Value) -> None:
        lanes, shapes = self.target.lanes, self.source_shapes

        def load_vector(source: int, *position: Index) -> Value:
            position = tuple(0 if size == 1 else index for index, size in zip(position, shapes[source], strict=True))
            values = quantizer.dequantize_values(source, quantizer.sources[source].offset_by(*position).load(lanes))
            return values.splat(lanes) if shapes[source].channels == 1 else values

        def load_tile(source: int, row: Index, x: Index, channel: Index, count: int) -> list[Value]:
            return [load_vector(source, row, x, channel + start) for start in range(0, count, lanes)]

        for row in f.for_range(steps.count):
            for channel, count in f.for_tiles(self.output.pixel_stride, TILE_VECTORS * lanes):
                # A channel gate is the same for the whole row.
                hoisted = {
                    n: load_tile(n, row, 0, channel, count) for n, shape in enumerate(shapes) if shape.width == 1
                }
                for x in f.for_range(self.output.width):
                    tiles = [hoisted.get(n) or load_tile(n, row, x, channel, count) for n in range(len(shapes))]
                    results = [self.node.apply_formula(each, PortableMath(f)) for each in zip(*tiles, strict=True)]
                    quantizer.store_results(
                        self.locate_vectors(results, count), output.offset_by(row, x, channel), self.node.activation
                    )

"""Base class of the kernels that dequantize their sources, compute in float32 and quantize the result."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.intrinsics import ROUNDING_LIMIT
from fyolo.compiler.ir import F32, I32, Function, Type, Value
from fyolo.compiler.kernels.base import Kernel, Steps
from fyolo.compiler.kernels.epilogue import Accumulator, get_stored_zero_point, store_tile
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.targets import Target
from fyolo.model.activations import ACTIVATIONS, ActivationName
from fyolo.model.int8 import IDENTITY_QUANT_PARAMS
from fyolo.model.math_ops import PortableMath

TILE_VECTORS = 4  # as many as pack into one vector of bytes


@dataclass(frozen=True)
class Quantizer:
    """Emits the conversions between a kernel's tensors and floats. Those of a float tensor emit nothing."""

    target: Target
    sources: Sequence[Cursor]
    scales: Value  # a pointer to the scale of each source, then the inverse scale of the output
    zero_points: Value

    def load_scale(self, source: int) -> Value:
        return self.scales.load(F32, source * F32.bytes)

    def load_zero_point(self, source: int) -> Value:
        return self.zero_points.load(I32, source * I32.bytes)

    def subtract_zero_point(self, source: int, values: Value, element: Type = I32) -> Value:
        """Return `values`, which were loaded from `source`, in its quantized units. Bytes become `element`."""
        if values.type.kind == "float":
            return values
        integer = I32 if element == F32 else element
        return (values.cast_to(integer) - self.load_zero_point(source).cast_to(integer)).cast_to(element)

    def dequantize_values(self, source: int, values: Value) -> Value:
        is_float = values.type.kind == "float"
        return values if is_float else self.subtract_zero_point(source, values, F32) * self.load_scale(source)

    def store_results(self, tile: Sequence[Accumulator], output: Cursor, activation: ActivationName = "linear") -> None:
        """Apply `activation` to the real values in `tile`, and store them relative to `output`."""
        f, index = self.scales.function, len(self.sources)

        def quantize_result(entry: Accumulator) -> Any:
            if output.view.element == F32:
                return ACTIVATIONS[activation].apply_to(entry.value, PortableMath(f))
            inverse_scale = self.load_scale(index)
            y = ACTIVATIONS[activation].apply_quantized(entry.value * inverse_scale, PortableMath(f), inverse_scale)
            return self.target.round(f.clamp(y, -ROUNDING_LIMIT, ROUNDING_LIMIT)) + self.load_zero_point(index)

        store_tile(self.target, tile, output, quantize_result)


@dataclass(frozen=True)
class FloatKernel(Kernel):
    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        params = [tensor.quant_params or IDENTITY_QUANT_PARAMS for tensor in (*layer.sources, layer.output)]
        scales = [*(each.scale for each in params[:-1]), params[-1].inverse_scale]
        zero_points = [get_stored_zero_point(each, self.target.dot.byte) for each in params]
        return [np.array(scales, np.float32), np.array(zero_points, np.int32)]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        scales, zero_points, *scratch = extra_pointers
        self.emit_steps(f, steps, output, Quantizer(self.target, sources, scales, zero_points), *scratch)

    @abstractmethod
    def emit_steps(self, f: Function, steps: Steps, output: Cursor, quantizer: Quantizer, *scratch: Value) -> None:
        """Emit the kernel's code into `f`."""

    def locate_vectors(
        self, vectors: Sequence[Value], channel_count: int, row: int = 0, x: int = 0
    ) -> list[Accumulator]:
        """Return the tile whose `vectors` are the first `channel_count` channels of one pixel."""
        lanes = self.target.lanes
        return [
            Accumulator(vector, row, x, start, min(lanes, channel_count - start))
            for vector, start in zip(vectors, range(0, channel_count, lanes), strict=True)
        ]

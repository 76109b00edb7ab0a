"""The convolution epilogue, applied to the accumulators: scaling, activation, residual add, rounding and store."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, groupby
from typing import NamedTuple, cast

import numpy as np

from fyolo.compiler.intrinsics import ROUNDING_LIMIT, Pack
from fyolo.compiler.ir import F32, I8, I32, U8, Function, Index, Type, Value
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import store_lanes
from fyolo.model.activations import ACTIVATIONS, ActivationName
from fyolo.model.int8 import IDENTITY_QUANT_PARAMS, LEVELS, QuantParams
from fyolo.model.math_ops import EXP_LIMIT, PortableMath
from fyolo.model.model import Floats
from fyolo.model.ops import Conv

# Byte offsets in the epilogue's constants: four scalars, then the per-channel constants of each vector of outputs.
_INVERSE_SCALE, _ZERO_POINT, _RESIDUAL_SCALE, _RESIDUAL_ZERO_POINT, _CHANNEL_CONSTANTS = 0, 4, 8, 12, 64
_INTERLEAVED_VECTORS = 8  # for an activation with a gate, whose latency is long


class Accumulator(NamedTuple):
    """An accumulator vector and its position in the tile. Only the first `lanes` lanes are stored."""

    value: Value
    row: int
    x: int
    channel: int
    lanes: int


def get_stored_zero_point(quant_params: QuantParams, byte: Type) -> int:
    """Return the zero point as stored in `byte`. Targets with a signed dot product store every byte minus 128."""
    return quant_params.zero_point - 128 * (byte == I8)


class _Float32Math(PortableMath):
    """For float32 convolutions, whose last bits already depend on the target, and so on whether it has FMA."""

    def __init__(self, f: Function) -> None:
        super().__init__(f)
        self._f = f

    def sigmoid(self, x: Value) -> Value:
        """Within a relative 5e-6. With exp(-x) = 2**n * 2**r and 2**r = p(r) / p(-r), one division serves both."""
        f, slope, magic = self._f, -1 / math.log(2), 1.5 * 2**23 + 127  # the low bits of `biased` are n's exponent
        x = f.clamp(x, -EXP_LIMIT, EXP_LIMIT)
        biased = f.fma(x, slope, magic)
        r = f.fma(x, slope, magic - biased)
        even_terms = f.fma(r, r, 25.032115)
        numerator, denominator = f.fma(r, 8.675429, even_terms), f.fma(r, -8.675429, even_terms)
        return denominator / f.fma((biased.bitcast_to(I32) << 23).bitcast_to(F32), numerator, denominator)


@dataclass(frozen=True)
class Epilogue:
    activation: ActivationName
    residual_activation: ActivationName
    has_zero_point: bool = False  # whether to add the output's stored zero point
    unbounded: bool = False  # whether a result can exceed `ROUNDING_LIMIT`
    has_channel_scales: bool = False  # whether the activation has an inverse scale or a gate scale for each channel
    adds_partial_sums: bool = False  # see `Layer`
    flips_sign: bool = False  # whether a stored zero point of -128 is applied to whole packed vectors instead

    @classmethod
    def from_layer(cls, layer: Layer, byte: Type) -> Epilogue:
        assert isinstance(layer.node, Conv) and layer.conv_weights is not None
        activations, quant_params = [layer.node.activation, layer.residual_activation], layer.output.quant_params
        has_channel_scales = _get_activation_scales(layer) is not None
        if layer.adds_partial_sums:
            alone = replace(layer, sources=layer.sources[:1], adds_partial_sums=False)
            return replace(cls.from_layer(alone, byte), adds_partial_sums=True)
        if quant_params is None or layer.conv_weights.multiplier is None:
            return cls(layer.node.activation, layer.residual_activation, has_channel_scales=has_channel_scales)
        last = len(layer.sources) - 1
        if quant_params.is_redundant_activation(activations[last]):
            activations[last] = "linear"  # the saturating pack clamps to the same range
        weights = np.abs(layer.conv_weights.weight.astype(np.float32)).sum((1, 2, 3))
        bound = ((np.abs(layer.conv_weights.bias) + LEVELS * weights) * layer.conv_weights.multiplier).max()
        bound += sum(
            LEVELS * (residual.quant_params or IDENTITY_QUANT_PARAMS).get_requantization_scale(quant_params)
            for residual in layer.sources[1:]
        )
        unbounded = bool(max(bound, 2 * quant_params.inverse_scale) > ROUNDING_LIMIT)
        zero_point = get_stored_zero_point(quant_params, byte)
        has_zero_point, flips_sign = zero_point not in (0, -128), zero_point == -128
        return cls(activations[0], activations[1], has_zero_point, unbounded, has_channel_scales, flips_sign=flips_sign)

    @staticmethod
    def pack_constants(layer: Layer, target: Target, arrange: Callable[[Floats], Floats]) -> Floats:
        """`arrange` orders a value for each channel as the lanes of the kernel's accumulators are ordered."""
        assert layer.conv_weights is not None
        arrays = [each for each in (layer.conv_weights.multiplier, _get_activation_scales(layer)) if each is not None]
        if not arrays:
            return np.zeros(0, np.float32)
        quant_params, residual = (
            layer.output.quant_params or IDENTITY_QUANT_PARAMS,
            layer.sources[-1].quant_params or IDENTITY_QUANT_PARAMS,
        )
        scalars = np.zeros(_CHANNEL_CONSTANTS // 4, np.float32)
        scalars[[_INVERSE_SCALE // 4, _RESIDUAL_SCALE // 4]] = (
            quant_params.inverse_scale,
            residual.get_requantization_scale(quant_params),
        )
        zero_points = [get_stored_zero_point(params, target.dot.byte) for params in (quant_params, residual)]
        scalars.view(np.int32)[[_ZERO_POINT // 4, _RESIDUAL_ZERO_POINT // 4]] = zero_points
        vectors = np.stack([arrange(array).reshape(-1, target.lanes) for array in arrays], 1)
        return np.concatenate([scalars, vectors.ravel()])

    def emit_tile(
        self,
        target: Target,
        tile: Sequence[Accumulator],
        output: Cursor,
        residuals: Sequence[Cursor],
        constants: Value,
        channel: Index,
    ) -> None:
        """Emit the epilogue and the stores for `tile`. The cursors point to its origin, which is at `channel`."""

        def get_result(entry: Accumulator) -> Value:
            residual_cursors = [cursor.offset_by(entry.row, entry.x, entry.channel) for cursor in residuals]
            y = self.apply_to(target, entry.value, constants, channel, entry.channel, residual_cursors)
            return y if output.view.element == F32 else self.round_result(target, y, constants)

        pack = partial(self.pack_results, target)
        if ACTIVATIONS[self.activation].gate is None:
            store_tile(target, tile, output, get_result, pack)
            return
        for entries in batched(tile, _INTERLEAVED_VECTORS, strict=False):
            results = constants.function.map_interleaved(get_result, entries)
            finished = [entry._replace(value=value) for entry, value in zip(entries, results, strict=True)]
            store_tile(target, finished, output, lambda entry: entry.value, pack)

    def apply_to(
        self,
        target: Target,
        accumulator: Value,
        constants: Value,
        tile_lane: Index,
        lane: int,
        residuals: Sequence[Cursor] = (),
    ) -> Value:
        """Return the unrounded result for `accumulator`, whose constants start at index `tile_lane + lane`."""
        f, integer = constants.function, accumulator.type.kind != "float"
        portable_math = PortableMath(f) if integer else _Float32Math(f)
        activation, residual_activation = ACTIVATIONS[self.activation], ACTIVATIONS[self.residual_activation]
        lane_bytes = F32.bytes * (integer + self.has_channel_scales)

        def load_channel_constants(index: int) -> Value:
            offset = _CHANNEL_CONSTANTS + lane * lane_bytes + index * target.vector_bytes
            return (constants + tile_lane * lane_bytes).load_aligned(F32.with_lanes(target.lanes), offset)

        if self.adds_partial_sums:
            accumulator, residuals = accumulator + residuals[0].load(target.lanes).cast_to(accumulator.type), ()
        inverse_scale = constants.load(F32, _INVERSE_SCALE) if integer else None
        y = accumulator.cast_to(F32) * load_channel_constants(0) if integer else accumulator
        scales = load_channel_constants(integer) if self.has_channel_scales else inverse_scale
        y = (activation.gate if integer and activation.gate else activation).apply_to(y, portable_math, scales)
        for cursor in residuals:
            residual = cursor.load(target.lanes)
            if integer:
                centered = residual.cast_to(I32) - constants.load(I32, _RESIDUAL_ZERO_POINT)
                residual = centered.cast_to(F32) * constants.load(F32, _RESIDUAL_SCALE)
            apply_activation = residual_activation.apply_quantized if integer else residual_activation.apply_to
            y = apply_activation(y + residual, portable_math, inverse_scale)
        return cast(Value, y)

    def round_result(self, target: Target, y: Value, constants: Value) -> Value:
        """Return `y` as 32-bit integers for `pack_results`."""
        y = target.round(y.function.clamp(y, -ROUNDING_LIMIT, ROUNDING_LIMIT) if self.unbounded else y)
        return y + constants.load(I32, _ZERO_POINT) if self.has_zero_point else y

    def pack_results(self, target: Target, results: Sequence[Value], byte: Type) -> Value:
        """Return the stored bytes for four vectors from `round_result`."""
        return (target.pack(results, U8) ^ 128).bitcast_to(byte) if self.flips_sign else target.pack(results, byte)


def _get_activation_scales(layer: Layer) -> Floats | None:
    """Return the scale argument of the activation (or of its gate) for each channel, or None if one serves all."""
    assert isinstance(layer.node, Conv) and layer.conv_weights is not None
    weights, gate = layer.conv_weights, ACTIVATIONS[layer.node.activation].gate
    if gate is None or weights.multiplier is None:
        return weights.inverse_scale
    shared = (layer.output.quant_params or IDENTITY_QUANT_PARAMS).inverse_scale
    inverse_scale = np.full_like(weights.multiplier, shared) if weights.inverse_scale is None else weights.inverse_scale
    return np.asarray(gate.get_scale(inverse_scale))


def store_tile(
    target: Target,
    tile: Sequence[Accumulator],
    output: Cursor,
    get_result: Callable[[Accumulator], Value],
    pack: Pack | None = None,
) -> None:
    """Store `get_result` of each entry of `tile`: floats as they are, and 32-bit integers saturated to bytes."""
    if output.view.element == F32:
        for entry in tile:
            store_lanes(output.offset_by(entry.row, entry.x, entry.channel).pointer, get_result(entry), 0, entry.lanes)
        return

    def pack_entries(entries: Sequence[Accumulator]) -> Value:
        words = (pack or target.pack)((list(map(get_result, entries)) * 4)[:4], output.view.element).bitcast_to(I32)
        order = [4 * block + source for source in range(4) for block in range(target.lanes // 4)]
        return words.shuffle(order).bitcast_to(output.view.element)

    results = ((pack_entries(entries), entries) for entries in batched(tile, 4, strict=False))
    for packed, entries in list(results) if target.defers_stores else results:
        _store_packed(packed, entries, output)


def _store_packed(packed: Value, accumulators: Sequence[Accumulator], output: Cursor) -> None:
    """Store `packed`, merging the quarters that are adjacent in memory into one store."""
    lanes = packed.type.lanes // 4
    quarters = [
        (output.view.get_offset(entry.row, entry.x, entry.channel), n * lanes, entry.lanes)
        for n, entry in enumerate(accumulators)
    ]
    for _, group in groupby(quarters, key=lambda quarter: quarter[0] - quarter[1]):
        run = list(group)
        (offset, first, _), (_, last, count) = run[0], run[-1]
        store_lanes(output.pointer + offset, packed, first, last + count - first)

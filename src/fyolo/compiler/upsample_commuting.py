"""The pass that moves products before a nearest-neighbor upsampling, where they cover a quarter of the pixels.

A 1x1 convolution of `concat(upsample(a), b)` is `upsample(conv(a)) + conv(b)`, before its epilogue. In INT8 the first
term's accumulators are stored as floats without rounding, so the result has the same bits.
"""

from dataclasses import replace

import numpy as np

from fyolo.compiler.ir import U8
from fyolo.compiler.kernels.epilogue import Epilogue
from fyolo.compiler.layers import ConvWeights, Layer, Tensor
from fyolo.compiler.lowering import LayerGraph
from fyolo.model.graph import Window
from fyolo.model.int8 import LEVELS
from fyolo.model.ops import Concat, Conv, Upsample

_MIN_COARSE_CHANNELS = 64  # with fewer, VNNI multiplies faster than it can store and load the partial sums
_SPLIT_CHANNEL_MULTIPLE = 16  # keeps the groups of weights that share a 16-bit sum
_MAX_EXACT_FLOAT_INTEGER = 2**24


def commute_upsamples(graph: LayerGraph) -> None:
    for layer in list(graph.layers.values()):
        conv = layer.node
        if not (isinstance(conv, Conv) and (conv.window, conv.groups) == (Window(), 1)) or layer.pooled:
            continue
        concat = graph.layers.get(conv.inputs[0])
        if concat and isinstance(concat.node, Concat) and len(concat.sources) == 2:
            for position, operand in enumerate(concat.node.inputs):
                is_wide = concat.sources[position].shape.channels >= _MIN_COARSE_CHANNELS
                if isinstance(graph.nodes[operand], Upsample) and is_wide and _can_split_inputs(layer, concat):
                    _move_products_before_upsample(graph, layer, concat, position)


def _can_split_inputs(layer: Layer, concat: Layer) -> bool:
    """Whether splitting the convolution `layer` by the sources of `concat` is possible and, in INT8, exact."""
    assert layer.conv_weights is not None
    channel_counts = [source.shape.channels for source in concat.sources]
    if layer.sources != [concat.output] or any(count % _SPLIT_CHANNEL_MULTIPLE for count in channel_counts):
        return False
    if layer.conv_weights.multiplier is None:
        return True
    max_sum = LEVELS * np.abs(layer.conv_weights.weight).sum((1, 2, 3), np.int64).max()
    return bool(max_sum <= _MAX_EXACT_FLOAT_INTEGER) and not Epilogue.from_layer(layer, U8).unbounded


def _move_products_before_upsample(graph: LayerGraph, layer: Layer, concat: Layer, position: int) -> None:
    """Source `position` of `concat` is the upsample, and `layer` is the convolution."""
    assert isinstance(concat.node, Concat) and layer.conv_weights is not None
    upsample, weights, shape = graph.layers[concat.node.inputs[position]], layer.conv_weights, layer.output.shape
    parts = np.split(weights.weight, [concat.sources[0].shape.channels], 1)
    multiplier = None if weights.multiplier is None else np.ones_like(weights.multiplier)
    coarse_sums, sums = Tensor(upsample.sources[0].shape._replace(channels=shape.channels), None), Tensor(shape, None)
    # Each layer keeps its share of the model's MACs, as one that uses Winograd's algorithm does.
    macs = parts[position].size * shape.height * shape.width
    coarse_weights = ConvWeights(parts[position], np.zeros_like(weights.bias), multiplier)
    coarse_conv = Conv((upsample.node.inputs[0],), shape.channels)
    graph.add_layer(
        Layer(f"{layer.label} (coarse)", coarse_conv, upsample.sources[:], coarse_sums, macs, coarse_weights)
    )
    graph.add_layer(replace(upsample, sources=[coarse_sums], output=sums))
    layer.sources, layer.adds_partial_sums = [concat.sources[1 - position], sums], True
    layer.conv_weights, layer.macs = replace(weights, weight=parts[1 - position]), layer.macs - macs

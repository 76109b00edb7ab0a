"""Lower each node of a model's graph to a layer, before any fusion."""

import numpy as np

from fyolo.compiler.layers import ConvWeights, Layer, Precision, Tensor
from fyolo.model.int8 import IDENTITY_QUANT_PARAMS, PIXEL_QUANT_PARAMS, Int8Model, QuantParams
from fyolo.model.model import Model
from fyolo.model.ops import Conv

_MIN_WEIGHT_MAGNITUDE = 1e-20  # products of smaller weights are denormal, which is very slow on some CPUs


class LayerGraph:
    """The layers of `model` by node index: initially one for each live node, with batch norm folded."""

    def __init__(self, model: Model, precision: Precision) -> None:
        self.model, self.nodes = model, model.graph
        self.int8 = Int8Model(model) if precision == "int8" else None
        self.tensors = {
            index: Tensor(model.shapes[index], self._get_quant_params(index)) for index in model.graph.live_indices
        }
        self.layers = {0: self._lower_input()} | {
            index: self._lower_node(index) for index in model.graph.live_indices[1:]
        }

    def add_layer(self, layer: Layer) -> None:
        """Add a layer that has no node in the model."""
        self.layers[max(len(self.nodes) - 1, *self.layers) + 1] = layer

    def _get_quant_params(self, index: int) -> QuantParams | None:
        return self.int8.quant_params[index] if self.int8 and index not in self.int8.dequantized else None

    def _lower_input(self) -> Layer:
        node, image = self.nodes[0], self.tensors[0]
        pixels = Tensor(image.shape, PIXEL_QUANT_PARAMS, "pixels")
        if not self.model.preprocessing.has_normalization:
            return Layer("0 input", node, [pixels], image)
        return Layer("0 normalize", self.model.get_conv(0), [pixels], image, conv_weights=self._get_conv_weights(0))

    def _lower_node(self, index: int) -> Layer:
        node, output = self.nodes[index], self.tensors[index]
        sources = [self.tensors[operand] for operand in node.operands]
        if not isinstance(node, Conv):
            return Layer(f"{index} {node.op}", node, sources, output)
        conv_weights = self._get_conv_weights(index)
        kind = "conv" if node.groups == 1 else "depthwise" if conv_weights.weight.shape[1] == 1 else "grouped"
        label = f"{index} {kind} {node.window}".removesuffix("/1")
        return Layer(label, node, sources, output, self.model.count_node_macs(index), conv_weights)

    def _get_conv_weights(self, index: int) -> ConvWeights:
        inverse_scale = self.int8.get_inverse_scale(index) if self.int8 else None
        channel_inverse_scales = inverse_scale if isinstance(inverse_scale, np.ndarray) else None
        if self.int8 and self.int8.is_quantized(index):
            conv = self.int8.quantize_conv(index)
            return ConvWeights(conv.weight, conv.bias, conv.multiplier, channel_inverse_scales)
        weight, bias = self.int8.get_float_conv(index) if self.int8 else self.model.fold_batch_norm(index)
        weight = np.where(np.abs(weight) < _MIN_WEIGHT_MAGNITUDE, 0, weight)
        return ConvWeights(weight, bias, inverse_scale=channel_inverse_scales)


def make_identity_layer(label: str, source: Tensor, output: Tensor) -> Layer:
    """Return a depthwise 1x1 convolution that converts `source` to the quantization and layout of `output`."""
    channels = source.shape.channels
    if source.quant_params is None:
        conv_weights = ConvWeights(np.ones((channels, 1, 1, 1), np.float32), np.zeros(channels, np.float32))
    else:
        multiplier = np.full(
            channels, source.quant_params.get_requantization_scale(output.quant_params or IDENTITY_QUANT_PARAMS)
        )
        conv_weights = ConvWeights(np.ones((channels, 1, 1, 1), np.int8), np.zeros(channels, np.int32), multiplier)
    return Layer(label, Conv((0,), channels, groups=channels), [source], output, conv_weights=conv_weights)

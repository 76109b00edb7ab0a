"""One torch module that runs any graph."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fyolo.model.activations import ACTIVATIONS, LEAKY_SLOPE, ActivationName
from fyolo.model.fusion import can_pool_before_activation
from fyolo.model.graph import Graph, Window, get_op_handler
from fyolo.model.model import Model
from fyolo.model.ops import (
    BATCH_NORM_EPSILON,
    Attention,
    BilinearUpsample,
    Concat,
    Conv,
    DepthToSpace,
    ElementwiseOp,
    Gather,
    GlobalAveragePool,
    MaxPool,
    Reorg,
    Slice,
    SpaceToDepth,
    Upsample,
)
from fyolo.training.convolution import conv2d, pad_input
from fyolo.training.kernels.base import should_use_kernels
from fyolo.training.kernels.batch_norm import FUSED_ACTIVATIONS, BatchNormActivation

BATCH_NORM_MOMENTUM = 0.2  # high, because the weight average smooths the statistics too
_MATH = SimpleNamespace(
    exp=torch.exp, sigmoid=torch.sigmoid, sqrt=torch.sqrt, maximum=torch.clamp_min, minimum=torch.clamp_max
)


class Layer(nn.Module):
    """A convolution with its bias and batch norm. Its tensors have the names that they have in a model."""

    mean: Tensor
    variance: Tensor

    def __init__(self, conv: Conv, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.conv = conv
        self.weight = nn.Parameter(tensors["weight"].to(memory_format=torch.channels_last))
        self.bias = nn.Parameter(tensors["bias"])
        if conv.batch_norm:
            self.scale = nn.Parameter(tensors["scale"])
            self.register_buffer("mean", tensors["mean"])
            self.register_buffer("variance", tensors["variance"])

    def forward(self, x: Tensor, activation: ActivationName, is_frozen: bool) -> Tensor:
        if not self.conv.batch_norm:
            return apply_activation(conv2d(x, self.weight, self.bias, self.conv), activation)
        if is_frozen:
            gain = self.scale * (self.variance + BATCH_NORM_EPSILON).rsqrt()
            x = conv2d(x, self.weight * gain[:, None, None, None], self.bias - self.mean * gain, self.conv)
            return apply_activation(x, activation)
        x = conv2d(x, self.weight, None, self.conv)
        statistics = self.mean, self.variance
        if self.training and x.dtype == torch.float32 and should_use_kernels(x) and activation in FUSED_ACTIVATIONS:
            fused = BatchNormActivation.apply(x, self.scale, self.bias, *statistics, BATCH_NORM_MOMENTUM, activation)
            return cast(Tensor, fused)
        x = functional.batch_norm(
            x, *statistics, self.scale, self.bias, self.training, BATCH_NORM_MOMENTUM, BATCH_NORM_EPSILON
        )
        return apply_activation(x, activation)


class GraphModule(nn.Module):
    """Takes (batch, channels, H, W) images from 0 to 1, and returns the raw heads, each (batch, h, w, c)."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        tensors: dict[str, dict[str, Tensor]] = {}
        for key, array in model.require_weights().items():
            index, name = key.split(".")
            tensors.setdefault(index, {})[name] = torch.tensor(array)
        self.layers = nn.ModuleDict(
            {str(index): Layer(conv, tensors[str(index)]) for index, conv in model.iter_convs()}
        )
        self.activations = _schedule_activations(model.graph)
        self.frozen_node_count = 0  # the first nodes after the input get no gradients

    def forward(self, images: Tensor) -> list[Tensor]:
        graph = self.model.graph
        if self.model.preprocessing.has_normalization:
            weight, bias = map(images.new_tensor, self.model.fold_batch_norm(0))
            images = functional.conv2d(images, weight, bias)
        tensors = [images]
        last_frozen = min(self.frozen_node_count, min(graph.output_indices) - 2)
        for index, node in enumerate(graph.nodes[1:], 1):
            is_frozen = index <= last_frozen
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
                inputs, activation = [tensors[source] for source in node.inputs], self.activations[index]
                if isinstance(node, Conv):
                    tensors.append(self.layers[str(index)](*inputs, activation, is_frozen))
                else:
                    run_node = get_op_handler(_WEIGHTLESS_OPS, node, "Training")
                    tensors.append(apply_activation(run_node(node, inputs), activation))
        return [tensors[index].permute(0, 2, 3, 1) for index in graph.output_indices]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The weights, under the model's names for them."""
        return self.layers.state_dict()


def replace_weights(model: Model, tensors: Mapping[str, Tensor]) -> Model:
    """The model with a copy of these tensors as its weights."""
    weights = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
    return model.with_weights(weights)


def max_pool(x: Tensor, window: Window) -> Tensor:
    if window.size == window.stride == 2 and not (window.pad_begin or x.shape[2] % 2 or x.shape[3] % 2):
        if x.requires_grad:
            return functional.max_pool2d(x, 2)
        # Without a backward pass, the argmax indices that max_pool2d computes are not needed.
        rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])
    x, padding = pad_input(x, window, -math.inf, window.size // 2)
    return functional.max_pool2d(x, window.size, window.stride, padding)


def _upsample_nearest(node: Upsample, inputs: list[Tensor]) -> Tensor:
    height, width = inputs[1].shape[2:] if inputs[1:] else (None, None)
    return functional.interpolate(inputs[0], scale_factor=node.factor)[..., :height, :width]


def _move_space_to_depth(node: SpaceToDepth, inputs: list[Tensor]) -> Tensor:
    blocks = functional.pixel_unshuffle(inputs[0], node.factor)  # its channels are ordered by channel, then by pixel
    return torch.unflatten(blocks, 1, (-1, node.factor**2)).transpose(1, 2).flatten(1, 2)


def _move_depth_to_space(node: DepthToSpace, inputs: list[Tensor]) -> Tensor:
    blocks = inputs[0].unflatten(1, (node.factor**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(blocks, node.factor)


def _apply_reorg(node: Reorg, inputs: list[Tensor]) -> Tensor:
    batch_size, _, height, width = inputs[0].shape
    buffer = inputs[0].reshape(batch_size, *node.get_buffer_shape(height, width))
    transposed = buffer.permute(0, *(1 + axis for axis in node.AXES))
    return transposed.reshape(batch_size, -1, height // node.factor, width // node.factor)


def _apply_attention(node: Attention, inputs: list[Tensor]) -> Tensor:
    queries, keys, values = (  # each is (batch, heads, areas, pixels, channels)
        x.flatten(2).unflatten(2, (node.area_count, -1)).unflatten(1, (node.head_count, -1)).movedim(2, 4)
        for x in inputs
    )
    result = functional.scaled_dot_product_attention(queries, keys, values, scale=node.scale)
    return result.movedim(4, 2).reshape(inputs[2].shape)


_WEIGHTLESS_OPS: dict[type, Callable[[Any, list[Tensor]], Tensor]] = {
    ElementwiseOp: lambda node, inputs: node.apply_formula(inputs, _MATH),
    MaxPool: lambda node, inputs: max_pool(inputs[0], node.window),
    Concat: lambda node, inputs: torch.cat(inputs, 1),
    Slice: lambda node, inputs: inputs[0][:, node.start : node.stop],
    Gather: lambda node, inputs: inputs[0][:, list(node.indices)],
    SpaceToDepth: _move_space_to_depth,
    DepthToSpace: _move_depth_to_space,
    Reorg: _apply_reorg,
    Upsample: _upsample_nearest,
    BilinearUpsample: lambda node, inputs: functional.interpolate(inputs[0], scale_factor=node.factor, mode="bilinear"),
    GlobalAveragePool: lambda node, inputs: inputs[0].mean((2, 3), keepdim=True),
    Attention: _apply_attention,
}
# These are faster than their formulas, and store less for the backward pass.
_BUILTIN_ACTIVATIONS: dict[ActivationName, Callable[[Tensor], Tensor]] = {
    "relu": Tensor.relu_,
    "relu6": functional.relu6,
    "leaky": lambda x: functional.leaky_relu_(x, LEAKY_SLOPE),
    "logistic": Tensor.sigmoid_,
}


def apply_activation(x: Tensor, activation: ActivationName) -> Tensor:
    if activation in _BUILTIN_ACTIVATIONS:
        return _BUILTIN_ACTIVATIONS[activation](x)
    return cast(Tensor, ACTIVATIONS[activation].apply_to(x, _MATH))


def _schedule_activations(graph: Graph) -> list[ActivationName]:
    """Return the activation to apply after each node. A monotonic one is deferred past a max pool."""
    activations = [node.activation for node in graph]
    for index in graph.live_indices:
        if isinstance(node := graph[index], MaxPool) and can_pool_before_activation(graph, node):
            activations[index], activations[node.inputs[0]] = activations[node.inputs[0]], "linear"
    return activations

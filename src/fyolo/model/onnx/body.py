"""Converts the nodes from the image to the head convolutions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fyolo.errors import ModelError
from fyolo.model.activations import ActivationName
from fyolo.model.graph import MAX_WINDOW, ChannelIds, Shape, Window
from fyolo.model.math_ops import Array
from fyolo.model.onnx.attention import AttentionWeights, add_attention, swap_last_axes
from fyolo.model.onnx.evaluator import ELEMENTWISE_OPS, MOVEMENT_OPS, get_pads
from fyolo.model.onnx.network_builder import NetworkBuilder
from fyolo.model.onnx.patterns import get_only_consumer, match_activation, match_affine
from fyolo.model.onnx.protobuf import OnnxNode, UnsupportedModelError
from fyolo.model.onnx.source_graph import SourceGraph
from fyolo.model.onnx.views import FeatureMap, View, match_subsampling
from fyolo.model.ops import Activate, Add, BilinearUpsample, DepthToSpace, GlobalAveragePool, MaxPool, Mul, Upsample

Value = FeatureMap | View | AttentionWeights

_YOLOV5_STEM = Window(6, 2, 2, 2)
_EXPANDED_SOFTMAX = ["ReduceMax", "Sub", "Exp", "ReduceSum", "Div"]


class BodyConverter:
    """Converts the nodes that compute the tensors `outputs`. Each converter stores its results in `_values`."""

    def __init__(self, graph: SourceGraph, outputs: Sequence[str]) -> None:
        self._graph, self._outputs = graph, outputs
        self._batch_size, channels, height, width = graph.dims[graph.image]
        self.builder = NetworkBuilder(Shape(height, width, channels))
        self._values: dict[str, Value] = {graph.image: FeatureMap(self.builder.get_channel_ids(0))}
        nodes = graph.find_ancestors(outputs)
        self._skipped_nodes = set(graph.nodes) - set(nodes)  # grows by those that are fused into an earlier node
        converters: dict[str, Callable[[OnnxNode], None]] = {
            **dict.fromkeys(MOVEMENT_OPS, self._convert_movement),
            **dict.fromkeys((*ELEMENTWISE_OPS, "BatchNormalization"), self._convert_elementwise),
            **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), self._convert_global_pool),
            **dict.fromkeys(("Softmax", "ReduceMax", "ReduceSum"), self._convert_softmax),
            **dict.fromkeys(("Resize", "Upsample"), self._convert_resize),
            "AveragePool": self._convert_average_pool,
            "Conv": self._convert_conv,
            "ConvTranspose": self._convert_conv_transpose,
            "MatMul": self._convert_matmul,
            "MaxPool": self._convert_max_pool,
            "Pad": self._convert_pad,
        }
        for node in nodes:
            if node.op not in converters:
                raise UnsupportedModelError(node, "this op is not supported")
            graph.require_dims(node.outputs[0])
        graph.check_cost(nodes)
        last_uses = {name: node for node in nodes for name in node.inputs if name not in outputs}
        for node in nodes:
            try:
                if node not in self._skipped_nodes:
                    converters[node.op](node)
            except UnsupportedModelError:
                raise
            except ModelError as error:
                raise UnsupportedModelError(node, str(error)) from None
            for name in node.inputs:
                if last_uses.get(name) is node:
                    self._values.pop(name, None)

    def get_channel_ids(self, name: str) -> ChannelIds:
        value = self._values.get(name)
        if not isinstance(value, FeatureMap) or any(value.padding):
            raise ModelError("its input is a constant, or is padded or rearranged in a way that is not supported")
        return value.channel_ids

    def _get_padded_input(self, node: OnnxNode) -> tuple[ChannelIds, tuple[int, int]]:
        value = self._values.get(node.inputs[0])
        if isinstance(value, FeatureMap):
            return value.channel_ids, value.padding
        return self.get_channel_ids(node.inputs[0]), (0, 0)

    def _get_view(self, name: str) -> View:
        if isinstance(value := self._values.get(name), View):
            return value
        channel_ids, dims = self.get_channel_ids(name), self._graph.dims[name]
        view = View.from_channels(channel_ids[:, None, None], np.arange(dims[2] * dims[3]).reshape(dims[2:]))
        return View(np.broadcast_to(view.element_ids, dims))

    def _get_constants(self, node: OnnxNode) -> list[Array]:
        """Return the inputs after the first, without omitted ones."""
        if self._graph.get_operands(node) != [node.inputs[0]]:
            raise ModelError("its inputs after the first must be constants")
        return [self._graph.constants[name] for name in node.inputs[1:] if name]

    def _get_window(self, node: OnnxNode, size: Sequence[int], padding: tuple[int, int] = (0, 0)) -> Window:
        dims = self._graph.dims
        strides, dilations = (node.attributes.get(name, (1, 1)) for name in ("strides", "dilations"))
        if len(size) != 2 or any(first != second for first, second in (size, strides, dilations)):
            raise ModelError(f"its window {list(size)}, strides {strides} and dilations {dilations} must be square")
        (begin, end), (other_begin, other_end) = get_pads(node, size, dims[node.inputs[0]], dims[node.outputs[0]])
        if begin != other_begin:
            raise ModelError(f"its padding at the top, {begin}, must equal that at the left, {other_begin}")
        end = max(end, other_end)
        if node.attributes.get("ceil_mode"):
            end = node.attributes.get("pads", [0])[-1] + strides[0] - 1  # rounds up at every input size
        return Window(size[0], strides[0], begin + padding[0], end + padding[1], dilations[0])

    def _fuse_activation(self, name: str) -> tuple[ActivationName, str]:
        """Return the activation that alone reads the tensor `name`, or "linear", and the name of its result."""
        match = None if name in self._outputs else match_activation(self._graph, name, self._skipped_nodes)
        if match is None or not set(self._graph.consumers[name]) <= set(match.nodes):
            return "linear", name
        self._skipped_nodes.update(match.nodes)
        return match.name, match.nodes[-1].outputs[0]

    def _add_conv(
        self, name: str, channel_ids: ChannelIds, weight: Array, bias: Array, window: Window, groups: int
    ) -> None:
        """Add the convolution that computes the tensor `name`, with the affine maps and the activation after it."""
        while (fused := self._fuse_activation(name)) == ("linear", name) and name not in self._outputs:
            node = get_only_consumer(self._graph, name)
            if node is None or (affine := match_affine(self._graph, node)) is None:
                break
            weight, bias = weight * affine.scale[:, None, None, None], bias * affine.scale + affine.offset
            name = node.outputs[0]
            self._skipped_nodes.add(node)
        activation, name = fused
        self._values[name] = FeatureMap(
            self.builder.add_conv(channel_ids, weight, bias, window=window, groups=groups, activation=activation)
        )

    def _convert_conv(self, node: OnnxNode) -> None:
        weight, *biases = self._get_constants(node)
        bias, groups = biases[0] if biases else np.zeros(len(weight)), node.attributes.get("group", 1)
        channel_ids, padding = self._get_padded_input(node)
        window = self._get_window(node, weight.shape[2:], padding)
        if weight.shape[1] * groups != len(channel_ids) or bias.shape != weight.shape[:1]:
            raise ModelError(f"its weight {weight.shape} and bias {bias.shape} do not fit its input")
        is_size_even = not any(size % 2 for size in self._graph.imgsz)
        if node.inputs[0] == self._graph.image and window == _YOLOV5_STEM and groups == 1 and is_size_even:
            # The same products, but with channels that fill a vector: twice as fast.
            channel_ids, window = self.builder.add_space_to_depth(channel_ids, 2).ravel(), Window(3, 1, 1, 1)
            weight = (
                weight.reshape(len(weight), -1, 3, 2, 3, 2).transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), -1, 3, 3)
            )
        self._add_conv(node.outputs[0], channel_ids, weight, bias, window, groups)

    def _convert_conv_transpose(self, node: OnnxNode) -> None:
        weight, *biases = self._get_constants(node)
        input_dims, output_dims = self._graph.dims[node.inputs[0]], self._graph.dims[node.outputs[0]]
        factor = weight.shape[-1]
        if (
            weight.shape != (input_dims[1], output_dims[1], factor, factor)
            or node.attributes.get("strides") != [factor, factor]
            or output_dims[2:] != (input_dims[2] * factor, input_dims[3] * factor)
        ):
            raise ModelError("only an ungrouped transposed convolution whose stride equals its size is supported")
        filters = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)
        bias = np.tile(biases[0] if biases else np.zeros(output_dims[1]), factor**2)
        (activation, name), builder = self._fuse_activation(node.outputs[0]), self.builder
        channel_ids = builder.add_conv(self.get_channel_ids(node.inputs[0]), filters, bias, activation=activation)
        index = builder.add_node(DepthToSpace((builder.select_channels(channel_ids),), factor))
        self._values[name] = FeatureMap(builder.get_channel_ids(index))

    def _convert_pad(self, node: OnnxNode) -> None:
        pads, *others = self._get_constants(node) or [node.attributes["pads"], node.attributes.get("value", 0)]
        begin, end = int(pads[len(pads) // 2 - 1]), int(pads[-1])
        is_zero_padding = node.attributes.get("mode", "constant") == "constant" and not any(map(np.any, others))
        if not is_zero_padding or list(pads) != [0, 0, begin, begin, 0, 0, end, end] or min(begin, end) < 0:
            raise ModelError("only zero padding that is equal on both spatial axes is supported")
        self._values[node.outputs[0]] = FeatureMap(self.get_channel_ids(node.inputs[0]), (begin, end))

    def _convert_max_pool(self, node: OnnxNode) -> None:
        pool = MaxPool((0,), self._get_window(node, node.attributes["kernel_shape"]))
        channel_ids = self.builder.add_channelwise_node(pool, self.get_channel_ids(node.inputs[0]))
        self._values[node.outputs[0]] = FeatureMap(channel_ids)

    def _convert_average_pool(self, node: OnnxNode) -> None:
        size, (channel_ids, padding) = node.attributes["kernel_shape"], self._get_padded_input(node)
        if tuple(size) == self._graph.dims[node.inputs[0]][2:] and not any(node.attributes.get("pads", ())):
            return self._convert_global_pool(node)
        window = self._get_window(node, size, padding)
        if node.attributes.get("ceil_mode") or (
            (window.pad_begin, window.pad_end) != padding and not node.attributes.get("count_include_pad")
        ):
            raise ModelError("an average that excludes its padding is not supported")
        weight = np.full((len(channel_ids), 1, *size), 1 / math.prod(size))
        return self._add_conv(node.outputs[0], channel_ids, weight, np.zeros(len(weight)), window, len(weight))

    def _convert_global_pool(self, node: OnnxNode) -> None:
        channel_ids = self.get_channel_ids(node.inputs[0])
        if self._graph.dims[node.outputs[0]] != (self._batch_size, len(channel_ids), 1, 1):
            raise ModelError("only the mean over both spatial axes, with keepdims=1, is supported")
        self._values[node.outputs[0]] = FeatureMap(
            self.builder.add_channelwise_node(GlobalAveragePool((0,)), channel_ids)
        )

    def _convert_resize(self, node: OnnxNode) -> None:
        channel_ids, output_dims = self.get_channel_ids(node.inputs[0]), self._graph.dims[node.outputs[0]]
        height, width, channels = self.builder.get_shape(channel_ids)
        factor = output_dims[2] // height
        if output_dims != (self._batch_size, channels, height * factor, width * factor):
            raise ModelError(f"resizing {height}x{width} to {output_dims[2:]} is not upsampling by an integer factor")
        probe = np.random.default_rng(0).random((height, width, 1), np.float32)
        self._get_constants(node)
        expected = self._graph.run_node(node, {node.inputs[0]: probe[None, None, :, :, 0]})[node.outputs[0]]
        for upsample in (Upsample((0,), factor), BilinearUpsample((0,), factor)):
            if np.allclose(upsample.run_reference([probe], Shape(*output_dims[2:], 1))[..., 0], expected, atol=1e-5):
                self._values[node.outputs[0]] = FeatureMap(self.builder.add_channelwise_node(upsample, channel_ids))
                return
        raise ModelError("only nearest upsampling, and bilinear upsampling with half-pixel centers, are supported")

    def _convert_elementwise(self, node: OnnxNode) -> None:
        graph, builder, name = self._graph, self.builder, node.outputs[0]
        operands = graph.get_operands(node)
        value = self._values.get(operands[0])
        if isinstance(value, View | AttentionWeights):
            self._values[name] = replace(value, scale=value.scale * self._get_scale_factor(node, value))
        elif (match := match_activation(graph, operands[0], self._skipped_nodes)) and node in match.nodes:
            self._skipped_nodes.update(match.nodes)
            channel_ids = builder.add_channelwise_node(Activate((0,), match.name), self.get_channel_ids(operands[0]))
            self._values[match.nodes[-1].outputs[0]] = FeatureMap(channel_ids)
        elif affine := match_affine(graph, node):
            weight = affine.scale.reshape(-1, 1, 1, 1)
            self._add_conv(name, self.get_channel_ids(operands[0]), weight, affine.offset, Window(), len(weight))
        elif node.op == "Add" and len(operands) == 2:
            operand_ids, (activation, name) = list(map(self.get_channel_ids, operands)), self._fuse_activation(name)
            self._values[name] = FeatureMap(builder.add_channelwise_node(Add((0, 0), activation), *operand_ids))
        elif node.op == "Mul" and len(operands) == 2:
            self._values[name] = FeatureMap(
                builder.add_channelwise_node(Mul((0, 0)), *map(self.get_channel_ids, operands))
            )
        else:
            attributes = "".join(
                f" with {key}={value:g}" for key, value in node.attributes.items() if isinstance(value, float)
            )
            raise ModelError(f"this op{attributes} is not part of a supported activation")

    def _get_scale_factor(self, node: OnnxNode, value: View | AttentionWeights) -> float:
        constants = [self._graph.constants[name] for name in node.inputs if name in self._graph.constants]
        is_scaling = node.op == "Mul" or (node.op == "Div" and node.inputs[1] in self._graph.constants)
        if not is_scaling or [c.size for c in constants] != [1] or getattr(value, "is_normalized", False):
            raise ModelError("outside of a feature map's layout, only scaling an attention's operands is supported")
        return float(constants[0].ravel()[0] ** (1 if node.op == "Mul" else -1))

    def _convert_movement(self, node: OnnxNode) -> None:
        graph, operands = self._graph, self._graph.get_operands(node)
        if node.op != "Concat":
            self._get_constants(node)
        elif len(operands) != len(node.inputs):
            raise ModelError("concatenating a constant is not supported")
        value, rank = self._values.get(operands[0]), len(graph.dims[operands[0]])
        if isinstance(value, AttentionWeights):
            if node.op != "Transpose" or node.attributes.get("perm") != [*range(rank - 2), rank - 1, rank - 2]:
                raise ModelError("attention weights can only have their last two axes swapped")
            self._values[node.outputs[0]] = replace(value, is_transposed=not value.is_transposed)
        elif self._is_channel_selection(node):
            pixels = {name: self.get_channel_ids(name).reshape(1, -1, 1, 1) for name in operands}
            self._values |= {name: FeatureMap(ids.ravel()) for name, ids in graph.run_node(node, pixels).items()}
        else:
            views = {name: self._get_view(name) for name in operands}
            if len(scales := {view.scale for view in views.values()}) > 1:
                raise ModelError("concatenating tensors with different scales is not supported")
            for name, ids in graph.run_node(node, {name: view.element_ids for name, view in views.items()}).items():
                self._store_view(name, View(ids, *scales))

    def _is_channel_selection(self, node: OnnxNode) -> bool:
        """Whether `node` acts alike on every pixel of its feature maps, so that running it on one pixel suffices."""
        graph, operands = self._graph, self._graph.get_operands(node)
        axes = graph.constants.get(node.inputs[3]) if len(node.inputs) > 3 and node.op == "Slice" else None
        is_channel_axis = np.ravel(node.attributes.get("axis", axes)).tolist() in ([1], [-3])
        return (
            node.op in ("Concat", "Split", "Slice")
            and is_channel_axis
            and all(isinstance(self._values.get(name), FeatureMap) for name in operands)
            and all(graph.dims[name][1] for name in node.outputs)
        )

    def _store_view(self, name: str, view: View) -> None:
        subsampling = match_subsampling(view, self.builder.shapes)
        if subsampling is None or subsampling.factor > MAX_WINDOW:
            self._values[name] = view
        elif subsampling.factor == 1:
            self._values[name] = FeatureMap(subsampling.channel_ids)
        else:
            sources, positions = np.unique(subsampling.channel_ids, return_inverse=True)
            blocks = self.builder.add_space_to_depth(sources, subsampling.factor)
            self._values[name] = FeatureMap(blocks[subsampling.rows, subsampling.columns, positions])

    def _convert_matmul(self, node: OnnxNode) -> None:
        (left, right), name = map(self._values.get, node.inputs), node.outputs[0]
        if isinstance(left, AttentionWeights) and left.is_normalized and not left.is_transposed:
            self._store_view(name, add_attention(self.builder, left, self._get_view(node.inputs[1]), self._batch_size))
        elif isinstance(right, AttentionWeights) and right.is_normalized and right.is_transposed:
            values = swap_last_axes(self._get_view(node.inputs[0]))
            self._store_view(name, swap_last_axes(add_attention(self.builder, right, values, self._batch_size)))
        elif isinstance(left, View) and isinstance(right, View):
            self._values[name] = AttentionWeights(left, swap_last_axes(right), left.scale * right.scale)
        else:
            raise ModelError("a matrix product is supported only in a self-attention over pixels")

    def _convert_softmax(self, node: OnnxNode) -> None:
        """Convert a Softmax, or the nodes of `_EXPANDED_SOFTMAX`."""
        graph, nodes, logits = self._graph, [node], self._values.get(node.inputs[0])
        while node.op == "ReduceMax" and len(nodes) < len(_EXPANDED_SOFTMAX) and graph.consumers[nodes[-1].outputs[0]]:
            nodes.append(graph.consumers[nodes[-1].outputs[0]][0])
        dims = graph.dims[node.inputs[0]]
        if node.op == "Softmax":
            is_last_axis = node.attributes.get("axis", -1 if graph.opset >= 13 else 1) in (-1, len(dims) - 1)
        else:
            is_last_axis = [n.op for n in nodes] == _EXPANDED_SOFTMAX and graph.dims[node.outputs[0]] == (*dims[:-1], 1)
        if not isinstance(logits, AttentionWeights) or logits.is_normalized or logits.is_transposed or not is_last_axis:
            raise ModelError("this op is supported only in the softmax over the keys of a self-attention")
        self._skipped_nodes.update(nodes)
        self._values[nodes[-1].outputs[0]] = replace(logits, is_normalized=True)

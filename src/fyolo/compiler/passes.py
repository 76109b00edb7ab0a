"""The passes that rewrite a model's layers, and the order in which they run."""

from dataclasses import replace

import numpy as np

from fyolo.compiler.layers import Layer, Precision, Tensor
from fyolo.compiler.lowering import LayerGraph, make_identity_layer
from fyolo.compiler.upsample_commuting import commute_upsamples
from fyolo.model.fusion import can_pool_before_activation, find_fusable_conv, is_only_output
from fyolo.model.graph import Window
from fyolo.model.int8 import can_stack_windows, flatten_by_columns
from fyolo.model.model import Model
from fyolo.model.ops import Add, Concat, Conv, MaxPool, Requantize, Slice, WindowOp
from fyolo.model.segments import Segment, SegmentCopy


def lower_model(model: Model, precision: Precision) -> tuple[list[Layer], list[Tensor]]:
    """Lower and fuse `model`. Return its layers in the order in which they run, and the tensor of each output."""
    graph = LayerGraph(model, precision)
    expand_dilation(graph)
    stack_image(graph)
    fuse_adds(graph)
    fuse_pools(graph)
    cascade_pools(graph)
    fuse_slices(graph)
    commute_upsamples(graph)
    outputs = [expose_output(graph, index) for index in model.graph.output_indices]
    layers = order_depth_first(remove_float_requantization(list(graph.layers.values())), outputs)
    return assign_padding(layers), outputs


def expand_dilation(graph: LayerGraph) -> None:
    """Rewrite each dilated convolution as a dense one, whose filter has zeros between the taps."""
    for layer in graph.layers.values():
        if isinstance(conv := layer.node, Conv) and layer.conv_weights and conv.window.dilation > 1:
            window, weight = conv.window, layer.conv_weights.weight
            layer.conv_weights.weight = np.zeros((*weight.shape[:2], window.extent, window.extent), weight.dtype)
            layer.conv_weights.weight[..., :: window.dilation, :: window.dilation] = weight
            layer.node = replace(conv, window=replace(window, size=window.extent, dilation=1))


def stack_image(graph: LayerGraph) -> None:
    """In INT8, rewrite a first 3x3 convolution as a 1x1 over stacked windows, which fills every dot product."""
    if not graph.int8 or not graph.nodes.has_single_consumer(0):
        return
    first, image = graph.layers[graph.nodes.consumers[0][0]], graph.tensors[0]
    conv, conv_weights = first.node, first.conv_weights
    if conv_weights and isinstance(conv, Conv) and can_stack_windows(graph.model, conv):
        conv_weights.weight = flatten_by_columns(conv_weights.weight)
        shape = first.output.shape._replace(channels=conv_weights.weight.shape[1])
        stacked = Tensor(shape, image.quant_params, stacked_window=conv.window)
        first.node, first.sources[0] = replace(conv, window=Window()), stacked
        if graph.model.preprocessing.has_normalization:
            graph.add_layer(Layer("0 input", graph.nodes[0], [image], stacked))
        else:
            graph.layers[0].output = stacked


def fuse_adds(graph: LayerGraph) -> None:
    """Fuse each Add into the convolution that feeds it or, if there is none, into an identity convolution."""
    for index, layer in list(graph.layers.items()):
        if isinstance(add := layer.node, Add):
            conv_index = find_fusable_conv(graph.nodes, add)
            fused_layer = (
                make_identity_layer("", layer.sources[0], layer.output)
                if conv_index is None
                else graph.layers.pop(conv_index)
            )
            residual = layer.sources[0 if conv_index == add.inputs[1] else 1]
            label = f"{fused_layer.label} + add" if fused_layer.label else layer.label
            graph.layers[index] = replace(
                fused_layer,
                label=label,
                sources=[*fused_layer.sources, residual],
                output=layer.output,
                residual_activation=add.activation,
            )


def fuse_pools(graph: LayerGraph) -> None:
    """Fuse 2x2 max pools into ungrouped convolutions. Pooling the accumulators cuts the epilogue to a quarter."""
    for index, layer in list(graph.layers.items()):
        pool = layer.node
        if isinstance(pool, MaxPool) and isinstance(source := graph.nodes[pool.inputs[0]], Conv):
            conv, shape = graph.layers[pool.inputs[0]], layer.sources[0].shape
            is_2x2_pool = replace(pool.window, pad_end=0) == Window(2, 2) and shape.height % 2 == shape.width % 2 == 0
            if is_2x2_pool and source.groups == 1 and can_pool_before_activation(graph.nodes, pool):
                del graph.layers[pool.inputs[0]]
                graph.layers[index] = replace(conv, label=f"{conv.label} + pool", output=layer.output, pooled=True)


def cascade_pools(graph: LayerGraph) -> None:
    """Compute each max pool of a pyramid (SPP) from the previous one: a 9x9 pool is a 5x5 pool of a 5x5 pool."""
    previous_pools: dict[Tensor, tuple[int, Tensor]] = {}  # the radius and the output, by source
    for layer in graph.layers.values():
        if isinstance(pool := layer.node, MaxPool) and pool.window == _get_centered_window(pool.window.size // 2):
            radius, (source,) = pool.window.size // 2, layer.sources
            previous_radius, previous_output = previous_pools.get(source, (0, source))
            if previous_radius < radius:
                layer.node = replace(pool, window=_get_centered_window(radius - previous_radius))
                layer.sources = [previous_output]
                previous_pools[source] = radius, layer.output


def _get_centered_window(radius: int) -> Window:
    return Window(2 * radius + 1, 1, radius, radius)


def fuse_slices(graph: LayerGraph) -> None:
    """Make each concat read the sources of its slices, so that their channels are copied once."""
    for index, layer in graph.layers.items():
        if isinstance(concat := layer.node, Concat) and index not in graph.nodes.output_indices:
            parts = [_get_copied_range(graph, operand) for operand in concat.inputs]
            if (inputs := tuple(source for source, _, _ in parts)) != concat.inputs:
                inputs = tuple(dict.fromkeys(inputs))
                segments = tuple(Segment(inputs.index(source), start, stop) for source, start, stop in parts)
                layer.node, layer.sources = SegmentCopy(inputs, segments), [graph.tensors[n] for n in inputs]


def _get_copied_range(graph: LayerGraph, index: int) -> tuple[int, int, int]:
    """Return the node whose channels node `index` consists of, with their start and stop."""
    if isinstance(node := graph.nodes[index], Slice):
        return node.inputs[0], node.start, node.stop
    return index, 0, graph.model.shapes[index].channels


def expose_output(graph: LayerGraph, index: int) -> Tensor:
    """Make node `index` write floats to the caller's array, and return that tensor."""
    head = Tensor(graph.model.shapes[index], None, "heads")
    can_write_head = isinstance(graph.nodes[index], Conv | Concat) and graph.tensors[index].quant_params is None
    if can_write_head and is_only_output(graph.nodes, index):
        graph.layers[index].output = head
    else:
        graph.add_layer(make_identity_layer(f"{index} head", graph.tensors[index], head))
    return head


def remove_float_requantization(layers: list[Layer]) -> list[Layer]:
    """Remove each `Requantize` from float32 to float32, which in fp32 precision is all of them."""
    aliases: dict[Tensor, Tensor] = {}
    for layer in layers:
        layer.sources = [aliases.get(source, source) for source in layer.sources]
        if isinstance(layer.node, Requantize) and layer.sources[0].quant_params is layer.output.quant_params is None:
            aliases[layer.output] = layer.sources[0]
    return [layer for layer in layers if layer.output not in aliases]


def order_depth_first(layers: list[Layer], outputs: list[Tensor]) -> list[Layer]:
    """Return the `layers` that `outputs` depend on, one branch after another, so that each can be a fusion group."""
    producers = {layer.output: layer for layer in layers}
    ranks = {layer.output: rank for rank, layer in enumerate(layers)}
    ordered: dict[Tensor, Layer] = {}
    stack = outputs[::-1]
    while stack:
        layer = producers[stack[-1]]
        if pending := [source for source in layer.sources if source in producers and source not in ordered]:
            stack.append(min(pending, key=ranks.__getitem__))
        else:
            ordered[stack.pop()] = layer
    return list(ordered.values())


def assign_padding(layers: list[Layer]) -> list[Layer]:
    """Give each window op's input the padding value that it needs. If two ops disagree, one of them reads a copy."""

    def get_padding(layer: Layer) -> str | None:
        return layer.node.padding if isinstance(layer.node, WindowOp) and layer.node.window.size > 1 else None

    zero_padded = {layer.sources[0] for layer in layers if get_padding(layer) == "zero"}
    result = []
    for layer in layers:
        if get_padding(layer) == "lowest":
            if (source := layer.sources[0]) in zero_padded:
                layer.sources = [replace(source)]
                result.append(make_identity_layer(f"{layer.label} (copy)", source, layer.sources[0]))
            layer.sources[0].padding = "lowest"
        result.append(layer)
    return result

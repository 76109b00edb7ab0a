"""Converts a cfg's sections to a model, with Darknet's defaults."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fyolo.errors import ModelError
from fyolo.model.activations import ActivationName
from fyolo.model.builder import GraphBuilder
from fyolo.model.darknet.cfg import Section
from fyolo.model.darknet.ignored_keys import check_unread_keys
from fyolo.model.graph import MAX_NODES, MAX_SIDE, NodeError
from fyolo.model.heads import (
    Anchors,
    AnyBoxCoder,
    AnyScoreCoder,
    Decoder,
    Head,
    SigmoidScoreCoder,
    SoftmaxScoreCoder,
    YoloBoxCoder,
    Yolov5BoxCoder,
)
from fyolo.model.model import Model
from fyolo.model.ops import Activate, Conv, Reorg, SpaceToDepth
from fyolo.model.preprocessing import Preprocessing, Resize

_ACTIVATIONS: dict[str, ActivationName] = {
    "linear": "linear",
    "relu": "relu",
    "relu6": "relu6",
    "leaky": "leaky",
    "logistic": "logistic",
    "mish": "mish",
    "swish": "silu",
}


class _Network:
    """A graph under construction. Darknet indexes layers, which have no node (dropout), one, or several (route)."""

    def __init__(self, grey: bool) -> None:
        self.builder = GraphBuilder(grey)
        self.outputs: list[int | None] = []  # the tensor of each layer; a head has none
        self.heads: list[Head] = []
        self.class_count = 0

    def get_layer_output(self, section: Section, layer: int = -1, key: str = "") -> int:
        """Return the node of `layer`, which is an absolute index or, if negative, relative to the current layer."""
        if not self.outputs and not key:
            return 0
        if not -len(self.outputs) <= layer < len(self.outputs):
            raise section.make_error(
                f"reads layer {layer}, but {len(self.outputs)} layers precede it. Correct {key}.", key
            )
        tensor = self.outputs[layer]
        if tensor is None:
            raise section.make_error("reads the output of a detection layer. Use a [route] to an earlier layer.", key)
        return tensor


def build_model(sections: Sequence[Section]) -> Model:
    net, *layers = sections
    imgsz = _read_input_size(net, "height"), _read_input_size(net, "width")
    channels = net.get_integer("channels", 3)
    if channels not in (1, 3):
        raise net.make_error(f"has {channels} channels. Images have 3, or 1 if grey.", "channels")
    resize: Resize = "letterbox" if net.get_integer("letter_box", 0) else "stretch"
    check_unread_keys(net)

    network = _Network(grey=channels == 1)
    origins = [net]  # the section that made each node
    for section in layers:
        if section.name not in _LAYERS:
            raise section.make_error(f"is not a supported layer. Use a model made of: {', '.join(_LAYERS)}.")
        network.outputs.append(_LAYERS[section.name](network, section))
        check_unread_keys(section)
        origins += [section] * (len(network.builder.nodes) - len(origins))
        if len(origins) > MAX_NODES:
            raise section.make_error(f"exceeds the limit of {MAX_NODES:,} layers. Use a smaller model.")

    if not network.heads:
        raise ModelError(f"{net.path}: has no [yolo] or [region] layer. Use the cfg of a detector.")
    try:
        return Model(
            network.builder.graph, imgsz, Decoder(tuple(network.heads), network.class_count), Preprocessing(resize)
        )
    except NodeError as error:
        raise origins[error.index].make_error(f"is invalid: {error.reason}.") from None
    except ModelError as error:
        raise ModelError(f"{net.path}: {error}.") from None


def _read_input_size(net: Section, key: str) -> int:
    size = net.get_integer(key)
    if not 1 <= size <= MAX_SIDE:
        raise net.make_error(f"{key} is {size}. Expected a size from 1 to {MAX_SIDE}.", key)
    return size


def _read_activation(section: Section, default: ActivationName) -> ActivationName:
    name = section.get_text("activation", default)
    if name not in _ACTIVATIONS:
        reason = f"has the activation {name[:60]!r}. Use a model trained with one of: {', '.join(_ACTIVATIONS)}."
        raise section.make_error(reason, "activation")
    return _ACTIVATIONS[name]


def _add_convolutional(network: _Network, section: Section) -> int:
    size, padding = section.get_integer("size", 1), section.get_integer("padding", 0)
    padding = size // 2 if section.get_integer("pad", 0) else padding
    dilation = section.get_integer("dilation", 1)
    if size == 1:
        dilation = 1
    elif dilation != 1 and 2 * padding != size - 1:  # Darknet would size its output as if there were no dilation
        raise section.make_error("supports dilation only with an odd size and pad=1. Set pad=1.", "dilation")
    return network.builder.conv(
        network.get_layer_output(section),
        section.get_integer("filters", 1),
        size,
        section.get_integer("stride", 1),
        groups=section.get_integer("groups", 1),
        batch_norm=bool(section.get_integer("batch_normalize", 0)),
        activation=_read_activation(section, "logistic"),
        pad=padding * dilation,
        dilation=dilation,
    )


def _add_maxpool(network: _Network, section: Section) -> int:
    stride = section.get_integer("stride", 1)
    size = section.get_integer("size", stride)
    return network.builder.maxpool(
        network.get_layer_output(section), size, stride, section.get_integer("padding", size - 1)
    )


def _add_route(network: _Network, section: Section) -> int:
    groups, group = section.get_integer("groups", 1), section.get_integer("group_id", 0)
    if not 0 <= group < groups:
        raise section.make_error(f"takes group {group} of {groups}. Count group_id from 0.", "group_id")
    parts = []
    for layer in section.get_numbers("layers", int):
        tensor = network.get_layer_output(section, layer, "layers")
        width, remainder = divmod(network.builder.channels[tensor], groups)
        if remainder:
            raise section.make_error(
                f"cannot split the channels of layer {layer} in {groups}. Correct groups.", "groups"
            )
        parts.append(tensor if groups == 1 else network.builder.slice(tensor, group * width, (group + 1) * width))
    return parts[0] if len(parts) == 1 else network.builder.concat(*parts)


def _add_shortcut(network: _Network, section: Section) -> int:
    """The result has the channels of the previous layer, of which only those that the other also has are added."""
    other = network.get_layer_output(section, section.get_integer("from"), "from")
    builder, x, activation = network.builder, network.get_layer_output(section), _read_activation(section, "linear")
    channels, other_channels = builder.channels[x], builder.channels[other]
    if other_channels >= channels:
        return builder.add(x, builder.slice(other, 0, channels) if other_channels > channels else other, activation)
    total = builder.add(builder.slice(x, 0, other_channels), other, activation)
    remainder = builder.slice(x, other_channels, channels)
    if activation != "linear":
        remainder = builder.append_node(Activate((remainder,), activation))
    return builder.concat(total, remainder)


def _add_reorg(network: _Network, section: Section) -> int:
    x, stride = network.get_layer_output(section), section.get_integer("stride", 1)
    node = Reorg((x,), stride) if section.name == "reorg" else SpaceToDepth((x,), stride)
    return network.builder.append_node(node, network.builder.channels[x] * stride**2)


def _add_upsample(network: _Network, section: Section) -> int:
    return network.builder.upsample(network.get_layer_output(section), section.get_integer("stride", 2))


def _skip_dropout(network: _Network, section: Section) -> int:
    return network.get_layer_output(section)


def _add_region(network: _Network, section: Section) -> None:
    # Without it, Darknet's forks compute different class scores.
    if not section.get_integer("softmax", 0):
        raise section.make_error("supports only softmax=1. Use a model trained that way.", "softmax")
    _add_head(network, section, YoloBoxCoder(_read_anchors(section), "cell"), SoftmaxScoreCoder("objectness"))


def _add_yolo(network: _Network, section: Section) -> None:
    anchors = _read_anchors(section)
    mask = section.get_numbers("mask", int, ",".join(map(str, range(len(anchors)))))
    if not all(0 <= index < len(anchors) for index in mask):
        raise section.make_error(f"has {len(anchors)} anchors. Keep the mask from 0 to {len(anchors) - 1}.", "mask")
    scale = section.get_number("scale_x_y", float, 1.0)
    if scale <= 0:
        raise section.make_error(f"scale_x_y is {scale}. Expected a positive number.", "scale_x_y")
    anchors = tuple(anchors[index] for index in mask)
    if section.get_integer("new_coords", 0):
        _add_head(network, section, Yolov5BoxCoder(anchors, scale), SigmoidScoreCoder())
        _remove_logistic(network, section)
    else:
        _add_head(network, section, YoloBoxCoder(anchors, "pixel", scale), SigmoidScoreCoder())


def _remove_logistic(network: _Network, section: Section) -> None:
    """With `new_coords`, Darknet's last convolution applies the sigmoid. Here the head does, only to the candidates."""
    nodes, index = network.builder.nodes, network.get_layer_output(section)
    if index != len(nodes) - 1 or not isinstance(conv := nodes[index], Conv) or conv.activation != "logistic":
        reason = "has new_coords=1. Set activation=logistic in the convolution directly before it."
        raise section.make_error(reason, "new_coords")
    nodes[index] = replace(conv, activation="linear")
    network.outputs = [None if output == index else output for output in network.outputs]


def _add_head(network: _Network, section: Section, box_coder: AnyBoxCoder, score_coder: AnyScoreCoder) -> None:
    node, class_count = network.get_layer_output(section), section.get_integer("classes", 20)
    if class_count < 1 or (network.heads and class_count != network.class_count):
        reason = f"has {class_count} classes. Set the same positive number in all detection layers."
        raise section.make_error(reason, "classes")
    head = Head(network.builder.add_output(node), box_coder, score_coder)
    channels, expected = network.builder.channels[node], head.count_channels(class_count)
    if channels != expected:
        raise section.make_error(
            f"has {len(head.anchors)} anchors and {class_count} classes, but its input has {channels} channels. "
            f"Set filters={expected} in the layer before it."
        )
    network.heads.append(head)
    network.class_count = class_count


def _read_anchors(section: Section) -> Anchors:
    sizes, count = section.get_numbers("anchors", float), section.get_integer("num", 1)
    if len(sizes) != 2 * count or min(sizes) <= 0:
        raise section.make_error(
            f"has num={count} and {len(sizes)} numbers in anchors. "
            "Expected a positive width and height for each anchor, with a point for decimals.",
            "anchors",
        )
    return tuple(zip(sizes[::2], sizes[1::2], strict=True))


_LAYERS: dict[str, Callable[[_Network, Section], int | None]] = {
    "convolutional": _add_convolutional,
    "maxpool": _add_maxpool,
    "route": _add_route,
    "shortcut": _add_shortcut,
    "upsample": _add_upsample,
    "reorg": _add_reorg,
    "reorg3d": _add_reorg,
    "dropout": _skip_dropout,
    "region": _add_region,
    "yolo": _add_yolo,
}

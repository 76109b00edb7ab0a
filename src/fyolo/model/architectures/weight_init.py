"""Weight initialization: random, from a pretrained backbone, or for a new set of classes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fyolo.errors import ModelError
from fyolo.model.heads import Head
from fyolo.model.model import Floats, Model, Tensors
from fyolo.model.ops import BATCH_NORM_EPSILON, Add, Conv

HEAD_GAIN = 0.1  # so that the initial boxes are close to the anchors
# With more convolutions than this, batch norm and rectifiers make the initial gradients chaotic. A bias of 1 starts
# each rectifier in its linear region.
DEEP_CONV_COUNT = 30
BRANCH_GAIN = 0.5  # of a residual branch in a deep network, so that a stack of residual adds does not diverge
BACKGROUND_ODDS = 300  # nearly every candidate is background, so the initial bias predicts that

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
DEAD_FILTER_RATIO = 1e-3  # of the layer's largest filter norm; weight decay has removed any filter below it


def initialize_weights(model: Model, seed: int = 0) -> Model:
    """Return `model` with seeded random weights (He et al., 2015)."""
    rng = np.random.default_rng(seed)
    weights = {
        name: np.full(shape, name.endswith(("scale", "variance")), np.float32)
        for name, shape in model.weight_layout.items()
    }
    heads = dict(zip(model.graph.output_indices, model.heads, strict=True))
    is_deep = len(list(model.iter_convs())) > DEEP_CONV_COUNT
    branches = {node.inputs[0] for node in model.graph if isinstance(node, Add) and node.activation == "linear"}
    for index, conv in model.iter_convs():
        shape = model.weight_layout[f"{index}.weight"]
        gain = HEAD_GAIN if index in heads else 1.0 if conv.activation == "linear" else math.sqrt(2)
        weights[f"{index}.weight"] = rng.standard_normal(shape, np.float32) * (gain / math.sqrt(math.prod(shape[1:])))
        if is_deep and conv.batch_norm and conv.activation != "linear":
            weights[f"{index}.bias"] += 1
        if is_deep and conv.batch_norm and index in branches:
            weights[f"{index}.scale"] *= BRANCH_GAIN
        if index in heads:
            weights[f"{index}.bias"] = _get_head_bias(heads[index], model.class_count)
    return replace(model, weights=weights, calibration=None, has_random_weights=True)


def is_trained(model: Model) -> bool:
    return model.weights is not None and not model.has_random_weights


def _get_head_bias(head: Head, class_count: int) -> Floats:
    bias = np.zeros((len(head.anchors), head.class_offset + class_count), np.float32)
    extra_logit, class_logits = np.split(bias[:, head.box_coder.field_count :], [-class_count], axis=1)
    match head.score_coder.extra_logit:
        case "background":
            extra_logit[:] = math.log(BACKGROUND_ODDS * class_count)
        case "objectness":
            extra_logit[:] = -math.log(BACKGROUND_ODDS)
            class_logits[:] = -math.log(class_count) if head.score_coder.type == "sigmoid" else 0
        case None:
            class_logits[:] = -math.log(BACKGROUND_ODDS * class_count)
    return bias.ravel()


def replace_classes(model: Model, old_class_ids: Sequence[int | None], seed: int) -> Model:
    """Return `model` with one class for each of `old_class_ids`.

    A class keeps the weights of that old class, or gets random ones for None. All other weights are kept.
    """
    nodes, class_count = list(model.graph), len(old_class_ids)
    heads = dict(zip(model.graph.output_indices, model.heads, strict=True))
    for index, head in heads.items():
        if not isinstance(conv := nodes[index], Conv):
            raise ModelError(f"Node {index} is a head but not a convolution. Put a convolution before each head.")
        nodes[index] = replace(conv, channels=head.count_channels(class_count))
    graph, decoder = replace(model.graph, nodes=tuple(nodes)), replace(model.require_decoder(), class_count=class_count)
    weightless = replace(model, graph=graph, decoder=decoder, names=None, weights=None, calibration=None)
    untrained = initialize_weights(weightless, seed)
    if model.weights is None:
        return untrained

    weights, random_weights = dict(model.weights), untrained.require_weights()
    for index, head in heads.items():
        offset = head.class_offset
        old_rows = {row: row for row in range(offset)}
        old_rows |= {offset + new: offset + old for new, old in enumerate(old_class_ids) if old is not None}
        for name in (name for name in random_weights if name.startswith(f"{index}.")):
            old = model.weights[name].reshape(len(head.anchors), offset + model.class_count, -1)
            new = random_weights[name].reshape(len(head.anchors), offset + class_count, -1)
            new[:, list(old_rows)] = old[:, list(old_rows.values())]
            weights[name] = new.reshape(random_weights[name].shape)
    return replace(weightless, weights=weights)


def load_pretrained_weights(model: Model, tensors: Tensors, names: Iterable[tuple[str, str]]) -> Model:
    """Return `model` with its first layers loaded from `tensors`, by the torch `names` of each conv and batch norm.

    The source expects ImageNet normalization. A narrower layer takes the first channels, and so needs fine-tuning.
    """
    weights = dict(model.require_weights())
    for (index, _), (conv, norm) in zip(model.iter_convs(), names, strict=False):
        tensor_names = (
            f"{conv}.weight",
            *(f"{norm}.{name}" for name in ("weight", "bias", "running_mean", "running_var")),
        )
        if missing := [name for name in tensor_names if name not in tensors]:
            raise ModelError(f"it has no tensor {missing[0]}")
        weight, scale, bias, mean, variance = (tensors[name].astype(np.float32) for name in tensor_names)
        if index == 1:
            weight = weight / IMAGENET_STD[:, None, None]
            mean = mean + weight.sum((2, 3)) @ IMAGENET_MEAN
            weight = weight if model.shapes[0].channels == 3 else weight.sum(1, keepdims=True)
        channels, depth, *window = model.weight_layout[f"{index}.weight"]
        if weight.shape[2:] != tuple(window) or len(weight) < channels or weight.shape[1] < depth:
            raise ModelError(
                f"its {tensor_names[0]} is {weight.shape}, and the model needs {(channels, depth, *window)}"
            )
        # Batch norm cancels a filter's norm, but the norm sets its effective learning rate. Match a random filter's.
        norms = np.sqrt(np.square(weight).sum((1, 2, 3)) / 2)
        gain = 1 / np.maximum(norms, DEAD_FILTER_RATIO * norms.max())
        scaled_variance = (variance + BATCH_NORM_EPSILON) * gain**2
        layer = {
            "weight": (weight * gain[:, None, None, None])[:, :depth],
            "scale": scale * np.sqrt(1 + BATCH_NORM_EPSILON / scaled_variance),
            "bias": bias,
            "mean": mean * gain,
            "variance": scaled_variance,
        }
        weights |= {f"{index}.{name}": tensor[:channels].copy() for name, tensor in layer.items()}
    return model.with_weights(weights)

"""The fp32 reference implementation, in NumPy. Every engine is tested against it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fyolo.model.activations import ACTIVATIONS
from fyolo.model.math_ops import Array, NumpyMath
from fyolo.model.model import Floats, Model, Pixels
from fyolo.model.ops import Conv


def forward(model: Model, pixels: Pixels) -> list[Floats]:
    """Return the graph's outputs, each (h, w, c), for (H, W, channels) RGB `pixels` at the input size."""
    tensors = trace_tensors(model, pixels)
    return [tensors[index] for index in model.graph.output_indices]


def trace_tensors(model: Model, pixels: Pixels) -> list[Floats]:
    """Return the tensor of every node."""
    image = pixels / np.float32(255)
    if model.preprocessing.has_normalization:
        image = model.get_conv(0).run_reference([image, *model.fold_batch_norm(0)], model.shapes[0])
    tensors: list[Array] = [image]
    for index in range(1, len(model.graph)):
        tensors.append(run_node(model, index, [tensors[operand] for operand in model.graph[index].operands]))
    return tensors


def run_node(model: Model, index: int, operands: Sequence[Array]) -> Array:
    node = model.graph[index]
    weights = model.fold_batch_norm(index) if isinstance(node, Conv) else ()
    result = node.run_reference([*operands, *weights], model.shapes[index])
    return np.asarray(ACTIVATIONS[node.activation].apply_to(result, NumpyMath))


class _ClassLogits(NamedTuple):
    values: Array  # (classes, ...)

    def reduce_max(self) -> Any:
        return self.values.max(0)

    def reduce_sum(self, function: Callable[[Any], Any]) -> Any:
        return function(self.values).sum(0)


def decode_heads(model: Model, outputs: Sequence[Floats]) -> tuple[Array, Array]:
    """Return every candidate's xyxy box, as fractions of the input, and its score for each class."""
    boxes, scores = [], []
    for head, output in zip(model.heads, outputs, strict=True):
        grid = model.get_grid(head)
        fields = np.moveaxis(output.reshape(*grid, len(head.anchors), -1).astype(np.float64), 3, 0)
        y, x, _ = np.indices(fields.shape[1:])
        prior_wh = list(np.transpose(model.get_priors(head)))
        xyxy = head.box_coder.decode_xyxy(list(fields), (x, y), grid, prior_wh, NumpyMath)
        boxes.append(np.stack(xyxy, -1).reshape(-1, 4))
        logits, extra_logit = fields[head.class_offset :], fields[head.box_coder.field_count]
        compute_scores = head.score_coder.build_score_function(_ClassLogits(logits), extra_logit, NumpyMath)
        scores.append(compute_scores(logits).reshape(model.class_count, -1).T)
    return np.concatenate(boxes), np.concatenate(scores)

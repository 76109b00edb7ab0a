"""Anchors that suit the user's boxes, by k-means under IoU (Redmon and Farhadi, 2017)."""

import math

import numpy as np

from fyolo.model.architectures.blocks import replace_priors
from fyolo.model.model import Floats, Model

KMEANS_ITERATIONS = 50
MAX_BOXES = 20_000


def fit_anchors(model: Model, sizes: Floats) -> Model:
    """The model with anchors for these widths and heights (fractions of the input), the smallest on the finest head."""
    centers = cluster_sizes(sizes, sum(len(head.anchors) for head in model.heads)).tolist()
    heads = {}
    for head in sorted(model.heads, key=lambda head: -math.prod(model.get_grid(head))):
        priors, centers = centers[: len(head.anchors)], centers[len(head.anchors) :]
        heads[head] = replace_priors(head, priors, model.get_grid(head), model.imgsz)
    return model.with_heads(tuple(heads[head] for head in model.heads))


def compute_anchor_fit(model: Model, sizes: Floats) -> float:
    """The mean IoU of a box with its best anchor."""
    priors = [prior for head in model.heads for prior in model.get_priors(head)]
    return float(_shape_iou(sizes, np.array(priors, np.float32)).max(1).mean())


def cluster_sizes(sizes: Floats, count: int) -> Floats:
    """`count` typical sizes, smallest first."""
    sizes = sizes[np.argsort(sizes.prod(1), kind="stable")][:: 1 + len(sizes) // MAX_BOXES].clip(1e-3)
    # Starting from quantiles of area needs no luck, and a center that wins no box stays where it is.
    centers = sizes[((np.arange(count) + 0.5) / count * len(sizes)).astype(int)]
    for _ in range(KMEANS_ITERATIONS):
        nearest = _shape_iou(sizes, centers).argmax(1)
        for center in np.unique(nearest):
            centers[center] = sizes[nearest == center].mean(0)
    return np.asarray(centers[np.argsort(centers.prod(1))])


def _shape_iou(sizes: Floats, others: Floats) -> Floats:
    intersection = np.minimum(sizes[:, None], others).prod(2)
    return np.asarray(intersection / (sizes.prod(1)[:, None] + others.prod(1) - intersection))

from dataclasses import replace

import numpy as np
import pytest
import torch

from fyolo.model import int8_reference, reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.channel_scales import apply_channel_scales
from fyolo.model.ops import GlobalAveragePool, Mul
from fyolo.quantization.equalization import compute_equalization
from fyolo.quantization.observer import apply_ranges
from fyolo.training.module import GraphModule
from tests.quantization.metrics import collect_min_max, compute_head_error, make_noise_images
from tests.random_models import build_with_heads, make_random_model, make_random_pixels


def equalize_channels(model, images):
    return apply_channel_scales(model, compute_equalization(model, collect_min_max(model, images)).folded_scales)


def assert_same_heads(model, other):
    pixels = make_random_pixels(model, 99)
    for actual, expected in zip(reference.forward(model, pixels), reference.forward(other, pixels), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_equalization_keeps_the_outputs(seed):
    model = make_random_model(seed)
    assert_same_heads(model, equalize_channels(model, make_noise_images(model, 2)))


def test_channels_connected_by_several_adds_share_one_scale():
    g = GraphBuilder()
    a, b, c = (g.conv(0, 6, 3, activation="leaky") for _ in range(3))
    rotated = g.concat(g.slice(b, 2, 6), g.slice(b, 0, 2))
    model = build_with_heads(g, [g.add(c, rotated), g.add(b, a)], (12, 12))
    assert_same_heads(model, equalize_channels(model, make_noise_images(model, 2)))


def test_an_output_with_consumers_is_not_scaled():
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 14, 3)], (12, 12))
    model = replace(model, graph=replace(model.graph, outputs={**model.graph.outputs, "inner": 1}), decoder=None)
    assert_same_heads(model, equalize_channels(model, make_noise_images(model, 2)))


@pytest.mark.parametrize("seed", range(5))
def test_equalization_keeps_the_outputs_in_training_mode(seed):
    """In training, batch norm uses the batch's statistics, which would cancel a scale that was applied before it."""
    model = make_random_model(seed)
    images = make_noise_images(model, 4)
    batch = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    before, after = (GraphModule(each).train()(batch) for each in (model, equalize_channels(model, images)))
    torch.testing.assert_close(after, before, atol=2e-3, rtol=2e-3)


def build_unbalanced_model(activation, scales, bias=None):
    g = GraphBuilder()
    wide = g.conv(0, 4, 3, activation=activation)
    model = build_with_heads(g, [g.conv(wide, 4, 3, groups=4, batch_norm=True)], (16, 16))
    if bias is not None:
        model = replace(model, weights={**model.weights, "1.bias": np.float32(bias)})
    skew = [np.ones(shape.channels, np.float32) for shape in model.shapes]
    skew[wide] = np.float32(scales)
    return apply_channel_scales(model, skew)


@pytest.mark.parametrize(
    "model",
    [
        *(build_unbalanced_model(activation, [30, 1, 1, 1]) for activation in ("linear", "relu", "leaky")),
        build_unbalanced_model("leaky", [1, 1, 1, 1], bias=[8, -8, -8, -8]),
    ],
    ids=["linear", "relu", "leaky", "below zero"],
)
def test_narrow_channels_get_more_levels(model):
    images = make_noise_images(model, 8)
    unequalized, equalized = (
        apply_ranges(each, collect_min_max(each, images)) for each in (model, equalize_channels(model, images))
    )

    def get_max_error(calibrated):
        exact, rounded = (
            implementation.trace_tensors(calibrated, images[0])[1] for implementation in (reference, int8_reference)
        )
        return ((rounded - exact).std((0, 1)) / exact.std((0, 1))).max()

    assert get_max_error(equalized) < get_max_error(unequalized) / 2
    assert compute_head_error(equalized, images) < 0.05


def test_a_channel_that_is_wide_only_in_the_last_add_is_scaled_down():
    g = GraphBuilder()
    first, second = (g.conv(0, 8, 3, activation="linear") for _ in range(2))
    early = g.add(first, second)
    branch = g.conv(early, 8, 1, activation="linear")
    late = g.add(branch, early)
    model = build_with_heads(g, [g.conv(late, 8, 3, groups=8)], (16, 16))
    scaled_weight = model.weights[f"{branch}.weight"] * np.float32([100, *[1] * 7])[:, None, None, None]
    model = replace(model, weights={**model.weights, f"{branch}.weight": scaled_weight})
    scales = compute_equalization(model, collect_min_max(model, make_noise_images(model, 8))).folded_scales[late]
    assert scales[0] < 0.5 < scales[1:].min()


@pytest.mark.parametrize(
    ("activation", "is_folded", "is_int8_only"), [("relu", True, False), ("silu", False, True), ("relu6", False, False)]
)
def test_the_activation_determines_where_scales_apply(activation, is_folded, is_int8_only):
    model = build_unbalanced_model(activation, [30, 1, 1, 1])
    equalization = compute_equalization(model, collect_min_max(model, make_noise_images(model, 2)))
    assert ((equalization.folded_scales[1] != 1).any(), 1 in equalization.int8_scales) == (is_folded, is_int8_only)


def test_scales_pass_through_a_gate_without_scaling_it():
    g = GraphBuilder()
    x = g.conv(0, 8, 3, activation="relu")
    gate = g.conv(g.append_node(GlobalAveragePool((x,))), 8, 1, activation="relu")
    product = g.append_node(Mul((gate, x)))
    model = build_with_heads(g, [g.conv(product, 8, 1)], (8, 8))
    images = make_noise_images(model, 2)
    scales = compute_equalization(model, collect_min_max(model, images)).folded_scales
    assert (scales[product] != 1).any()
    assert_same_heads(model, equalize_channels(model, images))

import numpy as np
import pytest

from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.quantization.observer import Observer, apply_ranges, find_best_range
from tests.quantization.metrics import collect_min_max, make_noise_images
from tests.random_models import build_with_heads, make_random_model


@pytest.mark.parametrize("seed", range(4))
def test_statistics_match_the_reference(seed):
    model = make_random_model(seed)
    images, observer = make_noise_images(model, 3), Observer(model)
    min_max, means = observer.collect_min_max(images), observer.collect_means(images)
    traces = [reference.trace_tensors(model, pixels) for pixels in images]
    for node, expected in collect_min_max(model, images).items():
        np.testing.assert_allclose(min_max[node], expected, atol=1e-3)
        np.testing.assert_allclose(means[node], np.mean([trace[node] for trace in traces], 0), atol=1e-3)


def make_min_max(low, high):
    return np.stack([np.full((256, 16), low, np.float32), np.full((256, 16), high, np.float32)])


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(-2, 5, (-2, 5)), (0, 6, (0, 6)), (1, 6, (0, 6)), (-3, -1, (-3, 0)), (0, 0, (0, 0))]
)
def test_values_that_every_image_reaches_are_kept(low, high, expected):
    assert find_best_range(make_min_max(low, high), 100 * 100) == expected


@pytest.mark.parametrize(("pixels", "clipped"), [(200 * 200, True), (2 * 2, False)])
def test_a_single_outlier_is_clipped_only_in_a_large_tensor(pixels, clipped):
    observed = make_min_max(-1, 1)
    observed[1, 0, 0] = 10
    low, high = find_best_range(observed, pixels)
    assert (low, high < 8) == (-1, clipped)


@pytest.mark.parametrize(
    ("activation", "images", "max_value"), [("relu", 1, 10), ("relu", 4, 7), ("relu", 256, 4.375), ("relu6", 1, 6)]
)
def test_the_margin_shrinks_with_image_count_and_respects_the_activation_range(activation, images, max_value):
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 16, activation=activation)], (8, 8))
    assert apply_ranges(model, {1: make_min_max(0, 4)[:, :images]}).calibration["1.range"].tolist() == [0, max_value]


def test_the_range_of_silu_includes_its_negative_minimum():
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 16, activation="silu")], (8, 8))
    limits = apply_ranges(model, {1: make_min_max(-0.27, 4)[:, :1]}).calibration["1.range"]
    assert limits.tolist() == pytest.approx([-0.2785, 10])

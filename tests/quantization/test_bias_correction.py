from dataclasses import replace

import numpy as np
import pytest

from fyolo.model.builder import GraphBuilder
from fyolo.quantization import calibrate
from fyolo.quantization.bias_correction import apply_bias_correction
from fyolo.quantization.observer import Observer, apply_ranges
from tests.quantization.metrics import collect_min_max, compute_last_heads, make_noise_images
from tests.random_models import build_with_heads, make_random_model
from tests.training.synthetic_dataset import make_shape_samples


@pytest.mark.parametrize("seed", range(6))
def test_correction_restores_the_output_means(seed):
    model = make_random_model(seed)
    images = make_noise_images(model, 3)
    clipped = apply_ranges(model, {node: observed * 0.3 for node, observed in collect_min_max(model, images).items()})

    def get_mean_error(calibrated):
        exact, rounded = compute_last_heads(calibrated, images)
        return np.abs((rounded - exact).mean((0, 1, 2))).max()

    corrected = apply_bias_correction(clipped, images, Observer(model).collect_means(images))
    assert get_mean_error(corrected) < get_mean_error(clipped) / 20


@pytest.mark.parametrize(("resize", "depends_on_ranges"), [("stretch", True), ("letterbox", False)])
def test_letterboxed_models_correct_only_the_weights(tmp_path, monkeypatch, resize, depends_on_ranges):
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 8, 3, activation="silu")], (16, 16))
    model = replace(model, preprocessing=replace(model.preprocessing, resize=resize))
    image_paths = [sample.path for sample in make_shape_samples(tmp_path)[:4]]
    monkeypatch.setattr("fyolo.quantization.observer._MARGIN", -1.6)  # clips tensor 1 to a fifth of its range
    correction = calibrate(model, image_paths).calibration["2.correction"]
    assert (np.abs(correction).max() > 0.02) == depends_on_ranges

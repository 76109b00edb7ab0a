from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

import fyolo
from fyolo.errors import ModelError
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import load_model, save_model
from fyolo.model.int8 import MAX_WEIGHT, Int8Model, decode_weight, encode_weight
from fyolo.model.model import WEIGHT_BIT_COUNT
from fyolo.model.opening import open_model
from fyolo.model.partial_sums import find_chain_length
from fyolo.model.reference import trace_tensors
from fyolo.model.weight_bounds import compute_bound_usage
from fyolo.quantization import calibrate
from fyolo.quantization.bias_correction import apply_bias_correction
from fyolo.quantization.chain_selection import list_chain_options
from fyolo.quantization.covariance import CovarianceBlock
from fyolo.quantization.weight_rounding import factorize_block, round_weight
from tests.quantization.metrics import compute_last_heads
from tests.random_models import build_with_heads


def round_random_layer(seed, in_channels, size, stride, groups, option_index):
    """Return the float weight, correlated input patches (groups, samples, columns), and the rounded weight."""
    g = GraphBuilder()
    index = g.conv(g.conv(0, in_channels, 1), 12, size, stride, groups=groups)
    model, rng = build_with_heads(g, [index], (8, 8)), np.random.default_rng(seed)
    weight = rng.standard_t(3, model.weight_layout[f"{index}.weight"]).astype(np.float32)
    patches = rng.standard_normal((groups, 500, weight[0].size)).cumsum(2)
    covariance = (patches.swapaxes(1, 2) @ patches / 500).astype(np.float32)
    block = factorize_block(CovarianceBlock(slice(0, weight[0].size), covariance, 0 * covariance[:, 0]), 1e-6)
    bounds = list_chain_options(model, index)[option_index].bounds
    scale = (compute_bound_usage(weight, bounds) / MAX_WEIGHT).astype(np.float32)
    return weight, patches, round_weight(weight, scale, bounds, [block])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([(37, 1, 1, 1, 4), (9, 3, 2, 1, 4), (12, 3, 1, 12, 3), (12, 5, 1, 12, 3)]))
def test_the_integers_allow_the_longest_chain_and_decode_exactly(seed, layer):
    weight, _, rounded = round_random_layer(seed, *layer[:-1], option_index=-1)
    assert find_chain_length(rounded.integers) == layer[-1]
    low_bits = encode_weight(rounded.integers, WEIGHT_BIT_COUNT)
    for stored_weight in (weight, weight.astype(np.float16)):
        decoded = decode_weight(low_bits, stored_weight / rounded.scale[:, None, None, None])
        np.testing.assert_array_equal(decoded, rounded.integers)


@pytest.mark.parametrize("seed", range(3))
def test_no_pair_saturates_in_groups_of_odd_depth(seed):
    integers = round_random_layer(seed, 6, 3, 1, 2, option_index=0)[2].integers.astype(int)
    assert np.abs(integers[:6, 0] + integers[:6, 1]).max() <= 128
    assert np.abs(integers[6:, 1] + integers[6:, 2]).max() <= 128


def test_compensation_outweighs_the_coarser_weights_of_the_longest_chain():
    weight, (patches,), chained = round_random_layer(0, 64, 1, 1, 1, option_index=-1)
    finest_scale = round_random_layer(0, 64, 1, 1, 1, option_index=0)[2].scale[:, None, None, None]
    compensated, nearest = (
        np.square(patches @ (approximation - weight).reshape(len(weight), -1).T).mean()
        for approximation in (
            chained.integers * chained.scale[:, None, None, None],
            np.rint(weight / finest_scale) * finest_scale,
        )
    )
    assert compensated < nearest / 4


@pytest.fixture(scope="module")
def image_paths(shared):
    return sorted((shared / "data/voc07/JPEGImages").iterdir())[:16]


@pytest.fixture(scope="module")
def calibrated(image_paths):
    return calibrate(open_model("m3-fast", imgsz=128), image_paths, half=True)


def test_most_pointwise_work_gets_the_longest_chain(calibrated):
    int8 = Int8Model(calibrated)
    pointwise = [index for index, conv in calibrated.iter_convs() if conv.window.size == 1]
    chained = [index for index in pointwise if find_chain_length(int8.quantize_conv(index).weight) == 4]
    assert sum(map(calibrated.count_node_macs, chained)) > 0.7 * sum(map(calibrated.count_node_macs, pointwise))


def test_a_float16_file_has_the_same_integers(calibrated, tmp_path):
    save_model(calibrated, path := tmp_path / "half.safetensors", half=True)
    assert path.stat().st_size < 2.5 * calibrated.parameter_count
    saved, loaded = Int8Model(calibrated), Int8Model(load_model(path))
    for index, _ in calibrated.iter_convs():
        np.testing.assert_equal(vars(loaded.quantize_conv(index)), vars(saved.quantize_conv(index)))


def test_integers_that_could_saturate_are_rejected(calibrated):
    changed = replace(calibrated, weights={**calibrated.weights, "3.weight": 3 * calibrated.weights["3.weight"]})
    with pytest.raises(ModelError, match="Node 3 has a calibration for other weights"):
        Int8Model(changed).quantize_conv(3)


def test_it_reduces_the_int8_error_on_dark_images(calibrated, image_paths):
    detector = fyolo.load(calibrated)
    images = [detector.preprocess_image(image) // 16 for image in (data.astronaut(), data.chelsea(), data.coffee())]
    nearest = replace(calibrated, calibration={k: v for k, v in calibrated.calibration.items() if ".weight_" not in k})
    bright_images = list(map(detector.preprocess_image, image_paths))
    means = {
        i: np.mean(x, 0) for i, x in enumerate(zip(*(trace_tensors(nearest, x) for x in bright_images), strict=True))
    }
    compensated_error, nearest_error = (
        np.square(np.subtract(*compute_last_heads(model, images))).mean()
        for model in (calibrated, apply_bias_correction(nearest, bright_images, means))
    )
    assert compensated_error < nearest_error / 2

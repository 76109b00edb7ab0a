from dataclasses import replace

import numpy as np
import pytest

import fyolo
from fyolo.model import int8_reference, reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import load_model
from fyolo.model.int8 import Int8Model
from fyolo.quantization import calibrate
from fyolo.quantization.detection_error import measure_error_variance
from fyolo.quantization.mixed_precision import list_float_convs, select_float_tensors
from fyolo.quantization.requantization import insert_requantization
from tests.quantization.metrics import compute_head_error
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_model, make_random_pixels
from tests.training.synthetic_dataset import make_shape_samples


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    return [sample.path for sample in make_shape_samples(tmp_path_factory.mktemp("shapes"))[:8]]


def build_chain(offset=0.0):
    """Node 2 adds `offset` to its channels and node 3 subtracts it, so a large one leaves tensor 2 few levels."""
    g = GraphBuilder()
    x = g.conv(g.conv(g.conv(0, 4, 3, activation="silu"), 4, 1), 4, 1, activation="hardswish")
    model = build_with_heads(g, [g.conv(g.conv(x, 32, 3, activation="silu"), 32, 3, activation="leaky")], (16, 16))
    weights = dict(model.weights)
    weights["2.bias"] = weights["2.bias"] + np.float32(offset)
    weights["3.bias"] = weights["3.bias"] - offset * weights["3.weight"].sum((1, 2, 3))
    return replace(model, weights=weights)


@pytest.mark.parametrize("seed", range(20))
def test_float_tensors_keep_the_fp32_outputs(seed):
    model, rng = make_random_model(seed), np.random.default_rng(seed)
    mixed = insert_requantization(model, set(rng.integers(1, len(model.graph), 2).tolist()))
    pixels = make_random_pixels(model, seed)
    np.testing.assert_equal(reference.forward(mixed, pixels), reference.forward(model, pixels))


def test_only_the_consumers_of_a_float_tensor_run_in_float():
    mixed = insert_requantization(build_chain(), {2})
    assert [node.op for node in mixed.graph][2:7] == ["conv", "requantize", "conv", "requantize", "conv"]
    assert list_float_convs(mixed) == [4]
    assert {2, 3, 4} <= Int8Model(calibrate_on_noise(mixed)).unrounded


def test_existing_float_layers_are_kept():
    mixed = insert_requantization(build_chain(), {2})
    assert insert_requantization(mixed).graph == mixed.graph
    assert len(list_float_convs(insert_requantization(mixed, {1}))) == 2


def test_the_image_is_requantized_before_a_concat_with_a_layer(image_paths):
    g = GraphBuilder()
    model = build_with_heads(g, [g.concat(g.conv(0, 4, 3, 2), g.maxpool(0, 2, 2))], (16, 16))
    calibrated = calibrate(insert_requantization(model), image_paths)
    assert [node.op for node in calibrated.graph][2:5] == ["maxpool", "requantize", "concat"]
    assert compute_head_error(calibrated, [make_random_pixels(model, 0) // 2]) < 0.1


def test_selection_prefers_cheap_tensors_and_respects_the_time_limit():
    model = build_chain()
    assert select_float_tensors(model, {1: 0.3, 2: 0.4, 4: 0.3}, 0.35) == {2}
    assert select_float_tensors(model, {1: 0.3, 2: 0.4, 4: 0.3}, 1) == {1, 2}  # node 5 has most of the multiplies


@pytest.mark.parametrize(("offset", "float_layers"), [(0, []), (1000, [4])])
def test_quantize_keeps_a_sensitive_layer_in_fp32(image_paths, tmp_path, offset, float_layers):
    model = build_chain(offset)
    result = fyolo.quantize(model, image_paths[0].parent, tmp_path / "int8.safetensors", images=8)
    quantized = load_model(result.path)
    assert result.float_layers == list_float_convs(quantized) == float_layers
    assert compute_head_error(quantized, [fyolo.load(quantized).preprocess_image(image_paths[0])]) < 0.05


@pytest.mark.parametrize(
    ("engine", "float_indices"), [("native", set()), ("native", {2}), ("openvino", {2}), ("onnxruntime", set())]
)
def test_engines_apply_the_channel_scales(image_paths, engine, float_indices):
    calibrated = calibrate(insert_requantization(build_chain(), float_indices), image_paths)
    assert "1.channel_scale" in calibrated.calibration
    detector = fyolo.load(calibrated, engine=engine, precision="int8")
    pixels = detector.preprocess_image(image_paths[0])
    (actual,), (exact,) = detector.forward(pixels), reference.forward(calibrated, pixels)
    assert np.linalg.norm(actual - exact) < 0.05 * np.linalg.norm(exact)
    if engine == "native" and not float_indices:
        np.testing.assert_array_equal(actual, int8_reference.forward(calibrated, pixels)[0])


def test_the_error_ignores_which_cell_reports_an_object():
    model = build_chain()
    head, field_count = model.heads[0], model.heads[0].class_offset + model.class_count

    def make_outputs(column, logit):
        output = np.zeros((*model.output_shapes[0][:2], len(head.anchors), field_count), np.float32)
        output[..., 2:4], output[..., 4] = 5, -20  # boxes so large that adjacent cells overlap, and no object
        output[8, column, 0, 4:6] = logit, 20
        return [[output.reshape(model.output_shapes[0])]]

    assert measure_error_variance(model, make_outputs(8, 2), make_outputs(9, 2)) < 1e-6
    assert measure_error_variance(model, make_outputs(8, 2), make_outputs(8, 0)) > 1

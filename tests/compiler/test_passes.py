"""The fusions happen. Results alone cannot show that, since an unfused network computes the same values."""

import pytest

from fyolo.compiler.passes import lower_model
from fyolo.model.activations import ACTIVATIONS
from fyolo.model.builder import GraphBuilder
from fyolo.model.ops import Requantize
from tests.compiler.assertions import both_precisions
from tests.random_models import build_with_heads, build_with_outputs, calibrate_on_noise


def get_hidden_labels(builder, x, precision, imgsz=(8, 8)):
    """Return the labels of the layers between the input and a head on `x`."""
    layers, _ = lower_model(calibrate_on_noise(build_with_heads(builder, [x], imgsz)), precision)
    return [layer.label for layer in layers[1:-1]]


@both_precisions
def test_an_add_is_fused_into_the_convolution_that_only_it_reads(precision):
    g = GraphBuilder()
    x = g.conv(0, 8)
    assert get_hidden_labels(g, g.add(g.conv(x, 8, 3), x, "relu"), precision) == ["1 conv 1x1", "2 conv 3x3 + add"]


@both_precisions
def test_an_add_is_not_fused_into_a_convolution_with_other_consumers(precision):
    g = GraphBuilder()
    x = g.conv(0, 8)
    assert get_hidden_labels(g, g.add(g.maxpool(x, 1, 1), x), precision) == ["1 conv 1x1", "2 maxpool", "3 add"]


@both_precisions
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_pool_is_fused_only_after_a_monotonic_activation(activation, precision):
    g = GraphBuilder()
    labels = get_hidden_labels(g, g.maxpool(g.conv(0, 8, 3, activation=activation), 2, 2), precision)
    assert labels == (["1 conv 3x3 + pool"] if ACTIVATIONS[activation].is_monotonic else ["1 conv 3x3", "2 maxpool"])


@both_precisions
@pytest.mark.parametrize(("size", "imgsz"), [(3, (8, 8)), (2, (8, 9))])
def test_only_an_unpadded_2x2_pool_is_fused(size, imgsz, precision):
    g = GraphBuilder()
    assert get_hidden_labels(g, g.maxpool(g.conv(0, 8), size, 2), precision, imgsz) == ["1 conv 1x1", "2 maxpool"]


@pytest.mark.parametrize(("precision", "expected"), [("fp32", []), ("int8", ["2 requantize"])])
def test_requantization_has_no_layer_in_fp32(precision, expected):
    g = GraphBuilder()
    assert get_hidden_labels(g, g.append_node(Requantize((g.conv(0, 8),))), precision) == ["1 conv 1x1", *expected]


@both_precisions
def test_a_concat_reads_the_sources_of_its_slices(precision):
    g = GraphBuilder()
    x = g.conv(0, 8)
    assert get_hidden_labels(g, g.concat(g.slice(x, 5, 8), g.slice(x, 0, 2)), precision) == ["1 conv 1x1", "4 concat"]


def test_each_pool_of_a_pyramid_reads_the_previous_one():
    g = GraphBuilder()
    x = g.conv(0, 8)
    layers, _ = lower_model(build_with_outputs(g, [g.maxpool(x, size, 1) for size in (5, 9, 13)], (8, 8)), "fp32")
    assert [layer.node.window.size for layer in layers if "maxpool" in layer.label] == [5, 5, 5]


@both_precisions
def test_the_products_with_an_upsampled_tensor_precede_the_upsampling(precision):
    g = GraphBuilder()
    x = g.conv(g.concat(g.upsample(g.conv(0, 64, 1, 2)), g.conv(0, 16)), 8)
    labels = get_hidden_labels(g, x, precision)
    assert labels == ["3 conv 1x1", "1 conv 1x1/2", "5 conv 1x1 (coarse)", "2 upsample", "5 conv 1x1"]


def test_each_branch_runs_to_its_end_before_the_next():
    g = GraphBuilder()
    first, second = g.conv(0, 4), g.conv(0, 4)
    labels = get_hidden_labels(g, g.concat(g.maxpool(first, 3, 1), g.maxpool(second, 3, 1)), "fp32")
    assert labels == ["1 conv 1x1", "3 maxpool", "2 conv 1x1", "4 maxpool", "5 concat"]

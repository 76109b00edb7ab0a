from dataclasses import replace

import numpy as np
import pytest

from fyolo.compiler.driver import plan_network
from fyolo.compiler.kernels.conv_base import Arithmetic
from fyolo.compiler.kernels.winograd import WinogradConv
from fyolo.model.builder import GraphBuilder
from fyolo.model.int8 import Int8Model
from tests.compiler.assertions import assert_matches_reference, both_precisions
from tests.compiler.target_runner import every_target
from tests.random_models import build_with_heads, build_with_outputs, calibrate_on_noise, make_random_pixels


@every_target
@both_precisions
@pytest.mark.parametrize("excess", [-1, 0, 1], ids=["below", "at", "above"])
def test_sizes_around_the_largest_tiles(runner, precision, excess):
    arithmetic, lanes = Arithmetic(runner.target, precision == "int8"), runner.target.lanes
    pixels = {
        vectors: max(2, arithmetic.count_accumulator_registers(vectors) // vectors) + excess for vectors in (1, 2)
    }
    g, output_nodes = GraphBuilder(), []
    for vectors, width in pixels.items():
        channels, crop = vectors * lanes + excess, pixels[1] - width
        x = g.conv(g.maxpool(0, crop + 1, 1, padding=0), channels, activation="relu6")
        output_nodes += [g.concat(g.conv(x, channels), g.conv(x, channels, 3), g.conv(x, channels, 3, groups=channels))]
    assert_matches_reference(
        runner, calibrate_on_noise(build_with_heads(g, output_nodes, (pixels[1] + 1, pixels[1]))), precision
    )


@every_target
def test_winograd_with_patches_that_overhang_the_edges(runner):
    g = GraphBuilder()
    x = g.conv(0, 48, activation="relu")
    summed = g.add(g.conv(x, 48, 3, activation="leaky"), x)
    pooled = g.maxpool(g.conv(summed, 40, 3), 2, 2)
    model = build_with_heads(g, [summed, g.conv(pooled, 33, 3)], (14, 22))
    assert any(
        isinstance(kernel, WinogradConv) for kernel in plan_network(model, runner.target, "fp32").program.kernels
    )
    assert_matches_reference(runner, model, "fp32")


def make_extreme_filters(shape):
    """Return filters that cycle through: constant sign, one sign on alternate inputs, alternating and random signs."""
    rng, checkered = np.random.default_rng(0), np.indices(shape[1:])[:2].sum(0) % 2
    filters = [1, -1, checkered, -checkered, 1 - checkered, 2 * checkered - 1, 1 - 2 * checkered]
    return np.float32([np.ones(shape[1:]) * [*filters, rng.choice([-1, 1], shape[1:])][n % 8] for n in range(shape[0])])


@every_target
def test_maximum_inputs_and_weights_do_not_saturate(runner):
    g = GraphBuilder()
    x = g.conv(0, 30, activation="relu")
    # Groups of 15, 5 and 3 inputs start at odd channels, which changes the pairs that x86 adds in 16 bits.
    output_nodes = [g.conv(x, 30, 3, groups=groups) for groups in (1, 2, 6, 10, 30)]
    output_nodes += [g.conv(x, 30), g.conv(x, 60, 5, groups=30), g.conv(x, 90, 3, groups=30), g.conv(0, 24, 3)]
    model = build_with_outputs(g, output_nodes, (5, 7))
    weights = {
        name: make_extreme_filters(shape) if name.endswith("weight") else np.zeros(shape, np.float32)
        for name, shape in model.weight_layout.items()
    }
    weights[f"{x}.weight"] = np.eye(3, dtype=np.float32)[np.arange(30) % 3, :, None, None]
    model = replace(model, weights=weights, calibration={**model.calibration, f"{x}.range": np.float32([0, 0.9])})
    for output_node in output_nodes:
        assert np.ptp(Int8Model(model).quantize_conv(output_node).weight.astype(int)) == 2 * 127
    white = np.full(model.shapes[0], 255, np.uint8)
    assert_matches_reference(runner, model, "int8", [white, white * 0, white * (make_random_pixels(model) > 127)])


@every_target
def test_results_far_outside_their_range_saturate(runner):
    g = GraphBuilder()
    x = g.conv(0, 18, 3)
    narrow = [g.conv(x, 18, 3), g.conv(x, 18, 3, groups=18, activation="leaky"), g.add(g.conv(x, 18), x)]
    model = build_with_outputs(g, [g.maxpool(node, 1, 1) for node in narrow], (6, 9))
    ranges = {f"{node}.range": np.float32([-1e-7, 1e-7]) for node in (*narrow, *model.graph.output_indices)}
    weights = {name: tensor * 20 for name, tensor in model.weights.items()}  # which takes results past 2 ** 31
    model = replace(model, weights=weights, calibration={**model.calibration, **ranges})
    kernels = plan_network(model, runner.target, "int8").program.kernels
    assert sum(kernel.epilogue.unbounded for kernel in kernels if hasattr(kernel, "epilogue")) == len(narrow)
    assert_matches_reference(runner, model, "int8")

"""The INT8 kernels that compute in 16 bits are exact: chains of partial sums, and Winograd's algorithm."""

from dataclasses import replace

import numpy as np
import pytest

from fyolo.compiler.driver import plan_network
from fyolo.compiler.kernels.chained_depthwise import ChainedDepthwiseConv
from fyolo.compiler.kernels.direct_conv import DirectConv
from fyolo.compiler.kernels.winograd import WinogradConv
from fyolo.compiler.targets import TARGETS
from fyolo.model.builder import GraphBuilder
from fyolo.model.int8 import Int8Model
from fyolo.model.partial_sums import MAX_SUM_MAGNITUDE, find_chain_length, get_sum_magnitude
from tests.compiler.assertions import assert_matches_reference
from tests.compiler.kernels.test_conv import make_extreme_filters
from tests.compiler.target_runner import TARGET_RUNNERS
from tests.exporters.c.harness import build_driver, write_sources
from tests.exporters.c.test_targets import AARCH64, ARMV7, GCC, assert_same_boxes
from tests.programs import require_programs
from tests.random_models import build_with_heads, build_with_outputs, calibrate_on_noise, make_random_pixels

RUNNERS = [runner for runner in TARGET_RUNNERS if runner.target.dot.cost > 1 and runner.name != "ssse3"]


def bound_weights(monkeypatch, chain_lengths):
    """Make quantization scale each node in `chain_lengths` down to the largest weights that its length allows."""
    quantize_conv = Int8Model.quantize_conv

    def quantize_bounded_conv(int8, index):
        conv = quantize_conv(int8, index)
        if index not in chain_lengths:
            return conv
        magnitudes = get_sum_magnitude(conv.weight, chain_lengths[index]).clip(MAX_SUM_MAGNITUDE).astype(float)
        limit = MAX_SUM_MAGNITUDE - (conv.weight.shape[1] == 1) / 2
        return replace(conv, weight=np.int8(conv.weight * limit / magnitudes[:, None, None, None]))

    monkeypatch.setattr(Int8Model, "quantize_conv", quantize_bounded_conv)


def list_kernels(model, target, kernel_class):
    return [kernel for kernel in plan_network(model, target, "int8").program.kernels if type(kernel) is kernel_class]


@pytest.mark.parametrize("runner", RUNNERS, ids=lambda runner: runner.name)
def test_maximum_inputs_and_weights_do_not_overflow(runner, monkeypatch):
    g = GraphBuilder()
    # The channel counts end in a partial vector or a partial chain, and one is odd.
    x, narrow = (g.conv(0, channels, activation="relu") for channels in (55, 10))
    dense = {g.conv(x, 40, activation="silu"): 4, g.conv(x, 16, 3, 2): 2}
    depthwise = {
        g.conv(x, 55, 3, groups=55, activation="hardswish"): 3,
        g.conv(narrow, 40, 3, 2, groups=10): 3,
        g.conv(narrow, 10, 5, 2, groups=10): 2,
    }
    model = build_with_outputs(g, [g.concat(node, node) for node in (*dense, *depthwise, g.conv(x, 16, 3))], (7, 11))
    weights = {
        name: make_extreme_filters(shape) if name.endswith("weight") else np.zeros(shape, np.float32)
        for name, shape in model.weight_layout.items()
    }
    for node in (x, narrow):  # each channel copies one color
        weights[f"{node}.weight"] = np.eye(3, dtype="f")[np.arange(model.shapes[node].channels) % 3, :, None, None]
    model = calibrate_on_noise(replace(model, weights=weights))
    # Wider ranges keep the results for a white image from saturating, which would hide an overflow.
    ranges = {f"{node}.range": model.calibration[f"{node}.range"] * 2 for node in range(narrow + 1, len(model.graph))}
    model = replace(model, calibration=model.calibration | ranges)
    bound_weights(monkeypatch, dense | depthwise)

    target = runner.target
    assert sorted(kernel.chain_length for kernel in list_kernels(model, target, ChainedDepthwiseConv)) == [2, 3, 3]
    if target.dot.partial_sums and target.registers > 8:  # with eight registers, a long chain may not pay
        assert {kernel.chain_length for kernel in list_kernels(model, target, DirectConv)} == {1, 2, 4}
    assert [kernel.tile_size for kernel in list_kernels(model, target, WinogradConv)] == [4] * bool(target.dot.wide)
    white = np.full(model.shapes[0], 255, np.uint8)
    assert_matches_reference(runner, model, "int8", [white, white * (make_random_pixels(model) > 127)])


@pytest.mark.parametrize(("depth", "tile_size"), [(224, 4), (232, 2)])
def test_winograd_has_enough_bits_for_the_largest_sum(depth, tile_size):
    """With 9 * `depth` weights of 64 and inputs of 255, the sum reaches the 2**25 that F(4, 3) allows at 228."""
    g = GraphBuilder()
    x = g.conv(0, depth, activation="relu")
    model = build_with_outputs(g, [g.maxpool(g.conv(x, 8, 3), 2, 2)], (16, 16))
    weights = {name: np.full(shape, name.endswith("weight"), "f") for name, shape in model.weight_layout.items()}
    model = calibrate_on_noise(replace(model, weights=weights))
    model = replace(
        model, calibration={name: array * 2 ** (name != "1.range") for name, array in model.calibration.items()}
    )
    assert [kernel.tile_size for kernel in list_kernels(model, TARGETS["avx2"], WinogradConv)] == [tile_size]
    assert_matches_reference(RUNNERS[0], model, "int8", [np.full(model.shapes[0], 255, np.uint8)])


@pytest.mark.parametrize(
    ("shape", "weights", "expected"),
    [
        ((16, 1, 1), [16] * 16, 4),
        ((16, 1, 1), [17] + [16] * 15, 2),
        ((16, 1, 1), [-17] + [-16] * 15, 2),
        ((16, 1, 1), [32, -32] * 8, 4),
        ((16, 1, 1), [64, 64, 0, 0, 1] + [0] * 11, 1),
        ((16, 1, 1), [64, 64, 64, 64] + [0] * 12, 4),
        ((1, 3, 3), [-31] + [28] * 8, 3),
        ((1, 3, 3), [-32] + [28] * 8, 2),
        ((1, 3, 3), [64, 64, 64, 64, 64, 64, 0, 0, 0], 1),
        ((1, 3, 3), [100, 0, 0, -100, 0, 0, 100, 0, 0], 0),
    ],
)
def test_the_chain_length_is_the_longest_that_cannot_overflow(shape, weights, expected):
    filters = np.zeros((6, *shape), np.int8)
    filters[-1] = np.reshape(weights, shape)
    assert find_chain_length(filters) == expected


@pytest.mark.parametrize(
    ("target", "compiler", "launcher"),
    [("avx2", GCC, "qemu-x86_64 -cpu Haswell"), ("neon", AARCH64, "qemu-aarch64"), ("armv7", ARMV7, "qemu-arm")],
)
def test_the_c_export_gives_the_native_boxes(tmp_path, monkeypatch, target, compiler, launcher):
    require_programs(compiler.split()[0], launcher.split()[0])
    g = GraphBuilder()
    pointwise = g.conv(g.conv(g.conv(0, 16, activation="relu"), 16, 3, activation="silu"), 48)
    depthwise = g.conv(pointwise, 48, 3, groups=48, activation="hardswish")
    model = calibrate_on_noise(build_with_heads(g, [depthwise], (8, 8), 3))
    bound_weights(monkeypatch, {pointwise: 4, depthwise: 3})
    assert all(list_kernels(model, TARGETS[target], each) for each in (WinogradConv, ChainedDepthwiseConv))
    write_sources(tmp_path, model, target, "int8")
    assert_same_boxes(build_driver(tmp_path, compiler, launcher), model, "int8")

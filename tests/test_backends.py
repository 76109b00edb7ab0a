"""Every back end computes every op and activation as the reference does, or rejects it by name.

A new op needs an entry in `OP_CASES`. A new activation is covered without one.
"""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image

from fyolo.compiler.targets import get_host_target
from fyolo.model import int8_reference, reference
from fyolo.model.activations import ACTIVATIONS
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import load_model, save_model
from fyolo.model.graph import Op, UnsupportedError
from fyolo.model.heads import Decoder, DistanceBoxCoder, Head, SigmoidScoreCoder
from fyolo.model.int8 import Int8Model
from fyolo.model.model import Model
from fyolo.model.ops import (
    Activate,
    Attention,
    BilinearUpsample,
    DepthToSpace,
    Gather,
    GlobalAveragePool,
    Mul,
    Node,
    Reorg,
    Requantize,
    SpaceToDepth,
)
from fyolo.model.preprocessing import Preprocessing
from fyolo.pruning.structured import keep_channels
from fyolo.quantization import calibrate
from fyolo.runtime.engines import ENGINES, load_engine
from fyolo.runtime.native import NativeEngine
from fyolo.training.module import GraphModule
from tests.compiler.assertions import assert_heads_match, assert_matches_reference, both_precisions, set_cache_budgets
from tests.compiler.target_runner import HOST_RUNNER, every_target
from tests.exporters.c.harness import build_driver, write_sources
from tests.exporters.c.test_targets import assert_same_boxes
from tests.programs import require_programs
from tests.pruning.test_pruning import assert_same_outputs, zero_half_of_each_pool
from tests.quantization.metrics import make_noise_images
from tests.random_models import (
    build_with_heads,
    build_with_outputs,
    calibrate_on_noise,
    make_random_pixels,
    randomize_weights,
)

CHANNELS, IMGSZ = 20, (10, 14)
IMAGENET_BGR = Preprocessing(channel_order="bgr", mean=(0.406, 0.456, 0.485), std=(0.225, 0.224, 0.229))


def add_requantize(g, x, dtype="uint8"):
    return g.append_node(Requantize((x,), dtype))


def add_float_region(g, x):
    y = add_requantize(g, x, "float32")
    return add_requantize(g, g.maxpool(g.add(g.conv(y, CHANNELS, 3, activation="leaky"), y, "relu"), 3, 1))


def add_mul(g, x, y):
    return g.append_node(Mul((x, y)))


def add_channel_gate(g, x):
    """A squeeze-and-excitation block."""
    means = g.append_node(GlobalAveragePool((x,)))
    return add_mul(g, x, g.conv(g.conv(means, 4, activation="relu"), CHANNELS, activation="logistic"))


def add_attention(g, x, head_count=2, key_channels=5, value_channels=19, area_count=1):
    inputs = tuple(g.conv(x, head_count * count) for count in (key_channels, key_channels, value_channels))
    return g.append_node(Attention(inputs, head_count, key_channels**-0.5, area_count), head_count * value_channels)


def add_top_down_path(g, x):
    """A level of a feature pyramid, whose convolutions the compiler splits at the concat."""
    fine = g.conv(x, 16)
    both = g.concat(g.upsample(g.conv(x, 64, 3, 3), 3, like=fine), fine)
    return g.concat(g.conv(both, 3, activation="silu"), g.conv(both, 17, activation="relu"))


# Each function appends nodes to the feature map `x`, and returns the last.
OP_CASES = {
    "conv": lambda g, x: g.conv(x, 6, 3, 2, groups=2),
    "dilated conv": lambda g, x: g.conv(g.conv(x, CHANNELS, 3, groups=CHANNELS, dilation=3), 6, 3, 2, dilation=2),
    "maxpool": lambda g, x: g.maxpool(x, 3, 2),
    "add": lambda g, x: g.add(g.conv(x, CHANNELS), x),
    "mul": lambda g, x: add_mul(g, g.conv(x, CHANNELS), x),
    "mul by itself": lambda g, x: add_mul(g, x, x),
    "mul by a channel gate": add_channel_gate,
    "mul by a spatial gate": lambda g, x: add_mul(g, g.conv(x, 1, activation="logistic"), x),
    "mul in float32": lambda g, x: add_requantize(g, add_channel_gate(g, add_requantize(g, x, "float32"))),
    "concat": lambda g, x: g.concat(g.conv(x, 3), x),
    "concat of slices": lambda g, x: g.concat(g.slice(x, 11, 20), g.slice(g.conv(x, 40), 2, 39), g.slice(x, 0, 1)),
    "pool pyramid": lambda g, x: g.concat(x, *(g.maxpool(x, size, 1) for size in (3, 7, 5, 9))),
    "slice": lambda g, x: g.slice(x, 3, 12),
    "gather": lambda g, x: g.append_node(Gather((x,), (19, 3, 4, 5, 3, *range(8, 17), 0)), 15),
    "space to depth": lambda g, x: g.append_node(SpaceToDepth((x,)), 4 * CHANNELS),
    "depth to space": lambda g, x: g.append_node(DepthToSpace((x,)), CHANNELS // 4),
    "reorg": lambda g, x: g.append_node(Reorg((x,)), 4 * CHANNELS),
    "upsample": lambda g, x: g.upsample(x),
    "conv of an upsample": add_top_down_path,
    "bilinear upsample": lambda g, x: g.append_node(BilinearUpsample((x,))),
    "bilinear upsample by 3": lambda g, x: g.append_node(BilinearUpsample((g.conv(x, 3),), 3)),
    "activate": lambda g, x: g.concat(g.append_node(Activate((x,), "silu")), g.append_node(Activate((x,), "relu"))),
    "attention": add_attention,
    "area attention": lambda g, x: add_attention(g, x, 3, 8, 8, area_count=4),
    "attention in float32": lambda g, x: add_attention(g, add_requantize(g, x, "float32")),
    "requantize": lambda g, x: g.concat(add_requantize(g, g.conv(x, 3)), add_requantize(g, x)),
    "float32 region": add_float_region,
    "float32 head": lambda g, x: add_requantize(g, x, "float32"),
    "float32 after a conv": lambda g, x: add_requantize(g, g.conv(x, 5, activation="silu"), "float32"),
}
ACTIVATION_CASES = {
    name: lambda g, x, name=name: g.maxpool(g.conv(g.add(g.conv(x, CHANNELS), x, name), 8, 3, activation=name), 2, 2)
    for name in ACTIVATIONS
}
PREPROCESSING_CASES = {"imagenet": IMAGENET_BGR, "0 to 255": Preprocessing(std=(1 / 255,))}
every_case = pytest.mark.parametrize("case", [*OP_CASES, *ACTIVATION_CASES, *PREPROCESSING_CASES])


# The cases that a back end rejects, with the name in its error.
UNSUPPORTED_CASES = {
    "litert": {
        "reorg": "reorg",
        "attention": "attention",
        "area attention": "attention",
        "attention in float32": "attention",
        "mish": "mish",
    }
}


def check_rejection(backend, case, precision):
    """Return whether `backend` must reject `case`, and check that it does."""
    if name := UNSUPPORTED_CASES.get(backend, {}).get(case):
        with pytest.raises(UnsupportedError, match=name):
            load_engine(backend, build_case(case), precision)
    return name is not None


def build_case(case):
    g = GraphBuilder()
    add_nodes = (OP_CASES | ACTIVATION_CASES).get(case, lambda g, x: x)
    x = add_nodes(g, g.conv(0, CHANNELS, 3))
    return calibrate_on_noise(
        build_with_heads(g, [x], IMGSZ, preprocessing=PREPROCESSING_CASES.get(case, Preprocessing()))
    )


def run_backend(backend, model, precision, pixels):
    if backend == "torch":
        (output,) = GraphModule(model).eval()(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)
        return output[0].detach().numpy()
    if backend == "native":
        return NativeEngine(model, get_host_target(), precision).forward(pixels)[0]
    return load_engine(backend, model, precision).forward(pixels)[0]


def get_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_every_op_has_a_case():
    assert {type(node) for case in OP_CASES for node in build_case(case).graph} == set(get_args(Node))


@every_case
@pytest.mark.parametrize("backend", ["native", "torch", *ENGINES])
def test_fp32_matches_the_reference(backend, case):
    if check_rejection(backend, case, "fp32"):
        return
    model = build_case(case)
    pixels = make_random_pixels(model)
    assert get_relative_error(run_backend(backend, model, "fp32", pixels), reference.forward(model, pixels)[0]) < 1e-4


@every_case
@pytest.mark.parametrize("backend", ["native", *ENGINES])
def test_int8_matches_the_reference(backend, case):
    if check_rejection(backend, case, "int8"):
        return
    model = build_case(case)
    pixels = make_random_pixels(model)
    (exact,), (expected,) = reference.forward(model, pixels), int8_reference.forward(model, pixels)
    quantization_error = get_relative_error(expected, exact)
    assert 0 < quantization_error < 0.05
    # Other runtimes round after every operator, and a float32 convolution may add in another order.
    tolerance = 4 * quantization_error if backend != "native" else 1e-3 if "float32" in case else 0
    assert get_relative_error(run_backend(backend, model, "int8", pixels), expected) <= tolerance


@every_target
@both_precisions
def test_every_target_matches_the_reference(runner, precision, monkeypatch):
    set_cache_budgets(monkeypatch, 0, 1)
    g = GraphBuilder()
    x = g.conv(0, CHANNELS, 3)
    cases = (OP_CASES | ACTIVATION_CASES).items()
    lowered_cases = "dilated conv", "concat of slices", "pool pyramid"  # these use the kernels of other cases
    inexact_cases = "float32 region", "mul in float32", "attention in float32"
    outputs = [add_nodes(g, x) for case, add_nodes in cases if case not in lowered_cases + inexact_cases]
    assert_matches_reference(runner, build_with_outputs(g, outputs, IMGSZ, preprocessing=IMAGENET_BGR), precision)


def test_the_c_renderer_matches_the_native_engine(tmp_path):
    target, compiler, launcher = "avx2", "gcc -O1", "qemu-x86_64 -cpu Haswell"
    require_programs(compiler.split()[0], launcher.split()[0])
    g = GraphBuilder()
    x = g.conv(0, CHANNELS, 3)
    for case in "attention", "mul by a channel gate", "conv of an upsample", "reorg", "gather", "bilinear upsample":
        x = g.conv(OP_CASES[case](g, x), CHANNELS)
    model = calibrate_on_noise(build_with_heads(g, [x], IMGSZ, preprocessing=IMAGENET_BGR))
    write_sources(tmp_path, model, target, "int8")
    assert_same_boxes(build_driver(tmp_path, compiler, launcher), model, "int8")


@every_case
def test_calibration_keeps_the_fp32_function_and_int8_stays_close(case, tmp_path):
    model = replace(build_case(case), calibration=None)
    images = make_noise_images(model, 4)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    calibrated = calibrate(model, sorted(tmp_path.iterdir()))
    assert_same_outputs(calibrated, model)
    (actual,), (expected,) = int8_reference.forward(calibrated, images[0]), reference.forward(model, images[0])
    assert get_relative_error(actual, expected) < 0.05


@every_case
def test_pruning_unread_channels_keeps_the_outputs(case):
    model, masks = zero_half_of_each_pool(build_case(case))
    assert_same_outputs(keep_channels(model, masks), model)


@every_case
def test_the_model_file_round_trips(case, tmp_path):
    model = build_case(case)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert (loaded.graph, loaded.preprocessing) == (model.graph, model.preprocessing)


@both_precisions
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("channels", [1, 3, 16, 70])
def test_broadcasting_inside_a_fusion_group(channels, threads, precision, monkeypatch):
    set_cache_budgets(monkeypatch, 0, 1)
    g = GraphBuilder()
    x = g.conv(0, channels, 3)
    pixel = g.conv(x, channels, 10, pad=0)  # 1x1 pixels, since the input is 10x10
    model = build_with_outputs(g, [g.conv(add_mul(g, pixel, add_mul(g, x, g.conv(x, 1))), 4, 3)], (10, 10))
    pixels = make_random_pixels(model)
    outputs = NativeEngine(model, get_host_target(), precision, threads).forward(pixels)
    assert_heads_match(outputs, model, pixels, precision)


@both_precisions
@pytest.mark.parametrize("case", ["mul by a channel gate", "reorg", "bilinear upsample", "attention", "area attention"])
def test_ops_that_read_other_rows_run_on_threads(case, precision, monkeypatch):
    set_cache_budgets(monkeypatch, 0, 1)
    model = build_case(case)
    pixels = make_random_pixels(model)
    outputs = NativeEngine(model, get_host_target(), precision, 3).forward(pixels)
    assert_heads_match(outputs, model, pixels, precision)


@pytest.mark.parametrize("backend", ["native", *ENGINES])
def test_the_branches_of_an_output_are_not_rounded_to_one_range(backend):
    g = GraphBuilder()
    x = g.conv(0, CHANNELS, 3)
    branches = g.conv(x, 4), g.conv(x, 3)
    decoder = Decoder((Head(g.add_output(g.concat(*branches)), DistanceBoxCoder(), SigmoidScoreCoder(None)),), 3)
    model = randomize_weights(Model(g.graph, IMGSZ, decoder))
    model = calibrate_on_noise(model.with_weights({**model.weights, f"{branches[0]}.bias": np.full(4, 500, "f")}))
    pixels = make_random_pixels(model)
    actual, expected = run_backend(backend, model, "int8", pixels), reference.forward(model, pixels)[0]
    assert get_relative_error(actual[..., 4:], expected[..., 4:]) < 0.05


@both_precisions
@pytest.mark.parametrize(
    ("grey", "width", "stride", "pad"), [(False, 97, 2, 1), (False, 3, 1, 0), (False, 70, 1, 2), (True, 41, 2, 1)]
)
def test_a_first_layer_reads_the_normalized_image(grey, width, stride, pad, precision, monkeypatch):
    set_cache_budgets(monkeypatch, 0, 1)
    g = GraphBuilder(grey)
    preprocessing = Preprocessing(mean=(0.4,), std=(0.3,)) if grey else IMAGENET_BGR
    model = build_with_outputs(g, [g.conv(0, 8, 3, stride, pad=pad)], (7, width), preprocessing=preprocessing)
    assert_matches_reference(HOST_RUNNER, model, precision)


def test_normalization_precedes_zero_padding():
    model = build_case("imagenet")
    pixels = make_random_pixels(model)
    expected = (pixels[..., ::-1] / 255 - IMAGENET_BGR.mean) / IMAGENET_BGR.std
    np.testing.assert_allclose(reference.trace_tensors(model, pixels)[0], expected, atol=1e-5)


def test_requantization_separates_the_ranges_of_concat_inputs():
    for case, expected_count in ("concat", 1), ("requantize", 3):
        int8 = Int8Model(build_case(case))
        assert len({int8.quant_params[index] for index in int8.model.graph.live_indices[1:-1]}) == expected_count


@dataclass(frozen=True)
class FlipRows(Op):
    """An op that no back end has."""

    inputs: tuple[int]
    op: str = "flip_rows"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes):
        return input_shapes[0]

    def run_reference(self, operands, output_shape):
        return operands[0][::-1]

    def map_channels(self, operand_ids):
        return [operand_ids[0]]


@both_precisions
@pytest.mark.parametrize("backend", ["native", "torch", *ENGINES])
def test_a_missing_op_is_rejected_by_name(backend, precision):
    g = GraphBuilder()
    model = calibrate_on_noise(build_with_heads(g, [g.append_node(FlipRows((g.conv(0, 4),)))], IMGSZ))
    with pytest.raises(UnsupportedError, match="does not support the op 'flip_rows'"):
        run_backend(backend, model, precision, make_random_pixels(model))


@both_precisions
@pytest.mark.parametrize("seed", range(6))
def test_random_sequences_of_ops_match_the_reference(seed, precision, monkeypatch):
    set_cache_budgets(monkeypatch, *[(0, 1), (1 << 18, 1 << 18)][seed % 2])
    rng, g = np.random.default_rng(seed), GraphBuilder()
    imgsz, x = tuple(rng.integers(1, 9, 2).tolist()), g.conv(0, CHANNELS, 3)
    needs_even_size = "space to depth", "reorg", "area attention"
    for case in rng.choice([case for case in OP_CASES if "float32" not in case and case not in needs_even_size], 3):
        x = g.conv(OP_CASES[case](g, x), CHANNELS, 3)
    attention = add_attention(g, x, *rng.integers(1, [4, 35, 35]).tolist())
    model = build_with_outputs(g, [attention, g.append_node(GlobalAveragePool((attention,)))], imgsz, seed)
    pixels, engine = make_random_pixels(model), NativeEngine(model, get_host_target(), precision, 1 + seed % 3)
    assert_heads_match(engine.forward(pixels), model, pixels, precision)

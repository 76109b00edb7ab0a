import os
import platform
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fyolo.errors import ModelError
from fyolo.interchange.onnx import build_portable_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model import int8_reference, reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import save_model
from fyolo.runtime.engines import ENGINES, load_engine, onnxruntime, openvino
from tests.programs import require_programs
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_model, make_random_pixels

every_engine = pytest.mark.parametrize("name", ENGINES)


def compute_rms(values):
    return np.sqrt(np.square(values).mean())


@every_engine
@settings(max_examples=15)
@given(seed=st.integers(0, 9999))
def test_int8_error_is_comparable_to_the_native_engine(name, seed):
    model = calibrate_on_noise(make_random_model(seed, steps=5))
    engine, pixels = load_engine(name, model), make_random_pixels(model)
    assert engine.detail.endswith("int8")
    heads = engine.forward(pixels), int8_reference.forward(model, pixels), reference.forward(model, pixels)
    for actual, native, exact in zip(*heads, strict=True):
        assert (actual.dtype, actual.shape, actual.flags.c_contiguous) == (np.float32, native.shape, True)
        assert compute_rms(actual - native) <= (2 if name == "openvino" else 4) * compute_rms(
            native - exact
        ) + 2e-3 * compute_rms(exact)


@every_engine
def test_int8_needs_a_calibration(name):
    with pytest.raises(ModelError, match="fyolo quantize"):
        load_engine(name, make_random_model(0), "int8")


@every_engine
def test_a_layer_whose_output_is_always_zero(name):
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(g.conv(0, 8, 3, activation="relu"), 8, 3, activation="relu")], (8, 8))
    model = calibrate_on_noise(replace(model, weights={**model.weights, "1.bias": np.full(8, -50, "f")}))
    pixels = make_random_pixels(model)
    np.testing.assert_allclose(
        load_engine(name, model).forward(pixels), int8_reference.forward(model, pixels), atol=0.02
    )


def build_typical_model():
    """Six convolutions before the head, with each kind of node and each usual activation."""
    g = GraphBuilder()
    x = g.maxpool(g.conv(0, 16, 3, activation="leaky"), 2, 2)
    x = g.add(g.conv(g.conv(g.conv(x, 32, activation="relu6"), 32, 3, groups=32, activation="relu"), 16), x)
    x = g.concat(g.upsample(g.conv(x, 16, 3, 2, activation="leaky")), x)
    return calibrate_on_noise(build_with_heads(g, [g.conv(g.slice(x, 8, 32), 16, activation="relu")], (32, 32)))


def build_onnx_files(engine):
    model = build_typical_model()
    return engine.convert_model(model, "int8"), build_portable_onnx(
        model, "decoded", PerOpInt8Model(model, float_heads=True)
    )


@pytest.mark.parametrize("content", build_onnx_files(onnxruntime), ids=["engine", "export"])
def test_onnx_runtime_fuses_integer_kernels(tmp_path, content):
    options = onnxruntime.onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.onnxruntime.InferenceSession(content, options)
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (kinds["QLinearConv"], kinds["QLinearLeakyRelu"], kinds["QLinearAdd"]) == (6, 2, 1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenVINO has other kernels on other CPUs")
@pytest.mark.parametrize("content", build_onnx_files(openvino), ids=["engine", "export"])
def test_openvino_fuses_integer_kernels(content):
    core = openvino.openvino.Core()
    compiled = core.compile_model(core.read_model(content), "CPU", openvino.get_config())
    layers = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    convolutions = [layer["runtimePrecision"] for layer in layers if layer["layerType"] == "Convolution"]
    assert [precision.astype(str) for precision in convolutions] == ["u8"] * 7


WHITE_IMAGE_SCRIPT = """
import sys, numpy
from fyolo.model.file import load_model
from fyolo.runtime.engines import load_engine
model = load_model(sys.argv[2])
heads = load_engine(sys.argv[1], model).forward(numpy.full(model.shapes[0], 255, "uint8"))
numpy.save(sys.argv[3], numpy.array(heads))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 adds products of bytes with saturation")
@pytest.mark.parametrize(
    ("name", "emulator", "environment"),
    [
        ("onnxruntime", ["qemu-x86_64", "-cpu", "Haswell"], {}),
        ("litert", ["qemu-x86_64", "-cpu", "Haswell"], {}),
        ("openvino", [], {"ONEDNN_MAX_CPU_ISA": "AVX2"}),
        ("openvino", [], {"ONEDNN_MAX_CPU_ISA": "SSE41"}),
    ],
)
def test_the_largest_products_do_not_saturate_without_vnni(tmp_path, name, emulator, environment):
    """Each filter has its largest weights where a runtime may pair them but fyolo does not. Every input is 255."""
    require_programs(*emulator[:1])
    g = GraphBuilder()
    layers = [(3, 8, 1), (8, 8, 1), (1, 8, 1), (6, 16, 2), (10, 16, 2), (4, 32, 4), (8, 32, 4), (4, 4, 4), (32, 32, 32)]
    output_nodes = [g.conv(0, 8, 3)]
    output_nodes += [g.conv(g.conv(0, depth), channels, 3, groups=groups) for depth, channels, groups in layers]
    model = build_with_heads(g, output_nodes, (8, 8))
    weights = {key: np.full_like(tensor, "weight" in key) for key, tensor in model.weights.items()}
    for weight in (weights[f"{output_node}.weight"] for output_node in output_nodes):
        (weight[:, :, 1::2] if weight.shape[1] == 1 else weight[:, 1::2])[...] = 0
    model, white = replace(model, weights=weights), np.full((8, 8, 3), 255, np.uint8)
    ranges = {f"{n}.range": np.float32([0, t.max()]) for n, t in enumerate(reference.trace_tensors(model, white))}
    model = replace(model, calibration=calibrate_on_noise(model).calibration | ranges)
    save_model(model, tmp_path / "model.safetensors")
    command = [
        *emulator,
        sys.executable,
        "-c",
        WHITE_IMAGE_SCRIPT,
        name,
        tmp_path / "model.safetensors",
        tmp_path / "heads.npy",
    ]
    subprocess.run(command, env=os.environ | environment, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "heads.npy"), reference.forward(model, white), rtol=0.03)

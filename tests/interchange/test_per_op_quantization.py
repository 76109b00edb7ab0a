import numpy as np
import pytest

from fyolo.interchange.onnx import build_engine_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_engine_tflite
from fyolo.model import int8_reference
from fyolo.model.builder import GraphBuilder
from fyolo.runtime.engines import litert, onnxruntime, openvino
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_pixels


def build_leaky_model(depth):
    g, x = GraphBuilder(), 0
    for _ in range(depth):
        x = g.conv(x, 8, 3, activation="leaky")
    return build_with_heads(g, [x], (16, 16))


@pytest.mark.parametrize(
    ("engine", "write"),
    [(onnxruntime, build_engine_onnx), (openvino, build_engine_onnx), (litert, build_engine_tflite)],
)
def test_a_split_convolution_rounds_as_the_native_engine_does(engine, write):
    g = GraphBuilder()
    x = g.conv(g.conv(0, 8, activation="relu"), 8, 3, 2, activation="leaky")
    model = calibrate_on_noise(build_with_heads(g, [g.conv(x, 8, 3, groups=8, activation="leaky")], (16, 16)))
    pixels = make_random_pixels(model)

    def get_error(split):
        (head,) = engine.Runner(write(model, PerOpInt8Model(model, True, split)), "int8", 1).forward(pixels)
        return abs(head - int8_reference.forward(model, pixels)[0]).mean()

    assert get_error("all") < get_error("none") / 2


@pytest.mark.parametrize(("depth", "worst"), [(20, {2}), (4, set())])
def test_only_coarse_layers_of_a_deep_network_are_split(depth, worst):
    model = calibrate_on_noise(build_leaky_model(depth))
    model.calibration.update({f"{n}.range": np.float32([-1 if n == 2 else -0.1, 1]) for n in range(1, depth + 1)})
    assert PerOpInt8Model(model, True, "worst").split == worst

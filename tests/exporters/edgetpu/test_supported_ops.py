import numpy as np
import pytest

from fyolo.errors import ModelError
from fyolo.exporters.edgetpu import export_edgetpu
from fyolo.exporters.edgetpu.supported_ops import check_operations
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_portable_tflite
from fyolo.interchange.tflite.flatbuffer import TfliteGraph
from fyolo.model.architectures import ARCHITECTURES, build_architecture
from fyolo.model.builder import GraphBuilder
from fyolo.model.int8 import PIXEL_QUANT_PARAMS
from tests.random_models import build_with_heads, calibrate_on_noise

SHAPE = 4, 4, 2
ZEROS, FILTERS, BIAS = np.zeros((1, *SHAPE), np.int8), np.ones((2, 1, 1, 2), np.int8), np.zeros(2, np.int32)


@pytest.mark.parametrize("arch", sorted(ARCHITECTURES.keys() - {"tiny-yolov2", "tiny-yolov3"}))  # which are large
def test_the_architectures_use_only_supported_ops(arch):
    model = calibrate_on_noise(build_architecture(arch, 2, 64))
    check_operations(build_portable_tflite(model, PerOpInt8Model(model, float_heads=False, split="all"), edge_tpu=True))


def test_unsupported_ops_are_rejected_with_hints(tmp_path):
    g = GraphBuilder()
    x = g.conv(0, 8)
    model = calibrate_on_noise(
        build_with_heads(g, [g.add(g.conv(g.conv(x, 8, groups=2), 8, groups=4), x, "leaky")], (8, 8))
    )
    with pytest.raises(ModelError, match=r"2 x CONV_2D has groups.*\n  1 x LEAKY_RELU .* paper replaced it with ReLU"):
        export_edgetpu(model, tmp_path / "model.tflite")
    assert not any(tmp_path.iterdir())


def build_single_op_model(kind, others=(), shape=SHAPE, quant_params=PIXEL_QUANT_PARAMS, **options):
    """None among the `others` stands for the input."""
    graph = TfliteGraph()
    x = graph.add_input("x", shape, quant_params)
    inputs = [x, *(x if other is None else graph.add_constant(other) for other in others)]
    graph.add_output(graph.add_op(kind, inputs, shape, quant_params, **options))
    return graph.to_bytes({})


@pytest.mark.parametrize(
    ("kind", "valid", "change", "message"),
    [
        ("LOGISTIC", {}, {"quant_params": None}, "more than 8 bits"),
        ("LOGISTIC", {"shape": (1, *SHAPE)}, {"shape": (2, *SHAPE)}, "three dimensions"),
        ("CONV_2D", {"others": [FILTERS, BIAS]}, {"others": [None, BIAS]}, "not constant"),
        ("DEPTHWISE_CONV_2D", {"others": [FILTERS, BIAS]}, {"dilationHFactor": 2}, "dilations"),
        ("MAX_POOL_2D", {}, {"fusedActivationFunction": 1}, "fused"),
        ("CONCATENATION", {"others": [None, None]}, {"fusedActivationFunction": 1}, "fused"),
        ("CONCATENATION", {"others": [ZEROS]}, {"others": [ZEROS + 1]}, "constant input"),
        ("CONCATENATION", {"others": [ZEROS]}, {"others": [ZEROS, None]}, "constant input"),
        ("PAD", {"others": [np.eye(4, 2, -1, np.int32)]}, {"others": [np.eye(4, 2, 1, np.int32)]}, "the batch"),
    ],
)
def test_each_requirement(kind, valid, change, message):
    check_operations(build_single_op_model(kind, **valid))
    with pytest.raises(ModelError, match=f"1 x {kind} .*{message}"):
        check_operations(build_single_op_model(kind, **valid | change))

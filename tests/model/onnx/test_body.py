"""Generated backbones against ONNX Runtime. Each block maps 8 channels at 16x24 to the same shape."""

from collections import Counter
from functools import partial, reduce

import numpy as np
import pytest

from fyolo.errors import ModelError
from fyolo.model import reference
from fyolo.model.onnx.network_builder import NetworkBuilder
from fyolo.model.opening import open_model
from tests.model.onnx.factories import ACTIVATIONS, IMGSZ, Net, build_yolov8, save_file
from tests.model.onnx.oracle import make_image, run_file

HEIGHT, WIDTH = 16, 24


def add_batch_norm(net, x):
    return net.BatchNormalization(x, *net.generator.uniform(0.5, 1.5, (4, 8)), epsilon=1e-3)


def add_shuffle_unit(net, x):
    kept, other = net.split(x, [4, 4])
    x = net.Concat(kept, net.conv(net.conv(other, 4, 4, 3, group=4), 4, 4), axis=1)
    return net.Reshape(
        net.Transpose(net.Reshape(x, [1, 2, 4, HEIGHT, -1]), perm=[0, 2, 1, 3, 4]), [0, 8, HEIGHT, WIDTH]
    )


def add_focus(net, x):
    parts = [net.Slice(x, [y, column], [2**62] * 2, [2, 3], [2, 2]) for column in (0, 1) for y in (0, 1)]
    return net.Resize(net.conv(net.Concat(*parts, axis=1), 32, 8, 3), "", [1.0, 1, 2, 2], mode="linear")


def add_squeeze_excite(net, x):
    squeezed = net.Relu(net.conv(net.ReduceMean(x, axes=[2, 3]), 8, 4))
    return net.Mul(net.HardSigmoid(net.conv(squeezed, 4, 8)), x)


def add_pooling(net, x):
    x = net.AveragePool(net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), kernel_shape=[3, 3])
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    size = net.Concat(net.Slice(net.Shape(x), [0], [2]), [HEIGHT, WIDTH], axis=0)
    return net.Resize(x, "", "", size, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def add_transposed_conv(net, x):
    x = net.conv(x, 8, 4, 3, 2, auto_pad="SAME_UPPER")
    return net.Relu(net.ConvTranspose(x, net.generator.normal(0, 0.5, (4, 8, 2, 2)), np.arange(8) / 8, strides=[2, 2]))


def add_attention(net, x):
    """As in YOLO11."""
    queries, keys, values = net.split(net.Reshape(net.conv(x, 8, 16), [1, 2, 8, -1]), [2, 2, 4], axis=2)
    weights = net.Softmax(net.Mul(net.MatMul(net.Transpose(queries, perm=[0, 1, 3, 2]), keys), 0.7), axis=-1)
    result = net.Reshape(net.MatMul(values, net.Transpose(weights, perm=[0, 1, 3, 2])), [1, 8, HEIGHT, WIDTH])
    return net.Add(result, net.conv(net.Reshape(values, [1, 8, HEIGHT, WIDTH]), 8, 8, 3, group=8))


def add_area_attention(net, x):
    """As in YOLO12, with scaled queries and an expanded softmax."""
    tokens = net.Transpose(net.Reshape(net.conv(x, 8, 24), [1, 24, -1]), perm=[0, 2, 1])
    heads = net.Transpose(net.Reshape(tokens, [4, -1, 2, 12]), perm=[0, 2, 1, 3])
    queries, keys, values = net.split(heads, [4, 4, 4], axis=3)
    logits = net.MatMul(net.Div(queries, 2.0), net.Transpose(keys, perm=[0, 1, 3, 2]))
    powers = net.Exp(net.Sub(logits, net.ReduceMax(logits, axes=[-1])))
    result = net.Transpose(net.MatMul(net.Div(powers, net.ReduceSum(powers, [-1])), values), perm=[0, 2, 1, 3])
    return net.Transpose(net.Reshape(result, [1, HEIGHT, WIDTH, 8]), perm=[0, 3, 1, 2])


BLOCKS = [
    add_batch_norm,
    add_shuffle_unit,
    add_focus,
    add_squeeze_excite,
    add_pooling,
    add_transposed_conv,
    add_attention,
    add_area_attention,
    lambda net, x: net.Gather(x, net.generator.permutation(8), axis=1),
    lambda net, x: net.conv(x, 8, 8, 3, group=2, dilations=[2, 2], pads=[2] * 4),
    lambda net, x: net.Relu(net.Add(x, net.Mul(net.conv(x, 8, 8, 5, group=8), net.generator.normal(size=(8, 1, 1))))),
    lambda net, x: net.Sub(1.0, net.Identity(net.Mul(x, net.Sigmoid(net.conv(x, 8, 1))))),
    *(partial(Net.activate, name=name) for name in ACTIVATIONS),
]


def chain_blocks(blocks):
    return lambda net, x: reduce(lambda x, block: block(net, x), blocks, x)


def count_ops(tmp_path, *blocks):
    return Counter(node.op for node in open_model(save_file(tmp_path, build_yolov8(block=chain_blocks(blocks)))).graph)


@pytest.mark.parametrize("seed", range(2 * len(BLOCKS)))
def test_random_backbones_match_onnx_runtime(tmp_path, seed):
    blocks = [BLOCKS[index] for index in (seed // 2, *np.random.default_rng(seed).integers(len(BLOCKS), size=4))]
    model = open_model(path := save_file(tmp_path, build_yolov8(Net(seed=seed), chain_blocks(blocks), bin_count=1)))
    (expected,) = run_file(path, model, pixels := make_image(IMGSZ))
    boxes, scores = reference.decode_heads(model, reference.forward(model, pixels))
    np.testing.assert_allclose(scores, expected[0, 4:].T, atol=1e-4)
    np.testing.assert_allclose((boxes[:, 2:] - boxes[:, :2]) * IMGSZ[::-1], expected[0, 2:4].T, atol=0.01)


def test_batch_norms_scales_and_activations_are_fused_into_convolutions(tmp_path):
    def add_block(net, x):
        return net.activate(net.Mul(add_batch_norm(net, net.conv(x, 8, 8)), 0.5), "hardswish")

    assert count_ops(tmp_path, add_block) - count_ops(tmp_path) == {"conv": 1}


def test_shuffles_and_attention_need_no_gather(tmp_path):
    assert "gather" not in count_ops(tmp_path, add_shuffle_unit, add_shuffle_unit, add_attention)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda net, x: net.Erf(x), r"node 3 'n3' \(Erf\): this op is not supported"),
        (lambda net, x: net.Mystery(x), r"node 3 'n3' \(Mystery\): this op is not supported"),
        (lambda net, x: net.LeakyRelu(x, alpha=0.3), r"\(LeakyRelu\): this op with alpha=0.3 is not part of"),
        (lambda net, x: net.Softmax(x, axis=1), r"\(Softmax\): .* only in the softmax"),
        (lambda net, x: net.Add(x, np.ones((HEIGHT, WIDTH))), r"\(Add\)"),
        (lambda net, x: net.Slice(x, [-1], [-99], [3], [-1]), r"\(Conv\): its input .* rearranged"),
        (lambda net, x: net.Conv(x, np.ones((8, 8, 1, 3)), pads=[0, 1, 0, 1]), r"\(Conv\): its window \[1, 3\]"),
        (lambda net, x: net.Reshape(x, [1, 8, 5, 5]), r"\(\w+\)"),
    ],
    ids=["op", "unknown", "slope", "softmax", "constant", "flip", "window", "reshape"],
)
def test_an_unsupported_node_is_named_with_the_remedy(tmp_path, block, message):
    with pytest.raises(ModelError, match=r"model.onnx: node .*pass --engine onnxruntime") as error:
        open_model(save_file(tmp_path, build_yolov8(block=block)))
    assert error.match(message)


def test_a_wrong_conversion_fails_the_self_check(tmp_path, monkeypatch):
    add_node = NetworkBuilder.add_space_to_depth
    monkeypatch.setattr(NetworkBuilder, "add_space_to_depth", lambda *arguments: add_node(*arguments)[::-1])
    with pytest.raises(ModelError, match="on a synthetic image, the imported network differs"):
        open_model(save_file(tmp_path, build_yolov8(Net(seed=99), add_focus)))

"""The reference against torch. Its decoding of Darknet's heads is tested against Darknet."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from tests.model.test_activations import TORCH_ACTIVATIONS
from tests.random_models import build_with_heads, make_random_model, make_random_pixels


def run_in_torch(node, inputs, weight=None, bias=None, scale=None, mean=None, variance=None):
    x = inputs[0]
    match node.op:
        case "conv":
            x = functional.pad(x, (node.window.pad_begin, node.window.pad_end) * 2)
            x = functional.conv2d(x, weight, None if node.batch_norm else bias, node.window.stride, groups=node.groups)
            x = functional.batch_norm(x, mean, variance, scale, bias) if node.batch_norm else x
            return TORCH_ACTIVATIONS[node.activation](x)
        case "maxpool":
            x = functional.pad(x, (node.window.pad_begin, node.window.pad_end) * 2, value=-math.inf)
            return functional.max_pool2d(x, node.window.size, node.window.stride)
        case "add":
            return TORCH_ACTIVATIONS[node.activation](x + inputs[1])
        case "concat":
            return torch.cat(inputs, 1)
        case "slice":
            return x.narrow(1, node.start, node.stop - node.start)
        case "upsample":
            x = functional.interpolate(x, scale_factor=node.factor)
            return x[..., : inputs[1].shape[2], : inputs[1].shape[3]] if inputs[1:] else x


@given(seed=st.integers(0, 9999))
def test_every_tensor_equals_torchs(seed):
    model = make_random_model(seed)
    pixels = make_random_pixels(model)
    torch_tensors = [torch.tensor(pixels).permute(2, 0, 1)[None] / 255]
    for index, node in enumerate(model.graph[1:], 1):
        prefix = f"{index}."
        weights = {
            name.removeprefix(prefix): torch.tensor(w) for name, w in model.weights.items() if name.startswith(prefix)
        }
        torch_tensors.append(run_in_torch(node, [torch_tensors[source] for source in node.inputs], **weights))
    for actual, expected, shape in zip(
        reference.trace_tensors(model, pixels), torch_tensors, model.shapes, strict=True
    ):
        assert (actual.shape, actual.dtype) == (shape, np.float32)
        np.testing.assert_allclose(actual, expected[0].permute(1, 2, 0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "scores"), [("region", [3 / 16, 9 / 16]), ("yolo", [3 / 8, 9 / 16]), ("ssd", [1 / 7, 3 / 7])]
)
def test_each_head_kind_decodes_its_scores(kind, scores):
    model = build_with_heads(GraphBuilder(), [0], (1, 1), kind=kind)
    raw = np.log(np.float32([1, 1, 1, 1, 3, 1, 3] * 2)).reshape(1, 1, -1)
    np.testing.assert_allclose(reference.decode_heads(model, [raw])[1], [scores] * 2, rtol=1e-6)

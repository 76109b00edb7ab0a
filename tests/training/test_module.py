import math

import numpy as np
import pytest
import torch

import fyolo
from fyolo.model import reference
from fyolo.model.architectures import ARCHITECTURES, build_architecture
from fyolo.training.kernels import base as kernel_base
from fyolo.training.module import GraphModule, replace_weights
from tests.random_models import make_random_model, make_random_pixels, randomize_weights


def images_of(pixels):
    return torch.from_numpy(pixels)[None].permute(0, 3, 1, 2) / 255


def assert_agree(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_runs_any_graph_as_the_reference_does(seed, gradients):
    model = make_random_model(seed)
    pixels = make_random_pixels(model)
    with torch.set_grad_enabled(gradients):
        heads = GraphModule(model).eval()(images_of(pixels))
    assert_agree([head[0].detach().numpy() for head in heads], reference.forward(model, pixels))
    if gradients:
        sum(head.sum() for head in heads).backward()  # fails if an in-place activation spoiled a saved tensor


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_torch_the_native_engine_and_onnx_runtime_agree(arch):
    width = {"cm": 0.25} if arch.startswith("mobilenet") else {}
    model = randomize_weights(build_architecture(arch, 3, (70, 100), **width))
    pixels = make_random_pixels(model)
    with torch.no_grad():
        wanted = [head[0].numpy() for head in GraphModule(model).eval()(images_of(pixels))]
    for engine in ("native", "onnxruntime"):
        assert_agree(fyolo.load(model, engine=engine).forward(pixels), wanted)


@pytest.mark.parametrize(("arch", "settings", "layer"), [("m1", {"dw": 2}, 1), ("mobilenetv1-ssd", {"cm": 0.25}, 35)])
def test_bfloat16_gives_nearly_the_same_gradients(arch, settings, layer):
    model = build_architecture(arch, 2, 64, **settings)
    images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        module = GraphModule(model).eval()
        module(images.to(dtype))[-1].float().square().sum().backward()
        gradients.append(module.layers[str(layer)].weight.grad.flatten())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


def test_a_frozen_stem_alone_gets_no_gradient():
    module = GraphModule(build_architecture("yolo-lite", 1, 32))
    module.frozen_node_count = 1
    module(torch.rand(2, 3, 32, 32))[0].sum().backward()
    assert [name for name, tensor in module.layers.named_parameters() if tensor.grad is None] == ["1.weight", "1.bias"]


def test_weights_come_back_as_a_copy():
    model = make_random_model(1)
    module = GraphModule(model)
    copy = replace_weights(model, module.tensors)
    for tensor in module.tensors.values():
        tensor.zero_()
    np.testing.assert_equal(copy.weights, model.weights)
    assert all(array.any() for array in model.weights.values())


@pytest.mark.parametrize("arch", ["m2", "m3"])
def test_generated_kernels_give_torchs_gradients_for_a_whole_network(arch, monkeypatch):
    def compute_gradients(min_elements):
        monkeypatch.setattr(kernel_base, "MIN_ELEMENTS", min_elements)
        module = GraphModule(build_architecture(arch, 2, 64, cm=0.25))
        images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
        sum(head.square().mean() for head in module(images)).backward()
        return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])

    actual, expected = compute_gradients(0), compute_gradients(math.inf)
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()

import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

import fyolo
from fyolo.errors import ModelError, OptionError
from fyolo.model.architectures import build_architecture
from fyolo.model.architectures.m3 import BACKBONE, GENERIC_LAYERS
from fyolo.model.file import load_model
from fyolo.training.model_init import load_backbone
from fyolo.training.module import GraphModule


@pytest.fixture
def file(shared):
    return shared / "models/mobilenetv4_conv_small.safetensors"


def test_the_first_layers_compute_what_torch_does_with_normalised_pixels(file):
    tensors, images = load_file(file), torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    x = (images - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    module, y = GraphModule(load_backbone(build_architecture("m3", 1, 64), str(file))).eval(), images
    for index, (conv, norm) in enumerate([("conv_stem", "bn1"), ("blocks.0.0.conv", "blocks.0.0.bn1")], 1):
        statistics = (tensors[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        x = functional.batch_norm(functional.conv2d(x, tensors[f"{conv}.weight"], None, 2, 1), *statistics).relu()
        y = module.layers[str(index)](y, "relu", is_frozen=index == 1)
    # Our padding is black, where theirs is ImageNet's mean colour.
    torch.testing.assert_close(y[..., 1:, 1:], x[..., 1:, 1:], atol=1e-3, rtol=1e-3)


def test_a_directory_and_the_hub_load_the_same_weights_as_the_file(file, tmp_path, monkeypatch):
    shutil.copy(file, tmp_path / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: {BACKBONE: tmp_path / file}[name])
    model = build_architecture("m3", 1, 64, cm=0.5, grey=True)
    for source in (tmp_path, BACKBONE):
        np.testing.assert_equal(load_backbone(model, str(source)).weights, load_backbone(model, str(file)).weights)


def test_an_invalid_backbone_is_rejected(file, shapes, tmp_path):
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"no tensor conv_stem\.weight"):
        load_backbone(build_architecture("m3", 1, 64), str(tmp_path))
    with pytest.raises(ModelError, match="--cm up to 1"):
        load_backbone(build_architecture("m3", 1, 64, cm=1.5), str(file))
    with pytest.raises(OptionError, match="no such file or directory"):
        load_backbone(build_architecture("m3", 1, 64), str(tmp_path / "absent"))
    with pytest.raises(OptionError, match="m1 has no ImageNet backbone"):
        fyolo.train(shapes, arch="m1", backbone=file, out=tmp_path / "run")


@pytest.mark.usefixtures("skip_calibration")
def test_training_at_several_sizes_leaves_the_generic_layers_alone(file, shapes, tmp_path):
    options = {"imgsz": 96, "epochs": 25, "batch": 4, "threads": 1, "multi_scale": True}
    assert fyolo.train(shapes, backbone=file, out=tmp_path, **options).map50 > 0.5
    before, after = (
        load_backbone(build_architecture("m3", 2), str(file)).weights,
        load_model(tmp_path / "last.safetensors").weights,
    )
    same = [np.array_equal(before[f"{index}.bias"], after[f"{index}.bias"]) for index in range(1, GENERIC_LAYERS + 2)]
    assert same == [True] * GENERIC_LAYERS + [False]

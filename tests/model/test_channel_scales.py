from dataclasses import replace

import numpy as np
import pytest
import torch

from fyolo.errors import ModelError
from fyolo.model.architectures import build_architecture
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.file import load_model, save_model
from fyolo.pruning import prune_filters, prune_weights
from fyolo.quantization import calibrate
from tests.training.synthetic_dataset import make_shape_samples


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    return [sample.path for sample in make_shape_samples(tmp_path_factory.mktemp("shapes"))[:4]]


@pytest.fixture(scope="module")
def trained():
    return build_architecture("m3", 2, 64, cm=0.5)


@pytest.fixture(scope="module")
def calibrated(trained, image_paths):
    return calibrate(trained, image_paths)


def test_remove_calibration_restores_the_trained_weights(trained, calibrated, image_paths, tmp_path):
    assert not np.allclose(calibrated.weights["2.weight"], trained.weights["2.weight"], rtol=0.1)
    save_model(calibrate(calibrated, image_paths[:2]), tmp_path / "twice.safetensors")
    restored = remove_calibration(load_model(tmp_path / "twice.safetensors"))
    assert restored.calibration is None
    torch.testing.assert_close(restored.weights, trained.weights)


@pytest.mark.parametrize("prune", [prune_filters, prune_weights])
def test_calibration_does_not_change_what_is_pruned(trained, calibrated, prune):
    torch.testing.assert_close(prune(calibrated, 0.7).weights, prune(trained, 0.7).weights)


def test_a_channel_scale_of_zero_is_rejected(calibrated):
    with pytest.raises(ModelError, match=r"1\.gain contains invalid values"):
        replace(calibrated, calibration={**calibrated.calibration, "1.gain": 0 * calibrated.calibration["1.gain"]})

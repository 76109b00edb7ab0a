import pytest
import torch

from tests.training.synthetic_dataset import write_shapes


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def skip_calibration(monkeypatch):
    """For tests of training alone: calibration compiles three networks, which takes longer than a short run."""
    monkeypatch.setattr("fyolo.training.trainer.calibrate_if_accurate", lambda model, *_: model)

import numpy as np
import pytest

import fyolo
from fyolo.data import open_dataset
from fyolo.errors import DataError, OptionError
from fyolo.training.checkpoint import read_state
from fyolo.training.splits import read_extra_samples
from tests.cli.runner import run_cli
from tests.training.synthetic_dataset import write_shapes


@pytest.fixture(scope="module")
def partly_labeled(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("extra"), names=("Green", "blue"))


def test_classes_are_matched_by_name(partly_labeled):
    extra = read_extra_samples(open_dataset(partly_labeled), ("red", "green"), [])
    assert (extra.is_labeled.tolist(), extra.ignored_names) == ([False, True], ["blue"])
    assert np.concatenate([sample.class_id for sample in extra.samples]).tolist() == [1] * 6
    assert sum(len(sample.xyxy) for sample in extra.samples) == 6


def test_validation_images_are_excluded(shapes):
    dataset = open_dataset(shapes)
    assert len(read_extra_samples(dataset, dataset.names, dataset.split("train")[:5]).samples) == 7


def test_a_dataset_without_a_shared_class_is_rejected(partly_labeled):
    with pytest.raises(DataError, match="none of its class names"):
        read_extra_samples(open_dataset(partly_labeled), ("cat", "dog"), [])


def test_partial_labels_require_the_aligned_loss(shapes, partly_labeled, tmp_path):
    with pytest.raises(OptionError, match="labels only 1 of the 2 classes"):
        fyolo.train(shapes, extra_data=partly_labeled, arch="m1", out=tmp_path)


@pytest.mark.usefixtures("skip_calibration")
def test_a_run_trains_on_extra_data_and_keeps_it_on_resume(shapes, partly_labeled, tmp_path):
    options = {"arch": "m3", "cm": 0.25, "imgsz": 64, "batch": 4, "threads": 1}
    fyolo.train(shapes, extra_data=[partly_labeled], out=tmp_path, epochs=1, **options)
    run_cli("train", "--out", tmp_path, "--resume", "--epochs", 2)
    assert read_state(tmp_path / "checkpoint.safetensors").steps == 2 * (12 + 12) // 4

import os

import numpy as np
import pytest

from fyolo.errors import ModelError
from fyolo.model.darknet import read_darknet
from tests.model.darknet.factories import YOLO, write_cfg, write_weights
from tests.random_models import randomize_weights


@pytest.fixture
def cfg(tmp_path):
    return write_cfg(tmp_path, f"[conv] filters=4 size=3 batch_normalize=1 {YOLO}")


@pytest.mark.parametrize(
    ("version", "counter"), [((0, 1, 0), "i"), ((0, 2, 0), "q"), ((0, 2, 5), "i"), ((0, 0, 0), "q")]
)
def test_either_header_gives_the_same_model(cfg, version, counter):
    model = randomize_weights(read_darknet(cfg))
    write_weights(cfg.with_suffix(".weights"), model, version, counter)
    np.testing.assert_equal(read_darknet(cfg).weights, model.weights)


@pytest.mark.parametrize(
    ("version", "counter", "change", "message"),
    [((0, 2, 0), "q", -4, "4 bytes too short"), ((0, 1, 0), "i", 4, "4 extra bytes")],
)
def test_a_size_that_suits_only_the_other_header_is_rejected(cfg, version, counter, change, message):
    path = write_weights(cfg.with_suffix(".weights"), randomize_weights(read_darknet(cfg)), version, counter)
    os.truncate(path, path.stat().st_size + change)
    with pytest.raises(ModelError, match=message):
        read_darknet(cfg)


def test_explicit_weights_override_the_default_file(cfg):
    first, second = (randomize_weights(read_darknet(cfg), seed) for seed in (1, 2))
    write_weights(cfg.with_suffix(".weights"), first)
    np.testing.assert_equal(
        read_darknet(cfg, write_weights(cfg.parent / "last.weights", second)).weights, second.weights
    )


def test_only_the_default_weights_may_be_missing(cfg):
    assert read_darknet(cfg).weights is None
    with pytest.raises(ModelError, match=r"absent\.weights: No such file"):
        read_darknet(cfg, cfg.parent / "absent.weights")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-1], "has 795 bytes.* needs 792 or 796"),
        (lambda content: content + bytes(4), "has 800 bytes"),
        (lambda content: b"", "has 0 bytes"),
        (lambda content: content[:-4] + np.float32("nan").tobytes(), "invalid values"),
    ],
)
def test_corrupt_weights_are_rejected(cfg, corrupt, message):
    path = write_weights(cfg.with_suffix(".weights"), randomize_weights(read_darknet(cfg)))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ModelError, match=f"model.weights: .*{message}"):
        read_darknet(cfg)


def test_weights_of_another_cfg_are_rejected_with_both_sizes(shared):
    directory = shared / "models/yolo-lite"
    with pytest.raises(ModelError, match=r"has 2,289,284 bytes, but .*trial8\.cfg needs 2,296,772"):
        read_darknet(directory / "tiny-yolov2-trial8.cfg", directory / "tiny-yolov2-trial3-noBatch.weights")

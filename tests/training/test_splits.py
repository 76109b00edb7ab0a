from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fyolo.data import open_dataset
from fyolo.errors import DataError
from fyolo.evaluation.holdout import split_holdout
from fyolo.training.splits import get_training_splits
from tests.training.synthetic_dataset import make_shape_samples, write_shapes


@pytest.mark.parametrize(("count", "held", "runs"), [(2, 1, 1), (30, 3, 1), (400, 40, 2), (3000, 300, 5)])
def test_a_tenth_is_held_out_in_runs_of_neighbouring_frames(tmp_path, count, held, runs):
    [sample] = make_shape_samples(tmp_path, train=1)
    frames = [
        replace(sample, path=Path(f"frame{n}.jpg"), image_id=n) for n in np.random.default_rng(0).permutation(count)
    ]
    train, val = ([sample.image_id for sample in split] for split in split_holdout(frames))
    assert sorted(train + val) == list(range(count))
    assert (len(val), 1 + (np.diff(val) > 1).sum()) == (held, runs)


@pytest.mark.parametrize(("val", "sizes"), [(3, [20, 3]), (0, [18, 2])])
def test_a_validation_split_is_used_where_there_is_one(tmp_path, val, sizes):
    train, validation = get_training_splits(open_dataset(write_shapes(tmp_path, 20, val)))
    assert [len(train), len(validation.samples)] == sizes


def test_the_test_split_is_never_touched(tmp_path):
    (write_shapes(tmp_path, 20, 3) / "data.yaml").write_text("train: images/train\ntest: images/val\nnames: [a, b]")
    train, validation = get_training_splits(open_dataset(tmp_path))
    assert {sample.path.parent.name for sample in train + validation.samples} == {"train"}


def test_one_image_is_too_few(tmp_path):
    with pytest.raises(DataError, match="Label more images"):
        get_training_splits(open_dataset(write_shapes(tmp_path, 1, 0)))

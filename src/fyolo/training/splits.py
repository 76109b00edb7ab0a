"""The training and validation samples of a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data import Dataset, Sample
from fyolo.errors import DataError
from fyolo.evaluation.holdout import ValidationSet, exclude_images, select_training_sets
from fyolo.model.class_names import match_names


class ExtraSamples(NamedTuple):
    """The training samples of an `--extra-data` dataset, with the class ids of the main one."""

    samples: list[Sample]
    is_labeled: NDArray[np.bool_]  # for each class of the main dataset
    ignored_names: list[str]  # classes that the main dataset does not have
    split_name: str | None


def get_training_splits(dataset: Dataset) -> tuple[list[Sample], ValidationSet]:
    train, validation = select_training_sets(dataset)
    for purpose, samples in (("train", train), ("validate", validation.samples)):
        if all((sample.difficult | sample.crowd).all() for sample in samples):
            raise DataError(f"{dataset.path}: no box is left to {purpose} on. Label more images, or add a val split.")
    return train, validation


def read_extra_samples(dataset: Dataset, class_names: Sequence[str], val_samples: Sequence[Sample]) -> ExtraSamples:
    """Read `trainval`, or else `train`, match its classes to `class_names` by name, and exclude `val_samples`."""
    matches = match_names(dataset.names, class_names)
    to_class_id = np.array([-1 if match is None else match for match in matches])
    if (to_class_id < 0).all():
        raise DataError(f"--extra-data {dataset.path}: none of its class names is in --data. Rename its classes.")
    split_name = None
    if len(dataset.split_names) > 1:
        split_name = "trainval" if "trainval" in dataset.split_names else "train"
    samples = [_map_classes(each, to_class_id) for each in exclude_images(dataset.split(split_name), val_samples)]
    ignored_names = [name for name, match in zip(dataset.names, matches, strict=True) if match is None]
    return ExtraSamples(samples, np.isin(np.arange(len(class_names)), to_class_id), ignored_names, split_name)


def select_boxes(sample: Sample, is_kept: NDArray[np.bool_]) -> Sample:
    columns = {name: getattr(sample, name)[is_kept] for name in ("xyxy", "class_id", "difficult", "crowd", "area")}
    return replace(sample, **columns)


def _map_classes(sample: Sample, to_class_id: NDArray[np.int64]) -> Sample:
    """Return `sample` with mapped class ids, and without the boxes whose class maps to -1."""
    class_id = to_class_id[sample.class_id]
    return select_boxes(replace(sample, class_id=class_id), class_id >= 0)

"""The images that a model is validated on. `train`, `val` and `quantize` all select them here."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from fyolo.data import Dataset, Sample

HOLDOUT_FRACTION = 0.1
MAX_HOLDOUT_BLOCKS = 5
MIN_HOLDOUT_BLOCK_SIZE = 20  # images
HOLDOUT_SPLIT = "holdout"  # the split name that results report for held-out images


class ValidationSet(NamedTuple):
    samples: list[Sample]
    source_split: str  # the dataset's split that contains `samples`
    is_holdout: bool = False

    @property
    def name(self) -> str:
        return HOLDOUT_SPLIT if self.is_holdout else self.source_split


def select_training_sets(dataset: Dataset) -> tuple[list[Sample], ValidationSet]:
    """Return the samples to train on and those to validate on, which have no image in common."""
    train = dataset.split("train" if len(dataset.split_names) > 1 else None)
    source_split = _get_default_split(dataset)
    validation = ValidationSet(dataset.split(source_split), source_split)
    if remaining := exclude_images(train, validation.samples):
        return remaining, validation
    holdout = ValidationSet(split_holdout(validation.samples)[1], source_split, is_holdout=True)
    return sorted(exclude_images(train, holdout.samples), key=_get_natural_sort_key), holdout


def select_validation_set(dataset: Dataset, split: str | None, model_holdout: str | None) -> ValidationSet:
    """Return the split `split`, or by default the samples that `select_training_sets` validates on.

    A `val` or `test` split is used whole, unless `model_holdout` shows that the model was trained on the rest of it.
    """
    if split is not None:
        return ValidationSet(dataset.split(split), dataset.read_split(split).name)
    source_split = _get_default_split(dataset)
    samples = dataset.split(source_split)
    held_out = split_holdout(samples)[1]
    if source_split in ("val", "test") and model_holdout != format_holdout_note(held_out):
        return ValidationSet(samples, source_split)
    return ValidationSet(held_out, source_split, is_holdout=True)


def has_other_holdout(validation: ValidationSet, model_holdout: str | None) -> bool:
    """Whether `validation` is a holdout, and not the one that the model was trained with."""
    return validation.is_holdout and model_holdout not in (None, format_holdout_note(validation.samples))


def list_holdout_warnings(validation: ValidationSet, model_holdout: str | None) -> list[str]:
    """Return the lines that explain a holdout, and whether it differs from `model_holdout`."""
    if not validation.is_holdout:
        return []
    lines = [f"Scoring only the tenth of the split '{validation.source_split}' that `fyolo train` holds out."]
    if has_other_holdout(validation, model_holdout):
        lines.append(
            "Warning (holdout): the model was trained with other held-out images. If this is its dataset with images "
            "added, removed or renamed, the scores can include training images. Train again, or add a val split."
        )
    return lines


def format_holdout_note(samples: Sequence[Sample]) -> str:
    """Return a text that identifies `samples` wherever their dataset is moved."""
    images = sorted((sample.path.name, *map(int, sample.size_hw)) for sample in samples)
    return f"{len(samples):,} images, digest {hashlib.sha256(ascii(images).encode()).hexdigest()[:16]}"


def exclude_images(samples: Sequence[Sample], excluded: Sequence[Sample]) -> list[Sample]:
    excluded_paths = {sample.path for sample in excluded}
    return [sample for sample in samples if sample.path not in excluded_paths]


def split_holdout(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Hold out a tenth of `samples` in a few blocks of consecutive names, as adjacent video frames are correlated."""
    ordered = sorted(samples, key=_get_natural_sort_key)
    holdout_count = max(1, round(len(ordered) * HOLDOUT_FRACTION))
    block_count = min(MAX_HOLDOUT_BLOCKS, max(1, holdout_count // MIN_HOLDOUT_BLOCK_SIZE))
    block_size = holdout_count // block_count
    # Background images often share a prefix, and a block of only those could not be scored.
    labeled_indices = [index for index, sample in enumerate(ordered) if len(sample.xyxy)]
    centers = (labeled_indices[len(labeled_indices) * (2 * i + 1) // (2 * block_count)] for i in range(block_count))
    held_out = {max(0, center - block_size // 2) + offset for center in centers for offset in range(block_size)}
    return (
        [sample for index, sample in enumerate(ordered) if index not in held_out],
        [sample for index, sample in enumerate(ordered) if index in held_out],
    )


def _get_default_split(dataset: Dataset) -> str:
    has_only_train = "train" in dataset.split_names and "val" not in dataset.split_names
    return "train" if has_only_train else dataset.read_split().name


def _get_natural_sort_key(sample: Sample) -> list[str]:
    """Sorts frame9 before frame10."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(sample.path)))]

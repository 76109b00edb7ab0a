"""Dataset statistics and validation."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.audit import make_leak_problem
from fyolo.data.dataset import Dataset
from fyolo.data.sample import Problem, Sample
from fyolo.data.split_names import NESTED_SPLITS
from fyolo.errors import ImageError
from fyolo.imaging.image_io import read_image
from fyolo.parallel import ordered_map

Fingerprint = bytes | Problem
Progress = Callable[[Iterable[Fingerprint], int], Iterable[Fingerprint]]


class Counts(NamedTuple):
    images: int
    boxes: int
    backgrounds: int
    difficult: int
    crowds: int


@dataclass(frozen=True)
class DatasetReport:
    dataset: Dataset
    splits: dict[str, list[Sample]]  # only the images that decode completely
    unique_samples: list[Sample]  # each file once, however many splits list it
    problems: list[Problem]

    def count_boxes_by_class(self, samples: Sequence[Sample]) -> list[int]:
        class_id = np.concatenate([np.empty(0, np.int64), *(sample.class_id for sample in samples)])
        return [int(box_count) for box_count in np.bincount(class_id, minlength=len(self.dataset.names))]

    def get_min_box_sides(self) -> NDArray[np.float64]:
        """Return each box's shorter side as a fraction of its image, which determines the input size a model needs."""
        return np.concatenate(
            [
                ((sample.xyxy[:, 2:] - sample.xyxy[:, :2]) / sample.size_hw[::-1]).min(1)
                for sample in self.unique_samples
            ]
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": self.dataset.format,
            **count_samples(self.unique_samples)._asdict(),
            "names": list(self.dataset.names),
            "boxes_by_class": self.count_boxes_by_class(self.unique_samples),
            "splits": {name: count_samples(samples)._asdict() for name, samples in self.splits.items()},
            "problems": [problem.message for problem in self.problems],
        }


def check_dataset(dataset: Dataset, progress: Progress = lambda items, _: items) -> DatasetReport:
    """Read every label and decode every image of `dataset`. Raise `DataError` if it has no boxes at all."""
    splits = [dataset.read_split(name) for name in dataset.split_names]
    files = {sample.path: sample.path.resolve() for split in splits for sample in split.samples}
    unique_samples = {files[sample.path]: sample for split in splits for sample in split.samples}
    if not any(len(sample.xyxy) for sample in unique_samples.values()):
        raise dataset.make_no_boxes_error(splits[0])

    fingerprints = dict(
        zip(
            unique_samples,
            progress(ordered_map(_compute_fingerprint, unique_samples.values()), len(unique_samples)),
            strict=True,
        )
    )
    valid_fingerprints = {file: result for file, result in fingerprints.items() if isinstance(result, bytes)}
    readable = {
        split.name: [sample for sample in split.samples if files[sample.path] in valid_fingerprints] for split in splits
    }
    problems = [
        *dataset.list_problems(*dataset.split_names),
        *(result for result in fingerprints.values() if isinstance(result, Problem)),
        *_find_split_leaks(
            (valid_fingerprints[files[sample.path]], name, sample.path)
            for name, samples in readable.items()
            for sample in samples
        ),
    ]
    return DatasetReport(
        dataset, readable, [unique_samples[file] for file in valid_fingerprints], list(dict.fromkeys(problems))
    )


def count_samples(samples: Sequence[Sample]) -> Counts:
    return Counts(
        images=len(samples),
        boxes=sum(len(sample.xyxy) for sample in samples),
        backgrounds=sum(not len(sample.xyxy) for sample in samples),
        difficult=sum(int(sample.difficult.sum()) for sample in samples),
        crowds=sum(int(sample.crowd.sum()) for sample in samples),
    )


def _compute_fingerprint(sample: Sample) -> Fingerprint:
    """Hash the decoded pixels of `sample`, to detect copies that have another name or other metadata."""
    try:
        return hashlib.sha256(read_image(sample.path).data).digest()
    except ImageError as error:
        return Problem("unreadable", str(error))


def _find_split_leaks(images: Iterable[tuple[bytes, str, Path]]) -> Iterator[Problem]:
    copies: dict[bytes, dict[str, Path]] = defaultdict(dict)
    for fingerprint, split, path in images:
        copies[fingerprint].setdefault(split, path)
    for paths_by_split in copies.values():
        if pair := next((pair for pair in combinations(paths_by_split, 2) if set(pair) not in NESTED_SPLITS), None):
            first, second = pair
            yield make_leak_problem(first, paths_by_split[first], second, paths_by_split[second])

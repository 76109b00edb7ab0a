"""The layout of datasets that have one label file per image and no descriptor file: VOC, LabelMe and plain YOLO."""

import filecmp
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from fyolo.data.dataset import Dataset, Reader
from fyolo.data.formats.split_lists import Entry, Splits, read_split_lists
from fyolo.data.matching import ImageIndex
from fyolo.data.paths import list_files
from fyolo.data.sample import Box, Labels, Problem, stack_boxes
from fyolo.data.split_names import DEFAULT_SPLIT, infer_split_name
from fyolo.errors import DataError
from fyolo.imaging.discovery import is_image

LabelReader = Callable[[Path, Path], Labels]  # takes an image and its label file


class Annotation(NamedTuple):
    """The contents of a label file in which classes have names."""

    objects: list[tuple[str, Box]]  # a box gets its class id once every name is known
    size_hw: tuple[float, float] = (0, 0)
    image_name: str = ""
    problems: Sequence[Problem] = ()


@dataclass(frozen=True)
class Layout:
    root: Path
    files: list[Path]
    label_files: dict[Path, Path]  # by image


def match_layout(
    root: Path, suffix: str, is_label_file: Callable[[Path], bool] = bool, other_files: Iterable[Path] = ()
) -> Layout:
    """Pair the images under `root` with the label files there and in `other_files` that have `suffix`."""
    files = list_files(root)
    candidates = [file for file in (*files, *other_files) if file.suffix.lower() == suffix and is_label_file(file)]
    matches = ImageIndex(filter(is_image, files), candidates).matches if candidates else {}
    label_files: dict[Path, Path] = {}
    for file, (images, is_parallel) in sorted(matches.items(), key=lambda item: not item[1].is_parallel):
        for image in images:
            first_file = label_files.setdefault(image, file)
            is_conflict = first_file != file and matches[first_file].is_parallel == is_parallel
            if is_conflict and not filecmp.cmp(first_file, file, shallow=False):
                raise DataError(f"{image}: both {first_file} and {file} label it. Move one of them away.")
    return Layout(root, files, label_files)


def make_dataset(
    layout: Layout, format: str, names: tuple[str, ...], read_labels: LabelReader, problems: Sequence[Problem] = ()
) -> Dataset:
    readers: dict[str, Reader] = {
        name: partial(_read_split, entries, layout.label_files, read_labels)
        for name, entries in _group_splits(layout).items()
    }
    directories = {directory.resolve() for directory in {image.parent for image in layout.label_files}}
    return Dataset(layout.root, format, names, readers, problems, is_image_directory=directories.__contains__)


def make_named_dataset(layout: Layout, format: str, read_annotation: Callable[[Path], Annotation]) -> Dataset | None:
    """Return the dataset for a `format` whose label files have class names, which are sorted to get the class ids."""
    if not layout.label_files:
        return None
    annotations = {file: read_annotation(file) for file in layout.label_files.values()}
    names = tuple(sorted({name for annotation in annotations.values() for name, _ in annotation.objects}))
    class_ids = {name: class_id for class_id, name in enumerate(names)}

    def read_labels(image: Path, file: Path) -> Labels:
        objects, size_hw, image_name, _ = annotations[file]
        boxes = stack_boxes([box._replace(class_id=class_ids[name]) for name, box in objects])
        return Labels(image, file, boxes, declared_hw=size_hw, declared_name=image_name)

    problems = [problem for annotation in annotations.values() for problem in annotation.problems]
    return make_dataset(layout, format, names, read_labels, problems)


def _group_splits(layout: Layout) -> Splits:
    """Return the splits that lists define, and those that the directories of the unlisted images define."""
    images = list(filter(is_image, layout.files))
    label_files = set(layout.label_files.values())
    text_files = (file for file in layout.files if file.suffix.lower() == ".txt" and file not in label_files)
    labeled_directories = {image.parent for image in layout.label_files}
    listed_splits = read_split_lists(text_files, images, labeled_directories)
    listed_images = {entry.image for split in listed_splits.values() for entry in split if isinstance(entry, Entry)}

    @cache
    def get_split_name(directory: Path) -> str | None:
        is_inside = directory.is_relative_to(layout.root)
        return infer_split_name(*directory.relative_to(layout.root).parts) if is_inside else None

    splits: Splits = defaultdict(list)
    labeled_splits = set()
    for image in images:
        if image.parent in labeled_directories and image not in listed_images:
            file = layout.label_files.get(image)
            name = get_split_name(image.parent) or get_split_name((file or image).parent) or DEFAULT_SPLIT
            splits[name].append(Entry(image))
            labeled_splits.update([name] if file else [])
    if listed_splits.keys() - {"val", "test"}:  # the lists define the training images
        labeled_splits.discard(DEFAULT_SPLIT)
    return {name: splits[name] for name in splits if name in labeled_splits or not listed_splits} | listed_splits


def _read_split(
    entries: Iterable[Entry | Problem], label_files: dict[Path, Path], read_labels: LabelReader
) -> Iterator[Labels | Problem]:
    for entry in entries:
        if isinstance(entry, Problem):
            yield entry
            continue
        file = label_files.get(entry.image)
        labels = read_labels(entry.image, file) if file else Labels(entry.image, entry.image, stack_boxes())
        yield replace(labels, reference=entry.reference, list_location=entry.location)

"""The invariant of every format: each label file, annotation and listed image is either used on exactly the image
that it names, or reported.

Readers only pair labels with images. `Dataset` passes every split through this module.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path, PurePosixPath

import numpy as np

from fyolo.data.inventory import has_annotations
from fyolo.data.keypoints import classify_rows
from fyolo.data.matching import DirectoryKey, Match, get_directory_key
from fyolo.data.paths import parse_path
from fyolo.data.sample import Labels, Problem, Split
from fyolo.data.split_names import NESTED_SPLITS
from fyolo.errors import DataError

MAX_EXAMPLES = 3


def audit_entries(entries: Sequence[Labels], shared_files: Collection[Path], problems: list[Problem]) -> list[Labels]:
    """Return one entry for each image whose labels are certain, and append a problem for every other entry.

    `shared_files` are the label files that describe many images.
    """
    entries = _resolve_pose_rows(entries, problems)
    entries = list(_drop_substituted_images(entries, problems))
    entries = list(_merge_repeated_images(entries, problems))
    return list(_drop_ambiguous_stems(entries, shared_files, problems))


def _drop_substituted_images(entries: Sequence[Labels], problems: list[Problem]) -> Iterator[Labels]:
    """Drop each entry whose listed path was shortened until it named another file, as `night/0.png` to `0.png`.

    Removing leading directories is valid only if they are a prefix from another machine. They are not if the last one
    exists here, or if another path in the same list was resolved with some of that prefix intact.
    """

    @cache
    def split_reference(listed: PurePosixPath, actual: Path) -> tuple[DirectoryKey, bool, bool]:
        """Return the prefix that was removed, whether a directory was kept, and whether the prefix is local."""
        prefix, actual_key = get_directory_key(listed.parts), get_directory_key(actual.parts)
        original_length = len(prefix)
        while prefix and prefix[-1:] == actual_key[-1:]:
            prefix, actual_key = prefix[:-1], actual_key[:-1]
        kept_count = original_length - len(prefix)
        parts = listed.parts[-kept_count - 1 :]
        is_local = (
            bool(prefix)
            and get_directory_key(parts[:1]) == prefix[-1:]
            and prefix[-1] not in ("/", "..")
            and os.path.isdir(Path(*actual.parts[: len(actual.parts) - kept_count], *parts))  # noqa: PTH112
        )
        return prefix, kept_count > 0, is_local

    references = [
        (
            entry.location.rpartition(", line ")[0] or entry.location,
            *split_reference(parse_path(entry.reference).parent, entry.image.parent),
        )
        for entry in entries
    ]
    valid_prefixes = {(list_file, prefix) for list_file, prefix, has_directory, _ in references if has_directory}
    for entry, (list_file, prefix, _, is_local) in zip(entries, references, strict=True):
        start = prefix[:1] == ("/",)  # an absolute path is compared only with absolute paths
        if is_local or any((list_file, prefix[:end]) in valid_prefixes for end in range(start, len(prefix))):
            message = f"{entry.location}: '{entry.reference}' does not exist, and {entry.image} is another file."
            problems.append(Problem("missing", f"{message} Add the image, or correct the path."))
        else:
            yield entry


def _merge_repeated_images(entries: Iterable[Labels], problems: list[Problem]) -> Iterator[Labels]:
    for image, (first, *others) in _group_by(entries, lambda entry: entry.image).items():
        if not others:
            yield first
            continue
        has_same_boxes = all(np.array_equal(first.boxes, other.boxes, equal_nan=True) for other in others)
        references = dict.fromkeys(parse_path(entry.reference) for entry in (first, *others))
        if not has_same_boxes and len(references) > 1:
            message = f"{first.location}: {_format_examples(references)} all resolve to {image}, so it is skipped."
            problems.append(Problem("ambiguous", f"{message} Restore the directories of the images."))
            continue
        message = f"{first.location}: {image} is listed {len(others) + 1} times in one split, and is used once."
        problems.append(Problem("duplicate", f"{message} Remove the other entries."))
        boxes = first.boxes if has_same_boxes else np.concatenate([entry.boxes for entry in (first, *others)])
        yield replace(first, boxes=boxes)


def _drop_ambiguous_stems(
    entries: Iterable[Labels], shared_files: Collection[Path], problems: list[Problem]
) -> Iterator[Labels]:
    """Drop images that share a per-image label file, such as a.jpg and a.png, except one that the file names."""
    groups = _group_by(entries, lambda entry: entry.image if entry.source in shared_files else entry.source)
    for source, group in groups.items():
        named = [entry for entry in group if len(group) == 1 or entry.image.name == entry.declared_name]
        if len(named) == 1:
            yield named[0]
        if len(group) > 1:
            outcome = f"only {named[0].image.name} is used" if len(named) == 1 else "they are skipped"
            message = f"{source}: matches {_format_examples([entry.image for entry in group])}, so {outcome}."
            problems.append(Problem("ambiguous", f"{message} Give each image its own stem."))


def _resolve_pose_rows(entries: Sequence[Labels], problems: list[Problem]) -> Sequence[Labels]:
    """Return `entries`, with their polygons read as boxes and keypoints if the split as a whole is a pose dataset."""
    if (kind := classify_rows([shape for entry in entries for shape in entry.polygon_shapes])) == "polygon":
        return entries
    source = next(entry.source for entry in entries if entry.polygon_shapes)
    prefix = f"{source}: the rows of this split with more than 5 numbers"
    if kind == "ambiguous":
        message = f"{prefix} are read as polygons, but could be a box and its keypoints."
        problems.append(Problem("polygon", f"{message} If they are, add kpt_shape to a data.yaml."))
        return entries
    message = f"{prefix} are read as a box and its keypoints, because they are implausible as polygons."
    problems.append(Problem("keypoints", f"{message} To confirm that, add kpt_shape to a data.yaml."))
    return [entry if entry.pose_boxes is None else replace(entry, boxes=entry.pose_boxes) for entry in entries]


def audit_label_files(
    split: Split, entries: Sequence[Labels], matches: Mapping[Path, Match], is_other_split: Callable[[Path], bool]
) -> None:
    """Report in `split` the label files in `matches` that `entries` do not use, unless another split may use them.

    Raise `DataError` if one has the only labels of an image, which would otherwise be used as a background.
    """
    split.accounted_files.update(entry.source for entry in entries)
    suffixes = {entry.source.suffix.lower() for entry in entries if entry.source != entry.image}
    is_labeled = {entry.image: entry.source != entry.image for entry in entries}
    required_files: list[Path] = []
    unused_files: list[Path] = []
    for file, (images, _) in matches.items():
        if file in split.accounted_files:
            continue
        if any(image in is_labeled for image in images):
            if has_annotations(file):
                is_required = len(images) == 1 and not is_labeled[images[0]]
                (required_files if is_required else unused_files).append(file)
        elif images and (file.suffix.lower() in suffixes or not suffixes):
            continue  # another split may use it: see `find_unlisted_files`
        elif is_other_split(file.parent) or not has_annotations(file):
            continue
        elif images:
            unused_files.append(file)
        else:
            message = f"{file}: is not used, as no image named {file.stem} belongs to it."
            split.problems.append(Problem("no image", f"{message} Add the image, or rename or delete the file."))
            split.accounted_files.add(file)
    if required_files:
        raise DataError(
            f"{_format_examples(required_files)}: in another format or directory than the other label files, so their "
            "images would be used as backgrounds. Convert or move them to match the others."
        )
    split.accounted_files.update(unused_files)
    split.problems.extend(_summarize_files(unused_files, "not used, as the dataset's labels come from other files"))


def audit_splits(splits: Sequence[Split], class_names: Sequence[str]) -> Iterator[Problem]:
    """Report what is inconsistent between `splits`."""
    for first, second in combinations(splits, 2):
        if {first.name, second.name} not in NESTED_SPLITS:
            images = {sample.path for sample in first.samples}
            for sample in second.samples:
                if sample.path in images:
                    yield make_leak_problem(first.name, sample.path, second.name, sample.path)
        for source, image in second.images_by_source.items():
            if (other_image := first.images_by_source.get(source, image)) != image:
                raise DataError(f"{source}: matches both {other_image} and {image}. Give each image its own stem.")
    class_ids = {split.name: {id for sample in split.samples for id in sample.class_id.tolist()} for split in splits}
    if "train" in class_ids and (unseen_ids := class_ids.get("val", set()) - class_ids["train"]):
        unseen_names = _format_examples([repr(class_names[class_id]) for class_id in sorted(unseen_ids)])
        message = f"Classes with boxes in val and none in train: {unseen_names}."
        yield Problem("unseen class", f"{message} Check that both splits use the same names, or label more images.")


def find_unlisted_files(splits: Sequence[Split], matches: Mapping[Path, Match]) -> Iterator[Problem]:
    """Report the label files in `matches` that are neither used nor reported by `splits`, which are all the splits."""
    accounted_files = {file for split in splits for file in split.accounted_files}
    files = [file for file in matches if file not in accounted_files and has_annotations(file)]
    return _summarize_files(files, "not used, as no split lists their images")


def make_leak_problem(first_split: str, first_image: Path, second_split: str, second_image: Path) -> Problem:
    copy_note = f" (as {second_image})" if first_image != second_image else ""
    message = f"{first_image}: is in {first_split} and also in {second_split}{copy_note}."
    return Problem("in two splits", f"{message} Remove it from one of them.")


def _summarize_files(files: Iterable[Path], reason: str) -> Iterator[Problem]:
    for directory, group in _group_by(files, lambda file: file.parent).items():
        examples = _format_examples([file.name for file in group])
        yield Problem("unused", f"{directory}: label files {reason}: {examples}.")


def _group_by[T](items: Iterable[T], get_key: Callable[[T], Path]) -> dict[Path, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def _format_examples(items: Collection[object]) -> str:
    examples = ", ".join(map(str, list(items)[:MAX_EXAMPLES]))
    return examples + f" and {len(items) - MAX_EXAMPLES:,} more" * (len(items) > MAX_EXAMPLES)

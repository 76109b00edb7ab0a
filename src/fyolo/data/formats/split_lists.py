"""Text files that list the images of a split: VOC's `ImageSets/Main/*.txt`, and `train.txt` or `test.txt` elsewhere."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fyolo.data.inventory import has_annotations, read_prefix
from fyolo.data.matching import MAX_CANDIDATES, DirectoryKey, get_directory_key, normalize_stem
from fyolo.data.paths import parse_path
from fyolo.data.sample import MAX_LIST_BYTES, Problem
from fyolo.data.split_names import SPLIT_WORDS, infer_split_name
from fyolo.errors import DataError
from fyolo.files import read_text
from fyolo.imaging.discovery import is_image

CLASS_LIST_PATTERN = re.compile(r".+_(train|val|trainval|test)")  # VOC's lists for one class, as in cat_train.txt
CLASS_FLAG_PATTERN = re.compile(r"\s+(-1|0|1)$")  # whether the image has that class
IMAGE_LINE_PATTERN = re.compile(rb"\A\s*.*\.(jpe?g|png|webp|bmp|tiff?)\s*$", re.IGNORECASE | re.MULTILINE)


class Entry(NamedTuple):
    image: Path
    reference: str = ""  # the line that lists `image`
    location: str = ""


Splits = dict[str, list[Entry | Problem]]


def read_list(file: Path) -> list[tuple[str, str]]:
    """Return each entry of the list `file`, with its location for messages."""
    lines = enumerate(map(str.strip, read_text(file, DataError, MAX_LIST_BYTES).split("\n")), 1)
    return [(line, f"{file}, line {number}") for number, line in lines if line and not line.startswith("#")]


def read_split_lists(
    text_files: Iterable[Path], images: Sequence[Path], labeled_directories: Collection[Path]
) -> Splits:
    """Return the splits that the lists among `text_files` define."""
    split_names = _find_split_lists(text_files)
    if not split_names:
        return {}
    # A list applies to the nearest directory above it that has images: VOCdevkit has lists for each year.
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.parent].append(image)
    directories_by_ancestor = defaultdict(list)
    for directory in images_by_directory:
        for ancestor in (directory, *directory.parents):
            directories_by_ancestor[ancestor].append(directory)
    get_index = cache(lambda base: _ListIndex(base, {d: images_by_directory[d] for d in directories_by_ancestor[base]}))

    splits: Splits = defaultdict(list)
    seen_class_entries = set()
    for file, split_name in split_names.items():
        index = get_index(next(filter(directories_by_ancestor.__contains__, file.parents)))
        lines = read_list(file)
        # Lines without directories may name nested images, unless the list shows that its paths are complete.
        is_nested = not any(index.find_images(CLASS_FLAG_PATTERN.sub("", line), False) for line, _ in lines)
        for line, location in lines:
            if _is_class_list(file):
                line = CLASS_FLAG_PATTERN.sub("", line)
                if (file.parent, split_name, line) in seen_class_entries:
                    continue
                seen_class_entries.add((file.parent, split_name, line))
            candidates = index.find_images(line, is_nested) or index.find_images(
                CLASS_FLAG_PATTERN.sub("", line), is_nested
            )
            splits[split_name] += _select_images(candidates, line, location, split_name, labeled_directories)
        splits.setdefault(split_name, [])
    return splits


def _find_split_lists(text_files: Iterable[Path]) -> dict[Path, str]:
    split_names, class_lists = {}, {}
    for file in text_files:
        if _is_class_list(file):
            class_lists[file] = file.stem.rpartition("_")[2]
        elif _is_in_voc_list_directory(file):
            split_names[file] = SPLIT_WORDS.get(file.stem.lower(), file.stem)
        elif (name := infer_split_name(file.stem)) and file.parent.parent.name.lower() != "imagesets":
            prefix = read_prefix(file)
            is_list = bool(prefix.strip()) if file.stem.lower() in SPLIT_WORDS else IMAGE_LINE_PATTERN.match(prefix)
            if is_list and not has_annotations(file):
                split_names[file] = name
    # Converters write train.txt next to a VOC dataset, from its own lists.
    split_names = {file: name for file, name in split_names.items() if _is_in_voc_list_directory(file)} or split_names
    defined = {(file.parent, name) for file, name in split_names.items()}
    return split_names | {file: name for file, name in class_lists.items() if (file.parent, name) not in defined}


def _is_in_voc_list_directory(file: Path) -> bool:
    directory = "/".join(file.parts[-3:-1]).lower()
    return directory == "imagesets/main" or directory.endswith("/imagesets")


def _is_class_list(file: Path) -> bool:
    return _is_in_voc_list_directory(file) and bool(CLASS_LIST_PATTERN.fullmatch(file.stem))


def _select_images(
    images: Sequence[Path], line: str, location: str, split_name: str, labeled_directories: Collection[Path]
) -> Sequence[Entry | Problem]:
    if not images:
        return [Problem("missing", f"{location}: there is no image named '{line}'. Add it.")]
    if 1 < len(images) <= MAX_CANDIDATES:
        images = [image for image in images if image.name == parse_path(line).name] or images
        images = [image for image in images if infer_split_name(*image.parts[-3:-1]) == split_name] or images
        images = [image for image in images if image.parent in labeled_directories] or images  # not their masks
    if len({image.parent for image in images[:MAX_CANDIDATES]}) > 1:
        message = f"{location}: '{line}' matches both {images[0]} and {images[-1]}, and is skipped."
        return [Problem("ambiguous", f"{message} Add the directory to the line.")]
    return [Entry(image, line, location) for image in images]


class _ListIndex:
    """The images under `base`, by stem and by each suffix of their directory key."""

    def __init__(self, base: Path, images_by_directory: dict[Path, list[Path]]) -> None:
        self._exact: dict[tuple[DirectoryKey, str], list[Path]] = defaultdict(list)
        self._nested: dict[tuple[DirectoryKey, str], list[Path]] = defaultdict(list)
        for directory, images in images_by_directory.items():
            key = get_directory_key(directory.relative_to(base).parts)
            for image in images:
                stem = normalize_stem(image.stem)
                self._exact[key, stem].append(image)
                for start in range(1, len(key) + 1):
                    self._nested[key[start:], stem].append(image)

    def find_images(self, line: str, is_nested: bool) -> list[Path]:
        """Return the images that `line` names. The suffix is optional, as are leading directories if `is_nested`."""
        path = parse_path(line)
        key = get_directory_key(path.parent.parts)
        for stem in map(normalize_stem, (path.stem, path.name) if is_image(path) else (path.name,)):
            if images := self._exact.get((key, stem)) or (is_nested and self._nested.get((key, stem))):
                return images
            for start in range(1, len(key) + 1):
                if images := self._exact.get((key[start:], stem)):
                    return images
        return []

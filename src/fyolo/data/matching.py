"""Find the image that a per-image label file names, in time proportional to the number of files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fyolo.data.split_names import SPLIT_WORDS, infer_split_name
from fyolo.imaging.discovery import SUFFIXES

DirectoryKey = tuple[str, ...]

IMAGE_DIRECTORIES = ("images", "jpegimages")
MAX_CANDIDATES = 16  # a name that more images have identifies none of them

_ROLE_WORD = re.compile(r"(jpeg)?images?|imgs?|photos?|pictures?|labels?|annotations?|anns?|xmls?|jsons?")


class Match(NamedTuple):
    images: Sequence[Path]  # several if the name is ambiguous
    is_parallel: bool  # whether the label file and the images have the same `get_directory_key`


@lru_cache(maxsize=1 << 16)
def _normalize_directory_name(name: str) -> str:
    words = re.split(r"[ _-]", unicodedata.normalize("NFC", name))
    return "_".join(SPLIT_WORDS.get(word.lower(), word) for word in words if not _ROLE_WORD.fullmatch(word.lower()))


def is_role_directory(name: str) -> bool:
    """Return whether the directory `name` states only a kind of file, as `images` and `Annotations` do."""
    return not _normalize_directory_name(name)


def get_directory_key(parts: Iterable[str]) -> DirectoryKey:
    """Return `parts` without role words, so that `images/valid/day` and `val_labels/day` have the same key."""
    return tuple(filter(None, map(_normalize_directory_name, parts)))


def normalize_stem(stem: str) -> str:
    return unicodedata.normalize("NFC", stem)


def list_image_stems(label_file: Path) -> list[str]:
    """Return the image stems that `label_file` may name, best first: its own, percent-decoded, or `a` for a.jpg.xml."""
    stems = [label_file.stem, unquote(label_file.stem)]
    inner_stem, dot, suffix = stems[-1].rpartition(".")
    return list(dict.fromkeys(map(normalize_stem, stems + [inner_stem] * (dot + suffix.lower() in SUFFIXES))))


class ImageIndex:
    """Matches the `label_files` of a directory tree to its `images`, by stem and by directory."""

    def __init__(self, images: Iterable[Path], label_files: Iterable[Path]) -> None:
        self._get_key = cache(lambda directory: get_directory_key(directory.parts))
        self._images: dict[tuple[DirectoryKey, str], list[Path]] = defaultdict(list)
        for image in images:
            self._images[self._get_key(image.parent), normalize_stem(image.stem)].append(image)
        parallel_images = {file: self._find_parallel_images(file) for file in label_files}
        parallel_directories = {file.parent for file, images in parallel_images.items() if images}
        self._label_keys = {self._get_key(file.parent) for file in parallel_images}
        paired_directories = {images[0].parent for images in parallel_images.values() if images}
        self.matches = {file: Match(images, True) for file, images in parallel_images.items()}
        # If either directory has a parallel one, a file elsewhere with the same stem belongs to another image.
        for file in parallel_images:
            if file.parent not in parallel_directories:
                images = [image for image in self._find_other_images(file) if image.parent not in paired_directories]
                self.matches[file] = Match(images, False)

    def _find_parallel_images(self, file: Path) -> list[Path]:
        key = self._get_key(file.parent)
        images = next(filter(None, (self._images.get((key, stem)) for stem in list_image_stems(file))), [])
        return self._select_nearest(file, images)

    def _find_other_images(self, file: Path) -> list[Path]:
        key = self._get_key(file.parent)
        for stem in list_image_stems(file):
            groups = [images for part in ("", *key) if (images := self._images_by_part.get((part, stem)))]
            if candidates := min(groups, key=len, default=None):
                if len(candidates) > MAX_CANDIDATES:
                    return []
                compatible = [image for image in candidates if self._is_compatible(key, self._get_key(image.parent))]
                return self._select_nearest(file, compatible)
        return []

    def _is_compatible(self, label_key: DirectoryKey, image_key: DirectoryKey) -> bool:
        """Return False if the keys differ in a name that distinguishes images: `labels/day` and `images/night`."""
        label_only, image_only = {*label_key} - {*image_key}, {*image_key} - {*label_key}
        if not (label_only and image_only):
            return True
        if label_only & self._image_parts or image_only & self._label_parts:
            return False
        split_names = {infer_split_name(*sorted(label_only)), infer_split_name(*sorted(image_only))}
        return len(split_names - {None}) < 2

    def _select_nearest(self, file: Path, images: list[Path]) -> list[Path]:
        """Rank `images` of one stem, such as a photo in `JPEGImages` and its mask in `SegmentationClass`."""
        if len(images) < 2:
            return images
        scores = [
            (
                image.parent == file.parent,
                len({*self._get_key(image.parent)} & {*self._get_key(file.parent)}),
                len({*image.parent.parts} & {*file.parent.parts}),
                any(part.lower() in IMAGE_DIRECTORIES for part in {*image.parent.parts} - {*file.parent.parts}),
                image.name == file.stem,
            )
            for image in images
        ]
        best_score = max(scores)
        return [image for image, score in zip(images, scores, strict=True) if score == best_score]

    @cached_property
    def _images_by_part(self) -> dict[tuple[str, str], list[Path]]:
        """The images for each stem and each part of their directory key. The part "" has all images of the stem."""
        index: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for (key, stem), images in self._images.items():
            for part in {"", *key}:
                index[part, stem] += images
        return index

    @cached_property
    def _image_parts(self) -> set[str]:
        return {part for key, _ in self._images for part in key}

    @cached_property
    def _label_parts(self) -> set[str]:
        return {part for key in self._label_keys for part in key}

"""Locate the files of a dataset, which has usually been moved since its paths were written."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from fyolo.data.sample import MAX_FILES, MAX_SETTINGS_BYTES, Problem
from fyolo.data.split_names import SPLIT_WORDS
from fyolo.errors import DataError
from fyolo.imaging.discovery import is_ignored_file, natural_sort_key

MAX_DEPTH = 16  # directory levels between a dataset's root and its images
DIRECTORY_ALIASES = {"val": ("valid", "validation"), "valid": ("val", "validation"), "validation": ("val", "valid")}


class PathResolver:
    """Resolves a path from a dataset file against each of `bases`: as is, then with more leading parts removed."""

    def __init__(self, *bases: Path) -> None:
        self.bases = bases

    def find_path(self, path_text: str) -> Path | None:
        path = next(filter(os.path.exists, self._list_candidates(parse_path(path_text))), None)
        return path and normalize_path(path)

    def require_path(self, path_text: str, location: str) -> Path:
        if path := self.find_path(path_text):
            return path
        raise DataError(self.format_not_found(path_text, location))

    def format_not_found(self, path_text: str, location: str) -> str:
        tried = ", ".join(map(str, self._list_candidates(parse_path(path_text))))
        return f"{location}: '{path_text}' does not exist. Correct the path. Tried: {tried}"

    def find_images(self, references: Sequence[tuple[str, str]]) -> list[Path | Problem]:
        """Resolve `references`, which are pairs of an image path and its location. Each directory is resolved once."""
        paths = [parse_path(path_text) for path_text, _ in references]
        names = defaultdict(list)
        for path in paths:
            names[path.parent].append(path.name)
        directories = {parent: self._find_directories(parent, names[parent]) for parent in names}
        results: list[Path | Problem] = []
        for path, (path_text, location) in zip(paths, references, strict=True):
            tried = [directory / path.name for directory in directories[path.parent]]
            if image := next(filter(os.path.isfile, tried), None):
                results.append(image)
            else:
                message = f"{location}: '{path_text.strip()}' does not exist. Add it."
                results.append(Problem("missing", f"{message} Tried: {', '.join(map(str, tried))}"))
        return results

    def _find_directories(self, path: PurePosixPath, names: list[str]) -> list[Path]:
        """Return the first candidate for `path` that has any of `names`, and its siblings among the candidates.

        A file that is missing there must not be replaced by one with the same name in a less specific directory.
        """
        candidates = self._list_candidates(path, min_part_count=0)
        directories = [normalize_path(directory) for directory in candidates if os.path.isdir(directory)]  # noqa: PTH112
        for first in directories:
            if any(os.path.isfile(first / name) for name in names):  # noqa: PTH113
                return [
                    directory for directory in dict.fromkeys((first, *directories)) if directory.parent == first.parent
                ]
        return directories or candidates[:1]

    def _list_candidates(self, path_text: PurePosixPath, min_part_count: int = 1) -> list[Path]:
        parts = [part for part in path_text.parts if part not in ("/", "..")][-MAX_DEPTH:]
        # Shortening "valid/images" to "images" would find the images of another split.
        keyword_depths = (count for count, part in enumerate(reversed(parts[-2:]), 1) if part.lower() in SPLIT_WORDS)
        suffixes = [parts[start:] for start in range(len(parts) - next(keyword_depths, min_part_count) + 1)]
        relocated = [
            base.joinpath(*variant)
            for suffix in suffixes
            for variant in _iter_alias_variants(suffix)
            for base in self.bases
        ]
        literal = [base / path_text for base in self.bases]
        # Roboflow writes "../train/images" for a directory next to the YAML file, so that precedes the literal path.
        preferred = relocated[:1] if path_text.parts[:1] == ("..",) and parts else []
        return list(dict.fromkeys([*preferred, *literal, *relocated]))


def normalize_path(path: Path) -> Path:
    """Remove `..` from `path`, so that paths of one file compare equal. Later symlinks are kept."""
    if ".." not in path.parts:
        return path
    end = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:end]).resolve().joinpath(*path.parts[end:])


def parse_path(path_text: str) -> PurePosixPath:
    return PurePosixPath(os.path.expanduser(path_text.strip().strip('"')).replace("\\", "/"))  # noqa: PTH111


def _iter_alias_variants(parts: list[str]) -> Iterator[list[str]]:
    yield parts
    for index, part in enumerate(parts):
        for alias in DIRECTORY_ALIASES.get(part, ()):
            yield [*parts[:index], alias, *parts[index + 1 :]]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and not is_ignored_file(name)


def list_directory(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the sorted entries of `directory` that match `pattern` and are not hidden; none if it is unreadable."""
    return sorted(path for path in directory.glob(pattern) if _is_visible(path.name))


def list_files(root: Path) -> list[Path]:
    """Return the sorted files in `root` and each directory below it. Symlinks are followed, to each directory once."""
    files: list[Path] = []
    seen: set[Path] = set()
    file_count = 0
    for parent, directories, names in os.walk(root, followlinks=True):
        directory = Path(parent)
        if directory.resolve() in seen:
            directories.clear()
            continue
        seen.add(directory.resolve())
        directories[:] = sorted(filter(_is_visible, directories), key=natural_sort_key)
        if (file_count := file_count + len(names)) > MAX_FILES:
            raise DataError(f"{root}: exceeds the limit of {MAX_FILES:,} files. Pass the dataset's own directory.")
        files += map(directory.joinpath, sorted(filter(_is_visible, names), key=natural_sort_key))
    return files


def find_settings_file(path: Path, suffixes: tuple[str, ...], key: str) -> Path | None:
    """Return `path` if it has one of `suffixes`, or else None.

    If `path` is a directory, return its one file with such a suffix in which a line starts with `key`.
    """
    if not path.is_dir():
        return path if path.suffix.lower() in suffixes else None
    pattern = re.compile(rf"^\W{{0,8}}{key}".encode(), re.MULTILINE | re.IGNORECASE)
    files = [file for file in list_directory(path) if file.suffix.lower() in suffixes and file.is_file()]
    default_files = [file for file in files if file.stem.lower() in ("data", "obj")]
    matches = default_files or [
        candidate
        for candidate in files
        if candidate.stat().st_size <= MAX_SETTINGS_BYTES and pattern.search(candidate.read_bytes())
    ]
    if len(matches) > 1:
        raise DataError(
            f"{path}: {' and '.join(file.name for file in matches)} each describe a dataset. Pass one of them."
        )
    return matches[0] if matches else None

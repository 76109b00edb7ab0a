"""Find image files."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from fyolo.errors import ImageError
from fyolo.files import StrPath

# HEIC cannot be decoded. It is listed so that iPhone photos are reported by name instead of silently skipped.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"}
)
_IGNORED_NAMES = frozenset(
    {
        ".DS_Store",
        "Thumbs.db",
        "desktop.ini",
        "__MACOSX",
        "@eaDir",
        "$RECYCLE.BIN",
        "lost+found",
        "System Volume Information",
    }
)


def is_ignored_file(name: str) -> bool:
    """Return whether `name` is a metadata file or directory that an operating system or a NAS creates."""
    return name in _IGNORED_NAMES or name.startswith("._")


def is_image(path: PurePath) -> bool:
    """Return whether `path` has an image suffix and is not hidden. The file is not read."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def natural_sort_key(path: StrPath) -> str:
    """Return a sort key for `path` that orders frame2 before frame10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), os.fspath(path)) + f"\0{path}"


def find_images(directory: Path) -> list[Path]:
    return list(walk_images(directory))


def walk_images(directory: Path, predicate: Callable[[PurePath], bool] = is_image) -> Iterator[Path]:
    """Yield the files in `directory` that match `predicate`, then those in each subdirectory, in natural order."""
    for name, subdirectories, files in os.walk(directory, onerror=_raise_walk_error, followlinks=True):
        parent = Path(name)
        subdirectories[:] = sorted(
            (child for child in subdirectories if _should_descend(parent / child)), key=natural_sort_key
        )
        yield from filter(predicate, map(parent.joinpath, sorted(files, key=natural_sort_key)))


def _should_descend(directory: Path) -> bool:
    if directory.name.startswith(".") or is_ignored_file(directory.name):
        return False
    # A symlink cycle.
    return not (directory.is_symlink() and any(map(directory.samefile, directory.absolute().parents)))


def _raise_walk_error(error: OSError) -> None:
    raise ImageError(f"{error.filename}: {error.strerror}. Check the path and its permissions.") from error

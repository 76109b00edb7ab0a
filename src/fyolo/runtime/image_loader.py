"""Decode a detector's input again when a result is drawn, so that the result retains no pixels."""

import os
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fyolo.errors import ImageError
from fyolo.imaging.image_io import read_image
from fyolo.model.model import Pixels


def make_image_loader(image: object) -> Callable[[], Pixels] | None:
    """Return a picklable function that decodes `image`, or None unless it is a regular file's path or `bytes`."""
    if isinstance(image, bytes):
        return partial(read_image, image)
    if isinstance(image, (str, os.PathLike)) and (version := _read_file_version(Path(image))):
        return partial(_read_unchanged_file, Path(image).absolute(), version)
    return None


def _read_unchanged_file(path: Path, version: tuple[int, int]) -> Pixels:
    if _read_file_version(path) != version:
        raise ImageError(
            f"{path}: was changed or removed after detection, so the boxes may not belong to it. "
            "Draw before changing the file, pass the file's bytes to the detector, or pass the original as `image`."
        )
    return read_image(path)


def _read_file_version(path: Path) -> tuple[int, int] | None:
    """Return the size and modification time of `path`, or None unless it is a regular file: a pipe is read once."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None

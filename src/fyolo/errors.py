"""The exception hierarchy, and the guard that reports a missing extra.

Each message names the file, the line number if there is one, the cause and a hint.
"""

from collections.abc import Iterator
from contextlib import contextmanager


class FyoloError(Exception):
    """The base class of every error that a user can cause and fix."""


class ModelError(FyoloError):
    """A model, cfg, weights or names file cannot be used."""


class ImageError(FyoloError):
    """An image cannot be read."""


class VideoError(FyoloError):
    """A video, a camera or a stream cannot be read."""


class DataError(FyoloError):
    """A dataset or its labels cannot be used."""


class NotADatasetError(DataError):
    """A file or directory matches no supported dataset format."""


class OptionError(FyoloError, ValueError):
    """An option's value is invalid, or conflicts with another option."""


class OutputError(FyoloError):
    """A result cannot be written."""


class MissingExtraError(FyoloError, ImportError):
    """A feature requires packages that are not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of `extra`'s packages, and raise `MissingExtraError` if one is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the '{extra}' extra ({error.name} is missing). "
            f'In your clone of fyolo, run: pip install ".[{extra}]"'
        ) from error

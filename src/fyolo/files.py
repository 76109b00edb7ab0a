"""Size-limited text reading, atomic file writing, and the on-disk cache."""

import hashlib
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fyolo.errors import FyoloError, OutputError

StrPath = str | os.PathLike[str]


def read_text(path: Path, error_type: type[FyoloError], max_bytes: int) -> str:
    """Read a UTF-8 file of at most `max_bytes`, without its BOM and with universal newlines, or raise `error_type`."""
    try:
        if path.stat().st_size > max_bytes:
            raise error_type(
                f"{path}: larger than the limit of {max_bytes:,} bytes for this file type. Check the path."
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise error_type(f"{path}: not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise error_type(f"{path}: {error.strerror}. Check the path.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which atomically replaces `path` if the block succeeds."""
    temporary_path = path.parent / f".partial-{secrets.token_hex(6)}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise OutputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, with an fsync so that a power failure cannot truncate it."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@dataclass(frozen=True)
class FileCache:
    """A subdirectory of the user's cache directory, or of `FYOLO_CACHE`, that keeps the newest `max_entry_count` files.

    Entries may be executed as machine code, so one is used only if its checksum matches and no other user can write it.
    If the cache cannot be read or written, the content is built again and no error is raised.
    """

    name: str
    suffix: str
    max_entry_count: int

    @property
    def directory(self) -> Path:
        from platformdirs import user_cache_path

        return Path(os.environ.get("FYOLO_CACHE") or user_cache_path("fyolo")) / self.name

    def get_or_build(self, key: bytes, build: Callable[[], bytes]) -> bytes:
        """Return the cached content for `key`. On a miss, call `build` and cache its result."""
        path = self.directory / (hashlib.sha256(key).hexdigest() + self.suffix)
        with suppress(OSError), path.open("rb") as file:
            if _is_private(path.parent.stat()) and _is_private(os.fstat(file.fileno())):
                checksum, content = file.read(32), file.read()
                if checksum == _compute_checksum(path, content):
                    return content
        content = build()
        with suppress(OSError, OutputError):
            self._write_entry(path, _compute_checksum(path, content) + content)
        return content

    def _write_entry(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        with atomic_write(path) as temporary_path:
            temporary_path.touch(mode=0o600)
            temporary_path.write_bytes(content)
        for expired_path in sorted(path.parent.glob(f"*{self.suffix}"), key=os.path.getmtime)[: -self.max_entry_count]:
            expired_path.unlink()


@cache
def compute_source_digest(*patterns: str) -> bytes:
    """Hash this package's source files that match the glob `patterns`, for a cache key."""
    paths = sorted(path for pattern in patterns for path in Path(__file__).parent.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.stem.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows has no such permission bits, and protects the user profile itself
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

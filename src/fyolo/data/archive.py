"""Extract a zipped dataset into the user's cache directory, once for each version of the archive."""

import hashlib
import lzma
import os
import shutil
import tempfile
import zlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from platformdirs import user_cache_path

from fyolo.data.sample import MAX_FILES
from fyolo.errors import DataError

MAX_EXTRACTED_BYTES = 64 << 30
MAX_COMPRESSION_RATIO = 100  # images compress by far less
MIN_RATIO_CHECK_BYTES = 256 << 20

# RuntimeError: encryption or an unknown compression method. ValueError: a name that is not UTF-8.
_ARCHIVE_ERRORS = (BadZipFile, EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)


def extract_archive(file: Path) -> Path:
    """Return a directory with the contents of the zip `file`. It gets its name only when it is complete."""
    cache_directory = Path(os.environ.get("FYOLO_CACHE") or user_cache_path("fyolo")).resolve() / "datasets"
    try:
        with ZipFile(file, metadata_encoding="utf-8") as archive:
            members = _list_members(file, archive)
            manifest = [(str(path), member.CRC, member.file_size) for path, member in members.items()]
            directory = cache_directory / hashlib.sha256(repr(manifest).encode()).hexdigest()[:16]
            if not all((directory / path).is_file() for path in members):
                _extract_members(file, archive, members, directory)
            return directory
    except _ARCHIVE_ERRORS as error:
        raise DataError(f"{file}: cannot be extracted ({error}). Extract it, and pass the directory.") from error


def _list_members(file: Path, archive: ZipFile) -> dict[PurePosixPath, ZipInfo]:
    # `ZipFile` never returns more bytes than a member declares, so the declared sizes bound the output.
    byte_count = sum(member.file_size for member in archive.infolist())
    max_bytes = min(MAX_EXTRACTED_BYTES, max(MIN_RATIO_CHECK_BYTES, MAX_COMPRESSION_RATIO * file.stat().st_size))
    if byte_count > max_bytes or len(archive.infolist()) > MAX_FILES:
        raise DataError(
            f"{file}: {len(archive.infolist()):,} files of {byte_count:,} bytes exceed the limit of {MAX_FILES:,} "
            f"files and {max_bytes:,} bytes for this archive. Extract it, and pass the directory."
        )
    members = {}
    for member in archive.infolist():
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if member.filename.endswith(("/", "\\")):
            continue
        if ".." in path.parts or PureWindowsPath(member.filename).anchor or path in members:
            raise DataError(f"{file}: the path '{member.filename}' is repeated or outside the archive. Zip it again.")
        members[path] = member
    if not members:
        raise DataError(f"{file}: the archive is empty. Export the dataset again.")
    return members


def _extract_members(file: Path, archive: ZipFile, members: dict[PurePosixPath, ZipInfo], directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    if (byte_count := sum(member.file_size for member in members.values())) > shutil.disk_usage(directory.parent).free:
        raise DataError(f"{file}: needs {byte_count:,} free bytes in {directory.parent}. Set FYOLO_CACHE to move it.")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "contents")
        for path, member in members.items():
            (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
            # Symlinks become regular files. Mode "x" detects names that differ only in case, where those collide.
            with archive.open(member) as source, (staging_directory / path).open("xb") as target:
                shutil.copyfileobj(source, target)
        if not all((directory / path).is_file() for path in members):  # another process may have finished first
            shutil.rmtree(directory, ignore_errors=True)
            staging_directory.rename(directory)

"""Write an export that is a directory, which may also contain the user's own files."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fyolo.errors import OutputError
from fyolo.files import write_bytes

MANIFEST_NAME = ".fyolo-export"  # the digest and the name of each file that was written, as sha256sum prints them
STAGING_NAME = ".partial-export"


def write_export(output_directory: Path, files: Mapping[str, bytes]) -> None:
    """Create `output_directory` atomically. If it exists, overwrite only files that match its manifest's checksums.

    If the process is killed, the directory never mixes the files of two exports, and the next export cleans up.
    """
    manifest = b"".join(_format_manifest_entry(name, content) for name, content in files.items())
    staged_files = {**files, MANIFEST_NAME: manifest}
    # The staging directories have fixed names, by which the next export finds those of a killed one.
    name_digest = hashlib.sha256(os.fsencode(output_directory.name)).hexdigest()[:12]
    sibling_directory = output_directory.parent / f"{STAGING_NAME}-{name_digest}"
    try:
        shutil.rmtree(sibling_directory, ignore_errors=True)
        if output_directory.exists():
            _check_replaceable(output_directory, files)
            with _stage_files(output_directory / STAGING_NAME, staged_files) as staging_directory:
                # The manifest changes only while none of `files` exists, so it matches those that exist at any time.
                for name in files:
                    (output_directory / name).unlink(missing_ok=True)
                for name in (MANIFEST_NAME, *files):
                    (staging_directory / name).replace(output_directory / name)
        else:
            with _stage_files(sibling_directory, staged_files):
                sibling_directory.rename(output_directory)
    except OSError as error:
        raise OutputError(f"{output_directory}: cannot be written ({error.strerror}). Choose another --out.") from error


def _check_replaceable(output_directory: Path, files: Mapping[str, bytes]) -> None:
    if not output_directory.is_dir():
        raise OutputError(f"{output_directory}: is a file, and this export is a directory. Choose another --out.")
    manifest_path = output_directory / MANIFEST_NAME
    previous_entries = manifest_path.read_bytes().splitlines(keepends=True) if manifest_path.exists() else []
    for name, content in files.items():
        path = output_directory / name
        known_entries = (*previous_entries, _format_manifest_entry(name, content))
        if path.exists() and _format_manifest_entry(name, path.read_bytes()) not in known_entries:
            raise OutputError(f"{path}: was edited, or is not from an export. Move it, or choose another --out.")


@contextmanager
def _stage_files(staging_directory: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield `staging_directory` with only `files` in it, and remove it afterwards."""
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        for name, content in files.items():
            write_bytes(staging_directory / name, content)
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _format_manifest_entry(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()

"""ONNX import: another program's detector as a `Model`. Only an import that is not cached needs the `onnx` package.

| Module                                   | Step                                                                  |
|------------------------------------------|-----------------------------------------------------------------------|
| `protobuf`, `source_graph`, `evaluator`  | Parse the file, infer shapes and fold constants at a fixed input size |
| `tail`, `decoder`, `families`            | Cut after the head convolutions, and recognize what follows them      |
| `body`, `patterns`, `views`, `attention` | Convert what precedes them, with `network_builder`                    |
| `importer`                               | Run these steps, and verify the result against the file               |
| `passthrough`, `output_layouts`          | Instead of converting, prepare the file for another runtime           |
"""

import pickle
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from fyolo.errors import ModelError, require_extra
from fyolo.files import FileCache, compute_source_digest
from fyolo.model.model import Model, check_file_size

IMPORT_CACHE = FileCache("imported", ".pickle", max_entry_count=20)

# Serialized key-value entries, which can be found without parsing the file.
_FYOLO_METADATA_ENTRY = b"\n\x0chead_tensors\x12"
EXTERNAL_DATA_ENTRY = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")


def read_onnx_bytes(path: Path) -> bytes:
    try:
        size = check_file_size(path)
        with path.open("rb") as file:
            return file.read(size)  # bounded, as a device has no end
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}. Check the path.") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}. Check the path.") from None


def is_fyolo_export(content: bytes) -> bool:
    return content.rfind(_FYOLO_METADATA_ENTRY) >= 0


def import_onnx(path: Path) -> Model:
    """Return the detector in `path`. Its `family` is None if its preprocessing cannot be known."""
    content = read_onnx_bytes(path)
    if is_fyolo_export(content):
        raise ModelError(f"{path}: `fyolo export` wrote this file. Pass the model that it was exported from.")

    def convert_file() -> bytes:
        with require_extra("onnx"):
            from fyolo.model.onnx.importer import import_detector
        return pickle.dumps(import_detector(content, path))

    version = compute_source_digest("model/*.py", "model/onnx/*.py") + np.__version__.encode()
    entry = IMPORT_CACHE.get_or_build(version + _describe_external_data(content, path) + content, convert_file)
    # Only this function writes entries, and the cache returns none that another user could have written. A model file
    # would cost each process the import of pydantic and a second validation.
    model: Model = pickle.loads(entry)
    return model


def _describe_external_data(content: bytes, path: Path) -> bytes:
    """Return the identity, size and modification time of each file that `content` names as external data."""
    locations = set()
    for match in EXTERNAL_DATA_ENTRY.finditer(content):
        length = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(match[1]))
        locations.add(content[match.end() : match.end() + length].decode(errors="replace"))
    versions = []
    for location in sorted(locations):
        with suppress(OSError, ValueError):  # the import reports it
            status = (path.parent / location).stat()
            versions.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return repr(versions).encode()

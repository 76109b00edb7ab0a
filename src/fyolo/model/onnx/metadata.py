"""Reads the metadata entries that Ultralytics writes, which are Python literals."""

import ast
from collections.abc import Mapping

from fyolo.model.class_names import MAX_NAMES_BYTES
from fyolo.model.graph import MAX_SIDE, Size


def get_class_names(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Return the names, from a list or from a mapping of consecutive class ids."""
    names = _parse_literal(metadata.get("names", ""))
    if isinstance(names, list | tuple):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        return None
    by_id = {str(class_id): str(name).encode(errors="replace").decode() for class_id, name in names.items()}
    class_ids = list(map(str, range(len(by_id))))
    return tuple(by_id[class_id] for class_id in class_ids) if by_id.keys() == set(class_ids) else None


def get_export_size(metadata: Mapping[str, str]) -> Size | None:
    match _parse_literal(metadata.get("imgsz", "")):
        case [int(height), int(width)] if 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
            return height, width
    return None


def count_keypoint_fields(metadata: Mapping[str, str]) -> int:
    match _parse_literal(metadata.get("kpt_shape", "")):
        case [int(keypoint_count), int(field_count)]:
            return max(keypoint_count * field_count, 0)
    return 0


def _parse_literal(text: str) -> object:
    try:
        return ast.literal_eval(text) if len(text) <= MAX_NAMES_BYTES else None
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        return None

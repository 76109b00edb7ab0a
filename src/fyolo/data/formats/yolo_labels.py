"""YOLO label files, one per image, shared by three formats: rows of `class x y width height`, normalized to [0, 1]."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.geometry import bound_points
from fyolo.data.inventory import has_annotations
from fyolo.data.keypoints import RowShape, get_row_shape
from fyolo.data.sample import MAX_BOXES_PER_IMAGE, MAX_LABEL_BYTES, Box, Labels, stack_boxes
from fyolo.errors import DataError
from fyolo.files import read_text
from fyolo.model.class_names import normalize_class_name, read_names

NAMES_FILES = ("classes.txt", "_darknet.labels", "labels.txt")
MAX_FRACTION = 2.0  # a box may extend past its image, but not by more than the image's size
ROW_FORMAT_HINT = "A row is 'class x y width height', or a class and the corners of a polygon."


class Row(NamedTuple):
    box: Box
    pose_box: Box  # if the row is a box and its keypoints; differs from `box` only if the row is read as a polygon
    shape: RowShape | None = None  # None unless the row is read as a polygon


def is_names_file(file: Path) -> bool:
    return (file.name.lower() in NAMES_FILES and not has_annotations(file)) or file.suffix.lower() == ".names"


def read_class_names(file: Path) -> tuple[str, ...]:
    return tuple(map(normalize_class_name, read_names(file)))


def read_labels(image: Path, file: Path, class_ids: Sequence[int], has_keypoints: bool = False) -> Labels:
    """Read the label `file` of `image`. `class_ids` maps the file's class ids to the dataset's."""
    rows = list(_read_rows(file, len(class_ids), has_keypoints))

    def map_classes(boxes: list[Box]) -> NDArray[np.float64]:
        return stack_boxes([box._replace(class_id=class_ids[box.class_id]) for box in boxes])

    shapes = tuple(row.shape for row in rows if row.shape)
    pose_boxes = map_classes([row.pose_box for row in rows]) if shapes else None
    boxes = map_classes([row.box for row in rows])
    return Labels(image, file, boxes, relative=True, polygon_shapes=shapes, pose_boxes=pose_boxes)


def read_boxes(file: Path, class_count: int) -> list[Box]:
    return [row.box for row in _read_rows(file, class_count, has_keypoints=False)]


def _read_rows(file: Path, class_count: int, has_keypoints: bool) -> Iterator[Row]:
    row_count = 0
    for line_number, line in enumerate(read_text(file, DataError, MAX_LABEL_BYTES).split("\n"), 1):
        if row := line.partition("#")[0].strip():
            try:
                yield _parse_row(row, class_count, has_keypoints)
            except ValueError as error:
                raise DataError(f"{file}, line {line_number}: {error}") from None
            if (row_count := row_count + 1) > MAX_BOXES_PER_IMAGE:
                break  # enough for `make_sample` to reject the file


def _parse_row(row: str, class_count: int, has_keypoints: bool) -> Row:
    fields = _split_fields(row)
    try:
        class_id, *values = numbers = [float(field) for field in fields]
    except ValueError:
        raise ValueError(f"'{row[:60]}' is not a row of numbers. {ROW_FORMAT_HINT}") from None
    # Keypoints with visibility flags. A polygon has an even number of values, and no coordinate of 2.
    flags = set(values[6::3]) if len(values) > 4 and len(values) % 3 == 1 else {math.nan}
    has_flags = len(values) > 4 and flags <= {0, 1, 2}
    if has_keypoints or (has_flags and (len(values) % 2 or 2 in flags)):
        values = values[:4]
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise ValueError(f"{len(numbers)} numbers are neither a box nor a polygon. {ROW_FORMAT_HINT}")
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"'{row[:60]}' contains a number that is not finite. Correct or delete the row.")
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        raise ValueError(f"class {class_id:g} is not in [0, {class_count - 1}]. Correct the row, or add its name.")
    if abs(max_value := max(values, key=abs)) > MAX_FRACTION:
        raise ValueError(f"{max_value:g} looks like pixels. Divide the numbers by the image's width and height.")
    x, y, width, height = values[:4]
    box = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2, int(class_id))
    if len(values) == 4:
        return Row(box, box)
    return Row(Box(*bound_points(values), int(class_id)), box, get_row_shape(values, has_flags))


def _split_fields(row: str) -> list[str]:
    """Split `row` into fields. A comma is a decimal separator if something else separates the fields."""
    fields = [field.rstrip(",") for field in row.replace(";", " ").split()]
    if len(fields) > 1:
        fields = [field if "." in field else field.replace(",", ".") for field in fields]
    elif "." not in row and row.rstrip(",").count(",") > 4:
        raise ValueError("commas are both field and decimal separators. Separate the fields with spaces.")
    return [part for field in fields for part in field.split(",") if part]

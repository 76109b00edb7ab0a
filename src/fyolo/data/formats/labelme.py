"""LabelMe JSON, which AnyLabeling also saves: one file per image, with shapes in pixels."""

import math
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, StringConstraints, ValidationError

from fyolo.data.dataset import Dataset
from fyolo.data.formats.coco_json import format_validation_error
from fyolo.data.formats.per_image import Annotation, make_named_dataset, match_layout
from fyolo.data.geometry import Xyxy, bound_points, merge_groups
from fyolo.data.inventory import read_prefix
from fyolo.data.paths import parse_path
from fyolo.data.sample import Box, Problem
from fyolo.errors import DataError
from fyolo.files import read_text
from fyolo.model.class_names import normalize_class_name

MAX_LABELME_BYTES = 128 << 20  # a file usually embeds its image
AREA_SHAPES = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle", "quadrilateral")


class _Shape(BaseModel, coerce_numbers_to_str=True):
    label: str = Field(pattern=r"\S")
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] | None = None
    group_id: int | str | None = None
    difficult: bool | None = None


class _Document(BaseModel):
    shapes: list[_Shape]
    image_path: str | None = Field(None, alias="imagePath")
    height: float | None = Field(None, alias="imageHeight")
    width: float | None = Field(None, alias="imageWidth")


def detect_dataset(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    layout = match_layout(path, ".json")
    if not any(map(_is_labelme_file, layout.label_files.values())):
        return None
    return make_named_dataset(layout, "LabelMe", _read_annotation)


def _is_labelme_file(file: Path) -> bool:
    return b'"shapes"' in read_prefix(file)


def _read_annotation(file: Path) -> Annotation:
    try:
        document = _Document.model_validate_json(read_text(file, DataError, MAX_LABELME_BYTES))
    except ValidationError as error:
        raise DataError(f"{file}: {format_validation_error(error)}. Correct it, or save it again in LabelMe.") from None
    shapes, problems = [], []
    for index, shape in enumerate(document.shapes):
        if (shape_type := shape.shape_type or "polygon") in AREA_SHAPES:  # early versions have only polygons
            group_id = shape.group_id if shape_type == "polygon" else None
            shapes.append(((normalize_class_name(shape.label), bool(shape.difficult)), group_id, _get_xyxy(shape)))
        else:
            message = f"{file}: shapes[{index}] is a {shape_type}, which has no box, and is skipped."
            problems.append(Problem("unsupported shape", f"{message} Draw a rectangle if it is an object."))
    objects = [(name, Box(*xyxy, -1, difficult)) for (name, difficult), xyxy in merge_groups(shapes)]
    size_hw = document.height or 0, document.width or 0
    return Annotation(objects, size_hw, parse_path(document.image_path or "").name, problems)


def _get_xyxy(shape: _Shape) -> Xyxy:
    if shape.shape_type == "circle" and len(shape.points) == 2:  # the center, and a point on the circle
        (x, y), radius = shape.points[0], math.dist(*shape.points)
        return x - radius, y - radius, x + radius, y + radius
    return bound_points([value for point in shape.points for value in point] or [0, 0])

"""Parse a COCO JSON file. Each annotation is packed as soon as it is decoded, so its polygons never accumulate."""

import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, FiniteFloat, TypeAdapter, ValidationError, field_validator
from pydantic.dataclasses import dataclass

from fyolo.data.geometry import Xyxy, bound_points, bound_rotated_box
from fyolo.data.sample import Box
from fyolo.errors import DataError
from fyolo.model.class_names import normalize_class_name

Id = int | str

_BOX_STRUCT = struct.Struct(f"{len(Box._fields)}d")
_POLYGONS = TypeAdapter(list[list[FiniteFloat]] | list[FiniteFloat])
_ROTATION = TypeAdapter(FiniteFloat)


class Category(BaseModel, coerce_numbers_to_str=True):
    id: Id
    name: Annotated[str, AfterValidator(normalize_class_name)]
    supercategory: Annotated[str, AfterValidator(normalize_class_name)] | None = None


@dataclass(slots=True)
class Image:
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(BaseModel):
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    segmentation: Any = None  # validated only if there is no `bbox`
    attributes: Any = None
    area: FiniteFloat | None = None
    iscrowd: bool | None = None

    @field_validator("bbox", mode="before")
    @classmethod
    def replace_empty_list(cls, bbox: object) -> object:
        return bbox or None


class PackedAnnotation(NamedTuple):
    image_id: Id
    category_id: Id
    box: bytes  # the fields of a `Box` as float64, without a class id


class _Document(BaseModel):
    categories: list[Category]
    images: list[Image]
    annotations: list[Any] = []


class Instances(NamedTuple):
    categories: list[Category]
    images: list[Image]
    annotations: list[PackedAnnotation]


@contextmanager
def report_memory_error(file: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise DataError(f"{file}: does not fit in the available memory. Split it into smaller files.") from None


def parse_instances(file: Path, text: str) -> Instances:
    field_path = ""
    try:
        with report_memory_error(file):
            document = _Document.model_validate(json.loads(text, object_hook=_pack_if_annotation))
        for index, annotation in enumerate(document.annotations):
            if not isinstance(annotation, PackedAnnotation):
                field_path = f"annotations[{index}]"
                _pack_annotation(annotation)  # raises the error, whose position is now known
        return Instances(document.categories, document.images, document.annotations)
    except ValidationError as error:
        reason = format_validation_error(error, field_path)
    except (ValueError, RecursionError) as error:
        reason = f"{field_path or 'Invalid JSON'}: {error}"
    raise DataError(f"{file}: {reason}. Correct it, or export the dataset again as COCO JSON.")


def format_validation_error(error: ValidationError, field_path: str = "") -> str:
    """Return the first message of `error`, after the path of its field within `field_path`."""
    first_error = error.errors()[0]
    field_path += "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first_error["loc"])
    return f"{field_path.lstrip('.')}: {first_error['msg']}" if field_path else first_error["msg"]


def _pack_if_annotation(fields: dict[str, Any]) -> object:
    if "category_id" in fields:
        with suppress(ValueError):
            return _pack_annotation(fields)
    return fields


def _pack_annotation(fields: object) -> PackedAnnotation:
    annotation = _Annotation.model_validate(fields)
    box = _BOX_STRUCT.pack(*_get_xyxy(annotation), -1, False, bool(annotation.iscrowd), annotation.area or math.nan)
    return PackedAnnotation(annotation.image_id, annotation.category_id, box)


def _get_xyxy(annotation: _Annotation) -> Xyxy:
    x, y, width, height = annotation.bbox or (0, 0, 0, 0)
    if not (width or height) and annotation.segmentation:
        if isinstance(annotation.segmentation, dict):
            raise ValueError("a run-length mask needs a bbox")
        polygons = _POLYGONS.validate_python(annotation.segmentation)
        points = [value for item in polygons for value in (item if isinstance(item, list) else [item])]
        return bound_points(points or [0, 0])
    # CVAT saves the box before its rotation.
    degrees = annotation.attributes.get("rotation") if isinstance(annotation.attributes, dict) else None
    return bound_rotated_box((x, y, x + width, y + height), _ROTATION.validate_python(degrees) if degrees else 0)

"""Pascal VOC: one XML file per image. Its coordinates are 1-based, and a box includes both of its corners."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

from fyolo.data.dataset import Dataset
from fyolo.data.formats.per_image import Annotation, make_named_dataset, match_layout
from fyolo.data.geometry import Xyxy, bound_points, bound_rotated_box
from fyolo.data.sample import MAX_LABEL_BYTES, Box
from fyolo.errors import DataError
from fyolo.files import read_text
from fyolo.model.class_names import normalize_class_name

THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[1-9]\d?,\d{3}")  # 1,234 may be either 1234 or 1.234
BOOLEAN_VALUES = {
    "": False,
    "0": False,
    "false": False,
    "no": False,
    "unspecified": False,
    "1": True,
    "true": True,
    "yes": True,
}


def detect_dataset(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    layout = match_layout(path.parent if path.name.lower() == "annotations" else path, ".xml")
    return make_named_dataset(layout, "VOC", read_annotation)


def read_annotation(file: Path) -> Annotation:
    text = read_text(file, DataError, MAX_LABEL_BYTES)
    body = text.lstrip()  # XML allows nothing before its declaration
    if not body:
        return Annotation([])
    try:
        root = fromstring(body)
    except ParseError as error:
        line = error.position[0] + text[: -len(body)].count("\n")
        reason = str(error).partition(":")[0]
        raise DataError(f"{file}, line {line}: not valid XML ({reason}). Correct it, or label it again.") from error
    if root.tag != "annotation" or root.find("Object") is not None:
        raise DataError(f"{file}: not VOC XML, which has <object> inside <annotation>. Export the labels as VOC.")

    objects = []
    for object_number, element in enumerate(root.findall("object"), 1):
        try:
            objects.append(_parse_object(element))
        except ValueError as error:
            raise DataError(f"{file}, object {object_number}: {error}") from None
    return Annotation(objects, _parse_size(root), root.findtext("filename", "").strip())


def _parse_object(element: Element) -> tuple[str, Box]:
    # Only direct children count: a person's <part> has a name and a box of its own.
    if not (name := normalize_class_name(element.findtext("name", ""))):
        raise ValueError("needs a <name>. Add it, or delete the object.")
    difficult = BOOLEAN_VALUES.get(flag := element.findtext("difficult", "").strip().lower().removesuffix(".0"))
    if difficult is None:
        raise ValueError(f"<difficult> is '{flag}'. Write 0 or 1.")
    return name, Box(*_parse_shape(element), -1, difficult)


def _parse_shape(element: Element) -> Xyxy:
    if (rotated := element.find("robndbox")) is not None:  # from roLabelImg
        x, y, width, height, radians = (_parse_number(rotated, tag) for tag in ("cx", "cy", "w", "h", "angle"))
        return bound_rotated_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(radians))
    if (box_element := element.find("bndbox")) is None:
        # <x1>, <y1>, <x2> and so on, or <pt> elements with <x> and <y>.
        points = [
            _parse_text(child.text, child.tag)
            for child in element.iterfind("polygon//*")
            if re.fullmatch(r"[xy]\d*", child.tag)
        ]
        if not points:
            raise ValueError("needs a <bndbox> or a <polygon>. Add one, or delete the object.")
        return bound_points(points)
    left, right = sorted((_parse_number(box_element, "xmin"), _parse_number(box_element, "xmax")))
    top, bottom = sorted((_parse_number(box_element, "ymin"), _parse_number(box_element, "ymax")))
    # Equal corners are a stray click in the labeling tool, not a one-pixel object.
    xyxy = left - (left < right), top - (top < bottom), right, bottom
    if element.find("attributes") is None:
        return xyxy
    rotation = element.find("attributes/attribute[name='rotation']")  # from CVAT
    return xyxy if rotation is None else bound_rotated_box(xyxy, _parse_number(rotation, "value"))


def _parse_size(root: Element) -> tuple[float, float]:
    size = root.find("size")
    try:
        return (0, 0) if size is None else (_parse_number(size, "height"), _parse_number(size, "width"))
    except ValueError:
        return 0, 0  # the image file's actual size takes precedence anyway


def _parse_number(parent: Element, tag: str) -> float:
    return _parse_text(parent.findtext(tag), tag)


def _parse_text(raw_text: str | None, tag: str) -> float:
    text = (raw_text or "").strip()
    try:
        value = float(
            text if "," not in text or THOUSANDS_SEPARATOR_PATTERN.fullmatch(text) else text.replace(",", ".")
        )
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"<{tag}> is '{text[:40]}'. Write a number of pixels, such as 1234.5.")
    return value

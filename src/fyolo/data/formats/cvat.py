"""CVAT for images 1.1: one XML file with the shapes of many images, in pixels."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, iterparse

import numpy as np
from numpy.typing import NDArray

from fyolo.data.dataset import Dataset, Reader
from fyolo.data.geometry import Xyxy, bound_points, bound_rotated_box, merge_groups
from fyolo.data.inventory import read_prefix
from fyolo.data.paths import PathResolver, list_directory, parse_path
from fyolo.data.sample import MAX_JSON_BYTES, Box, Labels, Problem, stack_boxes
from fyolo.data.split_names import DEFAULT_SPLIT, infer_split_name
from fyolo.errors import DataError
from fyolo.imaging.discovery import is_image
from fyolo.model.class_names import normalize_class_name

AREA_SHAPES = ("box", "polygon", "ellipse", "mask")
AREA_LABEL_TYPES = ("any", "rectangle", "bbox", "polygon", "ellipse", "mask")
FRAME_SUFFIXES = (".PNG", ".png", ".jpg")  # the frames of a video task are listed without one
MAX_SNIFFED_FILES = 64  # per directory: one with more XML files has one per image

_HEADER_PATTERN = re.compile(rb"<annotations>\s*<(version|meta|image\s)")


class _Image(NamedTuple):
    name: str
    size_hw: tuple[float, float]
    boxes: NDArray[np.float64]
    problems: list[Problem]


Subsets = dict[tuple[Path, str], list[_Image]]  # by XML file and subset name


def detect_dataset(path: Path) -> Dataset | None:
    directories = (path, *list_directory(path, "*/"))
    candidates = [
        file for each in directories for file in islice(list_directory(each, "*.[xX][mM][lL]"), MAX_SNIFFED_FILES)
    ]
    if path.suffix.lower() == ".xml":
        candidates.append(path)
    files = [file for file in candidates if _HEADER_PATTERN.search(read_prefix(file))]
    if not files:
        return None
    class_ids: dict[str, int] = {}
    splits: dict[str, Subsets] = defaultdict(lambda: defaultdict(list))
    for file in files:
        default_name = infer_split_name(*(file.relative_to(path).parts or [file.name])) or DEFAULT_SPLIT
        for subset, image in _parse_file(file, class_ids):
            splits[infer_split_name(subset) or default_name][file, subset].append(image)
    if not splits:
        raise DataError(f"{files[0]}: has no <image> element. Export the task as 'CVAT for images'.")
    readers: dict[str, Reader] = {name: partial(_read_split, subsets) for name, subsets in splits.items()}
    return Dataset(path, "CVAT", tuple(class_ids), readers, shared_files=set(files))


def _parse_file(file: Path, class_ids: dict[str, int]) -> Iterator[tuple[str, _Image]]:
    """Yield each image of `file` with its subset name, and add the classes to `class_ids`."""
    if file.stat().st_size > MAX_JSON_BYTES:
        raise DataError(f"{file}: exceeds the limit of {MAX_JSON_BYTES:,} bytes. Export each task separately.")
    task_subset = ""
    try:
        with file.open("rb") as stream:
            for _, element in iterparse(stream):
                if element.tag == "track":
                    raise DataError(f"{file}: has video tracks. Export the task as 'CVAT for images', with its images.")
                if element.tag == "meta":
                    task_subset = element.findtext("task/subset") or element.findtext("job/subset") or ""
                    for label in element.iterfind("*/labels/label"):
                        if label.findtext("type", "any") in AREA_LABEL_TYPES and not label.findtext("parent"):
                            class_ids.setdefault(normalize_class_name(label.findtext("name", "")), len(class_ids))
                elif element.tag == "image":
                    yield element.get("subset", task_subset), _parse_image(file, element, class_ids)
                    element.clear()
    except (ParseError, LookupError, ValueError) as error:  # the last two are for the declared encoding
        raise DataError(f"{file}: not valid XML ({error}). Correct it, or export it again.") from error


def _parse_image(file: Path, element: Element, class_ids: dict[str, int]) -> _Image:
    location = f"{file}, image '{element.get('name', '')}'"
    shapes, problems = [], []
    try:
        for shape in element:
            if shape.tag in AREA_SHAPES:
                class_id = class_ids.setdefault(normalize_class_name(shape.attrib["label"]), len(class_ids))
                shapes.append((class_id, shape.get("group_id") if shape.tag == "polygon" else None, _get_xyxy(shape)))
            elif shape.tag != "tag":
                message = f"{location}: a <{shape.tag}> has no box, and is skipped."
                problems.append(Problem("unsupported shape", f"{message} Draw a rectangle if it is an object."))
        boxes = stack_boxes([Box(*xyxy, class_id) for class_id, xyxy in merge_groups(shapes)])
        size_hw = float(element.get("height") or 0), float(element.get("width") or 0)
        return _Image(element.attrib["name"], size_hw, boxes, problems)
    except KeyError as error:
        raise DataError(f"{location}: the attribute {error} is missing. Add it, or export the task again.") from None
    except ValueError as error:
        raise DataError(f"{location}: {error}. Correct it, or export the task again.") from None


def _get_xyxy(shape: Element) -> Xyxy:
    def parse_numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    if shape.tag == "polygon":
        coordinates = [float(value) for value in re.split("[,;]", shape.attrib["points"])]
    elif shape.tag == "mask":
        left, top, width, height = parse_numbers("left", "top", "width", "height")
        coordinates = [left, top, left + width, top + height]
    elif shape.tag == "ellipse":
        x, y, x_radius, y_radius = parse_numbers("cx", "cy", "rx", "ry")
        coordinates = [x - x_radius, y - y_radius, x + x_radius, y + y_radius]
    else:
        coordinates = parse_numbers("xtl", "ytl", "xbr", "ybr")
    if not math.isfinite(degrees := float(shape.get("rotation", 0))):
        raise ValueError(f"rotation is {degrees}")
    return bound_rotated_box(bound_points(coordinates), degrees, is_ellipse=shape.tag == "ellipse")


def _read_split(subsets: Subsets) -> Iterator[Labels | Problem]:
    for (file, subset), images in subsets.items():
        root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
        bases = [root / "images" / (subset or file.stem), root / (subset or file.stem), root / "images", root]
        resolver = PathResolver(*bases)
        paths = resolver.find_images([(image.name, str(file)) for image in images])
        for suffix in FRAME_SUFFIXES:
            indices = [
                index
                for index, path in enumerate(paths)
                if isinstance(path, Problem) and not is_image(parse_path(images[index].name))
            ]
            frames = resolver.find_images([(images[index].name + suffix, str(file)) for index in indices])
            for index, frame in zip(indices, frames, strict=True):
                paths[index] = frame
        for image, path in zip(images, paths, strict=True):
            yield from image.problems
            if isinstance(path, Problem):
                yield path
            else:
                yield Labels(path, file, image.boxes, declared_hw=image.size_hw, reference=image.name)

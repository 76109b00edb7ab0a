"""Labeled images, and the size limits of a dataset.

The validation rules apply to every format. Each limit is well above the largest public training datasets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.keypoints import RowShape
from fyolo.errors import DataError, ImageError
from fyolo.imaging.image_io import read_image_header

MAX_SETTINGS_BYTES = 1 << 20  # data.yaml, obj.data
MAX_LABEL_BYTES = 16 << 20  # one image's labels
MAX_LIST_BYTES = 256 << 20  # a list of images
MAX_JSON_BYTES = 1 << 30  # COCO's instances_train2017.json has 450 MB
MAX_CLASSES = 10_000
MAX_BOXES_PER_IMAGE = 10_000
MAX_FILES = 5_000_000  # in a directory tree that is searched


Kind = Literal[
    "unreadable",
    "missing",
    "ambiguous",
    "no image",
    "unused",
    "duplicate",
    "empty box",
    "clipped",
    "wrong size",
    "resized",
    "polygon",
    "keypoints",
    "unsupported shape",
    "several frames",
    "no targets",
    "unseen class",
    "in two splits",
]

CLIP_TOLERANCE_PIXELS = 1.0  # a box that exceeds the image by less is clipped without a report
MAX_COORDINATE_RATIO = 1.1  # relative to the image's width or height
ASPECT_RATIO_TOLERANCE = 0.01


class Problem(NamedTuple):
    """A non-fatal issue in a dataset."""

    kind: Kind
    message: str

    @property
    def loses_image(self) -> bool:
        return self.kind in ("unreadable", "missing", "ambiguous")


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    class_id: int
    difficult: bool = False
    crowd: bool = False
    area: float = np.nan  # of the object's mask, where the format has one


@dataclass(frozen=True, eq=False, slots=True)
class Labels:
    """The labels of one `image`, as read from the file `source`."""

    image: Path
    source: Path
    boxes: NDArray[np.float64]  # one `Box` per row
    relative: bool = False  # whether coordinates are fractions of the image size, not pixels
    declared_hw: tuple[float, float] = (0, 0)
    image_id: int | str | None = None
    reference: str = ""  # the path of `image` as a list or an annotation file has it
    list_location: str = ""  # where `reference` is, if not in `source`
    declared_name: str = ""  # the image's file name according to a per-image label file, which may be stale
    polygon_shapes: tuple[RowShape, ...] = ()  # of the YOLO rows that were read as polygons
    pose_boxes: NDArray[np.float64] | None = None  # `boxes`, if each of those rows is a box and its keypoints

    @property
    def location(self) -> str:
        return self.list_location or str(self.source)

    @property
    def exceeds_declared_size(self) -> bool:
        max_xy = np.multiply(self.declared_hw[::-1], MAX_COORDINATE_RATIO)
        return all(self.declared_hw) and bool((self.boxes[:, 2:4] > max_xy).any())


def stack_boxes(boxes: Sequence[Box] = ()) -> NDArray[np.float64]:
    return np.array(boxes, np.float64).reshape(-1, len(Box._fields))


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its objects, in parallel arrays. Every box is inside the EXIF-transposed image, with area > 0."""

    path: Path
    size_hw: tuple[int, int]
    xyxy: NDArray[np.float64]
    class_id: NDArray[np.int64]
    difficult: NDArray[np.bool_]  # VOC: a detection of it is neither a true nor a false positive
    crowd: NDArray[np.bool_]  # COCO: a region of many objects, never a training target
    area: NDArray[np.float64]  # determines COCO's small, medium and large categories
    image_id: int | str  # the dataset's own id, or else the file's stem


@dataclass(frozen=True)
class Split:
    name: str
    samples: list[Sample]
    problems: list[Problem]
    category_ids: Sequence[int | str | None]  # the dataset's own id for each class; None if this split lacks it
    images_by_source: dict[Path, Path] = field(default_factory=dict, repr=False)  # for per-image label files
    accounted_files: set[Path] = field(default_factory=set, repr=False)  # label files that are used or reported


def make_sample(labels: Labels, problems: list[Problem], trusts_declared_size: bool) -> Sample | None:
    """Validate `labels` against their image, appending to `problems`. Return None if the image is unreadable.

    With `trusts_declared_size`, an image that is an enlargement of `labels.declared_hw` has its boxes scaled.
    """
    location = f"{labels.source} ({labels.image.name})"
    if len(labels.boxes) > MAX_BOXES_PER_IMAGE:
        raise DataError(f"{location}: exceeds the limit of {MAX_BOXES_PER_IMAGE:,} boxes. Split the image into tiles.")
    try:
        (height, width), has_several_frames, has_drawn_boxes = read_image_header(labels.image)
    except ImageError as error:
        problems.append(Problem("unreadable", str(error)))
        return None
    if has_drawn_boxes:
        raise DataError(
            f"{labels.image}: is an output of fyolo with boxes drawn on it, which a model would learn to detect. "
            "Replace such images with the original images, and keep the labels, or run `fyolo label` on them."
        )
    if has_several_frames:
        message = f"{labels.image}: has several frames, and only the first is used. Save each as its own image."
        problems.append(Problem("several frames", message))

    table, area_scale = labels.boxes, 1.0
    image_extent = np.array([width, height, width, height])
    raw_xyxy = table[:, :4] * image_extent if labels.relative else table[:, :4]
    if not labels.relative and ((raw_xyxy[:, 2:] > 0) & (raw_xyxy[:, 2:] <= 1)).all() and (raw_xyxy % 1).any():
        raise DataError(f"{location}: the boxes look like fractions of the image. This format needs pixels.")
    if all(labels.declared_hw) and labels.declared_hw != (height, width):
        size_message = (
            f"{location}: labeled as {labels.declared_hw[1]:g}x{labels.declared_hw[0]:g}, but is {width}x{height}"
        )
        if (raw_xyxy > image_extent * MAX_COORDINATE_RATIO).any():
            raise DataError(
                f"{size_message}, and the boxes do not fit. Resize or rotate the labels to match the image."
            )
        y_scale, x_scale = np.divide((height, width), labels.declared_hw)
        if trusts_declared_size and x_scale > 1 and math.isclose(x_scale, y_scale, rel_tol=ASPECT_RATIO_TOLERANCE):
            raw_xyxy, area_scale = raw_xyxy * (x_scale, y_scale, x_scale, y_scale), x_scale * y_scale
            problems.append(Problem("resized", f"{size_message}. The boxes are scaled to the image."))
        else:
            problems.append(Problem("wrong size", f"{size_message}. The boxes are used unchanged: check them."))

    xyxy = raw_xyxy.clip(0, image_extent)
    has_area = (xyxy[:, 2:] > xyxy[:, :2]).all(1)
    for row in np.flatnonzero(~has_area):
        problems.append(
            Problem("empty box", f"{location}: box {row + 1} has no area inside the image, and is dropped.")
        )
    for row in np.flatnonzero(has_area & (np.abs(raw_xyxy - xyxy) > CLIP_TOLERANCE_PIXELS).any(1)):
        problems.append(Problem("clipped", f"{location}: box {row + 1} extends outside the image, and is clipped."))

    is_kept = has_area.copy()
    first_rows: dict[tuple[float, ...], int] = {}
    for index, box in enumerate(table[:, :-1].tolist()):
        if has_area[index] and (first_row := first_rows.setdefault(tuple(box), index)) != index:
            is_kept[index] = False
            message = f"{location}: box {index + 1} repeats box {first_row + 1}, and is dropped."
            problems.append(Problem("duplicate", message))

    xyxy, (class_id, difficult, crowd, area) = xyxy[is_kept], table[is_kept, 4:].T
    return Sample(
        labels.image,
        (height, width),
        xyxy,
        class_id.astype(np.int64),
        difficult.astype(bool),
        crowd.astype(bool),
        np.where(np.isnan(area), (xyxy[:, 2:] - xyxy[:, :2]).prod(1), area * area_scale),
        labels.image.stem if labels.image_id is None else labels.image_id,
    )

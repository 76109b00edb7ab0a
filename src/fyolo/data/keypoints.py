"""Tell YOLO pose rows from polygon rows. Without visibility flags, both are a class and pairs of numbers."""

import cmath
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

KEYPOINT_MARGIN = 0.6  # the maximum distance of a keypoint from its box's center, relative to the box's size
BOX_MARGIN = 0.05  # by which a box may exceed its image, relative to the image's size
MIN_VALID_FRACTION = 0.75
MIN_EVIDENCE_FRACTION = 1 / 3


class RowShape(NamedTuple):
    value_count: int
    is_valid_pose: bool
    is_implausible_polygon: bool = False  # evaluated only for a valid pose


def get_row_shape(values: Sequence[float], has_flags: bool) -> RowShape:
    """Classify the `values` after a row's class. `has_flags` is whether they could be keypoints with visibility."""
    if has_flags:
        return RowShape(len(values), True, True)
    x, y, width, height = values[:4]

    def is_in_box(point: complex) -> bool:
        return abs(point.real - x) <= width * KEYPOINT_MARGIN and abs(point.imag - y) <= height * KEYPOINT_MARGIN

    points = list(map(complex, values[::2], values[1::2], strict=True))
    is_in_image = all(abs(center - 0.5) + size / 2 <= 0.5 + BOX_MARGIN for center, size in ((x, width), (y, height)))
    if not (is_in_image and all(is_in_box(point) or point == 0 for point in points[2:])):  # (0, 0) is a hidden keypoint
        return RowShape(len(values), False)
    # As a vertex, the box's size is an outlier; and keypoints, unlike vertices, do not follow an outline.
    return RowShape(len(values), True, not is_in_box(points[1]) or 0 in points or _get_turning_number(points) != 1)


def classify_rows(rows: Sequence[RowShape]) -> Literal["polygon", "pose", "ambiguous"]:
    """Classify all of a split's rows that are longer than a box. Pose rows have one length."""
    valid_count = sum(row.is_valid_pose for row in rows)
    if len({row.value_count for row in rows}) != 1 or valid_count < MIN_VALID_FRACTION * len(rows):
        return "polygon"
    evidence_count = sum(row.is_implausible_polygon for row in rows)
    return "pose" if evidence_count >= MIN_EVIDENCE_FRACTION * len(rows) else "ambiguous"


def _get_turning_number(points: Sequence[complex]) -> int:
    """Return the absolute number of full turns along the closed path `points`. It is 1 for a simple polygon."""
    edges = [end - start for start, end in pairwise([*points, points[0]]) if end != start]
    angles = (cmath.phase(second / first) for first, second in pairwise([*edges, *edges[:1]]))
    return abs(round(sum(angles) / math.tau))

"""Axis-aligned bounding boxes of the shapes that labeling tools save."""

import math
from collections.abc import Hashable, Iterable, Sequence

Xyxy = tuple[float, float, float, float]


def bound_points(coordinates: Sequence[float]) -> Xyxy:
    """Return the bounding box of `coordinates`, which alternate between x and y."""
    if not coordinates or len(coordinates) % 2 or not all(map(math.isfinite, coordinates)):
        raise ValueError("the points must be pairs of finite numbers")
    return min(coordinates[::2]), min(coordinates[1::2]), max(coordinates[::2]), max(coordinates[1::2])


def bound_rotated_box(xyxy: Xyxy, degrees: float, is_ellipse: bool = False) -> Xyxy:
    """Return the bounding box of `xyxy`, or of the ellipse inscribed in it, rotated by `degrees` about its center."""
    left, top, right, bottom = xyxy
    if not degrees or right <= left or bottom <= top:
        return xyxy
    cos, sin = (round(abs(function(math.radians(degrees))), 15) for function in (math.cos, math.sin))
    x_radius, y_radius = (right - left) / 2, (bottom - top) / 2
    x_extent, y_extent = (
        math.hypot(*terms) if is_ellipse else sum(terms)
        for terms in ((x_radius * cos, y_radius * sin), (x_radius * sin, y_radius * cos))
    )
    x, y = left + x_radius, top + y_radius
    return x - x_extent, y - y_extent, x + x_extent, y + y_extent


def merge_groups[Label: Hashable](shapes: Iterable[tuple[Label, int | str | None, Xyxy]]) -> list[tuple[Label, Xyxy]]:
    """Merge the `shapes` that have the same label and group id, which are the visible parts of one object."""
    objects: dict[Hashable, tuple[Label, Xyxy]] = {}
    for index, (label, group_id, xyxy) in enumerate(shapes):
        key = index if group_id is None else (label, group_id)
        objects[key] = label, bound_points([*objects[key][1], *xyxy]) if key in objects else xyxy
    return list(objects.values())

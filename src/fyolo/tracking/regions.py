"""Lines and zones: parsing, validation and geometry."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from fyolo.errors import OptionError

Point = tuple[float, float]

MAX_POINTS, MAX_COORDINATE = 1000, 100_000


@dataclass(frozen=True)
class Region(ABC):
    """`points` are in pixels. Distances are in units of a box's size, so that they do not depend on perspective."""

    name: str
    points: tuple[Point, ...]

    syntax: ClassVar[str]
    point_counts: ClassVar[range]

    @classmethod
    def from_coordinates(cls, name: str, coordinates: ArrayLike | str) -> Self:
        """Validate `coordinates`: x, y pairs, which are flat, nested or in a string."""
        prefix = f"{cls.__name__.lower()} {name!r}"
        try:
            numbers = re.findall(r"[^\s,;()\[\]]+", coordinates) if isinstance(coordinates, str) else coordinates
            points = np.array(numbers, float).reshape(-1, 2)
        except TypeError, ValueError:
            points = np.empty((0, 2))
        if len(points) not in cls.point_counts or not (np.abs(points) <= MAX_COORDINATE).all():
            raise OptionError(f"{prefix}: expected {cls.syntax}, in pixels up to {MAX_COORDINATE:,}.")
        if np.linalg.matrix_rank(points - points[0]) < cls.point_counts.start - 1:
            raise OptionError(f"{prefix}: its {'area' if cls is Zone else 'length'} is 0. Move its points apart.")
        if np.ptp(points, axis=0).max() <= 1:
            raise OptionError(f"{prefix}: coordinates are pixels, not fractions. Multiply them by the frame's size.")
        return cls(name, tuple((x, y) for x, y in points.tolist()))

    def check_bounds(self, size_hw: tuple[int, int], source: str | None) -> None:
        """Raise `OptionError` if the region's bounding box lies outside a frame of `size_hw`."""
        points, (height, width) = np.array(self.points), size_hw
        if (points.min(axis=0) >= (width, height)).any() or (points.max(axis=0) <= 0).any():
            raise OptionError(
                f"{source}: the {type(self).__name__.lower()} {self.name!r} lies outside the {width}x{height} frame. "
                "Coordinates are pixels from the top left corner."
            )

    @abstractmethod
    def get_signed_distance(self, point: Point, size_wh: Point) -> float:
        """Return the distance from the boundary to `point` in units of `size_wh`. It is positive on the "in" side."""

    def _normalize_points(self, origin: Point, size_wh: Point) -> list[Point]:
        return [((x - origin[0]) / size_wh[0], (y - origin[1]) / size_wh[1]) for x, y in self.points]


@dataclass(frozen=True)
class Line(Region):
    """A segment. Its "in" side is on the left as one faces its second point: above a line drawn left to right."""

    syntax, point_counts = "X1,Y1,X2,Y2", range(2, 3)

    def get_signed_distance(self, point: Point, size_wh: Point) -> float:
        start, end = self._normalize_points(point, size_wh)
        return _compute_cross_product(start, (0, 0), end) / math.dist(start, end)

    def has_ends_across(self, first: Point, second: Point) -> bool:
        """Return whether the straight path through `first` and `second` passes between the segment's two ends."""
        start, end = self.points
        return _compute_cross_product(first, second, start) * _compute_cross_product(first, second, end) <= 0


@dataclass(frozen=True)
class Zone(Region):
    """A polygon, which may be concave."""

    syntax, point_counts = f"X1,Y1,X2,Y2,X3,Y3... with 3 to {MAX_POINTS:,} corners", range(3, MAX_POINTS + 1)

    def get_signed_distance(self, point: Point, size_wh: Point) -> float:
        corners, distance, sign = self._normalize_points(point, size_wh), math.inf, -1
        for (x1, y1), (x2, y2) in pairwise([*corners, corners[0]]):
            dx, dy = x2 - x1, y2 - y1
            fraction = min(max(-(x1 * dx + y1 * dy) / (dx * dx + dy * dy or 1), 0), 1)
            distance = min(distance, math.hypot(x1 + fraction * dx, y1 + fraction * dy))
            if (y1 > 0) != (y2 > 0) and x1 - y1 * dx / dy > 0:  # the even-odd rule, on a ray to the right
                sign = -sign
        return sign * distance


def make_regions(lines: Mapping[str, ArrayLike] | None, zones: Mapping[str, ArrayLike] | None) -> list[Region]:
    """Return the regions of `lines` and `zones`, which map names to coordinates."""
    if not all(isinstance(regions, Mapping | None) for regions in (lines, zones)):
        raise OptionError('lines and zones must map names to coordinates, as in lines={"door": (0, 260, 768, 260)}.')
    return [
        *(Line.from_coordinates(str(name), coordinates) for name, coordinates in (lines or {}).items()),
        *(Zone.from_coordinates(str(name), coordinates) for name, coordinates in (zones or {}).items()),
    ]


def _compute_cross_product(origin: Point, first: Point, second: Point) -> float:
    return (first[0] - origin[0]) * (second[1] - origin[1]) - (first[1] - origin[1]) * (second[0] - origin[0])

"""Box geometry for sparse matching: NumPy finds the few pairs that overlap, and plain Python scores them.

A buffer enlarges a box on every side by a fraction of its size.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]  # left, top, right, bottom

_EDGE_FRACTION = 0.02  # of the frame's size


def find_touched_edges(xyxy: Box, size_hw: tuple[int, int]) -> tuple[bool, bool]:
    """Return whether the frame's left or right edge, and whether its top or bottom edge, may cut the object off."""
    (left, top, right, bottom), (height, width) = xyxy, size_hw
    return min(left, width - right) < _EDGE_FRACTION * width, min(top, height - bottom) < _EDGE_FRACTION * height


def find_overlaps(boxes: Sequence[Box], others: Sequence[Box], buffer_scale: float) -> Iterator[tuple[int, int]]:
    """Return the index pairs of `boxes` and `others` that overlap when buffered by `buffer_scale`."""
    edges = np.fromiter(chain(*boxes, *others), float).reshape(-1, 4).dot(_get_buffer_matrix(buffer_scale)).T
    first, second = edges[:, : len(boxes), None], edges[:, None, len(boxes) :]
    overlaps = (first[:2] < second[2:]) & (second[:2] < first[2:])
    rows, columns = (overlaps[0] & overlaps[1]).nonzero()
    return zip(rows.tolist(), columns.tolist(), strict=True)


@cache
def _get_buffer_matrix(buffer_scale: float) -> NDArray[np.float64]:
    return np.asarray(np.eye(4) + buffer_scale * np.kron([[1, -1], [-1, 1]], np.eye(2)))


def find_duplicates(boxes: Sequence[Box], min_iou: float) -> Iterator[tuple[int, int]]:
    """Yield each pair of indices of `boxes` whose IoU exceeds `min_iou`, by a sweep over their left edges."""
    order = sorted(range(len(boxes)), key=boxes.__getitem__)
    for position, index in enumerate(order, 1):
        left, _, right, _ = box = boxes[index]
        max_left = right - min_iou * (right - left)
        for other in order[position:]:
            if boxes[other][0] >= max_left:
                break
            if compute_iou(box, boxes[other]) > min_iou:
                yield index, other


def compute_iou(first: Box, second: Box, buffer_scale: float = 0) -> float:
    """Return the IoU of two boxes that are buffered by `buffer_scale`."""
    left, top, right, bottom = first
    other_left, other_top, other_right, other_bottom = second
    if buffer_scale:
        # Enlarging both boxes changes the IoU as moving their centers closer does.
        fraction = buffer_scale / (1 + 2 * buffer_scale)
        dx = fraction * (other_left + other_right - left - right)
        dy = fraction * (other_top + other_bottom - top - bottom)
        left, top, right, bottom = left + dx, top + dy, right + dx, bottom + dy
    # Conditional expressions take a third of the time of `min` and `max`.
    width = (right if right < other_right else other_right) - (left if left > other_left else other_left)
    height = (bottom if bottom < other_bottom else other_bottom) - (top if top > other_top else other_top)
    if width <= 0 or height <= 0:
        return 0
    area_sum = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top)
    return width * height / (area_sum - width * height)

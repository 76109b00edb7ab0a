"""Merge the boxes that overlapping windows of one image predict for the same object.

A window's border can cut an object, so two boxes are compared only inside the region that both windows contain. There,
a fragment has a high IoU with the whole object, and a small object in front of a large one still has a low one.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.model.model import Floats
from fyolo.runtime.pipeline import Boxes, Settings

Indices = NDArray[np.intp]

# These are fractions of a window's side.
BORDER_MARGIN = 0.01  # a box's edge that is this near its window's border counts as cut
INSIDE_MARGIN = 0.03  # a window shows all of an object whose box is this far from its borders
MIN_WHOLE_IMAGE_BOX = 0.5  # the longer side below which a box is left to the windows
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # the direction of each edge in xyxy


def merge_windows(windows: NDArray[np.int64], boxes: Sequence[Boxes], settings: Settings) -> Boxes:
    """Return the merged `boxes` in the image's pixels. `windows` is the xyxy of each; the first is the whole image."""
    xyxy, confidence, class_id = (np.concatenate(column) for column in zip(*boxes, strict=True))
    window_index = np.repeat(np.arange(len(windows)), [len(each[1]) for each in boxes])
    bounds = windows.astype(np.float32)[window_index]
    xyxy += bounds[:, [0, 1, 0, 1]]
    window_side = int((windows[1, 2:] - windows[1, :2]).max())
    is_cut = (abs(xyxy - bounds) <= BORDER_MARGIN * window_side) & (bounds != windows[0])
    # Another window has a better view of these: the whole object, or a higher resolution.
    is_coarse = (window_index == 0) & ((xyxy[:, 2:] - xyxy[:, :2]).max(1) < MIN_WHOLE_IMAGE_BOX * window_side)
    is_redundant = (is_cut.any(1) | is_coarse) & _is_inside_window(xyxy, windows, INSIDE_MARGIN * window_side)
    xyxy, confidence, class_id, window_index, bounds, is_cut = (
        column[~is_redundant] for column in (xyxy, confidence, class_id, window_index, bounds, is_cut)
    )

    first, second = _find_overlapping_pairs(windows, window_index, xyxy, class_id)
    region = _intersect_boxes(bounds[first], bounds[second])
    parts = _intersect_boxes(xyxy[first], region), _intersect_boxes(xyxy[second], region)
    intersection = _compute_areas(_intersect_boxes(*parts))
    is_match = intersection > settings.iou * (_compute_areas(parts[0]) + _compute_areas(parts[1]) - intersection)
    order = np.argsort(-confidence, kind="stable")
    kept = _merge_matches(order, first[is_match], second[is_match], xyxy, is_cut)[: settings.max_det]
    return xyxy[kept], confidence[kept], class_id[kept]


def _is_inside_window(xyxy: Floats, windows: NDArray[np.int64], margin: float) -> NDArray[np.bool_]:
    """Return whether a window of the grid `windows[1:]` contains each box, with `margin` inside the image."""
    padded = (xyxy + margin * _OUTWARD).clip(0, windows[0, [2, 3, 2, 3]])
    is_inside = np.ones(len(xyxy), bool)
    for axis in (0, 1):
        starts, ends = np.sort(windows[1:, axis]), np.sort(windows[1:, axis + 2])
        is_inside &= padded[:, axis + 2] <= ends[starts.searchsorted(padded[:, axis], "right") - 1]
    return is_inside


def _find_overlapping_pairs(
    windows: NDArray[np.int64], window_index: Indices, xyxy: Floats, class_id: NDArray[np.int64]
) -> tuple[Indices, Indices]:
    """Return the indices of the pairs of overlapping boxes that have the same class and different windows."""
    starts = window_index.searchsorted(np.arange(len(windows) + 1))
    firsts, seconds = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)]
    for index in np.unique(window_index[window_index > 0]):
        window, boxes = windows[index : index + 1], slice(starts[index], starts[index + 1])
        neighbors = np.flatnonzero(_have_overlap(windows[:index], window))
        others = np.concatenate([np.arange(starts[each], starts[each + 1]) for each in neighbors])
        others = others[_have_overlap(xyxy[others], window)]
        is_pair = (class_id[boxes, None] == class_id[others]) & _have_overlap(xyxy[boxes, None], xyxy[others])
        rows, columns = is_pair.nonzero()
        firsts.append(starts[index] + rows)
        seconds.append(others[columns])
    return np.concatenate(firsts), np.concatenate(seconds)


def _merge_matches(order: Indices, first: Indices, second: Indices, xyxy: Floats, is_cut: NDArray[np.bool_]) -> Indices:
    """Return `order` without the boxes that match an earlier one, and extend that one's cut edges in `xyxy`."""
    matches = defaultdict(list)
    for one, other in zip(first.tolist(), second.tolist(), strict=True):
        matches[one].append(other)
        matches[other].append(one)
    visited, is_kept = set(), np.ones(len(order), bool)
    has_cut_edge = is_cut.any(1).tolist()
    for index in order.tolist():
        if index in visited or index not in matches:
            continue
        visited.add(index)
        pending = matches[index]
        while pending:
            if (other := pending.pop()) in visited:
                continue
            visited.add(other)
            is_kept[other] = False
            is_extended = has_cut_edge[index] and _extend_cut_edges(xyxy, is_cut, index, other)
            # The object may continue into a third window, or have more fragments.
            pending += [each for each in matches[other] if is_extended or has_cut_edge[each]]
    return order[is_kept[order]]


def _extend_cut_edges(xyxy: Floats, is_cut: NDArray[np.bool_], index: int, other: int) -> bool:
    """Move the cut edges of box `index` outward to those of box `other`, and return whether any moved."""
    edges = is_cut[index] & ((xyxy[other] - xyxy[index]) * _OUTWARD > 0)
    xyxy[index, edges], is_cut[index, edges] = xyxy[other, edges], is_cut[other, edges]
    return bool(edges.any())


def _have_overlap(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether the boxes intersect. The leading axes broadcast."""
    overlaps_in_x = (first[..., 0] < second[..., 2]) & (second[..., 0] < first[..., 2])
    return np.asarray(overlaps_in_x & (first[..., 1] < second[..., 3]) & (second[..., 1] < first[..., 3]))


def _intersect_boxes(first: Floats, second: Floats) -> Floats:
    return np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])])


def _compute_areas(xyxy: Floats) -> Floats:
    return np.asarray((xyxy[:, 2] - xyxy[:, 0]).clip(0) * (xyxy[:, 3] - xyxy[:, 1]).clip(0))

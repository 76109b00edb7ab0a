"""Draw trails, regions and counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from fyolo.imaging.box_labels import Color
from fyolo.imaging.draw import Label, get_color, get_drawing_sizes
from fyolo.tracking.events import Anchor, Counts, get_anchor_point
from fyolo.tracking.regions import Line, Region
from fyolo.tracking.tracker import TrailPoint

_REGION_COLOR: Color = (255, 255, 255)
_OUTLINE_COLOR: Color = (0, 0, 0)
_ZONE_FILL = (0, 199, 255, 40)


class Overlay(NamedTuple):
    """A snapshot of the tracking state after one frame, so that another thread can draw it later."""

    size_hw: tuple[int, int]  # of the frame that the coordinates refer to
    anchor: Anchor
    trails: dict[int, tuple[TrailPoint, ...]]  # by tracker id
    regions: Sequence[Region]
    counts: Counts

    def draw_shapes(self, image: Image.Image, tracker_ids: Sequence[int]) -> list[Label]:
        """Draw the regions and the trails of `tracker_ids` on `image`. Return the regions' labels."""
        scale = np.divide(image.size, self.size_hw[::-1])
        drawing, (stroke, text_size) = ImageDraw.Draw(image, "RGBA"), get_drawing_sizes(image.size)
        labels = []
        for region in self.regions:
            points, counts = np.array(region.points) * scale, self.counts[region.name]
            if isinstance(region, Line):
                paths = [points, _make_arrow(points, 2 * text_size)]
                text = f"{region.name}: {counts['in']} in, {counts['out']} out"
            else:
                drawing.polygon(points.ravel().tolist(), _ZONE_FILL)
                paths = [np.vstack([points, points[:2]])]
                text = f"{region.name}: {counts['in'] - counts['out']} now, {counts['in']} total"
            for color, width in (_OUTLINE_COLOR, stroke + 2), (_REGION_COLOR, stroke):
                for path in paths:
                    drawing.line(path.ravel().tolist(), color, width)
            x, y = points[0].round().astype(int).tolist()
            labels.append(Label(text, _REGION_COLOR, (x, y - stroke, x, y + stroke)))
        for tracker_id in tracker_ids:
            path = np.array([get_anchor_point(xyxy, self.anchor) for _, xyxy in self.trails[tracker_id]]) * scale
            drawing.line(path.ravel().tolist(), get_color(tracker_id), stroke)
            drawing.circle(path[-1].tolist(), 1.5 * stroke, get_color(tracker_id))
        return labels


def _make_arrow(line: np.ndarray, length: float) -> np.ndarray:
    """Return the path of an arrow from the middle of `line` toward its "in" side."""
    tangent = (line[1] - line[0]) * length / math.dist(*line)
    normal, base = np.array([tangent[1], -tangent[0]]), line.mean(axis=0)
    tip = base + normal
    return np.array([base, tip, tip - (normal + tangent) / 4, tip, tip - (normal - tangent) / 4])

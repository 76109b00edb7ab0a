"""An image grid of a detector's worst images, with its errors drawn."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fyolo.evaluation.analysis import ThresholdAnalysis
from fyolo.evaluation.confusion import ImageErrors
from fyolo.imaging.box_labels import render_label
from fyolo.imaging.draw import GRID_BACKGROUND_COLOR, PALETTE, draw_boxes, make_image_grid
from fyolo.imaging.image_io import read_image
from fyolo.parallel import ordered_map

CELL_SIZE = 480
TEXT_SIZE, TITLE_HEIGHT = 14, 24
RED, YELLOW, GREEN = 0, 2, 4  # indices into `PALETTE`
LEGEND = {RED: "false", YELLOW: "missed", GREEN: "correct"}
MAX_LABELS = 10  # per image: more would hide the boxes


def render_worst_images(analysis: ThresholdAnalysis) -> Image.Image:
    """Return a grid with false positives in red, false negatives in yellow, and true positives in green."""
    tiles = list(ordered_map(lambda errors: _render_tile(errors, analysis.names), analysis.worst_images))
    if not tiles:
        return render_label(f"No errors at conf {analysis.conf:g}", TEXT_SIZE, GRID_BACKGROUND_COLOR, CELL_SIZE)
    return make_image_grid(tiles, CELL_SIZE)


def _render_tile(errors: ImageErrors, names: Sequence[str]) -> Image.Image:
    sample, true_positives, false_positives, missed = errors
    # Resized before drawing, and also enlarged, so that labels are legible.
    height, width = sample.size_hw
    scale = min(CELL_SIZE / width, (CELL_SIZE - 2 * TITLE_HEIGHT) / height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    image = Image.fromarray(read_image(sample.path)).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    groups = {RED: false_positives.xyxy, YELLOW: sample.xyxy[missed], GREEN: true_positives.xyxy}
    colors = [color for color, xyxy in groups.items() for _ in xyxy]
    labels = [f"{names[class_id]} {confidence:.2f}" for _, confidence, class_id in zip(*false_positives, strict=True)]
    labels += [names[class_id] for class_id in sample.class_id[missed]]
    image = draw_boxes(np.asarray(image), np.concatenate(list(groups.values())) * scale, colors, labels[:MAX_LABELS])

    tile = Image.new("RGB", (CELL_SIZE, image.height + 2 * TITLE_HEIGHT), GRID_BACKGROUND_COLOR)
    tile.paste(image, ((CELL_SIZE - image.width) // 2, 2 * TITLE_HEIGHT))
    title = render_label(sample.path.name, TEXT_SIZE, GRID_BACKGROUND_COLOR, CELL_SIZE)
    tile.paste(title, ((CELL_SIZE - title.width) // 2, 0))
    counts = [
        render_label(f"{len(groups[color])} {text}", TEXT_SIZE, PALETTE[color], CELL_SIZE)
        for color, text in LEGEND.items()
    ]
    left = (CELL_SIZE - sum(count.width for count in counts)) // 2
    for count in counts:
        tile.paste(count, (left, TITLE_HEIGHT))
        left += count.width
    return tile

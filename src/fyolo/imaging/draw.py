"""Draw boxes and labels that are legible at any image size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from fyolo.imaging.box_labels import Color, position_label, render_label
from fyolo.imaging.image_io import DRAWN_BOXES_MARKER
from fyolo.model.model import Pixels

# Bright, to stand out from the image, and ordered so that adjacent class ids differ most.
PALETTE: tuple[Color, ...] = (
    (255, 59, 48), (0, 199, 255), (255, 214, 10), (175, 82, 222), (52, 224, 89),
    (255, 45, 170), (0, 92, 230), (255, 149, 0), (0, 229, 190), (190, 242, 40),
    (255, 160, 200), (98, 54, 255), (0, 128, 96), (196, 0, 70), (100, 240, 255),
    (255, 196, 128), (160, 170, 255), (170, 90, 0), (170, 255, 190), (230, 110, 255),
)  # fmt: skip
MIN_TEXT_SIZE = 11
GRID_BACKGROUND_COLOR = (32, 32, 32)


class Label(NamedTuple):
    text: str
    color: Color
    box: tuple[int, int, int, int]  # the label is placed at one of its corners


def get_color(index: int) -> Color:
    return PALETTE[index % len(PALETTE)]


def get_drawing_sizes(image_wh: tuple[int, int]) -> tuple[int, int]:
    """Return the stroke width and the text size for an image of `image_wh`, in pixels."""
    scale = math.sqrt(math.prod(image_wh))
    return math.ceil(scale / 280), max(MIN_TEXT_SIZE, round(scale / 42))


def draw_boxes(rgb: Pixels, xyxy: ArrayLike, class_id: ArrayLike, labels: Sequence[str] = ()) -> Image.Image:
    """Return a copy of `rgb` with the boxes `xyxy`, colored by `class_id`.

    Earlier boxes are drawn on top, and their `labels` get the preferred positions.
    """
    image = Image.fromarray(rgb)
    draw_labels(image, draw_outlines(image, xyxy, class_id, labels))
    return image


def draw_outlines(image: Image.Image, xyxy: ArrayLike, color_indices: ArrayLike, texts: Sequence[str]) -> list[Label]:
    """Draw the boxes `xyxy` on `image`, and return their labels for `draw_labels`."""
    stroke, _ = get_drawing_sizes(image.size)
    boxes = np.reshape(xyxy, (-1, 4)).clip(0, image.size * 2).round().astype(int).tolist()
    colors = list(map(get_color, np.asarray(color_indices, int).tolist()))
    if boxes:
        image.info[DRAWN_BOXES_MARKER] = True
    drawing = ImageDraw.Draw(image)
    for (left, top, right, bottom), color in zip(boxes[::-1], colors[::-1], strict=True):
        # Pillow's rectangles include their far edges.
        drawing.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=color, width=stroke)
    return list(map(Label, texts, colors, boxes, strict=False))


def draw_labels(image: Image.Image, labels: Sequence[Label]) -> None:
    """Draw `labels` on `image`. Earlier ones get the preferred positions, and one with no free position is omitted."""
    _, text_size = get_drawing_sizes(image.size)
    if min(image.size) < 3 * text_size:  # a label would hide the image
        return
    occupied = np.empty((0, 4), np.int64)
    for text, color, box in labels:
        label_image = render_label(text, text_size, color, image.width)
        if text and (position := position_label(box, label_image.size, image.size, occupied)):
            image.paste(label_image, position)
            occupied = np.vstack(
                [occupied, (*position, position[0] + label_image.width, position[1] + label_image.height)]
            )


def shrink_image(image: Image.Image, max_side: int) -> Image.Image:
    """Return a copy of `image` with each dimension in [1, `max_side`].

    Pillow's `thumbnail` does not ensure that for a very thin image.
    """
    scale = min(1, max_side / max(image.size))
    width, height = (max(1, round(dimension * scale)) for dimension in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)


def make_image_grid(images: Sequence[Image.Image], cell_size: int = 480, gap: int = 4) -> Image.Image:
    """Return a near-square grid of `images`, each shrunk to at most `cell_size` pixels in width and height."""
    tiles = [shrink_image(image, cell_size) for image in images]
    width = max((tile.width for tile in tiles), default=0) + gap
    height = max((tile.height for tile in tiles), default=0) + gap
    columns = max(1, math.ceil(math.sqrt(len(tiles))))
    grid = Image.new(
        "RGB", (columns * width + gap, math.ceil(len(tiles) / columns) * height + gap), GRID_BACKGROUND_COLOR
    )
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        left, top = (width + gap - tile.width) // 2, (height + gap - tile.height) // 2
        grid.paste(tile, (column * width + left, row * height + top))
    return grid

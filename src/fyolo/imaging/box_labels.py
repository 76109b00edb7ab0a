"""Render and position the text labels of boxes."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]

MAX_CHARACTERS = 48

# Pillow's default font has no accented letters. The bundled font has Latin, Greek and Cyrillic; other scripts need a
# system font.
_BUNDLED_FONT = Path(__file__).parent / "font" / "DejaVuSans-subset.ttf"
_UNSUPPORTED_CHARACTER = re.compile("[^\x20-\u024f\u0300-\u04ff\u1e00-\u1eff\u2010-\u2027\u20ac]")
_SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf")


@lru_cache(maxsize=256)  # a video repeats the same labels
def render_label(text: str, size: int, color: Color, max_width: int) -> Image.Image:
    """Render `text` on one line with the background `color`, elided in the middle to fit `max_width`."""
    text = "".join(char if char.isprintable() else " " for char in unicodedata.normalize("NFC", text))
    font = _load_font(size, needs_system_font=bool(_UNSUPPORTED_CHARACTER.search(text)))
    margin = max(2, size // 4)
    for character_count in range(min(len(text), MAX_CHARACTERS), -1, -1):
        # The end of the text is kept, because it contains the confidence.
        line = (
            text
            if character_count == len(text)
            else f"{text[: character_count // 2]}…{text[len(text) - (character_count + 1) // 2 :]}"
        )
        width = round(font.getlength(line)) + 2 * margin
        if width <= max_width:
            break
    label = Image.new("RGB", (width, round(size * 1.35)), color)
    ImageDraw.Draw(label).text((margin, round(size * 1.04)), line, choose_text_color(color), font, anchor="ls")
    return label


def choose_text_color(color: Color) -> Color:
    """Return black or white, whichever has the greater WCAG contrast with `color`."""
    luminance = sum(
        weight * (value / 255) ** 2.2 for weight, value in zip((0.2126, 0.7152, 0.0722), color, strict=True)
    )
    return (0, 0, 0) if luminance > 0.18 else (255, 255, 255)


def position_label(
    box: tuple[int, int, int, int], label_wh: tuple[int, int], image_wh: tuple[int, int], occupied: NDArray[np.int64]
) -> tuple[int, int] | None:
    """Return the top left position for a label: at a corner of `box`, inside the image, and clear of `occupied`.

    Return None if the `occupied` rectangles cover too much of every corner: overlapping labels are less legible than a
    few.
    """
    (left, top, right, bottom), (width, height) = box, label_wh
    candidates = [(x, y) for y in (top - height, top, bottom - height, bottom) for x in (left, right - width)]
    starts = np.clip(candidates, 0, np.maximum(np.subtract(image_wh, label_wh), 0))[:, None]
    overlaps = np.minimum(starts + label_wh, occupied[:, 2:]) - np.maximum(starts, occupied[:, :2])
    covered = overlaps.clip(0).prod(axis=2).sum(axis=1)
    best = covered.argmin()
    x, y = starts[best, 0].tolist()
    return (x, y) if covered[best] <= width * height // 8 else None


@lru_cache(maxsize=16)
def _load_font(size: int, needs_system_font: bool) -> ImageFont.FreeTypeFont:
    for name in _SYSTEM_FONTS if needs_system_font else ():
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.truetype(_BUNDLED_FONT, size, layout_engine=ImageFont.Layout.BASIC)

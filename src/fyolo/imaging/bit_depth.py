"""Convert 16-bit samples to 8 bits. Sensors often store 10 to 14 bits, or a narrow band of values, in 16."""

import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from fyolo.model.model import Pixels

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
MIN_SPAN_FRACTION = 1 / 8  # of the bit depth's range: values that span less are stretched


def _is_full_range(min_value: int, max_value: int) -> bool:
    """Return whether the high bytes of values in [`min_value`, `max_value`] are their 8-bit equivalent."""
    return max_value >= 1 << 14 and max_value - min_value >= MIN_SPAN_FRACTION * (1 << 16)


def convert_to_uint8(samples: NDArray[np.uint16]) -> Pixels:
    """Return the high 8 bits of the smallest bit depth that contains `samples`, or stretch a narrow band of values."""
    min_value, max_value = int(samples.min()), int(samples.max())
    # Multiples of 256 or 257 were converted from 8 bits, however dark or flat the image is.
    if _is_full_range(min_value, max_value) or not (samples % 256).any() or not (samples % 257).any():
        return (samples >> 8).astype(np.uint8)
    bit_depth = next(depth for depth in SENSOR_BIT_DEPTHS if max_value < 1 << depth)
    span = max_value - min_value
    if bit_depth == 8 or not span or span >= MIN_SPAN_FRACTION * (1 << bit_depth):
        return (samples >> (bit_depth - 8)).astype(np.uint8)
    lookup_table = np.linspace(0, 255, span + 1).round().astype(np.uint8)
    return lookup_table[samples - min_value]


def convert_16_bit_color(image: Image.Image) -> Image.Image | None:
    """Return `image` in 8 bits if its file has 16-bit color, or 16-bit gray with alpha. Otherwise return None.

    Pillow keeps only the high bytes of these, so the file is decoded again. `image` itself is not loaded.
    """
    is_candidate = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    if not (is_candidate and isinstance(image, ImageFile.ImageFile)):
        return None
    if image.tile:  # not loaded yet
        if not (image.fp and _get_low_byte_tiles(image)):
            return None
    elif not (image.filename and os.path.isfile(image.filename)):  # noqa: PTH113 (the name may be bytes)
        return None
    with nullcontext(image.fp) if image.tile and image.fp else Path(os.fsdecode(image.filename)).open("rb") as file:
        try:
            high_image = _reopen_frame(image, file)
        except SyntaxError, EOFError:  # the file was replaced
            return None
        if not (low_byte_tiles := _get_low_byte_tiles(high_image)):
            return None
        high_bytes = np.asarray(high_image)[..., :3]
        if not (image.tile or np.array_equal(high_bytes, np.asarray(image)[..., :3])):  # edited after it was loaded
            return None
        if _is_full_range(int(high_bytes.min()) << 8, int(high_bytes.max()) << 8):
            return high_image
        low_image = _reopen_frame(image, file)
        low_image.tile = low_byte_tiles
        low_bytes = np.asarray(low_image)[..., slice(1, 2) if low_byte_tiles[0].args == "RGBA" else slice(3)]
    return Image.fromarray(convert_to_uint8(high_bytes.astype(np.uint16) << 8 | low_bytes))


def _reopen_frame(image: ImageFile.ImageFile, file: IO[bytes]) -> ImageFile.ImageFile:
    file.seek(0)
    reopened_image = type(image)(file)
    reopened_image.seek(image.tell())
    return reopened_image


def _get_low_byte_tiles(image: ImageFile.ImageFile) -> list[ImageFile._Tile]:
    """Return tiles that decode the low bytes of `image`, or none if Pillow drops no bytes of it.

    The opposite byte order yields them for color. Gray with alpha is read as RGBA, where they are the green channel.
    """
    tiles = []
    for tile in image.tile:
        raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if raw_mode == "LA;16B":
            raw_mode = "RGBA"
        elif match := re.fullmatch("(RGB[AX]?;16)([BLN])", str(raw_mode)):
            is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
            raw_mode = match[1] + ("L" if is_big_endian else "B")
        else:
            return []
        tiles.append(tile._replace(args=(raw_mode, *arguments) if arguments else raw_mode))
    return tiles

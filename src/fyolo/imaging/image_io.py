"""Image decoding and encoding.

A file, encoded bytes or a PIL image is decoded to EXIF-transposed 8-bit RGB.
"""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from fyolo.errors import ImageError, OutputError
from fyolo.files import StrPath
from fyolo.imaging.bit_depth import convert_16_bit_color, convert_to_uint8
from fyolo.model.graph import Size
from fyolo.model.model import Pixels

ImageSource = StrPath | bytes | bytearray | memoryview | Image.Image

MAX_PIXELS = 250_000_000  # phone cameras reach 200 megapixels
MAX_SIDE = 32_768
# A key of `Image.info`, saved as the EXIF Software tag, so that such an image is never mistaken for training data.
DRAWN_BOXES_MARKER = "fyolo (boxes drawn)"
_BMP_RESERVED_OFFSET, _BMP_MARKER = 6, b"fyol"  # BMP has no EXIF, but its file header has an application-defined field

# Pillow supports many more, some of which run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, TypeError, struct.error)
_STRIP_PIXELS = 1 << 18
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_REVERSED_ORIENTATIONS = (3, 4, 7, 8)  # the displayed top row is the stored bottom row or right column


# No chroma subsampling, to keep thin lines and small text sharp. Compression is light, because encoding is slower than
# detection.
_JPEG_OPTIONS = {"format": "JPEG", "quality": 92, "subsampling": 0}
_TIFF_OPTIONS: dict[str, object] = {"format": "TIFF"}
ENCODINGS: dict[str, dict[str, object]] = {
    ".jpg": _JPEG_OPTIONS,
    ".jpeg": _JPEG_OPTIONS,
    ".png": {"format": "PNG", "compress_level": 1},
    ".webp": {"format": "WEBP", "quality": 92, "method": 0},
    ".bmp": {"format": "BMP"},
    ".tif": _TIFF_OPTIONS,
    ".tiff": _TIFF_OPTIONS,
}


class ImageHeader(NamedTuple):
    size_hw: Size  # EXIF-transposed
    has_several_frames: bool
    has_drawn_boxes: bool


def read_image(source: ImageSource, on_header: Callable[[int, int], None] | None = None) -> Pixels:
    """Decode the first frame of `source` to EXIF-transposed, C-contiguous RGB of shape (height, width, 3).

    Alpha is dropped. `on_header` is called with the height and width before decoding, and may raise to reject them.
    """
    return read_first_frame(source, on_header)[0]


def read_first_frame(source: ImageSource, on_header: Callable[[int, int], None] | None = None) -> tuple[Pixels, bool]:
    """Return the result of `read_image`, and whether `source` has more frames."""
    with _open_image(source) as (image, name):
        has_several_frames = _has_several_frames(image)
        orientation = _read_orientation(image)
        height, width = _get_transposed_size(image, orientation)
        if on_header:
            on_header(height, width)
        image = _load_8_bit(image, name)
        rgb = np.empty((height, width, 3), np.uint8)
        # Transposing and converting strip by strip stays in cache, and avoids another copy of the whole image.
        strip_height = max(1, _STRIP_PIXELS // width)
        for top in range(0, height, strip_height):
            rgb[top : top + strip_height] = _convert_to_rgb(
                _crop_transposed_rows(image, orientation, top, min(top + strip_height, height))
            )
        return rgb, has_several_frames


def read_image_header(source: ImageSource) -> ImageHeader:
    with _open_image(source) as (image, _):
        return ImageHeader(
            _get_transposed_size(image, _read_orientation(image)),
            _has_several_frames(image),
            _has_drawn_boxes(image),
        )


def read_image_size(source: ImageSource) -> Size:
    """Return the EXIF-transposed (height, width) of `source`, from its header alone."""
    with _open_image(source) as (image, _):
        return _get_transposed_size(image, _read_orientation(image))


def check_size(name: str, height: int, width: int) -> None:
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE and height * width <= MAX_PIXELS):
        raise ImageError(
            f"{name}: size {width}x{height} is outside the limits of 1 to {MAX_SIDE:,} pixels per side "
            f"and {MAX_PIXELS:,} in total. Resize it, or split it into tiles."
        )


@contextmanager
def _open_image(source: ImageSource) -> Iterator[tuple[Image.Image, str]]:
    """Yield the undecoded image of `source` and its name for messages. Decoder errors become `ImageError`."""
    if isinstance(source, Image.Image):
        name = str(getattr(source, "filename", "") or "The PIL image")
    elif isinstance(source, bytes | bytearray | memoryview):
        name = "The encoded image"
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    else:
        raise ImageError(f"Cannot read a {type(source).__name__}. Pass a path, encoded bytes, a PIL image or an array.")
    try:
        with _read_header(source, name) as image:
            check_size(name, image.height, image.width)
            yield image, name
    except (*_DECODER_ERRORS, Image.DecompressionBombError) as error:
        if reason := getattr(error, "strerror", None):
            raise ImageError(f"{name}: {reason}. Check the path.") from error
        raise ImageError(f"{name}: cannot be decoded ({error}). Copy or export it again.") from error


@contextmanager
def _read_header(source: ImageSource, name: str) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
        return
    with io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else Path(source).open("rb") as file:
        yield _identify_image(file if file.seekable() else io.BytesIO(file.read()), name)


def _identify_image(file: IO[bytes], name: str) -> ImageFile.ImageFile:
    """Like `Image.open`, without its pixel limit, which is too low for phones and can only be raised process-wide."""
    magic_bytes = file.read(16)
    file.seek(0)
    if not magic_bytes:
        raise ImageError(f"{name}: the file is empty. Copy or export it again.")
    Image.preinit()
    for format in _FORMATS:
        if format not in Image.OPEN:
            Image.init()
        factory, accepts = Image.OPEN[format]
        if accepts and accepts(magic_bytes) is True:
            return factory(file, "")
    raise ImageError(f"{name}: not an image in a known format ({', '.join(_FORMATS)}). Convert it to JPEG or PNG.")


def _has_several_frames(image: Image.Image) -> bool:
    # The other frames of a phone's MPO file are previews and depth maps.
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _has_drawn_boxes(image: Image.Image) -> bool:
    if image.format == "BMP" and (file := getattr(image, "fp", None)):
        file.seek(_BMP_RESERVED_OFFSET)
        return bool(file.read(len(_BMP_MARKER)) == _BMP_MARKER)
    return _read_exif_tag(image, ExifTags.Base.Software) == DRAWN_BOXES_MARKER


def _read_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow transposes these itself
        return 1
    orientation = _read_exif_tag(image, ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) else 1


def _read_exif_tag(image: Image.Image, tag: int) -> object:
    try:
        # The base method reads only the header. PNG's override decodes the whole file to find trailing tags.
        return Image.Image.getexif(image).get(tag)
    except _DECODER_ERRORS:  # image viewers ignore corrupt EXIF data too
        return None


def _get_transposed_size(image: Image.Image, orientation: int) -> Size:
    return (image.width, image.height) if orientation in _AXIS_SWAPPING_ORIENTATIONS else (image.height, image.width)


def _crop_transposed_rows(image: Image.Image, orientation: int, top: int, bottom: int) -> Image.Image:
    """Return the rows from `top` to `bottom` of the EXIF-transposed `image`."""
    height, width = _get_transposed_size(image, orientation)
    if orientation in _REVERSED_ORIENTATIONS:
        top, bottom = height - bottom, height - top
    strip = image.crop(
        (top, 0, bottom, width) if orientation in _AXIS_SWAPPING_ORIENTATIONS else (0, top, width, bottom)
    )
    return (
        strip.transpose(_TRANSPOSE_BY_ORIENTATION[orientation]) if orientation in _TRANSPOSE_BY_ORIENTATION else strip
    )


def _load_8_bit(image: Image.Image, name: str) -> Image.Image:
    """Decode `image`, and return it with 8 bits per channel."""
    if converted_image := convert_16_bit_color(image):
        return converted_image
    image.load()
    if _is_16_bit(image, name):
        return Image.fromarray(convert_to_uint8(np.asarray(image).astype(np.uint16, copy=False)))
    return image


def _is_16_bit(image: Image.Image, name: str) -> bool:
    """Return whether `image` is 16-bit grayscale, which Pillow would clip at 255."""
    if image.mode not in ("I", "F"):
        return image.mode.startswith("I;16")
    min_value, max_value = np.array(image.getextrema())
    if image.mode == "F" or min_value < 0 or max_value >= 1 << 16:
        raise ImageError(
            f"{name}: mode {image.mode} has no known range. Save it with 8 or 16 bits per channel, unsigned."
        )
    # Mode I is used for 16-bit PGM, and for anything converted to it.
    return bool(max_value > 255 or image.format == "PPM")


def _convert_to_rgb(strip: Image.Image) -> Pixels:
    strip.info.pop("transparency", None)
    return np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))


def encode_image(image: Image.Image, path: PurePath) -> bytes:
    """Return `image` encoded in the format that the suffix of `path` names."""
    if (encoding := ENCODINGS.get(path.suffix.lower())) is None:
        raise OutputError(f"{path}: the name must end in one of {', '.join(ENCODINGS)}.")
    if DRAWN_BOXES_MARKER in image.info:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = DRAWN_BOXES_MARKER
        encoding = encoding | {"exif": exif}
    content = io.BytesIO()
    try:
        image.save(content, **encoding)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        raise OutputError(f"{path}: cannot be encoded ({error}). Save it as .png.") from error
    if DRAWN_BOXES_MARKER in image.info and encoding["format"] == "BMP":
        content.seek(_BMP_RESERVED_OFFSET)
        content.write(_BMP_MARKER)
    return content.getvalue()

"""Convert any supported image input to a frame that the compiled resize can read without a copy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fyolo.compiler.kernels.resize import PIXEL_FORMATS, PixelFormat
from fyolo.errors import ImageError, OptionError
from fyolo.imaging.bit_depth import convert_to_uint8
from fyolo.imaging.image_io import check_size, read_image
from fyolo.model.model import Pixels

_REVERSED_FORMATS = {"bgr": "rgb", "rgb": "bgr"}


class Frame(NamedTuple):
    """An image array with any row stride. The bytes within a row are contiguous."""

    array: Pixels
    format: str
    height: int
    width: int

    def to_rgb(self) -> Pixels:
        """Return the frame as RGB, for drawing. The result is a view if the format allows."""
        if self.format in ("rgb", "rgba"):
            return self.array[..., :3]
        if self.format in ("bgr", "bgra"):
            return self.array[..., 2::-1]
        format, rows = PIXEL_FORMATS[self.format], self.array.reshape(len(self.array), -1)
        planes = rows[: self.height], rows[self.height :]
        channels = [
            planes[samples.plane][:, offset :: samples.step]
            .repeat(samples.subsampling_y, 0)
            .repeat(samples.subsampling_x, 1)
            for samples in format.samples
            for offset in samples.offsets
        ]
        image = np.stack((channels * 3)[:3], axis=2)
        if format.yuv:
            centered = image - np.array(format.yuv.black, np.float32)
            return np.asarray(np.rint(centered @ np.array(format.yuv.to_rgb, np.float32).T).clip(0, 255), np.uint8)
        return image


class PlanarFrame(NamedTuple):
    """Y, U and V planes in a video decoder's own buffers. U and V share a row stride."""

    planes: Sequence[Pixels]
    format: PixelFormat
    height: int
    width: int
    to_rgb: Callable[[], Pixels]


def to_frame(image: Any, pixel_format: str = "bgr") -> Frame:
    """Return `image` as a `Frame`. `pixel_format` applies only to arrays: other inputs carry their own format."""
    if pixel_format not in PIXEL_FORMATS:
        raise OptionError(f"Unknown pixel_format {pixel_format!r}. Choose from: {', '.join(PIXEL_FORMATS)}.")
    if not isinstance(image, np.ndarray):
        image, pixel_format = read_image(image), "rgb"
    if image.dtype != np.uint8:
        image = _convert_to_uint8(image)
    if image.ndim not in (2, 3):
        raise ImageError(f"The array has shape {image.shape}. Pass one image of shape (H, W, 3) or (H, W).")
    if image.ndim == 2:
        image = image[..., None]
    format, height, width = _infer_format(image.shape, pixel_format)
    check_size("The array", height, width)
    channels, (_, pixel_stride, channel_stride) = image.shape[2], image.strides
    if channel_stride == -1 and format in _REVERSED_FORMATS:  # the usual `image[..., ::-1]`
        image, format, channel_stride = image[..., ::-1], _REVERSED_FORMATS[format], 1
    if pixel_stride != channels or (channel_stride != 1 and channels > 1):
        image = np.ascontiguousarray(image)
    return Frame(image, format, height, width)


def _infer_format(shape: tuple[int, ...], pixel_format: str) -> tuple[str, int, int]:
    rows, columns, channels = shape
    if pixel_format in ("yuyv", "uyvy"):
        if channels > 2 or columns * channels % 4:
            raise ImageError(
                f"A {pixel_format.upper()} frame must have shape (H, W, 2) or (H, 2W) with W even, got {shape}."
            )
        return pixel_format, rows, columns * channels // 2
    if pixel_format == "nv12":
        if channels > 1 or rows % 3 or columns % 2:
            raise ImageError(f"An NV12 frame must have shape (H * 3 / 2, W) with H and W even, got {shape}.")
        return pixel_format, rows // 3 * 2, columns
    if channels == 1:
        return "grey", rows, columns
    if channels in (3, 4) and pixel_format != "grey":
        return pixel_format[:3] + "a" * (channels == 4), rows, columns
    if rows in (1, 3, 4) and channels > 4:
        raise ImageError(f"The array of shape {shape} is channels-first. Convert it with image.transpose(1, 2, 0).")
    hint = "For YUV 4:2:2, pass pixel_format='yuyv' or 'uyvy'." if channels == 2 else "Check pixel_format."
    raise ImageError(f"Array shape {shape} has {channels} channels: invalid for pixel_format={pixel_format!r}. {hint}")


def _convert_to_uint8(image: np.ndarray) -> Pixels:
    if image.dtype.kind == "u" and image.itemsize == 2:
        return convert_to_uint8(image)
    raise ImageError(
        f"The array has dtype {image.dtype}, expected uint8. Convert values from 0 to 1 with "
        "(image * 255).round().astype('uint8'), and values from 0 to 255 with image.astype('uint8')."
    )

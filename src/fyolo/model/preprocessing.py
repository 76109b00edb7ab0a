"""How an image becomes the graph's input tensor: resizing, then normalization."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fyolo.errors import ModelError, OptionError
from fyolo.model.graph import Size

Resize = Literal["stretch", "letterbox", "letterbox-top-left"]
ChannelOrder = Literal["rgb", "bgr"]
PHOTO_ASPECT_RATIO_RANGE = (3 / 4, 4 / 3)  # of width / height, in COCO and VOC
LETTERBOX_GRAY = 128
_MAX_MAGNITUDE = 1e4  # of `mean`, `std` and 1 / `std`


@dataclass(frozen=True)
class Preprocessing:
    """The input tensor is `(pixels / 255 - mean) / std`, with its channels in `channel_order`.

    `mean` and `std` are in that order too, and have one value or one for each channel. Every engine and export takes
    RGB pixels and applies the normalization itself.
    """

    resize: Resize = "stretch"
    fill: int = LETTERBOX_GRAY  # the pixel value of letterbox padding
    channel_order: ChannelOrder = "rgb"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __str__(self) -> str:
        """Return the settings in the syntax of `parse_preprocessing`."""
        mean, std = (",".join(f"{value:.6g}" for value in values) for values in (self.mean, self.std))
        fill = "" if self.resize == "stretch" else f" fill={self.fill}"
        return f"resize={self.resize}{fill} channel_order={self.channel_order} mean={mean} std={std}"

    @property
    def has_normalization(self) -> bool:
        return self.channel_order != "rgb" or any(self.mean) or any(std != 1 for std in self.std)

    def check_fields(self, channels: int) -> None:
        if not 0 <= self.fill <= 255:
            raise ModelError(f"fill={self.fill} must be from 0 to 255")
        for name, values, min_value in (("mean", self.mean, -_MAX_MAGNITUDE), ("std", self.std, 1 / _MAX_MAGNITUDE)):
            if len(values) not in (1, channels) or not all(min_value <= value <= _MAX_MAGNITUDE for value in values):
                raise ModelError(
                    f"{name}={values} must have one value, or one for each of the {channels} channels, "
                    f"from {min_value:g} to {_MAX_MAGNITUDE:g}"
                )

    def get_conv_weights(self, channels: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the OIHW weight and the bias of the 1x1 convolution that normalizes RGB values from 0 to 1.

        It stays a separate layer: folding `mean` into the first convolution would be wrong wherever that reads padding.
        """
        mean, std = (np.broadcast_to(values, channels) for values in (self.mean, self.std))
        permutation = np.eye(channels)[:: -1 if self.channel_order == "bgr" else 1]
        return (permutation / std[:, None]).astype(np.float32)[:, :, None, None], (-mean / std).astype(np.float32)


_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # in RGB order

#: The preprocessing that each family's authors train and evaluate with. ONNX files do not contain it.
FAMILY_PREPROCESSING = {
    "ultralytics": Preprocessing("letterbox", 114),
    "yolox": Preprocessing("letterbox-top-left", 114, "bgr", std=(1 / 255,)),
    "nanodet": Preprocessing(channel_order="bgr", mean=_IMAGENET_MEAN[::-1], std=_IMAGENET_STD[::-1]),
    "picodet": Preprocessing(mean=_IMAGENET_MEAN, std=_IMAGENET_STD),
    "rtmdet": Preprocessing("letterbox-top-left", 114, "bgr", _IMAGENET_MEAN[::-1], _IMAGENET_STD[::-1]),
}


def parse_preprocessing(text: str, default: Preprocessing, channels: int) -> Preprocessing:
    """Return `default` with the words of `text` applied in order. A word is a family's name, or FIELD=VALUE."""
    preprocessing = default
    try:
        for word in re.sub(r"\s*([=,])\s*", r"\1", " ".join(text.lower().split())).split():
            preprocessing = FAMILY_PREPROCESSING.get(word) or replace(preprocessing, **_parse_setting(word))
        preprocessing.check_fields(channels)
    except (ValueError, ModelError) as error:
        raise OptionError(
            f"preprocess is {text!r}: {error}. Expected a family ({', '.join(FAMILY_PREPROCESSING)}), or settings "
            f"such as {str(FAMILY_PREPROCESSING['yolox'])!r}."
        ) from None
    return preprocessing


def _parse_setting(word: str) -> dict[str, Any]:
    name, _, value = word.partition("=")
    choices = {"resize": get_args(Resize), "channel_order": get_args(ChannelOrder)}
    if name in choices:
        if value not in choices[name]:
            raise ValueError(f"{name} must be one of {', '.join(choices[name])}")
        return {name: value}
    if name == "fill":
        return {name: int(value)}
    if name in ("mean", "std"):
        return {name: tuple(map(float, value.split(",")))}
    raise ValueError(f"{name!r} is not a family or a setting")


class Placement(NamedTuple):
    """The rectangle of the input that the resized image covers. The rest is `Preprocessing.fill`."""

    top: int
    left: int
    height: int
    width: int


def compute_placement(
    image_hw: Sequence[Any], imgsz: Size, resize: Resize, minimum: Any = min, maximum: Any = max
) -> Placement:
    """A kernel passes registers as `image_hw`, with its own `minimum` and `maximum`, so exports share this formula."""
    if resize == "stretch":
        return Placement(0, 0, *imgsz)
    (height, width), (rows, columns) = image_hw, imgsz
    fitted_rows = maximum(minimum((2 * height * columns + width) // (2 * width), rows), 1)
    fitted_columns = maximum(minimum((2 * width * rows + height) // (2 * height), columns), 1)
    if resize == "letterbox-top-left":
        return Placement(0, 0, fitted_rows, fitted_columns)
    return Placement((rows - fitted_rows) // 2, (columns - fitted_columns) // 2, fitted_rows, fitted_columns)


def get_image_transform(image_hw: Sequence[Any], imgsz: Size, placement: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """Return the x and y scales, then the x and y offsets, that map fractions of the input to image pixels."""
    top, left, rows, columns = placement
    x_scale, y_scale = image_hw[1] / columns, image_hw[0] / rows
    return imgsz[1] * x_scale, imgsz[0] * y_scale, 0 - left * x_scale, 0 - top * y_scale

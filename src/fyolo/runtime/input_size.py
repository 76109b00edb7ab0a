"""Choose the network's input size for a frame's aspect ratio, from a few sizes that are each compiled once."""

import math
from dataclasses import replace

from fyolo.errors import ModelError
from fyolo.model.graph import Size
from fyolo.model.model import Model

MIN_STRIDE = 32
MIN_SIDE = 128  # a smaller input has too few cells to change its shape
LETTERBOX_FRACTIONS = (1 / 3, 9 / 16, 3 / 4)  # of one side of the model's own size, ascending
STRETCH_FACTORS = (3 / 8, 9 / 16, 3 / 4, 1, 4 / 3, 16 / 9, 8 / 3)  # of the model's own width / height


def can_follow_frame(model: Model) -> bool:
    """Whether `model` may run at other aspect ratios than its own.

    A stretched model has learned the distortion of its training images, so their aspect ratios must be known.
    SSD's priors are fractions of the input, and would change their shape with it.
    """
    return (
        (model.preprocessing.resize != "stretch" or model.aspect_ratio_range is not None)
        and min(model.imgsz) >= MIN_SIDE
        and all(head.box_coder.anchor_unit != "input" for head in model.heads)
    )


def choose_input_size(model: Model, frame_hw: Size) -> Size:
    """Return the input size for a frame of `frame_hw`. It requires `can_follow_frame(model)`."""
    stride = max(MIN_STRIDE, *(model.imgsz[0] // shape.height for shape in model.output_shapes))
    if model.preprocessing.resize != "stretch":
        return _choose_letterbox_size(model.imgsz, stride, frame_hw)
    assert model.aspect_ratio_range
    return _choose_stretch_size(model.imgsz, stride, frame_hw, model.aspect_ratio_range)


def resize_input(model: Model, imgsz: Size) -> Model | None:
    """Return `model` at `imgsz`, or None if its graph rejects that size or a head's stride would change."""
    try:
        resized = replace(model, imgsz=imgsz)
    except ModelError:
        return None
    keeps_strides = all(
        new[axis] * model.imgsz[axis] == old[axis] * imgsz[axis]
        for old, new in zip(model.output_shapes, resized.output_shapes, strict=True)
        for axis in (0, 1)
    )
    return resized if keeps_strides else None


def _choose_letterbox_size(imgsz: Size, stride: int, frame_hw: Size) -> Size:
    """Remove padding only, so that the frame has the same scale as at `imgsz`."""
    scale = min(imgsz[0] / frame_hw[0], imgsz[1] / frame_hw[1])

    def fit_side(side: int, frame_side: int) -> int:
        sides = (math.ceil(side * fraction / stride) * stride for fraction in LETTERBOX_FRACTIONS)
        return min(side, next((each for each in sides if each >= round(frame_side * scale)), side))

    return fit_side(imgsz[0], frame_hw[0]), fit_side(imgsz[1], frame_hw[1])


def _choose_stretch_size(imgsz: Size, stride: int, frame_hw: Size, aspect_ratio_range: tuple[float, float]) -> Size:
    """Keep about the pixel count of `imgsz`, and distort the frame no more than the training images were."""
    aspect_ratio = frame_hw[1] / frame_hw[0]
    excess = aspect_ratio / min(max(aspect_ratio, aspect_ratio_range[0]), aspect_ratio_range[1])
    factor = min(STRETCH_FACTORS, key=lambda each: abs(math.log(each / excess)))
    if factor == 1:
        return imgsz
    height, width = (max(1, round(side / stride)) * stride for side in (imgsz[0] / factor**0.5, imgsz[1] * factor**0.5))
    return height, width

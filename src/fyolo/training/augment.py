"""Augmentation of a whole batch in two passes over its pixels, on any device.

Mosaic, zoom, shift and flip are one gather: each output is split once along each axis, and the four tiles show four
images of the batch. Without a mosaic, the splits lie at the far edges. Color is one affine transform for each image.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fyolo.model.graph import Size
from fyolo.model.model import Floats
from fyolo.training.batch import Batch, LabelCoverage, Targets
from fyolo.training.device import DeviceContext

Array = NDArray[Any]

ZOOM_RANGE = (0.7, 1.5)
MOSAIC_ZOOM_RANGE = (0.55, 1.15)
MOSAIC_SPLIT_RANGE = (0.3, 0.7)
MAX_STRETCH = 1.15
MAX_SHIFT = 0.1  # fraction of the image
MAX_BRIGHTNESS, MAX_CONTRAST, MAX_SATURATION, MAX_WHITE_BALANCE = 1.4, 1.3, 1.5, 1.08
MAX_HUE_RADIANS = 0.2
DARK_GAIN_RANGE = (1 / 24, 0.4)
MAX_DARK_NOISE = 4.0  # peak to peak, in 8-bit levels
GRAY_PER_DARK = 0.5  # grayscale images for each dark one: infrared cameras deliver them at night
MIN_VISIBLE_FRACTION = 0.3  # of a box's area
MIN_BOX_PIXELS = 2
LUMA = np.array([0.299, 0.587, 0.114])


class ImageLabels(NamedTuple):
    boxes: Floats  # rows of xyxy, as fractions of the input, and a class id
    is_labeled: NDArray[np.bool_] | None = None  # for each class; None in a run whose images all have every class


@dataclass(frozen=True)
class AxisTransform:
    """How the two segments of one axis map their source images. Arrays are (batch, 2), in fractions of the input."""

    begin: Array
    end: Array
    gain: Array  # negative for a flip
    origin: Array  # the output position of the source image's first edge

    @staticmethod
    def sample_random(
        rng: np.random.Generator, zoom: Array, is_mosaic: Array, length: int, flip: bool
    ) -> AxisTransform:
        shape = len(zoom), 2
        split = np.where(is_mosaic, np.round(rng.uniform(*MOSAIC_SPLIT_RANGE, len(zoom)) * length) / length, 1)
        begin, end = np.column_stack([0 * split, split]), np.column_stack([split, np.ones_like(split)])
        extent = zoom[:, None] * _sample_factors(rng, MAX_STRETCH, shape)
        shift = rng.uniform(-MAX_SHIFT, MAX_SHIFT, shape) * ~is_mosaic[:, None]
        origin = begin + rng.random(shape) * (end - begin - extent) + shift
        is_flipped = (rng.random(shape) < 0.5) & flip
        return AxisTransform(begin, end, np.where(is_flipped, -extent, extent), origin + is_flipped * extent)

    def get_source_indices(self, length: int, source_length: int) -> tuple[Array, Array]:
        """Return each output pixel's segment and source index. The index is `source_length` outside the source."""
        centers = (np.arange(length) + 0.5) / length
        is_second = centers >= self.end[:, :1]
        by_segment = (centers - self.origin[..., None]) / self.gain[..., None]
        position = np.where(is_second, by_segment[:, 1], by_segment[:, 0])
        is_inside = (position >= 0) & (position < 1)
        return is_second, np.where(is_inside, position * source_length, source_length).astype(np.int64)

    def project_edges(self, edges: Array, image_index: Array, segment: Array) -> tuple[Array, Array]:
        """Return pairs of `edges` in the output, clipped to their segments, and the visible fraction of each length."""
        index = image_index, segment, None
        projected = np.sort(self.origin[index] + self.gain[index] * edges)
        clipped = projected.clip(self.begin[index], self.end[index])
        return clipped, np.diff(clipped)[:, 0] / np.diff(projected)[:, 0]


@dataclass(frozen=True)
class Augmenter:
    context: DeviceContext
    channel_count: int
    flip: bool
    dark_fraction: float = 0

    def __call__(
        self,
        canvases: Tensor,
        labels: Sequence[ImageLabels],
        size_hw: Size,
        mosaic_fraction: float,
        rng: np.random.Generator,
    ) -> Batch:
        """`canvases` is uint8 (batch + 1, H, W, 3): an image for each of `labels`, and then the first again."""
        is_mosaic = rng.random(len(labels)) < mosaic_fraction
        zoom = np.exp(rng.uniform(*np.log(np.where(is_mosaic[:, None], MOSAIC_ZOOM_RANGE, ZOOM_RANGE)).T))
        y_axis = AxisTransform.sample_random(rng, zoom, is_mosaic, size_hw[0], flip=False)
        x_axis = AxisTransform.sample_random(rng, zoom, is_mosaic, size_hw[1], self.flip)
        pixels = self._transform_colors(self._gather_pixels(canvases, size_hw, y_axis, x_axis), rng)
        images = pixels.view(-1, *size_hw, self.channel_count).permute(0, 3, 1, 2).to(self.context.dtype)
        return Batch(images, self._transform_labels(labels, size_hw, is_mosaic, y_axis, x_axis))

    def _gather_pixels(self, canvases: Tensor, size_hw: Size, y_axis: AxisTransform, x_axis: AxisTransform) -> Tensor:
        """Return uint8 (batch, pixels, 3). Tile t of output i shows image (i + t) modulo the batch size."""
        batch_size, (height, width, _) = len(canvases) - 1, canvases.shape[1:]
        is_lower, rows = y_axis.get_source_indices(size_hw[0], height - 1)
        is_right, columns = x_axis.get_source_indices(size_hw[1], width - 1)
        left_image = (np.arange(batch_size)[:, None] + 2 * is_lower) % batch_size
        index_type = np.int32 if canvases.numel() < 1 << 31 else np.int64
        row_starts = self.context.to_device(((left_image * height + rows) * width).astype(index_type))
        offsets = self.context.to_device((is_right * height * width + columns).astype(index_type))
        indices = (row_starts[:, :, None] + offsets[:, None]).flatten()
        return canvases.view(-1, 3).index_select(0, indices).view(batch_size, -1, 3)

    def _transform_colors(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        batch_size, pixel_count, _ = pixels.shape
        is_dark = rng.random(batch_size) < self.dark_fraction
        is_gray = rng.random(batch_size) < self.dark_fraction * GRAY_PER_DARK
        transforms = _sample_color_transforms(rng, is_dark, is_gray)
        transforms = transforms if self.channel_count == 3 else transforms @ LUMA[:, None]
        # A block-diagonal matrix over several pixels fills vector registers, which a 3x3 matrix would not.
        block_size = 1 if pixel_count % 8 else 8
        matrices = self.context.to_device(np.kron(np.eye(block_size), transforms[:, :3] / 255).astype(np.float32))
        offsets = self.context.to_device(np.tile(transforms[:, 3:], block_size).astype(np.float32))
        output = torch.baddbmm(offsets, pixels.view(batch_size, -1, 3 * block_size).float(), matrices)
        if is_dark.any():
            self._add_sensor_noise(output, np.flatnonzero(is_dark), rng)
        return output.clamp_(0, 1)

    def _add_sensor_noise(self, images: Tensor, image_indices: Array, rng: np.random.Generator) -> None:
        """Add noise in place and round to 8 bits. The noise also makes a model robust to INT8's rounding."""
        generator = torch.Generator(images.device).manual_seed(int(rng.integers(1 << 62)))
        amplitudes = rng.uniform(0, MAX_DARK_NOISE, (len(image_indices), 1, 1)).astype(np.float32)
        indices = self.context.to_device(image_indices)
        levels = images[indices] * 255
        noise = torch.rand(levels.shape, generator=generator, device=images.device) - 0.5
        images[indices] = levels.addcmul_(noise, self.context.to_device(amplitudes)).round_() / 255

    def _transform_labels(
        self,
        labels: Sequence[ImageLabels],
        size_hw: Size,
        is_mosaic: Array,
        y_axis: AxisTransform,
        x_axis: AxisTransform,
    ) -> Targets:
        sources = (np.arange(len(labels))[:, None] + np.arange(4)) % len(labels)
        tiles = np.argwhere(is_mosaic[:, None] | (np.arange(4) == 0))
        parts = [labels[source].boxes for source in sources[*tiles.T]]
        rows = np.concatenate(parts)
        image_index, tile = tiles.repeat([len(part) for part in parts], 0).T
        x, visible_width = x_axis.project_edges(rows[:, [0, 2]], image_index, tile % 2)
        y, visible_height = y_axis.project_edges(rows[:, [1, 3]], image_index, tile // 2)
        longer_side = np.maximum(np.diff(x) * size_hw[1], np.diff(y) * size_hw[0])[:, 0]
        is_kept = (visible_width * visible_height >= MIN_VISIBLE_FRACTION) & (longer_side >= MIN_BOX_PIXELS)
        columns = image_index, rows[:, 4].astype(np.int64), np.stack([x, y], 2).reshape(-1, 4).astype(np.float32)

        coverage = None
        if labels[0].is_labeled is not None:
            split_xy = np.column_stack([x_axis.end[:, 0], y_axis.end[:, 0]]).astype(np.float32)
            is_labeled = np.array([each.is_labeled for each in labels])[sources]
            coverage = LabelCoverage(self.context.to_device(split_xy), self.context.to_device(is_labeled))
        image_indices, class_ids, xyxy = (self.context.to_device(column[is_kept]) for column in columns)
        return Targets(image_indices, class_ids, xyxy, coverage)


def has_sided_classes(class_names: Sequence[str]) -> bool:
    """Whether a name contains the word "left" or "right", as in "turnLeft", so that a flip could change its class."""
    words = {word.lower() for name in class_names for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    return not words.isdisjoint({"left", "right"})


def _sample_color_transforms(rng: np.random.Generator, is_dark: Array, is_gray: Array) -> Array:
    """Return (batch, 4, 3): for each image, an RGB matrix and then a row of offsets."""
    shape = len(is_dark), 1, 1
    to_gray = np.outer(LUMA, np.ones(3))
    quarter_turn = np.cross(np.eye(3), np.ones(3) / np.sqrt(3))  # about the gray axis
    angle = rng.uniform(-MAX_HUE_RADIANS, MAX_HUE_RADIANS, shape)
    to_chroma = (np.eye(3) - to_gray) @ (np.cos(angle) * np.eye(3) + np.sin(angle) * quarter_turn)
    contrast = _sample_factors(rng, MAX_CONTRAST, shape)
    matrices = contrast * (to_gray + _sample_factors(rng, MAX_SATURATION, shape) * to_chroma)
    transforms = np.concatenate([matrices, (1 - contrast) / 2 * np.ones(3)], axis=1)
    dark_gain = np.exp(rng.uniform(*np.log(DARK_GAIN_RANGE), size=shape))
    transforms *= np.where(is_dark.reshape(shape), dark_gain, _sample_factors(rng, MAX_BRIGHTNESS, shape))
    transforms *= _sample_factors(rng, MAX_WHITE_BALANCE, (len(is_dark), 1, 3))
    return np.where(is_gray.reshape(shape), transforms @ to_gray, transforms)


def _sample_factors(rng: np.random.Generator, max_factor: float, shape: tuple[int, ...]) -> Array:
    """Return log-uniform factors in [1 / `max_factor`, `max_factor`]."""
    return max_factor ** rng.uniform(-1, 1, shape)

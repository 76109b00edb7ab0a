"""Other projects' ONNX detectors, and what a baseline needs to run each file as it is, from a frame to boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np

from benchmarks.suite.pipeline import Boxes, apply_nms
from fyolo.model.math_ops import Array
from fyolo.model.model import Pixels
from fyolo.runtime.detector import DEFAULT_CONF

_CLASS_COUNT, _DFL_BIN_COUNT, _LETTERBOX_FILL = 80, 8, (114, 114, 114)
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@cache
def _make_grid(size: int, strides: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the top left corner in pixels and the stride of each cell, over all levels."""
    cells = np.array(
        [(x, y, stride) for stride in strides for y in range(0, size, stride) for x in range(0, size, stride)], "f"
    )
    return cells[:, :2], cells[:, 2:]


def _find_scores(scores: Array) -> tuple[Array, Array]:
    """Return the row and column of each score above the threshold."""
    return np.divmod(np.flatnonzero(scores > DEFAULT_CONF), scores.shape[1])


def _decode_center_size(center: Array, size: Array) -> Array:
    return np.hstack([center - size / 2, center + size / 2])


def _decode_dfl(logits: Array, center: Array, stride: Array | int) -> Array:
    weights = np.exp(logits.reshape(-1, 4, _DFL_BIN_COUNT))
    distances = weights @ np.arange(_DFL_BIN_COUNT) / weights.sum(2) * stride
    return np.hstack([center - distances[:, :2], center + distances[:, 2:]])


def _decode_ultralytics(outputs: Sequence[Array], size: int) -> Boxes:
    output = outputs[0][0]
    if output.shape[1] == 6:  # the graph has selected the top boxes
        rows = output[output[:, 4] > DEFAULT_CONF]
        return Boxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
    rows = output[:, output[4:].max(0) > DEFAULT_CONF].T
    indices, class_ids = _find_scores(rows[:, 4:])
    return Boxes(_decode_center_size(rows[indices, :2], rows[indices, 2:4]), rows[indices, 4 + class_ids], class_ids)


def _decode_yolox(outputs: Sequence[Array], size: int) -> Boxes:
    output, (corners, strides) = outputs[0][0], _make_grid(size, (8, 16, 32))
    cells = np.flatnonzero(output[:, 4] > DEFAULT_CONF)
    scores = output[cells, 4:5] * output[cells, 5:]
    indices, class_ids = _find_scores(scores)
    cells = cells[indices]
    center, box_size = corners[cells] + output[cells, :2] * strides[cells], np.exp(output[cells, 2:4]) * strides[cells]
    return Boxes(_decode_center_size(center, box_size), scores[indices, class_ids], class_ids)


def _decode_nanodet(outputs: Sequence[Array], size: int) -> Boxes:
    output, (corners, strides) = outputs[0][0], _make_grid(size, (8, 16, 32, 64))
    cells, class_ids = _find_scores(output[:, :_CLASS_COUNT])
    xyxy = _decode_dfl(output[cells, _CLASS_COUNT:], corners[cells], strides[cells])
    return Boxes(xyxy, output[cells, class_ids], class_ids)


def _decode_picodet(outputs: Sequence[Array], size: int) -> Boxes:
    levels = []
    for stride, (scores,), (logits,) in zip((8, 16, 32, 64), outputs[:4], outputs[4:], strict=True):
        cells, class_ids = _find_scores(scores)
        centers = _make_grid(size, (stride,))[0][cells] + stride / 2
        levels.append((_decode_dfl(logits[cells], centers, stride), scores[cells, class_ids], class_ids))
    return Boxes(*map(np.concatenate, zip(*levels, strict=True)))


@dataclass(frozen=True)
class Family:
    """The preprocessing and decoding that a detector's authors use."""

    decode: Callable[[Sequence[Array], int], Boxes]  # in pixels of the network's input, before NMS
    is_rgb: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_letterboxed: bool

    def resize_frame(self, bgr: Pixels, size: int) -> Pixels:
        """Return the square input in this family's channel order. A letterbox is padded at the bottom and right."""
        width, height = np.rint(bgr.shape[1::-1] / self._get_scale(bgr, size)).astype(int).tolist()
        pixels: Any = cv2.resize(bgr, (width, height))
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if self.is_rgb else pixels
        if self.is_letterboxed:
            borders = 0, size - height, 0, size - width
            pixels = cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=_LETTERBOX_FILL)
        return np.asarray(pixels)

    def normalize_pixels(self, pixels: Pixels) -> Array:
        """Return the NCHW float input."""
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        if any(self.mean):
            planes -= np.array(self.mean, "f")[:, None, None]
        planes *= 1 / np.array(self.std, "f")[:, None, None]
        return planes[None]

    def detect_boxes(self, run_network: Callable[[Pixels], Sequence[Array]], size: int, bgr: Pixels) -> Boxes:
        """Return the boxes in the pixels of `bgr`."""
        xyxy, scores, class_ids = self.decode(run_network(self.resize_frame(bgr, size)), size)
        xywh = xyxy * np.tile(self._get_scale(bgr, size), 2)
        xywh[:, 2:] -= xywh[:, :2]
        return apply_nms(xywh, scores, class_ids)

    def _get_scale(self, bgr: Pixels, size: int) -> Array:
        """Return the frame's pixels for each pixel of the input, along x and y."""
        return np.asarray(np.divide([max(bgr.shape[:2])] * 2 if self.is_letterboxed else bgr.shape[1::-1], size))


ULTRALYTICS = Family(_decode_ultralytics, True, (0, 0, 0), (255, 255, 255), True)

#: By path in the directory of published models.
FAMILIES = {
    "onnx/yolov8n-c.onnx": ULTRALYTICS,
    "onnx/yolo11n-web.onnx": ULTRALYTICS,
    "onnx/yolo26n-web.onnx": ULTRALYTICS,
    "onnx/nanodet-plus-m-320.onnx": Family(_decode_nanodet, False, _IMAGENET_MEAN[::-1], _IMAGENET_STD[::-1], False),
    "rivals/picodet-s-320.onnx": Family(_decode_picodet, True, _IMAGENET_MEAN, _IMAGENET_STD, False),
    "onnx/yolox-nano.onnx": Family(_decode_yolox, False, (0, 0, 0), (1, 1, 1), True),
}

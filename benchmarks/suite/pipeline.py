"""An optimized frame-to-boxes pipeline for baselines: OpenCV resize and NMS, and NumPy decoding after a threshold."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np

from benchmarks.suite.baselines.variant import Runner
from fyolo.model.heads import BOX_FIELD_COUNT, CenterSizeBoxCoder, Head
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels
from fyolo.runtime.detector import DEFAULT_CONF, DEFAULT_IOU

_nms: Any = cv2.dnn.NMSBoxesBatched  # its type annotations omit arrays
_MIN_LOGIT = math.log(DEFAULT_CONF / (1 - DEFAULT_CONF))  # the objectness logit below which no score can pass


class Boxes(NamedTuple):
    xyxy: Array
    scores: Array
    class_ids: Array


class _NumpyMath:
    exp, sqrt, maximum, minimum = np.exp, np.sqrt, np.maximum, np.minimum

    @staticmethod
    def sigmoid(x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))


class Pipeline:
    """Takes RGB, as if the BGR-to-RGB conversion were folded into the first layer."""

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model, self._runner = model, runner
        self._priors = [np.array(model.get_priors(head), "f") for head in model.heads]

    def __call__(self, rgb: Pixels) -> Boxes:
        """Return the boxes in the pixels of `rgb`."""
        cv2.resize(rgb, self._model.imgsz[::-1], dst=self._runner.pixels)
        decoded = list(map(self._decode_head, self._model.heads, self._priors, self._runner.forward(), strict=True))
        xywh, scores, class_ids = map(np.concatenate, zip(*decoded, strict=True)) if decoded[1:] else decoded[0]
        xywh *= rgb.shape[1::-1] * 2
        return apply_nms(xywh, scores, class_ids)

    def _decode_head(self, head: Head, priors: Array, output: Floats) -> tuple[Array, Array, Array]:
        grid = output.shape[0], output.shape[1]
        raw = output.reshape(*grid, len(priors), -1)
        objectness = raw[..., BOX_FIELD_COUNT - 1]
        if head.kind == "ssd":  # a class logit must exceed the background's by _MIN_LOGIT
            objectness = np.moveaxis(raw[..., BOX_FIELD_COUNT:], 3, 0).copy().max(0) - objectness
        y, x, anchor = np.unravel_index(np.flatnonzero(objectness > _MIN_LOGIT), objectness.shape)
        rows = raw[y, x, anchor]
        if head.kind == "ssd":
            scores = _softmax(rows[:, BOX_FIELD_COUNT - 1 :])[:, 1:]
        else:
            normalize = _softmax if head.kind == "region" else _NumpyMath.sigmoid
            scores = normalize(rows[:, BOX_FIELD_COUNT:]) * _NumpyMath.sigmoid(
                rows[:, BOX_FIELD_COUNT - 1 : BOX_FIELD_COUNT]
            )
        row_indices, class_ids = np.nonzero(scores > DEFAULT_CONF)
        grid_wh: Any = np.array(grid[::-1])  # both axes at once
        assert isinstance(head.box_coder, CenterSizeBoxCoder)
        center, size = head.box_coder.decode_axis(
            rows[:, :2], rows[:, 2:4], np.stack([x, y], 1), grid_wh, priors[anchor], _NumpyMath
        )
        return np.concatenate([center - size / 2, size], 1)[row_indices], scores[row_indices, class_ids], class_ids


def apply_nms(xywh: Array, scores: Array, class_ids: Array) -> Boxes:
    """Return the boxes that per-class NMS keeps."""
    kept_indices = np.asarray(_nms(xywh, scores, class_ids, DEFAULT_CONF, DEFAULT_IOU), np.intp)
    boxes = xywh[kept_indices]
    boxes[:, 2:] += boxes[:, :2]
    return Boxes(boxes, scores[kept_indices], class_ids[kept_indices])


def _softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(1, keepdims=True))

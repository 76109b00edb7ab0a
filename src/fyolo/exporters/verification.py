"""Verify the outputs of an export, in any format, against the NumPy reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fyolo.compiler.layers import Precision
from fyolo.errors import OutputError
from fyolo.model import int8_reference, reference
from fyolo.model.heads import Decoder, box_iou
from fyolo.model.int8 import LEVELS, Int8Model
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels

TOLERANCE = 2e-3  # well above float32 reordering error, and well below the effect of a wrong formula
INT8_TOLERANCE = 4  # a multiple of the native engine's INT8 error
INT8_FLOOR = 0.02  # a fraction of the heads' RMS, for a model whose native INT8 error is near 0
SMALL_SCORE = 1e-3  # runtimes approximate the sigmoid, so smaller scores get this score's absolute tolerance
OVERFLOW = 1e30  # an untrained model's boxes can be too large for float32
_LOW_CONF_CANDIDATE_COUNT = 200


class Probe(NamedTuple):
    """A synthetic image, and the reference's outputs for it."""

    pixels: Pixels
    heads: list[Floats]
    xyxy: Array  # (candidates, 4), as fractions of the input
    scores: Array  # (candidates, classes)
    decoder: Decoder

    @property
    def low_conf(self) -> float:
        """A confidence threshold that keeps some boxes, although the probe contains no object."""
        return float(np.sort(self.scores, None)[-_LOW_CONF_CANDIDATE_COUNT:][0])


def check_destination(path: Path, suffix: str) -> None:
    """Raise `OutputError` if `path` is an existing file without `suffix`, which an export must not overwrite."""
    if path.suffix.lower() != suffix and path.is_file():
        raise OutputError(f"{path}: exists, and is not a {suffix} file. Choose a name that ends in {suffix}.")


def compute_reference_heads(model: Model, pixels: Pixels, precision: Precision) -> list[Floats]:
    return int8_reference.forward(model, pixels) if precision == "int8" else reference.forward(model, pixels)


def make_probe(model: Model, precision: Precision = "fp32") -> Probe:
    """Run the reference on seeded color patches plus noise, which activate both low- and high-frequency filters."""
    rng = np.random.default_rng(0)
    height, width, channels = model.shapes[0]
    patches = rng.integers(0, 224, (6, 6, channels))[np.arange(height) * 6 // height][:, np.arange(width) * 6 // width]
    pixels = (patches + rng.integers(0, 32, patches.shape)).astype(np.uint8)
    heads = compute_reference_heads(model, pixels, precision)
    return Probe(pixels, heads, *reference.decode_heads(model, heads), model.require_decoder())


def check_heads(actual: Sequence[Array], expected: Probe) -> None:
    for head, expected_head in zip(actual, expected.heads, strict=True):
        check_close("heads", head, expected_head, abs(expected_head).max())


def check_integer_heads(actual: Sequence[Array], int8: Int8Model, expected: Probe) -> None:
    """Other runtimes round at different points, so the tolerance is relative to the native engine's INT8 error."""
    native_heads = int8_reference.forward(int8.model, expected.pixels)
    for index, actual_head, native_head, fp32_head in zip(
        int8.model.graph.output_indices, actual, native_heads, expected.heads, strict=True
    ):
        _require_match(
            actual_head.shape == native_head.shape,
            f"its heads have the shape {actual_head.shape}, not {native_head.shape}",
        )
        tolerance = INT8_TOLERANCE * _compute_rms(native_head - fp32_head) + INT8_FLOOR * _compute_rms(fp32_head)
        if index not in int8.unrounded:
            quant_params = int8.quant_params[index]
            native_head, tolerance = (
                native_head.clip(*(np.array([0, LEVELS]) - quant_params.zero_point) * quant_params.scale),
                tolerance + quant_params.scale,
            )
        _require_match(
            _compute_rms(actual_head - native_head) <= tolerance, "its heads differ by more than rounding explains"
        )


def check_close(name: str, actual: Array, expected: Array, scale: ArrayLike) -> None:
    """Require `actual` to be within `TOLERANCE * scale` of `expected`. `name` identifies them in the error."""
    _require_match(actual.shape == expected.shape, f"its {name} have the shape {actual.shape}, not {expected.shape}")
    scale = np.asarray(scale)
    _require_match(((abs(actual - expected) <= TOLERANCE * scale) | (scale > OVERFLOW)).all(), f"its {name} differ")


def check_boxes(rows: Array, probe: Probe, conf: float, iou: float, max_det: int) -> None:
    """Check that `rows` of normalized xyxy, score and class id are the result of the model's selector.

    Rounding may reorder near ties, so this checks the invariants of that result instead of recomputing it.
    """
    xyxy, iou = probe.xyxy.clip(0, 1), probe.decoder.get_iou_threshold(iou)
    _require_match(
        (np.diff(rows[:, 4]) <= 0).all() and (rows[:, 4] >= conf - _get_score_tolerance(conf)).all(),
        "its scores are unsorted or below conf",
    )
    min_score = rows[-1, 4] if len(rows) == max_det else conf
    visible = (xyxy[:, 2:] - xyxy[:, :2]).min(1, keepdims=True) > TOLERANCE
    unexplained = visible & (probe.scores > min_score + _get_score_tolerance(min_score))
    for index, (*box, score, class_id) in enumerate(rows):
        scores = probe.scores[:, int(class_id)]
        matches = (abs(xyxy - box).max(1) <= TOLERANCE) & (abs(scores - score) <= _get_score_tolerance(score))
        _require_match(matches.any(), "it returns a box that the model does not propose")
        higher_scored = rows[:index][rows[:index, 5] == class_id, :4]
        _require_match((box_iou(box, higher_scored) <= iou + TOLERANCE).all(), "it keeps boxes that overlap")
        suppressed = (box_iou(box, xyxy) > iou - TOLERANCE) & (scores <= score + _get_score_tolerance(score))
        unexplained[matches | suppressed, int(class_id)] = False
    _require_match(not unexplained.any(), "it loses a box")


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _get_score_tolerance(score: float) -> float:
    return TOLERANCE * max(score, SMALL_SCORE)


def _require_match(condition: bool | np.bool, reason: str) -> None:
    if not condition:
        raise OutputError(f"The export disagrees with its model: {reason}. Nothing was written. Please report this.")

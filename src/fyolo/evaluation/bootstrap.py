"""Bootstrap estimates of the sampling error of VOC mAP, by resampling the images.

A resample changes only how often each image counts, so boxes are matched and ranked once for all resamples.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fyolo.evaluation.voc import ELEVEN_RECALLS, Matches

Floats = NDArray[np.float64]
Counts = NDArray[np.uint8]  # how often each image (row) is in each resample (column)

RESAMPLE_COUNT = 1000
CONFIDENCE_LEVEL = 0.95
_BLOCK = 1 << 22  # boxes times resamples that are in memory at once


class ResampledScores(NamedTuple):
    """A score for each resample that contains a ground-truth object."""

    map50_voc07: Floats
    map50_all_point: Floats


def draw_resamples(image_count: int, resample_count: int = RESAMPLE_COUNT, seed: int = 0) -> Counts:
    """Return each image's count in each resample. Equal arguments give equal resamples, for paired comparisons."""
    rng = np.random.default_rng(seed)
    columns = (
        np.bincount(rng.integers(image_count, size=image_count), minlength=image_count) for _ in range(resample_count)
    )
    return np.stack([column.astype(np.uint8) for column in columns], axis=1)


def score_resamples(matches: Sequence[Matches], counts: Counts) -> ResampledScores:
    """Return the mAP of each resample in `counts`. Among equal confidences, copies of one box rank consecutively."""
    confidence, class_id, true_positive, target_class_id = map(np.concatenate, zip(*matches, strict=True))
    box_image = np.repeat(np.arange(len(matches)), [len(image.true_positive) for image in matches])
    object_image = np.repeat(np.arange(len(matches)), [len(image.target_class_id) for image in matches])
    ranking = np.argsort(-confidence, kind="stable")
    class_id, true_positive, box_image = class_id[ranking], true_positive[ranking], box_image[ranking]

    ap_sums, class_counts = np.zeros((2, counts.shape[1])), np.zeros(counts.shape[1])
    for current_class in np.unique(target_class_id):
        object_counts = counts[object_image[target_class_id == current_class]].sum(0, dtype=np.int64)
        class_counts += object_counts > 0
        images, true_positive_ranks = (
            box_image[class_id == current_class],
            np.flatnonzero(true_positive[class_id == current_class]),
        )
        if not len(true_positive_ranks):
            continue
        step = max(1, _BLOCK // (true_positive_ranks[-1] + 1))
        for block in (slice(start, start + step) for start in range(0, len(object_counts), step)):
            ap_sums[:, block] += _compute_average_precision(
                counts[images[: true_positive_ranks[-1] + 1], block], true_positive_ranks, object_counts[block]
            )
    return ResampledScores(*(ap_sums[:, class_counts > 0] / class_counts[class_counts > 0]))


def compute_confidence_interval(scores: ArrayLike) -> tuple[float, float]:
    """Return the central `CONFIDENCE_LEVEL` interval of resampled `scores`, or of their differences."""
    low, high = np.quantile(np.asarray(scores, np.float64), [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return float(low), float(high)


def _compute_average_precision(
    box_counts: Counts, true_positive_ranks: NDArray[np.intp], object_counts: NDArray[np.int64]
) -> Floats:
    """Return one class's 11-point and all-point AP for each resample (column).

    `box_counts` has a row for each ranked box, down to the last true positive.
    """
    prediction_counts = np.add.reduceat(box_counts, np.append(0, true_positive_ranks[:-1] + 1), dtype=np.int32).cumsum(
        0
    )
    true_positive_counts, object_counts = box_counts[true_positive_ranks].cumsum(0), np.maximum(object_counts, 1)
    precision_envelope = np.maximum.accumulate((true_positive_counts / np.maximum(prediction_counts, 1))[::-1])[::-1]
    recall = true_positive_counts / object_counts
    recall_indices = np.array([(recall < level).sum(0) for level in ELEVEN_RECALLS])
    eleven_point = np.take_along_axis(np.pad(precision_envelope, ((0, 1), (0, 0))), recall_indices, 0).mean(0)
    return np.stack([eleven_point, (box_counts[true_positive_ranks] * precision_envelope).sum(0) / object_counts])

"""The errors in one image at one confidence threshold."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data.sample import Sample
from fyolo.evaluation.prediction import Prediction
from fyolo.evaluation.voc import MIN_IOU, assign_predictions
from fyolo.model.heads import box_iou

BACKGROUND = -1  # in place of a class id: the last row and column of a confusion matrix


class ImageErrors(NamedTuple):
    sample: Sample
    true_positives: Prediction
    false_positives: Prediction  # in descending confidence
    missed_indices: NDArray[np.intp]  # into the objects of `sample`

    @property
    def error_count(self) -> int:
        return len(self.false_positives.class_id) + len(self.missed_indices)

    def iter_class_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield (actual, predicted) class ids, in which each object and each prediction occurs once.

        A false positive pairs with the missed object of another class that has the highest IoU, from `MIN_IOU`.
        """
        yield from ((class_id, class_id) for class_id in self.true_positives.class_id.tolist())
        missed_xyxy, missed_class_id = self.sample.xyxy[self.missed_indices], self.sample.class_id[self.missed_indices]
        is_unpaired = np.ones(len(missed_xyxy), bool)
        for xyxy, class_id in zip(self.false_positives.xyxy, self.false_positives.class_id.tolist(), strict=True):
            iou = box_iou(xyxy, missed_xyxy) * (is_unpaired & (missed_class_id != class_id))
            if iou.max(initial=0) >= MIN_IOU:
                is_unpaired[iou.argmax()] = False
                yield int(missed_class_id[iou.argmax()]), class_id
            else:
                yield BACKGROUND, class_id
        yield from ((class_id, BACKGROUND) for class_id in missed_class_id[is_unpaired].tolist())


def find_errors(sample: Sample, prediction: Prediction) -> ImageErrors:
    ranked, object_index, true_positive, is_scored = assign_predictions(sample, prediction)
    is_missed = ~(sample.difficult | sample.crowd)
    is_missed[object_index[true_positive]] = False
    return ImageErrors(
        sample,
        ranked.select_rows(is_scored & true_positive),
        ranked.select_rows(is_scored & ~true_positive),
        np.flatnonzero(is_missed),
    )

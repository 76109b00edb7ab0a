"""The input of the metrics."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Prediction(NamedTuple):
    """The detections of one image, in its pixels and with the dataset's class ids."""

    xyxy: NDArray[np.floating]
    confidence: NDArray[np.floating]
    class_id: NDArray[np.integer]

    def select_rows(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> Prediction:
        return Prediction(self.xyxy[rows], self.confidence[rows], self.class_id[rows])

    def apply_threshold(self, conf: float) -> Prediction:
        """Return the boxes whose confidence exceeds `conf`."""
        return self.select_rows(self.confidence > conf)

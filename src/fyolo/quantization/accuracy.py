"""The accuracy loss of INT8."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fyolo.data import Sample
from fyolo.errors import ModelError
from fyolo.evaluation import Scores, evaluate
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.model import Model
from fyolo.quantization.calibration import calibrate
from fyolo.runtime.detector import load

MAX_MAP50_DROP = 1.0  # points of mAP50


@dataclass(frozen=True)
class AccuracyDrop:
    fp32: Scores
    int8: Scores

    @classmethod
    def from_samples(cls, calibrated: Model, samples: Sequence[Sample], names: Sequence[str]) -> AccuracyDrop:
        return cls(*(evaluate(load(calibrated, precision=precision), samples, names) for precision in ("fp32", "int8")))

    @property
    def map50_points(self) -> float:
        return 100 * (self.fp32.map50 - self.int8.map50)

    def __str__(self) -> str:
        return (
            f"mAP50 on {len(self.fp32.samples):,} images is {100 * self.fp32.map50:.1f} in fp32 "
            f"and {100 * self.int8.map50:.1f} in INT8"
        )

    def append_to_report(self, calibrated: Model) -> Model:
        return replace(calibrated, int8_report=f"{calibrated.int8_report}; {self}")


def calibrate_if_accurate(model: Model, train: Sequence[Sample], val: Sequence[Sample], names: Sequence[str]) -> Model:
    """Return `model` calibrated on `train`, or uncalibrated if the drop on `val` is too large. See `int8_report`."""
    uncalibrated = remove_calibration(model)
    try:
        calibrated = calibrate(uncalibrated, [sample.path for sample in train])
    except ModelError as error:
        return replace(uncalibrated, int8_report=f"not calibrated: {error}")
    drop = AccuracyDrop.from_samples(calibrated, val, names)
    if drop.map50_points > MAX_MAP50_DROP:
        return replace(
            uncalibrated, int8_report=f"not calibrated, as that would cost more than {MAX_MAP50_DROP:g} point: {drop}"
        )
    return drop.append_to_report(calibrated)

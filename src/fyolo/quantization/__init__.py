"""INT8 calibration, and measurement of its accuracy loss."""

from fyolo.quantization.accuracy import calibrate_if_accurate
from fyolo.quantization.calibration import calibrate

__all__ = ["calibrate", "calibrate_if_accurate"]

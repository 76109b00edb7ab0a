"""Detector evaluation. `evaluate` runs a detector and scores it; `Scores` scores predictions from any source."""

from fyolo.evaluation.analysis import ThresholdAnalysis
from fyolo.evaluation.evaluator import evaluate, predict_samples
from fyolo.evaluation.metrics import ClassScore, Scores
from fyolo.evaluation.prediction import Prediction

__all__ = ["ClassScore", "Prediction", "Scores", "ThresholdAnalysis", "evaluate", "predict_samples"]

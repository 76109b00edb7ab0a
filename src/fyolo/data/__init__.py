"""Labeled datasets: one reader for each format, all of which produce the same `Sample` type."""

from fyolo.data.dataset import Dataset
from fyolo.data.formats import open_dataset
from fyolo.data.sample import Problem, Sample, Split

__all__ = ["Dataset", "Problem", "Sample", "Split", "open_dataset"]

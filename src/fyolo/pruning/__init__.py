"""Pruning a trained model. It does not need torch; fine-tuning afterwards does."""

from fyolo.pruning.structured import prune_filters
from fyolo.pruning.unstructured import prune_weights

__all__ = ["prune_filters", "prune_weights"]

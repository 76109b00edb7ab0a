"""Magnitude pruning (Han et al., 2016), as in the first paper. It zeroes weights, and does not reduce latency."""

import numpy as np

from fyolo.errors import OptionError
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.model import Model


def prune_weights(model: Model, sparsity: float) -> Model:
    """Zero the smallest fraction `sparsity` of each filter. With batch norm, different filters are not comparable."""
    if not 0 < sparsity < 1:
        raise OptionError(f"sparsity is the fraction of weights to zero, between 0 and 1, not {sparsity}.")
    weights = dict(remove_calibration(model).require_weights())
    for index, conv in model.iter_convs():
        filters = weights[f"{index}.weight"].reshape(conv.channels, -1).copy()
        smallest = np.abs(filters).argsort(1)[:, : min(round(sparsity * filters.shape[1]), filters.shape[1] - 1)]
        np.put_along_axis(filters, smallest, 0, 1)
        weights[f"{index}.weight"] = filters.reshape(weights[f"{index}.weight"].shape)
    return model.with_weights(weights)

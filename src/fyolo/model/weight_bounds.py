"""The bounds on a filter's integer weights that keep its 16-bit sums of products exact.

Without VNNI, x86 adds two byte products in 16 bits, with saturation. Every model therefore bounds each such pair of
weights, which costs about half a bit where a 7-bit range would cost a whole one. Calibration may also bound the longer
chains of `partial_sums`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.model.ops import Conv
from fyolo.model.partial_sums import MAX_SUM_MAGNITUDE, split_into_sums

NO_WEIGHT = -1  # pads a sum that has fewer terms than the others


class SumBound(NamedTuple):
    """A partition of a filter's weights into sums, each with a limit on its positive and on its negative weights."""

    members: NDArray[np.intp]  # (sums, terms): indices into a flattened IHW filter
    filter_mask: NDArray[np.bool_] | bool = True  # the filters that it applies to
    is_centered: bool = False  # whether both signs share one limit, of twice the size

    @property
    def limit(self) -> int:
        return 2 * MAX_SUM_MAGNITUDE - 1 if self.is_centered else MAX_SUM_MAGNITUDE

    def get_magnitudes(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Return what each of `weights` counts toward the positive and the negative limit, on a new first axis."""
        return np.abs([weights, weights]) if self.is_centered else np.maximum([weights, -weights], 0)

    def compute_totals(self, weight: NDArray[Any]) -> NDArray[Any]:
        """Return the totals of `get_magnitudes`, as (2, sums, filters). They are 0 outside `filter_mask`."""
        columns = np.zeros((weight[0].size + 1, len(weight)), weight.dtype)  # the last row is for `NO_WEIGHT`
        columns[:-1] = weight.reshape(len(weight), -1).T * self.filter_mask
        return np.asarray(self.get_magnitudes(columns[self.members]).sum(2, "i2" if weight.dtype == np.int8 else "f8"))


def list_pair_bounds(conv: Conv, weight_shape: tuple[int, ...]) -> list[SumBound]:
    """The pairs are input channels 2n and 2n + 1 or, in a depthwise filter, rows 2n and 2n + 1.

    A layer that reads the image may also run with its weights in column-major order.
    """
    filter_count, depth, height, width = weight_shape
    indices = np.arange(depth * height * width).reshape(depth, height, width)
    rows = indices.reshape(depth, -1).T if depth > 1 else indices[0].T
    bounds = [SumBound(_split_into_pairs(rows))]
    if conv.groups > 1 and depth > 1 and depth % 2:  # every second group starts at an odd input channel
        is_odd = np.arange(filter_count) // (filter_count // conv.groups) % 2 == 1
        bounds = [SumBound(_split_into_pairs(rows), ~is_odd), SumBound(_split_into_pairs(rows, offset=1), is_odd)]
    if conv.inputs == (0,):
        bounds.append(SumBound(_split_into_pairs(indices.T.reshape(1, -1))))
    return bounds


def get_chain_bound(indices: NDArray[np.intp], chain_length: int) -> SumBound:
    """Return the bound for `chain_length`. `indices` has the index of each weight, in the kernel's OIHW layout."""
    return SumBound(split_into_sums(indices + 1, chain_length)[0] - 1, is_centered=indices.shape[1] == 1)


def compute_bound_usage(weight: NDArray[Any], bounds: list[SumBound]) -> NDArray[np.float64]:
    """Return, for each filter of OIHW `weight`, its largest total, scaled to a limit of `MAX_SUM_MAGNITUDE`."""
    usages = [bound.compute_totals(weight).max((0, 1)) * (MAX_SUM_MAGNITUDE / bound.limit) for bound in bounds]
    return np.asarray(np.max(usages, 0))


def _split_into_pairs(rows: NDArray[np.intp], offset: int = 0) -> NDArray[np.intp]:
    padding = offset, (offset + rows.shape[1]) % 2
    return np.pad(rows, ((0, 0), padding), constant_values=NO_WEIGHT).reshape(-1, 2)

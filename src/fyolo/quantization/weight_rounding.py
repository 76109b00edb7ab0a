"""Error-compensating weight rounding, as in GPTQ (Frantar et al., 2022), under the bounds on 16-bit sums.

A filter's rounding errors `e` add the variance `e @ covariance @ e` to its output. The inputs of a filter are
correlated, so its weights are rounded one at a time, and each also cancels what it can of the earlier errors. That
leaves room for the coarser weights that longer chains of 16-bit sums need.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.model.int8 import MAX_WEIGHT, Int8Model, encode_weight
from fyolo.model.model import WEIGHT_BIT_COUNT, Floats, Model
from fyolo.model.weight_bounds import SumBound, compute_bound_usage
from fyolo.quantization.chain_selection import list_chain_options
from fyolo.quantization.covariance import CovarianceBlock

#: The fraction by which a layer's noise variance may rise, for each average layer's worth of time that it saves.
NOISE_PER_TIME = 4.0
_DAMPING = 0.01  # the fraction of the mean variance that is added to each input's, since new images differ
_MAX_DEVIATION = 2**WEIGHT_BIT_COUNT / 2 - 0.1  # of an integer from its scaled weight; the margin allows for float16
# A filter with few weights has few ways to cancel an error, so it tries several scales.
_MAX_SEARCHED_FILTER_SIZE = 50
_SCALE_FACTORS = np.linspace(1, 1.12, 12)


class Factorization(NamedTuple):
    """A block of a layer's input covariance, as `factor @ diag(variances) @ factor.T`, for each group of filters."""

    columns: NDArray[np.intp]  # indices into a flattened filter, in the reverse of the order of rounding
    factor: Floats  # (groups, columns, columns), unit lower triangular
    variances: Floats  # (groups, columns): the part of each input's variance that no later weight can cancel


class RoundedWeight(NamedTuple):
    integers: NDArray[np.int8]  # OIHW
    scale: Floats  # for each filter
    noise: Floats  # the variance that rounding adds to each filter's output


def apply_weight_rounding(model: Model, covariances: Mapping[int, Sequence[CovarianceBlock]]) -> Model:
    """Return `model` with integer weights for each INT8 convolution, given the covariance of its quantized input."""
    assert model.calibration is not None
    int8, calibration = Int8Model(model), dict(model.calibration)
    options = {index: list_chain_options(model, index) for index in covariances if int8.is_quantized(index)}
    mean_time = sum(each[0].time for each in options.values()) / max(len(options), 1)
    for index, layer_options in options.items():
        weight, bias = int8.get_float_conv(index)
        input_step = int8.get_input_params(index).scale
        blocks = [factorize_block(block, input_step**2 / 12) for block in covariances[index]]
        # The factor 2 keeps the accumulator's limit from changing the scale after bias correction.
        min_scale = 2 * int8.get_min_weight_scale(index, weight, bias)
        scales = [
            np.maximum(compute_bound_usage(weight, each.bounds) / MAX_WEIGHT, min_scale) for each in layer_options
        ]

        # These are 12 times the variances that the rounding of the weights, the input and the output add.
        group_variances = np.sum([block.variances.sum(1) for block in blocks], 0)
        filter_variances = group_variances.repeat(len(weight) // len(group_variances))
        weight_noises = np.square(scales) @ filter_variances
        input_noise = input_step**2 * np.square(weight, dtype=np.float64).sum()
        output_noise = 0 if index in int8.unrounded else int8.quant_params[index].scale ** 2 * len(weight)
        relative_noises = weight_noises / (weight_noises[0] + input_noise + output_noise)
        best = np.argmin(relative_noises + NOISE_PER_TIME * np.array([each.time for each in layer_options]) / mean_time)

        rounded = _search_scales(weight, scales[best], layer_options[best].bounds, blocks)
        calibration[f"{index}.weight_scale"] = rounded.scale
        calibration[f"{index}.weight_bits"] = encode_weight(rounded.integers, WEIGHT_BIT_COUNT)
    return replace(model, calibration=calibration)


def factorize_block(block: CovarianceBlock, rounding_variance: float) -> Factorization:
    """Factorize `block`, so that the weights of the inputs with the most variance are rounded first."""
    variances, shift = np.einsum("gii->gi", block.covariance), block.mean_shift.astype(np.float64)
    order = (variances + shift**2).sum(0).argsort()
    covariance = (block.covariance + shift[:, :, None] * shift[:, None])[:, order][:, :, order]
    np.einsum("gii->gi", covariance)[:] += _DAMPING * variances.mean(1, keepdims=True) + rounding_variance
    factor = np.linalg.cholesky(covariance)
    diagonal = np.einsum("gii->gi", factor)
    columns = np.arange(block.columns.start, block.columns.stop)[order]
    return Factorization(columns, (factor / diagonal[:, None]).astype(np.float32), (diagonal**2).astype(np.float32))


def round_weight(
    weight: Floats, scale: Floats, bounds: Sequence[SumBound], blocks: Sequence[Factorization]
) -> RoundedWeight:
    """Round OIHW `weight` over `scale`, which must be within `bounds`, to integers that are within them too."""
    filter_count, group_count = len(weight), len(blocks[0].factor)
    columns = np.ascontiguousarray(weight.reshape(filter_count, -1).T / scale)
    lowest = np.ceil(columns - _MAX_DEVIATION).clip(min=-MAX_WEIGHT)
    highest = np.floor(columns + _MAX_DEVIATION).clip(max=MAX_WEIGHT)
    # Each weight starts rounded toward zero. What that leaves of a sum's limit is its slack, which any term may use.
    integers = np.trunc(columns)
    column_slacks: list[list[tuple[SumBound, Floats]]] = [[] for _ in range(len(columns) + 1)]  # and `NO_WEIGHT`
    for bound in bounds:
        slacks = np.where(bound.filter_mask, bound.limit - bound.compute_totals(integers.T), np.inf)
        for members, slack in zip(bound.members.tolist(), slacks.astype(np.float32).swapaxes(0, 1), strict=True):
            for column in members:
                column_slacks[column].append((bound, slack))

    noise = np.zeros(filter_count, np.float32)
    for block in blocks:
        errors = np.zeros((group_count, len(block.columns), filter_count // group_count), np.float32)
        feedback = np.ascontiguousarray(block.factor.swapaxes(1, 2))
        for position, column in reversed(list(enumerate(block.columns.tolist()))):
            target = columns[column] + (feedback[:, position, None, position:] @ errors[:, position:]).ravel()
            rounded = np.minimum(np.maximum(np.rint(target), lowest[column]), highest[column])
            for bound, slack in column_slacks[column]:
                slack += bound.get_magnitudes(integers[column])
                rounded = np.minimum(np.maximum(rounded, -slack[1]), slack[0])
            for bound, slack in column_slacks[column]:
                slack -= bound.get_magnitudes(rounded)
            integers[column] = rounded
            errors[:, position] = (columns[column] - rounded).reshape(group_count, -1)
        noise += (block.variances[:, None] @ np.square(feedback @ errors)).ravel()
    return RoundedWeight(integers.T.reshape(weight.shape).astype(np.int8), scale, noise * scale**2)


def _search_scales(
    weight: Floats, min_scale: NDArray[np.float64], bounds: Sequence[SumBound], blocks: Sequence[Factorization]
) -> RoundedWeight:
    """Return the result of `round_weight` with the least noise for each filter, from `min_scale` upward."""
    factors = _SCALE_FACTORS if weight[0].size <= _MAX_SEARCHED_FILTER_SIZE else [1]
    candidates = [round_weight(weight, (min_scale * factor).astype(np.float32), bounds, blocks) for factor in factors]
    best = np.argmin([candidate.noise for candidate in candidates], 0)
    return RoundedWeight(*(np.stack(field)[best, np.arange(len(weight))] for field in zip(*candidates, strict=True)))

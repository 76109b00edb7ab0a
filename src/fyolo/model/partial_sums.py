"""Which weights of a filter share a 16-bit partial sum, on CPUs without dot-product instructions.

Such a CPU adds a chain of byte products in 16 bits, and then widens the sum to 32 bits. A longer chain widens less
often, but is exact only if its weights are small enough. Quantization may bound the weights for a chain length, and the
compiler uses the longest one that the integer weights allow. The results are the same for every length.

- In a dense filter, a chain covers `chain_length` steps of four input channels at one position of the window. Channels
  0 and 1 of each step share one sum, and channels 2 and 3 another.
- In a depthwise filter, a chain covers `chain_length` whole columns.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The largest `get_sum_magnitude` that cannot overflow.
MAX_SUM_MAGNITUDE = 128
#: Longest first. A length of 1 is always exact, because `fyolo.model.int8` bounds each pair of weights.
DENSE_CHAIN_LENGTHS = (4, 2)
#: Longest first. With a length of 0, each pair of rows in a column is widened separately, which is always exact.
DEPTHWISE_CHAIN_LENGTHS = (3, 2, 1)


def split_into_sums(weight: NDArray[Any], chain_length: int) -> NDArray[Any]:
    """Return an OIHW `weight` as (filter, partial sum, term), padded with zeros. A depth of 1 means depthwise."""
    filter_count, depth = weight.shape[:2]
    if depth == 1:
        columns = _pad_last_axis(weight[:, 0], chain_length).transpose(0, 2, 1)
        return columns.reshape(filter_count, -1, chain_length * weight.shape[2])
    steps = _pad_last_axis(weight.transpose(0, 2, 3, 1), 4 * chain_length).reshape(filter_count, -1, chain_length, 2, 2)
    return steps.transpose(0, 1, 3, 2, 4).reshape(filter_count, -1, 2 * chain_length)


def get_sum_magnitude(weight: NDArray[Any], chain_length: int) -> NDArray[np.float32]:
    """Return, for each filter of an OIHW `weight`, the magnitude of its largest partial sum.

    In a dense filter that is the total of the positive weights or of the negative ones, whichever is larger. A
    depthwise kernel centers its sums on zero, so there it is the mean of the two, plus the 1/2 that centering needs.
    """
    terms = split_into_sums(weight, chain_length).astype(np.float32)
    ones = np.ones(terms.shape[2], np.float32)  # a matrix product is far faster than a sum over a short axis
    imbalance = 1 if weight.shape[1] == 1 else np.abs(terms @ ones)
    return np.asarray((np.abs(terms) @ ones + imbalance).max(1) / 2)


def find_chain_length(weight: NDArray[np.int8]) -> int:
    """Return the longest chain length that is exact for the integer OIHW `weight`, whatever the inputs."""
    lengths, default = (DEPTHWISE_CHAIN_LENGTHS, 0) if weight.shape[1] == 1 else (DENSE_CHAIN_LENGTHS, 1)
    # Most weights without a bound are rejected by their first filters.
    exact_lengths = (
        length
        for length in lengths
        if all(get_sum_magnitude(filters, length).max() <= MAX_SUM_MAGNITUDE for filters in (weight[:4], weight))
    )
    return next(exact_lengths, default)


def _pad_last_axis(array: NDArray[Any], multiple: int) -> NDArray[Any]:
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, -array.shape[-1] % multiple)])

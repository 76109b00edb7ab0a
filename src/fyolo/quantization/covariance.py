"""The covariance of the patches that each convolution reads, which determines what its rounding errors cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fyolo.model.channel_scales import ChannelScales
from fyolo.model.model import Floats, Pixels
from fyolo.model.ops import Conv
from fyolo.quantization.observer import Observer

# A filter's rounding errors also multiply the mean of its input. Bias correction cancels that for the calibration
# images only, and in a dark image the remainder can exceed the signal. The change of the mean counts this many times.
MEAN_SHIFT_WEIGHT = 2.0
_MAX_BLOCK_SIZE = 600  # inputs in different blocks count as uncorrelated, so the cost is linear in a filter's size
_PATCH_COUNT = 4096  # for each layer, over all images


@dataclass(frozen=True)
class CovarianceBlock:
    """The statistics of some of a convolution's inputs, for each of its groups."""

    columns: slice  # of a flattened IHW filter
    covariance: Floats  # (groups, columns, columns)
    mean_shift: Floats  # (groups, columns): `MEAN_SHIFT_WEIGHT` times the change of the mean in dark images


def collect_covariances(
    observer: Observer,
    images: Sequence[Pixels],
    means: Mapping[int, Floats],
    dark_means: Mapping[int, Floats],
    scales: ChannelScales,
) -> dict[int, list[CovarianceBlock]]:
    """Return the blocks of each live convolution, for tensors whose channels are multiplied by `scales`.

    `means` has each unscaled tensor's mean on such images, and `dark_means` that on darkened copies.
    """
    model, rng = observer.model, np.random.default_rng(0)
    convs = {index: conv for index, conv in model.iter_convs() if index in means}
    channel_means = {index: mean.mean((0, 1)) for index, mean in means.items()}
    shifts = {index: (mean - dark_means[index].mean((0, 1))) * scales[index] for index, mean in channel_means.items()}
    blocks = {index: _create_blocks(conv, shifts[conv.inputs[0]]) for index, conv in convs.items()}
    for pixels in images:
        tensors = observer.trace_tensors(pixels)
        for index, conv in convs.items():
            height, width, _ = model.shapes[index]
            count = min(height * width, math.ceil(_PATCH_COUNT / len(images)))
            rows, columns = np.divmod(rng.choice(height * width, count, replace=False), width)
            (source,) = conv.inputs
            patches = conv.extract_windows(tensors[source])[rows, columns].reshape(count, -1)
            patches -= channel_means[source].repeat(conv.window.size**2)
            patches *= scales[source].repeat(conv.window.size**2) / math.sqrt(count * len(images))
            by_group = patches.reshape(count, conv.groups, -1).swapaxes(0, 1)
            for block in blocks[index]:
                inputs = np.ascontiguousarray(by_group[:, :, block.columns])
                block.covariance[:] += inputs.swapaxes(1, 2) @ inputs
    return blocks


def _create_blocks(conv: Conv, channel_shifts: Floats) -> list[CovarianceBlock]:
    """Divide the inputs of `conv` into equal blocks of whole channels, with a covariance of zero."""
    tap_count = conv.window.size**2
    shifts = MEAN_SHIFT_WEIGHT * channel_shifts.reshape(conv.groups, -1).repeat(tap_count, 1)
    column_count = shifts.shape[1]
    block_size = tap_count * math.ceil(column_count / tap_count / math.ceil(column_count / _MAX_BLOCK_SIZE))
    blocks = []
    for start in range(0, column_count, block_size):
        size = min(block_size, column_count - start)
        columns = slice(start, start + size)
        blocks.append(CovarianceBlock(columns, np.zeros((conv.groups, size, size), np.float32), shifts[:, columns]))
    return blocks

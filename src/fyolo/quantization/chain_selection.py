"""The chain lengths (see `model/partial_sums.py`) that a convolution can be bounded for, and the time of each."""

from typing import NamedTuple

import numpy as np

from fyolo.model.int8 import can_stack_windows, flatten_by_columns
from fyolo.model.model import Model
from fyolo.model.weight_bounds import SumBound, get_chain_bound, list_pair_bounds

# The speed with each chain length, relative to a dense layer without chains, on AVX2.
_DENSE_SPEEDS = {2: 1.22, 4: 1.45}
_DEPTHWISE_SPEEDS = {1: 0.35, 2: 0.42, 3: 0.5}
_UNCHAINED_DEPTHWISE_SPEED = 0.25
# 3x3 layers of stride 1 with this many input channels and pixels run as Winograd, which needs no bound.
_MIN_WINOGRAD_DEPTH, _MIN_WINOGRAD_PIXELS = 16, 12 * 12


class ChainOption(NamedTuple):
    bounds: list[SumBound]
    time: float  # in multiply-accumulates of a dense layer without chains


def list_chain_options(model: Model, index: int) -> list[ChainOption]:
    """Return the options for convolution `index`. The first has only the bounds that every model needs."""
    conv, shape, macs = model.get_conv(index), model.weight_layout[f"{index}.weight"], model.count_node_macs(index)
    indices, pair_bounds = np.arange(np.prod(shape[1:])).reshape(1, *shape[1:]), list_pair_bounds(conv, shape)
    is_3x3, depth = conv.window.size == 3, shape[1]
    suits_winograd = depth >= _MIN_WINOGRAD_DEPTH and macs >= _MIN_WINOGRAD_PIXELS * np.prod(shape)
    base_speed, speeds = 1.0, _DENSE_SPEEDS
    if conv.groups > 1 and depth == 1:
        base_speed = _UNCHAINED_DEPTHWISE_SPEED
        speeds = {length: speed for length, speed in _DEPTHWISE_SPEEDS.items() if length <= conv.window.size}
    elif can_stack_windows(model, conv):
        indices = flatten_by_columns(indices)
    elif conv.groups > 1 or depth <= 4 or (is_3x3 and conv.window.stride == 1 and suits_winograd):
        speeds = {}
    return [
        ChainOption(pair_bounds, macs / base_speed),
        *(ChainOption([*pair_bounds, get_chain_bound(indices, n)], macs / speed) for n, speed in speeds.items()),
    ]

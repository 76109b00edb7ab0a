"""Select the algorithm and the register tile of each convolution, with a cost model."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.kernel_context import KernelContext
from fyolo.compiler.kernels.base import ChannelPartition, Kernel
from fyolo.compiler.kernels.chained_depthwise import ChainedDepthwiseConv
from fyolo.compiler.kernels.depthwise import DepthwiseConv
from fyolo.compiler.kernels.direct_conv import DirectConv
from fyolo.compiler.kernels.epilogue import Epilogue, get_stored_zero_point
from fyolo.compiler.kernels.input_packing import NormalizePixels, StackWindows, UnpackPixels
from fyolo.compiler.kernels.winograd import WinogradConv
from fyolo.compiler.vector_ops import ceil_div
from fyolo.model.graph import Input
from fyolo.model.ops import Conv
from fyolo.model.partial_sums import find_chain_length

_SMALL_FEATURE_MAP_WIDTH = 16  # up to this width, over 8% of a 3x3 convolution's products read padding
MAX_CACHED_WEIGHT_BYTES = 256 << 10  # larger weights do not fit the L2 cache together with the tensors


def select_input_kernel(node: Input, context: KernelContext) -> Kernel:
    if window := context.layer.output.stacked_window:
        return context.create_kernel(StackWindows, window, context.layer.sources[0].shape.height)
    return context.create_kernel(UnpackPixels)


def select_conv_kernel(node: Conv, context: KernelContext) -> Kernel:
    layer, target, output, sources, thread_count = context
    assert layer.conv_weights is not None
    weight, epilogue = layer.conv_weights.weight, Epilogue.from_layer(layer, target.dot.byte)
    if layer.sources[0].region == "pixels":
        channel_order = tuple(np.abs(weight).argmax(1).ravel().tolist())
        return context.create_kernel(NormalizePixels, node.window, epilogue, channel_order)
    depthwise = DepthwiseConv(target, output, sources, node.window, epilogue)
    if node.groups == sources[0].channels and not layer.pooled and depthwise.is_supported():
        return _select_depthwise_conv(depthwise, weight)
    direct = DirectConv(target, output, sources, node.window, epilogue, node.groups, pool=2 if layer.pooled else 1)
    (height, width, _), quant_params = layer.sources[0].shape, layer.sources[0].quant_params
    if (
        node.window.size > 1
        and width <= _SMALL_FEATURE_MAP_WIDTH
        and (quant_params is None or get_stored_zero_point(quant_params, target.dot.byte) == 0)
    ):
        direct = replace(direct, zero_padded_height=height)
    accumulator_bits = 0
    if direct.arithmetic.integer and node.groups == 1:
        accumulator_bits = _count_accumulator_bits(weight)
        if target.dot.partial_sums and direct.pixels_per_vector == 1 and weight.shape[1] > 4:
            direct = replace(direct, chain_length=find_chain_length(weight))
    if (
        layer.weight_bytes > MAX_CACHED_WEIGHT_BYTES
        and layer.weight_bytes > sources[0].row_bytes * layer.sources[0].shape.height
    ):
        # Each thread then reads part of the weights and all of the input, instead of the reverse.
        direct, thread_count = replace(direct, partition=ChannelPartition(part_count=thread_count)), 1
    if layer.max_step_rows and layer.output.shape.height > layer.max_step_rows and not output.packed:
        return _select_fastest_conv(direct, layer.max_step_rows, 1, accumulator_bits)
    return _select_fastest_conv(direct, layer.output.shape.height, thread_count, accumulator_bits)


def _select_depthwise_conv(kernel: DepthwiseConv, weight: NDArray[Any]) -> Kernel:
    """Return `kernel` or, where a dot product takes several instructions and `weight` allows, its chained form."""
    if kernel.arithmetic.cost == 1 or not (chain_length := find_chain_length(weight)):
        return kernel
    chained = ChainedDepthwiseConv(
        kernel.target, kernel.output, kernel.sources, kernel.window, kernel.epilogue, chain_length
    )
    return chained if chained.is_supported() else kernel


def _count_accumulator_bits(weight: NDArray[np.int8]) -> int:
    """Return the width of a signed integer that fits the product of each filter with any signed or unsigned bytes."""
    filters = weight.reshape(len(weight), -1).astype(np.int16)
    totals = np.abs(filters).sum(1, np.int64) + np.abs(filters.sum(1, np.int64))  # twice those of the heavier sign
    return int(totals.max() * 128).bit_length() + 1


@lru_cache(maxsize=1024)
def _select_fastest_conv(direct: DirectConv, height: int, thread_count: int, accumulator_bits: int) -> Kernel:
    """Return the tiling and algorithm for `direct` that minimize the estimated cost of the busiest thread."""
    candidates: list[DirectConv | WinogradConv] = [
        *direct.enumerate_tilings(height),
        *(replace(direct, chain_length=1).enumerate_tilings(height) if direct.chain_length > 1 else ()),
        *WinogradConv.enumerate_candidates(direct, height, thread_count, accumulator_bits),
    ]
    return min(candidates, key=lambda kernel: kernel.estimate_cost() * ceil_div(height, kernel.rows * thread_count))

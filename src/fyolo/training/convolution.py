"""Convolution for training. On a CPU, it avoids the backward passes that torch computes slowly or incorrectly."""

import torch
from torch import Tensor
from torch.nn import functional

from fyolo.model.graph import Window
from fyolo.model.ops import Conv
from fyolo.training.kernels.base import should_use_kernels
from fyolo.training.kernels.depthwise import MAX_FILTER_SIZE, DepthwiseConv
from fyolo.training.kernels.pointwise import PointwiseConv


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv) -> Tensor:
    """Apply `conv` without its batch norm and activation. `weight` is float32, and the result has the dtype of `x`."""
    is_depthwise = 1 < conv.groups == conv.channels == x.shape[1]
    output: Tensor
    if is_depthwise and conv.window.dilation == 1 and conv.window.size <= MAX_FILTER_SIZE and should_use_kernels(x):
        output = DepthwiseConv.apply(x.float(), weight, conv.window)
    elif conv.groups == 1 and conv.window == Window() and x.dtype == torch.float32 and should_use_kernels(x):
        output = PointwiseConv.apply(x, weight)
    else:
        return _run_torch_conv(x, weight, bias, conv)
    if bias is not None:
        output = torch.add(output, bias[:, None, None])
    return output.to(x.dtype)


def pad_input(x: Tensor, window: Window, fill: float, max_padding: int) -> tuple[Tensor, int]:
    """Return `x`, padded if necessary, and the symmetric padding of at most `max_padding` that torch's op must add."""
    if window.pad_begin == window.pad_end <= max_padding:
        return x, window.pad_begin
    return functional.pad(x, (window.pad_begin, window.pad_end) * 2, value=fill), 0


def _run_torch_conv(x: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv) -> Tensor:
    x, padding = pad_input(x, conv.window, 0, conv.window.size)
    # In bfloat16, oneDNN returns an incorrect or NaN weight gradient for a strided window that is wider than its
    # input, and grouped layers take ten times as long.
    needs_float32 = x.is_cpu and (x.shape[3] < conv.window.extent or conv.groups > 1)
    dtype = torch.float32 if needs_float32 else x.dtype
    bias = None if bias is None else bias.to(dtype)
    output = functional.conv2d(
        x.to(dtype), weight.to(dtype), bias, conv.window.stride, padding, conv.window.dilation, conv.groups
    )
    return output.to(x.dtype)

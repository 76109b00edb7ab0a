"""Select the kernel for each layer and the memory layout for each tensor."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fyolo.compiler.conv_selection import select_conv_kernel, select_input_kernel
from fyolo.compiler.ir import F32, U8
from fyolo.compiler.kernel_context import KernelContext
from fyolo.compiler.kernels.attention import AttentionKernel
from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.kernels.data_movement import (
    DepthToSpaceKernel,
    GatherKernel,
    MaxPoolKernel,
    PermutationKernel,
    SpaceToDepthKernel,
)
from fyolo.compiler.kernels.elementwise import ElementwiseKernel
from fyolo.compiler.kernels.resampling import BilinearUpsampleKernel, GlobalAveragePoolKernel
from fyolo.compiler.layers import Layer, Tensor
from fyolo.compiler.layout import ALIGNMENT, View, get_pixel_stride
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import ceil_div, round_up
from fyolo.model.graph import Input, Op, Window, get_op_handler
from fyolo.model.ops import (
    Attention,
    BilinearUpsample,
    Concat,
    Conv,
    DepthToSpace,
    ElementwiseOp,
    Gather,
    GlobalAveragePool,
    MaxPool,
    Reorg,
    Slice,
    SpaceToDepth,
    Upsample,
)
from fyolo.model.segments import Segment, SegmentCopy, find_segments


@dataclass(frozen=True, eq=False)
class Stage:
    """A layer and its kernel."""

    layer: Layer
    kernel: Kernel

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.layer.output.shape.height, self.kernel.rows)

    @property
    def is_global(self) -> bool:
        """Whether every step reads all rows of a source that has several."""
        return any(window.stride == 0 and source.shape.height > 1 for source, window in self.source_rows)

    @cached_property
    def source_rows(self) -> list[tuple[Tensor, Window]]:
        """Each source tensor with the window of its rows that one step reads."""
        return [(source, self.kernel.get_input_region(index).rows) for index, source in enumerate(self.layer.sources)]


def select_kernels(layers: list[Layer], target: Target, thread_count: int) -> list[Stage]:
    """Select a kernel for each of `layers`, then give each tensor the widest padding that any consumer reads."""
    kernels = [_select_kernel(layer, target, thread_count) for layer in layers]
    input_regions = defaultdict(list)
    for layer, kernel in zip(layers, kernels, strict=True):
        for index, source in enumerate(layer.sources):
            input_regions[source].append(kernel.get_input_region(index))

    def create_padded_view(tensor: Tensor) -> View:
        view = _create_view(tensor, target)
        left = max((region.left for region in input_regions[tensor]), default=0) * view.pixel_bytes
        right = max((region.right for region in input_regions[tensor]), default=0) * view.pixel_bytes
        return replace(view, left=round_up(left, ALIGNMENT), right=round_up(right, ALIGNMENT))

    return [
        Stage(
            layer,
            replace(
                kernel, output=create_padded_view(layer.output), sources=tuple(map(create_padded_view, layer.sources))
            ),
        )
        for layer, kernel in zip(layers, kernels, strict=True)
    ]


def _create_view(tensor: Tensor, target: Target) -> View:
    _, width, channels = tensor.shape
    if tensor.region != "workspace":
        return View(F32 if tensor.quant_params is None else U8, width, channels, channels, packed=True)
    pixel_stride = (
        channels // tensor.stacked_window.size * tensor.stacked_window.stride
        if tensor.stacked_window
        else get_pixel_stride(channels, target.lanes)
    )
    return View(F32 if tensor.quant_params is None else target.dot.byte, width, channels, pixel_stride)


def _select_kernel(layer: Layer, target: Target, thread_count: int) -> Kernel:
    sources = tuple(_create_view(source, target) for source in layer.sources)
    context = KernelContext(layer, target, _create_view(layer.output, target), sources, thread_count)
    return get_op_handler(KERNEL_FACTORIES, layer.node, "The native compiler")(layer.node, context)


def _detach_node(node: Any) -> Any:
    """Return `node` without its input indices, so that equal kernels at different nodes share their code."""
    return replace(node, inputs=(0,) * len(node.inputs))


def _list_segments(node: Op, context: KernelContext) -> tuple[Segment, ...]:
    return find_segments(node, [source.channels for source in context.sources])


def _select_gather_kernel(node: Op, context: KernelContext) -> Kernel:
    return context.create_kernel(GatherKernel, _list_segments(node, context))


#: `Add` needs no kernel: `passes.fuse_adds` makes each one part of a convolution.
KERNEL_FACTORIES: dict[type, Callable[[Any, KernelContext], Kernel]] = {
    Input: select_input_kernel,
    Conv: select_conv_kernel,
    ElementwiseOp: lambda node, context: context.create_kernel(
        ElementwiseKernel, _detach_node(node), tuple(source.shape for source in context.layer.sources)
    ),
    MaxPool: lambda node, context: context.create_kernel(MaxPoolKernel, node.window),
    Concat: _select_gather_kernel,
    SegmentCopy: _select_gather_kernel,
    Slice: _select_gather_kernel,
    Gather: _select_gather_kernel,
    Upsample: lambda node, context: context.create_kernel(GatherKernel, _list_segments(node, context), node.factor),
    SpaceToDepth: lambda node, context: context.create_kernel(SpaceToDepthKernel, node.factor),
    DepthToSpace: lambda node, context: context.create_kernel(DepthToSpaceKernel, node.factor),
    Reorg: lambda node, context: context.create_kernel(PermutationKernel, context.source_height),
    BilinearUpsample: lambda node, context: context.create_kernel(
        BilinearUpsampleKernel, _detach_node(node), context.source_height
    ),
    GlobalAveragePool: lambda node, context: context.create_kernel(GlobalAveragePoolKernel, context.source_height),
    Attention: lambda node, context: context.create_kernel(AttentionKernel, _detach_node(node), context.source_height),
}

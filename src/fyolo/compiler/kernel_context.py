"""The arguments of a kernel factory."""

from collections.abc import Callable
from typing import NamedTuple

from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import View
from fyolo.compiler.targets import Target


class KernelContext(NamedTuple):
    """What a kernel factory needs besides the node. The views do not have their padding yet."""

    layer: Layer
    target: Target
    output: View
    sources: tuple[View, ...]
    thread_count: int

    def create_kernel(self, kernel_class: Callable[..., Kernel], *fields: object) -> Kernel:
        return kernel_class(self.target, self.output, self.sources, *fields)

    @property
    def source_height(self) -> int:
        return self.layer.sources[0].shape.height

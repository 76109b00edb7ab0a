"""The building blocks that the architectures share."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fyolo.model.activations import ActivationName
from fyolo.model.builder import GraphBuilder
from fyolo.model.graph import Size
from fyolo.model.heads import BOX_FIELD_COUNT, Head, HeadKind, SsdBoxCoder, YoloBoxCoder

Priors = Sequence[tuple[float, float]]  # widths and heights, as fractions of the input


class NetworkBuilder(GraphBuilder):
    """A graph under construction, with its heads."""

    def __init__(self, class_count: int, imgsz: Size, grey: bool) -> None:
        super().__init__(grey)
        self.class_count, self.imgsz = class_count, imgsz
        self.heads: list[Head] = []

    def add_conv_block(
        self, x: int, channels: int, size: int = 1, stride: int = 1, activation: ActivationName = "relu6"
    ) -> int:
        """Convolution, batch norm and activation."""
        return self.conv(x, channels, size, stride, batch_norm=True, activation=activation)

    def add_depthwise(
        self, x: int, stride: int = 1, multiplier: int = 1, size: int = 3, activation: ActivationName = "relu6"
    ) -> int:
        groups = self.channels[x]
        return self.conv(x, groups * multiplier, size, stride, groups=groups, batch_norm=True, activation=activation)

    def add_separable(self, x: int, channels: int, stride: int = 1, multiplier: int = 1) -> int:
        """MobileNetV1's block, and the second paper's MConv."""
        return self.add_conv_block(self.add_depthwise(x, stride, multiplier), channels)

    def add_projection(self, expanded: int, channels: int, stride: int = 1) -> int:
        """The second half of a bottleneck: depthwise, then a linear 1x1."""
        return self.add_conv_block(self.add_depthwise(expanded, stride), channels, activation="linear")

    def add_bottlenecks(self, x: int, channels: int, stride: int, expansion: int, count: int) -> int:
        """`count` MobileNetV2 blocks (the second paper's MBConv). The first has `stride`; the rest are residual."""
        x = self.add_projection(self.add_conv_block(x, self.channels[x] * expansion), channels, stride)
        return self.add_residual_blocks(x, expansion, count - 1)

    def add_residual_blocks(self, x: int, expansion: int, count: int) -> int:
        for _ in range(count):
            x = self.add(self.add_projection(self.add_conv_block(x, self.channels[x] * expansion), self.channels[x]), x)
        return x

    def add_head(self, x: int, kind: HeadKind, priors: Priors, scale_xy: float = 1.0) -> None:
        node = self.conv(x, len(priors) * (BOX_FIELD_COUNT + self.class_count))
        grid = self.graph.infer_shapes(self.imgsz)[node][:2]
        self.heads.append(
            replace_priors(Head.from_kind(self.add_output(node), kind, (), scale_xy), priors, grid, self.imgsz)
        )


def replace_priors(head: Head, priors: Priors, grid: Size, imgsz: Size) -> Head:
    """Return `head` with the anchors for which `BoxCoder.get_priors` returns `priors`."""
    assert isinstance(head.box_coder, YoloBoxCoder | SsdBoxCoder), "only these coders have anchors to replace"
    [(unit_width, unit_height)] = replace(head.box_coder, anchors=((1, 1),)).get_priors(grid, imgsz)
    anchors = tuple((round(width / unit_width, 5), round(height / unit_height, 5)) for width, height in priors)
    return replace(head, box_coder=replace(head.box_coder, anchors=anchors))


def normalize_anchors(size: int, *anchors: tuple[float, float]) -> Priors:
    """Return the priors of `anchors` that were published for a square input of `size` pixels or cells."""
    return [(width / size, height / size) for width, height in anchors]


def scale_channels(channels: int, cm: float, tile: int = 8) -> int:
    """Return `channels * cm`, rounded half up to a positive multiple of `tile` (the second paper's equation 1)."""
    return max(1, math.floor(channels * cm / tile + 0.5)) * tile

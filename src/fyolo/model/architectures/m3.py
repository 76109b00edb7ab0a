"""M3: MobileNetV4's small convolutional backbone (Qin et al., 2024), a light two-way neck, and one box for each cell.

Every layer is a convolution with ReLU or nothing, so INT8 needs no table and the Edge TPU takes it whole.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fyolo.model.activations import ActivationName
from fyolo.model.architectures.blocks import NetworkBuilder, scale_channels

BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
TILE = 16
SCALE_XY = 4.0  # a cell can place a center anywhere in the eight cells around it
CELLS_PER_BOX = 4  # across the box that a cell proposes before training


class Bottleneck(NamedTuple):
    """A universal inverted bottleneck. It has a depthwise layer before or after its expansion, or both."""

    start_kernel: int  # the kernel size of that depthwise layer, or 0
    expanded: int
    mid_kernel: int


STRIDE_16 = (Bottleneck(5, 192, 5), *[Bottleneck(0, 192, 3)] * 4, Bottleneck(3, 384, 0))
STRIDE_32 = (
    *(Bottleneck(3, 576, 3), Bottleneck(5, 512, 5), Bottleneck(0, 512, 5), Bottleneck(0, 384, 5)),
    *[Bottleneck(0, 512, 3)] * 2,
)
GENERIC_LAYERS = 5  # those down to stride 8, which find edges and textures in any kind of image


def build_m3(net: NetworkBuilder, cm: float = 1.0) -> None:
    def add_conv(x: int, channels: int, size: int = 1, stride: int = 1, activation: ActivationName = "relu") -> int:
        return net.add_conv_block(x, scale_channels(channels, cm, TILE), size, stride, activation)

    def add_depthwise(x: int, size: int, stride: int = 1, activation: ActivationName = "relu") -> int:
        return net.add_depthwise(x, stride, size=size, activation=activation)

    def add_stage(x: int, channels: int, blocks: tuple[Bottleneck, ...]) -> int:
        for index, (start_kernel, expanded, mid_kernel) in enumerate(blocks):
            y = add_conv(add_depthwise(x, start_kernel, activation="linear") if start_kernel else x, expanded)
            y = add_conv(
                add_depthwise(y, mid_kernel, 1 if index else 2) if mid_kernel else y, channels, activation="linear"
            )
            x = net.add(y, x) if index else y
        return x

    def add_top_down(coarse: int, fine: int, channels: int) -> int:
        upsampled = net.upsample(add_conv(coarse, channels, activation="linear"), like=fine)
        return net.add(add_conv(fine, channels, activation="linear"), upsampled, "relu")

    c2 = add_conv(add_conv(add_conv(0, 32, 3, 2), 32, 3, 2), 32)
    c3 = add_conv(add_conv(c2, 96, 3, 2), 64)
    c4 = add_stage(c3, 96, STRIDE_16)
    c5 = add_conv(add_stage(c4, 128, STRIDE_32), 960)

    # Dense 3x3 layers run near the core's peak, so the coarse feature maps, which are small, can afford them.
    p5 = add_conv(c5, 160)
    p4 = add_conv(add_top_down(p5, c4, 96), 96, 3)
    p3 = add_top_down(p4, c3, 64)
    for _ in range(2):
        p3 = add_conv(add_depthwise(p3, 3), 64)
    p5 = net.add(add_conv(add_depthwise(p4, 3, 2), 160, activation="linear"), p5)
    for stride, level in ((8, p3), (16, add_conv(add_depthwise(p4, 3), 128)), (32, add_conv(p5, 128, 3))):
        height, width = (CELLS_PER_BOX * stride / side for side in net.imgsz)
        net.add_head(level, "yolo", [(width, height)], SCALE_XY)


def get_backbone_names() -> Iterator[tuple[str, str]]:
    """What timm calls the convolution and the batch norm of each of the backbone's layers, in our order."""
    yield "conv_stem", "bn1"
    for block in ("0.0", "0.1", "1.0", "1.1"):
        yield f"blocks.{block}.conv", f"blocks.{block}.bn1"
    for stage, blocks in ((2, STRIDE_16), (3, STRIDE_32)):
        for index, (start_kernel, _, mid_kernel) in enumerate(blocks):
            for layer in (
                ("dw_start",) * bool(start_kernel) + ("pw_exp",) + ("dw_mid",) * bool(mid_kernel) + ("pw_proj",)
            ):
                yield f"blocks.{stage}.{index}.{layer}.conv", f"blocks.{stage}.{index}.{layer}.bn"
    yield "blocks.4.0.conv", "blocks.4.0.bn1"

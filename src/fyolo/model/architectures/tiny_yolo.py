"""Darknet's Tiny-YOLO v2 (for VOC), v3 and v4."""

from functools import partial

from fyolo.model.architectures.blocks import NetworkBuilder, normalize_anchors

YOLOV2_PRIORS = normalize_anchors(13, (1.08, 1.19), (3.42, 4.41), (6.63, 11.38), (9.42, 5.11), (16.62, 10.52))
TINY_PRIORS = normalize_anchors(416, (10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))


def build_tiny_yolov2(net: NetworkBuilder) -> None:
    _, x = _add_darknet_reference(net)
    net.add_head(net.add_conv_block(x, 1024, 3, activation="leaky"), "region", YOLOV2_PRIORS)


def build_tiny_yolov3(net: NetworkBuilder) -> None:
    _add_two_heads(net, *_add_darknet_reference(net), fine_anchors=slice(0, 3), scale_xy=1.0)


def build_tiny_yolov4(net: NetworkBuilder) -> None:
    conv = partial(net.add_conv_block, activation="leaky")
    x = conv(conv(0, 32, 3, 2), 64, 3, 2)
    for channels in (64, 128, 256):
        block_input = conv(x, channels, 3)
        first = conv(net.slice(block_input, channels // 2, channels), channels // 2, 3)
        fine = conv(net.concat(conv(first, channels // 2, 3), first), channels)
        x = net.maxpool(net.concat(block_input, fine), 2, 2)
    _add_two_heads(net, fine, conv(x, 512, 3), fine_anchors=slice(1, 4), scale_xy=1.05)


def _add_darknet_reference(net: NetworkBuilder) -> tuple[int, int]:
    """Return the backbone's feature maps at strides 16 and 32."""
    conv = partial(net.add_conv_block, size=3, activation="leaky")
    x = 0
    for channels in (16, 32, 64, 128, 256):
        fine = conv(x, channels)
        x = net.maxpool(fine, 2, 2)
    return fine, conv(net.maxpool(conv(x, 512), 2, 1), 1024)


def _add_two_heads(net: NetworkBuilder, fine: int, coarse: int, fine_anchors: slice, scale_xy: float) -> None:
    conv = partial(net.add_conv_block, activation="leaky")
    x = conv(coarse, 256)
    net.add_head(conv(x, 512, 3), "yolo", TINY_PRIORS[3:], scale_xy)
    x = net.concat(net.upsample(conv(x, 128), like=fine), fine)
    net.add_head(conv(x, 256, 3), "yolo", TINY_PRIORS[fine_anchors], scale_xy)

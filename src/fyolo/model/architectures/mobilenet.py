"""MobileNet backbones, and MobileNetV1-YOLOv4.

`cm` is the width multiplier. YOLOv4's neck (SPP and PANet) has separable convolutions in place of every 3x3.
"""

from fyolo.model.architectures.blocks import NetworkBuilder, normalize_anchors, scale_channels

PRIORS = {  # by the width of each level's neck, finest first
    128: normalize_anchors(416, (12, 16), (19, 36), (40, 28)),
    256: normalize_anchors(416, (36, 75), (76, 55), (72, 146)),
    512: normalize_anchors(416, (142, 110), (192, 243), (459, 401)),
}


def build_mobilenetv1(net: NetworkBuilder, cm: float) -> list[int]:
    """Return the last feature maps at strides 8, 16 and 32."""
    x = net.add_separable(net.add_conv_block(0, scale_channels(32, cm), 3, 2), scale_channels(64, cm))
    feature_maps = []
    for channels, count in [(128, 2), (256, 2), (512, 6), (1024, 2)]:
        for stride in [2] + [1] * (count - 1):
            x = net.add_separable(x, scale_channels(channels, cm), stride)
        feature_maps.append(x)
    return feature_maps[1:]


def build_mobilenetv2(net: NetworkBuilder, cm: float) -> list[int]:
    """Return the two feature maps that SSD reads: the last expansion at stride 16 and the last layer at stride 32."""
    x = net.add_projection(net.add_conv_block(0, scale_channels(32, cm), 3, 2), scale_channels(16, cm))
    for channels, stride, count in [(24, 2, 2), (32, 2, 3), (64, 2, 4), (96, 1, 3)]:
        x = net.add_bottlenecks(x, scale_channels(channels, cm), stride, 6, count)
    expansion = net.add_conv_block(x, net.channels[x] * 6)
    x = net.add_residual_blocks(net.add_projection(expansion, scale_channels(160, cm), 2), 6, 2)
    return [
        expansion,
        net.add_conv_block(net.add_bottlenecks(x, scale_channels(320, cm), 1, 6, 1), scale_channels(1280, cm)),
    ]


def build_mobilenetv1_yolov4(net: NetworkBuilder, cm: float = 1.0) -> None:
    def add_conv_set(x: int, channels: int, repeat_count: int) -> int:
        x = net.add_conv_block(x, scale_channels(channels, cm))
        for _ in range(repeat_count):
            x = net.add_conv_block(net.add_separable(x, scale_channels(2 * channels, cm)), scale_channels(channels, cm))
        return x

    def merge_top_down(coarse: int, fine: int, channels: int) -> int:
        upsampled = net.upsample(add_conv_set(coarse, channels, 0), like=fine)
        return add_conv_set(net.concat(add_conv_set(fine, channels, 0), upsampled), channels, 2)

    def merge_bottom_up(fine: int, coarse: int, channels: int) -> int:
        return add_conv_set(net.concat(net.add_separable(fine, scale_channels(channels, cm), 2), coarse), channels, 2)

    c3, c4, c5 = build_mobilenetv1(net, cm)
    x = add_conv_set(c5, 512, 1)
    p5 = add_conv_set(net.concat(*(net.maxpool(x, size, 1) for size in (13, 9, 5)), x), 512, 1)
    p4 = merge_top_down(p5, c4, 256)
    p3 = merge_top_down(p4, c3, 128)
    p4 = merge_bottom_up(p3, p4, 256)
    p5 = merge_bottom_up(p4, p5, 512)
    for level, (channels, priors) in zip((p3, p4, p5), PRIORS.items(), strict=True):
        net.add_head(net.add_separable(level, scale_channels(2 * channels, cm)), "yolo", priors)

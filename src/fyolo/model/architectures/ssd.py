"""SSD on the MobileNets, with the layers and priors of TensorFlow's detection API."""

import math

from fyolo.model.architectures.blocks import NetworkBuilder, Priors, scale_channels
from fyolo.model.architectures.mobilenet import build_mobilenetv1, build_mobilenetv2

SCALES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0)
RATIOS = (1, 2, 1 / 2, 3, 1 / 3)
MIN_CHANNELS = 16


def build_mobilenetv1_ssd(net: NetworkBuilder, cm: float = 1.0) -> None:
    _add_multibox_heads(net, build_mobilenetv1(net, cm)[1:], cm)


def build_mobilenetv2_ssd(net: NetworkBuilder, cm: float = 1.0) -> None:
    _add_multibox_heads(net, build_mobilenetv2(net, cm), cm)


def _add_multibox_heads(net: NetworkBuilder, feature_maps: list[int], cm: float) -> None:
    for channels in (512, 256, 256, 128):
        x = net.add_conv_block(feature_maps[-1], max(MIN_CHANNELS, scale_channels(channels // 2, cm)))
        feature_maps.append(net.add_conv_block(x, max(MIN_CHANNELS, scale_channels(channels, cm)), 3, 2))
    for level, x in enumerate(feature_maps):
        net.add_head(x, "ssd", _get_priors(level))


def _get_priors(level: int) -> Priors:
    scale = SCALES[level]
    if level == 0:
        shapes = [(0.1, 1.0), (scale, 2.0), (scale, 0.5)]
    else:
        shapes = [*((scale, ratio) for ratio in RATIOS), (math.sqrt(scale * SCALES[level + 1]), 1.0)]
    return [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for size, ratio in shapes]

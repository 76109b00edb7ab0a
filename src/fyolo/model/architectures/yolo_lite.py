"""YOLO-LITE (Huang, Pedoeem and Chen) and its variants M1 and M2 (Yao, Douglas, O'Keeffe and Villing)."""

from fyolo.errors import OptionError
from fyolo.model.activations import ACTIVATIONS, ActivationName
from fyolo.model.architectures.blocks import NetworkBuilder, scale_channels
from fyolo.model.architectures.tiny_yolo import YOLOV2_PRIORS

STAGE_5_MIN_SIZE = 224  # below it, a fifth downsampling would make the grid too coarse


def build_yolo_lite(net: NetworkBuilder, batch_norm: bool = False, activation: ActivationName = "leaky") -> None:
    if activation not in ACTIVATIONS:
        raise OptionError(f"There is no activation '{activation}'. Choose from: {', '.join(ACTIVATIONS)}.")
    x = 0
    for channels in (16, 32, 64, 128, 128):
        x = net.maxpool(net.conv(x, channels, 3, batch_norm=batch_norm, activation=activation), 2, 2)
    net.add_head(net.conv(x, 256, 3, batch_norm=batch_norm, activation=activation), "region", YOLOV2_PRIORS)


def build_m1(net: NetworkBuilder, cm: float = 1.0, dw: int = 1, tile: int = 8, stage5: bool | None = None) -> None:
    x = net.add_conv_block(0, 16, 3, 2)
    for channels, multiplier in [(32, 1), (64, dw), (128, dw), (128, dw)][: _count_stages(net, stage5)]:
        x = net.add_separable(x, scale_channels(channels, cm, tile), 2, multiplier)
    net.add_head(net.add_conv_block(x, scale_channels(256, cm, tile), 3), "yolo", YOLOV2_PRIORS)


def build_m2(net: NetworkBuilder, cm: float = 1.0, dw: int = 4, tile: int = 8, stage5: bool | None = None) -> None:
    x = net.add_conv_block(0, 32, 3, 2)
    for channels, count in [(16, 1), (24, 2), (32, 2), (64, 3)][: _count_stages(net, stage5)]:
        x = net.add_bottlenecks(x, scale_channels(channels, cm, tile), 2, dw, count)
    net.add_head(net.add_conv_block(x, scale_channels(256, cm, tile), 3), "yolo", YOLOV2_PRIORS)


def _count_stages(net: NetworkBuilder, stage5: bool | None) -> int:
    """Return how many of stages 2 to 5 to build."""
    if stage5 is None:
        stage5 = min(net.imgsz) >= STAGE_5_MIN_SIZE
    return 4 if stage5 else 3

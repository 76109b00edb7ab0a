"""The architectures by name. Each function adds layers to a `NetworkBuilder`, and takes its settings as keywords."""

import inspect
from collections.abc import Callable, Mapping

from fyolo.errors import OptionError
from fyolo.model.architectures.blocks import NetworkBuilder
from fyolo.model.architectures.m3 import build_m3
from fyolo.model.architectures.mobilenet import build_mobilenetv1_yolov4
from fyolo.model.architectures.ssd import build_mobilenetv1_ssd, build_mobilenetv2_ssd
from fyolo.model.architectures.tiny_yolo import build_tiny_yolov2, build_tiny_yolov3, build_tiny_yolov4
from fyolo.model.architectures.weight_init import initialize_weights
from fyolo.model.architectures.yolo_lite import build_m1, build_m2, build_yolo_lite
from fyolo.model.heads import Decoder
from fyolo.model.model import Model
from fyolo.model.opening import ImageSize, parse_imgsz

Setting = float | bool | str | None

ARCHITECTURES: dict[str, Callable[..., None]] = {
    "yolo-lite": build_yolo_lite,
    "m1": build_m1,
    "m2": build_m2,
    "m3": build_m3,
    "tiny-yolov2": build_tiny_yolov2,
    "tiny-yolov3": build_tiny_yolov3,
    "tiny-yolov4": build_tiny_yolov4,
    "mobilenetv1-yolov4": build_mobilenetv1_yolov4,
    "mobilenetv1-ssd": build_mobilenetv1_ssd,
    "mobilenetv2-ssd": build_mobilenetv2_ssd,
}
DEFAULT_ARCH = "m1"
DEFAULT_IMGSZ = 224


def build_architecture(
    arch: str,
    classes: int,
    imgsz: ImageSize = DEFAULT_IMGSZ,
    *,
    grey: bool | None = None,
    seed: int = 0,
    **settings: Setting,
) -> Model:
    """Return a model with random weights. A setting that is None takes the architecture's default."""
    if arch not in ARCHITECTURES:
        raise OptionError(f"There is no architecture '{arch}'. Choose from: {', '.join(ARCHITECTURES)}.")
    if classes < 1:
        raise OptionError(f"classes is {classes}. A model needs at least one class.")
    provided = {name: value for name, value in settings.items() if value is not None}
    _check_settings(arch, provided)
    network = NetworkBuilder(classes, parse_imgsz(imgsz), bool(grey))
    ARCHITECTURES[arch](network, **provided)
    title = " ".join([arch, *(f"{name}={value}" for name, value in provided.items())])
    model = Model(network.graph, network.imgsz, Decoder(tuple(network.heads), classes), architecture=title)
    return initialize_weights(model, seed)


def require_no_settings(settings: Mapping[str, Setting]) -> None:
    """Raise `OptionError` if any of `settings` is set: an existing model's architecture is fixed."""
    for name in (name for name, value in settings.items() if value is not None):
        raise OptionError(f"--model fixes the architecture. Omit either it or --{name.replace('_', '-')}.")


def _check_settings(arch: str, provided: dict[str, float | bool | str]) -> None:
    setting_names = list(inspect.signature(ARCHITECTURES[arch]).parameters)[1:]
    for name, value in provided.items():
        if name not in setting_names:
            raise OptionError(f"{arch} has no setting '{name}'. It has: {', '.join(setting_names) or 'none'}.")
        if not isinstance(value, bool | str) and not 0 < value < float("inf"):
            raise OptionError(f"{name} must be a positive number, not {value}.")

"""Faster YOLO-LITE: real-time object detection on CPUs."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from fyolo.errors import FyoloError, MissingExtraError

if TYPE_CHECKING:
    from fyolo.api.export import export
    from fyolo.api.quantize import quantize
    from fyolo.api.val import val
    from fyolo.runtime.detections import Detections
    from fyolo.runtime.detector import Detector, load
    from fyolo.training.trainer import train

    __version__: str

__all__ = ["Detections", "Detector", "FyoloError", "export", "load", "quantize", "train", "val"]

# Each name is imported on first use, so that `fyolo --help` loads neither LLVM nor torch.
_LAZY_MODULES = {
    "Detections": "runtime.detections",
    "Detector": "runtime.detector",
    "export": "api.export",
    "load": "runtime.detector",
    "quantize": "api.quantize",
    "train": "training.trainer",
    "val": "api.val",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("faster-yolo-lite")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'fyolo' has no attribute {name!r}")
    try:
        return getattr(import_module(f"fyolo.{_LAZY_MODULES[name]}"), name)
    except MissingExtraError as error:
        return _make_stub(name, error)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _make_stub(name: str, error: MissingExtraError) -> Callable[..., NoReturn]:
    """Defer `error` to the call, so that `help(fyolo)` and `from fyolo import *` work without the extras."""

    def raise_error(*args: object, **kwargs: object) -> NoReturn:
        raise error

    raise_error.__name__ = raise_error.__qualname__ = name
    raise_error.__doc__ = str(error)
    return raise_error

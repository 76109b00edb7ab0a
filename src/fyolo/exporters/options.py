"""Export formats and options, and their validation. The CLI imports this at start-up, so it must stay light."""

from enum import StrEnum
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from fyolo.errors import OptionError


class Format(StrEnum):
    onnx = "onnx"
    tflite = "tflite"
    edgetpu = "edgetpu"
    web = "web"
    c = "c"


_DEFAULT_SUFFIXES = {Format.c: "-c", Format.edgetpu: "-edgetpu.tflite"}


class ExportOptions(NamedTuple):
    format: Format
    precision: str | None
    nms: bool
    raw: bool
    thresholds: dict[str, Any]  # those of `conf`, `iou` and `max_det` that were provided
    target: str | None
    prefix: str | None


def parse_format(format: str) -> Format:
    if format not in Format:
        raise OptionError(f"Invalid format {format!r}: expected one of {', '.join(Format)}.")
    return Format(format)


def validate_options(options: ExportOptions) -> None:
    """Raise `OptionError` if `options` conflict with each other or with their format."""
    format, precision, nms, raw, thresholds, target, prefix = options
    if nms and raw:
        raise OptionError("--nms and --raw are mutually exclusive. Choose one.")
    if thresholds and not nms:
        raise OptionError("--conf, --iou and --max-det apply to final boxes only. Add --nms, or omit them.")
    if (target, prefix) != (None, None) and format != Format.c:
        raise OptionError("--target and --prefix apply to C only. Add --format c, or omit them.")
    if (nms or raw) and format in (Format.web, Format.c):
        raise OptionError(f"The {format} export always returns final boxes. Omit --nms and --raw.")
    if nms and format != Format.onnx:
        raise OptionError(f"The {format} export returns raw heads only. Omit --nms, or choose --format onnx.")
    if format == Format.edgetpu and precision == "fp32":
        raise OptionError("The Edge TPU runs int8 only. Omit --precision, or choose --format tflite.")


def choose_output_path(model: str | PathLike[str] | None, format: Format) -> Path:
    """Return the default output path for the model name or path `model`. Raise `OptionError` if it already exists."""
    path = Path(Path(model or "model").stem + _DEFAULT_SUFFIXES.get(format, f".{format}"))
    if path.exists():
        raise OptionError(f"{path} exists. To replace it, or to write elsewhere, name it with --out.")
    return path

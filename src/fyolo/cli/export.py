"""fyolo export"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import fyolo
from fyolo.cli import options
from fyolo.cli.console import log_message, print_line
from fyolo.exporters.options import Format


class Precision(StrEnum):
    fp32 = "fp32"
    int8 = "int8"


def export(
    context: Context,
    model: options.Model = None,
    format: Annotated[Format, Option(help="The export format.")] = Format.onnx,
    out: Annotated[
        Path | None, Option(metavar="PATH", help="Default: the model's name, in the current directory.")
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="Default: fp32 for onnx; otherwise int8 for a calibrated model.")
    ] = None,
    nms: Annotated[bool, Option("--nms", help="For onnx: return final boxes, not candidates.")] = False,
    raw: Annotated[bool, Option("--raw", help="Return the raw heads, as tflite and edgetpu do.")] = False,
    conf: Annotated[float | None, Option(metavar="0..1", help="For --nms: confidence threshold (0.25).")] = None,
    iou: Annotated[float | None, Option(metavar="0..1", help="For --nms: the IoU threshold (0.45).")] = None,
    max_det: Annotated[int | None, Option(metavar="N", help="For --nms: the maximum box count (300).")] = None,
    target: options.Target = None,
    prefix: Annotated[str | None, Option(metavar="NAME", help="For c: the symbol and file prefix (fyolo).")] = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Export a model for another runtime, and verify it against the original."""
    result = fyolo.export(**context.params)
    for message in result.messages:
        log_message(message)
    height, width = result.imgsz
    log_message(
        f"{result.verdict}. It is {result.precision}, and takes images resized by {result.resize} to {height}x{width}."
    )
    print_line(result.path)

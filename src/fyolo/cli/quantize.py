"""fyolo quantize"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import fyolo
from fyolo.cli import options
from fyolo.cli.console import log_message, print_table

if TYPE_CHECKING:
    from fyolo.evaluation import Scores


def quantize(
    context: Context,
    model: options.Model,
    data: Annotated[Path, Option("--data", "-d", metavar="PATH", help="A dataset, or a directory of images.")],
    out: Annotated[Path, Option(metavar="FILE", help="The new .safetensors file.")],
    images: Annotated[
        int | None, Option(metavar="N", min=1, help="The number of calibration images. Default: 256.")
    ] = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Calibrate a model for INT8, and report the accuracy drop."""
    result = fyolo.quantize(**context.params)
    for line in result.warnings:
        log_message(line)
    for message in result.left_out:
        log_message(f"Left out: {message}")
    log_message(f"Calibrated on {result.image_count:,} image{'s' * (result.image_count > 1)}.")
    if result.float_layers:
        log_message(
            f"These layers are too sensitive for INT8, and stay fp32: {', '.join(map(str, result.float_layers))}"
        )
    if result.fp32 and result.int8:
        _print_accuracy_drop(result.fp32, result.int8, result.split)
    else:
        log_message(f"The accuracy drop is not measured. {result.unscored_reason}")
    log_message(f"Saved {result.path}")


def _print_accuracy_drop(fp32: Scores, int8: Scores, split: str | None) -> None:
    from fyolo.quantization.accuracy import MAX_MAP50_DROP, AccuracyDrop

    before, after = ([100 * each.map50, 100 * each.map, 100 * each.map50_voc07] for each in (fp32, int8))
    rows = [
        ("fp32", *(f"{score:.1f}" for score in before)),
        ("int8", *(f"{score:.1f}" for score in after)),
        ("change", *(f"{new - old:+z.1f}" for old, new in zip(before, after, strict=True))),
    ]
    images = f"{len(fp32.samples):,} image{'s' * (len(fp32.samples) > 1)}"
    print_table((f"{images} of {split}", "mAP50", "mAP", "VOC07 mAP50"), rows)
    if (drop := AccuracyDrop(fp32, int8).map50_points) > MAX_MAP50_DROP:
        log_message(f"INT8 lowers mAP50 by {drop:.1f} points. The new file still runs with --precision fp32.")

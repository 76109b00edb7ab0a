"""fyolo val"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

import fyolo
from fyolo.cli import detection_options, options
from fyolo.cli.console import log_message, print_json, print_line, print_table, track_progress

if TYPE_CHECKING:
    from fyolo.evaluation.analysis import ThresholdAnalysis
    from fyolo.evaluation.class_mapping import ClassMapping
    from fyolo.evaluation.metrics import Scores

MAX_CONFUSIONS = 5
MAX_WORST_IMAGES = 3


def val(
    context: Context,
    data: options.Data,
    model: options.Model = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Default: val, or the images that train holds out.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save plots, the worst images, the scores and COCO results here.")
    ] = None,
    json: options.Json = False,
    conf: Annotated[
        float | None, Option(metavar="0..1", help="Confidence threshold. Default: 0.25 for F1, and 0.005 for AP.")
    ] = None,
    iou: Annotated[float | None, Option(metavar="0..1", help="NMS IoU threshold. Default: 0.45.")] = None,
    max_det: Annotated[
        int | None, Option(metavar="N", help="Maximum boxes per image. Default: 100, or more for crowded data.")
    ] = None,
    slice: detection_options.Slice = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    engine: options.Engine = None,
    precision: options.Precision = None,
    threads: options.Threads = 1,
    target: options.Target = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Evaluate a model on labeled images."""
    from fyolo.data import open_dataset
    from fyolo.evaluation.evaluator import EVALUATION_SETTINGS
    from fyolo.evaluation.holdout import HOLDOUT_SPLIT

    dataset = open_dataset(data)
    if out:
        dataset.check_output_directory(out)
    # --out is written after printing, so that a write error does not lose the scores.
    arguments = {name: value for name, value in context.params.items() if name not in ("data", "json", "out")}
    result = fyolo.val(data=dataset, **arguments, progress=partial(track_progress, description="Detecting"))
    for line in result.warnings:
        log_message(line)
    for message in result.left_out:
        log_message(f"Error: {message}")
    if json:
        print_json(result.to_dict())
    else:
        _print_scores(result, result.split)
        _print_thresholds(result.thresholds)
        _print_errors(result.thresholds)
    if result.split == HOLDOUT_SPLIT:
        log_message(
            "For a model that was not trained on this dataset, --split NAME scores a whole split, such as train."
        )
    if conf is not None and conf > EVALUATION_SETTINGS["conf"]:
        log_message(f"AP excludes the boxes below --conf {conf:g}. Omit --conf for AP that compares with published AP.")
    _log_unmatched_classes(result.class_mapping, result)
    if out:
        result.save(out)
        log_message(f"Saved in {out}")
    elif not json:
        log_message("Add --out DIR for plots, the confusion matrix, the worst images and COCO results.")
    if result.left_out:
        log_message(f"The scores exclude the {len(result.left_out):,} listed above.")
        raise Exit(1)


def _print_scores(scores: Scores, split: str) -> None:
    total = sum(row.boxes for row in scores.per_class.values())
    mean = ("mean", (total, scores.map50_voc07, scores.map50_all_point, scores.map50, scores.map))
    print_table(
        ("class", "boxes", "VOC07 AP50", "all-point AP50", "COCO AP50", "COCO AP"),
        ((name, f"{boxes:,}", *map(_format_percent, row)) for name, (boxes, *row) in (*scores.per_class.items(), mean)),
    )
    sizes = ", ".join(f"{size} {_format_percent(score)}" for size, score in scores.map_by_size.items())
    print_line()
    images = f"{len(scores.samples):,} image{'s' * (len(scores.samples) > 1)}"
    print_line(f"{images} of {split}. COCO AP75 {_format_percent(scores.map75)}; AP by size: {sizes}.")


def _print_thresholds(analysis: ThresholdAnalysis) -> None:
    rows = [
        (
            name,
            *map(_format_percent, (point.precision, point.recall, point.f1)),
            f"{point.false_positives:,}",
            f"{point.false_negatives:,}",
            *((f"{best.conf:.2f}", _format_percent(best.f1)) if best else ("-", "-")),
        )
        for name, (point, best) in (*analysis.per_class.items(), ("all", analysis.overall))
    ]
    print_line()
    print_table(
        (f"at conf {analysis.conf:g}", "precision", "recall", "F1", "false", "missed", "best conf", "best F1"), rows
    )


def _print_errors(analysis: ThresholdAnalysis) -> None:
    confusions = [cell for cell in analysis.confusions if None not in cell and cell.actual != cell.predicted]
    if confusions:
        print_line()
        print_table(("actual", "predicted as", "boxes"), confusions[:MAX_CONFUSIONS], text_column_count=2)
    if images := analysis.worst_images[:MAX_WORST_IMAGES]:
        rows = ((image.sample.path, len(image.false_positives.xyxy), len(image.missed_indices)) for image in images)
        print_line()
        print_table(("worst images", "false", "missed"), rows)


def _log_unmatched_classes(classes: ClassMapping, scores: Scores) -> None:
    from fyolo.evaluation.class_mapping import format_names

    if classes.model_only:
        log_message(f"Not in the dataset, so not scored: {format_names(classes.model_only)}.")
    if classes.data_only:
        log_message(f"Not in the model, so never detected: {format_names(classes.data_only)}.")
    matched_scores = [row for name, row in scores.per_class.items() if name not in classes.data_only]
    if 0 < len(matched_scores) < len(scores.per_class):
        mean = sum(row.ap50 for row in matched_scores) / len(matched_scores)
        log_message(
            f"They count as 0 in the means. Over the model's classes alone, COCO AP50 is {_format_percent(mean)}."
        )


def _format_percent(score: float | None) -> str:
    return "-" if score is None else f"{score * 100:.1f}"

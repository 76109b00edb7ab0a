"""The output files of an evaluation: scores, COCO results, and plots at IoU 0.5."""

import io
import json
import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fyolo.errors import require_extra
from fyolo.evaluation import coco
from fyolo.evaluation.analysis import ThresholdAnalysis
from fyolo.evaluation.confusion import BACKGROUND
from fyolo.evaluation.metrics import Scores
from fyolo.evaluation.thresholds import CANDIDATE_THRESHOLDS
from fyolo.evaluation.worst_images import render_worst_images
from fyolo.files import write_bytes
from fyolo.imaging.image_io import encode_image

with require_extra("eval"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RECALLS = np.linspace(0, 1, 501)
MAX_PANELS = 100
MAX_MATRIX_CLASSES = 30
BLUE, GRAY = "#1565c0", "#b0bec5"


def plot_overall(scores: Scores) -> bytes:
    """Return a PNG of the mean precision-recall curve, drawn over the per-class curves."""
    figure = Figure((6, 5.4), layout="constrained")
    axes = figure.subplots()
    precisions = np.array([curve.interpolate_precision(RECALLS) for curve in scores.curves.values()])
    lines = axes.plot(RECALLS, precisions.T, color=GRAY, linewidth=0.8)
    lines += axes.plot(RECALLS, precisions.mean(0), color=BLUE, linewidth=2.5)
    figure.legend([lines[-1], lines[0]], ["mean", "each class"], loc="outside lower center", ncols=2, frameon=False)
    axes.set(xlabel="recall", ylabel="precision", title=f"All-point mAP at IoU 0.5: {scores.map50_all_point * 100:.1f}")
    _style_axes(axes)
    return _encode_png(figure)


def plot_classes(scores: Scores) -> bytes:
    """Return a PNG with a panel for each class, limited to the `MAX_PANELS` classes with the lowest AP."""
    class_ids = sorted(sorted(scores.curves, key=lambda class_id: scores.curves[class_id].all_point)[:MAX_PANELS])
    column_count = math.ceil(math.sqrt(len(class_ids)))
    row_count = math.ceil(len(class_ids) / column_count)
    width, height = 2.3 * column_count + 0.9, 2.3 * row_count + 0.7
    figure = Figure((width, height))
    # Fixed margins in inches: a layout engine takes seconds over this many panels.
    figure.subplots_adjust(0.8 / width, 0.7 / height, 1 - 0.2 / width, 1 - 0.4 / height, wspace=0.15, hspace=0.25)
    for index, class_id in enumerate(class_ids):
        axes, curve = figure.add_subplot(row_count, column_count, index + 1), scores.curves[class_id]
        axes.fill_between(RECALLS, curve.interpolate_precision(RECALLS), color=BLUE, alpha=0.15, linewidth=0)
        axes.plot(RECALLS, curve.interpolate_precision(RECALLS), color=BLUE)
        name = textwrap.wrap(scores.names[class_id], 20)[:1]
        axes.set_title(" ".join([*name, f"({curve.all_point * 100:.1f})"]), fontsize=10, parse_math=False, y=1)
        axes.set(xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        axes.tick_params(labelleft=index % column_count == 0, labelbottom=index + column_count >= len(class_ids))
        _style_axes(axes)
    figure.supxlabel("recall", y=0.1 / height)
    figure.supylabel("precision", x=0.1 / width)
    return _encode_png(figure)


def plot_thresholds(analysis: ThresholdAnalysis) -> bytes:
    """Return a PNG of precision, recall and F1 by confidence threshold, for all classes together."""
    figure = Figure((6, 5.4), layout="constrained")
    axes = figure.subplots()
    values = np.array([(point.precision, point.recall, point.f1) for point in analysis.curve.score_candidates()], float)
    axes.plot(CANDIDATE_THRESHOLDS, values, label=["precision", "recall", "F1"])[-1].set_linewidth(2.5)
    axes.axvline(analysis.conf, color=GRAY, linestyle="--", label=f"conf {analysis.conf:g}")
    if best := analysis.overall.best:
        axes.plot(best.conf, best.f1, "ko")
        axes.set_title(f"Best F1 at IoU 0.5: {best.f1 * 100:.1f}, at conf {best.conf:g}")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.set(xlabel="confidence threshold")
    _style_axes(axes)
    return _encode_png(figure)


def plot_confusion_matrix(analysis: ThresholdAnalysis) -> bytes:
    """Return a PNG of the confusion matrix of the `MAX_MATRIX_CLASSES` classes with the most errors."""
    error_counts: Counter[int] = Counter()
    for (actual, predicted), count in analysis.class_pair_counts.items():
        for class_id in {actual, predicted} - {BACKGROUND}:
            error_counts[class_id] += count * (actual != predicted)
    class_ids = sorted(class_id for class_id, _ in error_counts.most_common(MAX_MATRIX_CLASSES))
    labels = ["".join(textwrap.wrap(analysis.names[class_id], 20)[:1]) for class_id in class_ids] + ["(background)"]
    class_ids.append(BACKGROUND)
    matrix = np.array([[analysis.class_pair_counts[row, column] for column in class_ids] for row in class_ids])
    row_fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)

    figure = Figure((max(6, 0.42 * len(labels) + 2.5),) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(matrix).tolist():
        color = "white" if row_fractions[row, column] > 0.6 else "black"
        axes.text(column, row, str(matrix[row, column]), color=color, fontsize=9, ha="center", va="center")
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    subset = f": the {MAX_MATRIX_CLASSES} classes with the most errors" * (len(error_counts) > MAX_MATRIX_CLASSES)
    axes.set(xlabel="predicted", ylabel="actual", title=f"Boxes at conf {analysis.conf:g} and IoU 0.5{subset}")
    return _encode_png(figure)


def _style_axes(axes: Axes) -> None:
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _encode_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a class name in a script that the font lacks
        figure.savefig(content, format="png", dpi=110)
    return content.getvalue()


def save_scores(scores: Scores, category_ids: Sequence[int | str | None], output_directory: Path) -> None:
    """Write the scores, the plots, and COCO results with the dataset's `category_ids` to `output_directory`."""
    pairs = zip(scores.samples, scores.predictions, strict=True)
    results = [
        row for sample, prediction in pairs for row in coco.to_coco_results(prediction, sample.image_id, category_ids)
    ]
    write_bytes(output_directory / "scores.json", json.dumps(Scores.to_dict(scores), indent=2).encode())
    write_bytes(output_directory / "coco-results.json", json.dumps(results).encode())
    write_bytes(output_directory / "precision-recall.png", plot_overall(scores))
    write_bytes(output_directory / "precision-recall-by-class.png", plot_classes(scores))


def save_analysis(analysis: ThresholdAnalysis, output_directory: Path) -> None:
    """Write the scores by threshold, the confusion matrix and the worst images to `output_directory`."""
    write_bytes(output_directory / "thresholds.json", json.dumps(analysis.to_dict(), indent=2).encode())
    write_bytes(output_directory / "thresholds.png", plot_thresholds(analysis))
    write_bytes(output_directory / "confusion-matrix.png", plot_confusion_matrix(analysis))
    grid_path = output_directory / "worst-images.jpg"
    write_bytes(grid_path, encode_image(render_worst_images(analysis), grid_path))

"""Render a study's results as CSV."""

import csv
import io
from typing import get_args

from fyolo.bench.timing import Timing
from fyolo.study.recommendation import collect_points, find_pareto_front
from fyolo.study.results import Cell, Results
from fyolo.study.schema import Metric

COLUMNS = (
    *("cpu", "target", "threads", "architecture", "imgsz", "engine", "precision", "engine_detail"),
    *("classes", "parameters", "macs", "weights", "best_epoch"),
    *(metric + suffix for metric in get_args(Metric) for suffix in ("", "_low", "_high")),
    *Timing._fields,
    *(f"network_{statistic}" for statistic in Timing._fields),
    *("within_budget", "pareto", "model", "note"),
)


def render_csv(results: Results) -> bytes:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, COLUMNS)
    writer.writeheader()
    for machine in results.machines:
        cells = results.get_cells(machine)
        points = collect_points(cells, results.plan.metric)
        front = {point.cell for point in find_pareto_front(points)}
        pareto = {point.cell: point.cell in front for point in points}
        for cell in cells:
            row = machine.model_dump(include={"cpu", "target", "threads"}) | _build_row(cell, results.plan.budget_ms)
            writer.writerow(
                {name: _format_field(value) for name, value in (row | {"pareto": pareto.get(cell)}).items()}
            )
    return buffer.getvalue().encode()


def _build_row(cell: Cell, budget_ms: float) -> dict[str, object]:
    row: dict[str, object] = {"architecture": cell.architecture, "imgsz": cell.variant.size, "note": cell.note}
    row |= cell.runtime._asdict() | (cell.cost.model_dump() if cell.cost else {})
    if training_result := cell.training_result:
        row |= {
            "weights": "fine-tuned" if training_result.fine_tuned else "trained",
            "best_epoch": training_result.best_epoch,
        }
        row |= {"model": cell.model_path}
    for metric, score in cell.scores.items():
        low, high = cell.intervals[metric]
        row |= {str(metric): score.value, f"{metric}_low": low, f"{metric}_high": high}
    if latency := cell.latency:
        row |= latency.total._asdict() | {f"network_{name}": ms for name, ms in latency.network._asdict().items()}
        row |= {"engine_detail": latency.detail, "within_budget": latency.total.median_ms <= budget_ms}
    return row


def _format_field(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # prevents a spreadsheet from evaluating it as a formula
    if isinstance(value, bool):
        return int(value)
    return f"{value:.4f}" if isinstance(value, float) else value

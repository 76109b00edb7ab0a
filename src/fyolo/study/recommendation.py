"""Analyze one machine's results: the Pareto front, each runtime's relative latency, and the recommended model."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fyolo.evaluation.bootstrap import CONFIDENCE_LEVEL, compute_confidence_interval
from fyolo.quantization.accuracy import MAX_MAP50_DROP
from fyolo.study.results import Cell
from fyolo.study.schema import Metric, Plan
from fyolo.study.search_space import Runtime

METRICS: dict[Metric, str] = {"map50_all_point": "all-point mAP50", "map50_voc07": "VOC07 mAP50"}
MIN_LATENCY_SAVING = 0.1  # a fraction of the latency: a smaller difference may be timing noise


class Point(NamedTuple):
    """A cell with a latency and a score. Scores are in percent; `low` and `high` bound the confidence interval."""

    cell: Cell
    ms: float
    p99_ms: float
    score: float
    low: float
    high: float
    resampled: Sequence[float]

    @property
    def formatted_score(self) -> str:
        return f"{self.score:.1f} ({self.low:.1f} to {self.high:.1f})"


class Recommendation(NamedTuple):
    selected: Point | None
    headline: str
    reasons: list[str]


def format_ms(ms: float) -> str:
    return f"{ms:,.{3 if ms < 1 else 2 if ms < 10 else 1}f}"


def collect_points(cells: Sequence[Cell], metric: Metric) -> list[Point]:
    points = []
    for cell in cells:
        if cell.latency and cell.scores:
            total, score, (low, high) = cell.latency.total, cell.scores[metric], cell.intervals[metric]
            points.append(
                Point(cell, total.median_ms, total.p99_ms, 100 * score.value, 100 * low, 100 * high, score.resampled)
            )
    return points


def find_pareto_front(points: Sequence[Point]) -> list[Point]:
    """Return, in order of increasing latency, each point that improves on the score of the previous one."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.ms, -point.score)):
        if not front or _is_improvement(point, front[-1]):
            front.append(point)
    return front


def compute_relative_latency(cells: Sequence[Cell]) -> tuple[dict[Runtime, float], int]:
    """Return each runtime's geometric mean latency relative to the fastest, and the number of models in the mean.

    Only models that ran on every runtime are included.
    """
    latencies: dict[Runtime, dict[str, float]] = {}
    for cell in cells:
        if cell.latency:
            latencies.setdefault(cell.runtime, {})[cell.variant.slug] = cell.latency.total.median_ms
    if not latencies or not (common_slugs := set.intersection(*map(set, latencies.values()))):
        return {}, 0
    means = {
        runtime: statistics.geometric_mean(map(times.__getitem__, common_slugs)) for runtime, times in latencies.items()
    }
    ratios = {runtime: means[runtime] / min(means.values()) for runtime in sorted(means, key=means.__getitem__)}
    return ratios, len(common_slugs)


def recommend_model(cells: Sequence[Cell], plan: Plan) -> Recommendation:
    points = collect_points(cells, plan.metric)
    if not (front := find_pareto_front(points)):
        return _summarize_latencies(cells, plan.budget_ms)
    budget, metric = f"{plan.budget_ms:g} ms", METRICS[plan.metric]
    within_budget = [point for point in front if point.ms <= plan.budget_ms]
    if not within_budget:
        fastest_description = f"The fastest is {_describe_point(front[0])}."
        return Recommendation(
            None,
            f"No scored model runs within {budget}.",
            [fastest_description, "Try a smaller --imgsz, or --threads."],
        )

    best = within_budget[-1]
    reasons = [
        f"Its {metric} is {best.formatted_score} in {format_ms(best.ms)} ms. No model scores higher within {budget}."
    ]
    if best.p99_ms > plan.budget_ms:
        reasons.append(f"Its p99 latency is {format_ms(best.p99_ms)} ms, which exceeds the budget.")
    for faster in (point for point in within_budget if point.ms <= best.ms * (1 - MIN_LATENCY_SAVING)):
        low, high = _compute_difference_interval(best, faster)
        if low <= 0:
            reasons.append(
                f"It is not significantly more accurate than the faster {_describe_point(faster)}. "
                f"The {CONFIDENCE_LEVEL:.0%} interval of the difference is {low:+z.1f} to {high:+z.1f} points."
            )
            break
    if front[-1] is not best:
        reasons.append(f"Above the budget, the most accurate is {_describe_point(front[-1])}.")
    if excluded_count := len({cell.variant.slug for cell in cells} - {point.cell.variant.slug for point in points}):
        reasons.append(f"Models excluded because they have no score or no latency: {excluded_count}.")
    return Recommendation(best, f"Use {best.cell.title}.", reasons)


def _is_improvement(point: Point, faster: Point) -> bool:
    difference = point.score - faster.score
    if difference <= 0 or point.cell.variant != faster.cell.variant:
        return difference > 0
    # Runtimes round differently, so a small difference between one model's scores is noise.
    return difference > MAX_MAP50_DROP or _compute_difference_interval(point, faster)[0] > 0


def _compute_difference_interval(point: Point, other: Point) -> tuple[float, float]:
    """Return the paired confidence interval of the score difference. Shared resamples cancel image difficulty."""
    return compute_confidence_interval(100 * np.subtract(point.resampled, other.resampled))


def _describe_point(point: Point) -> str:
    return f"{point.cell.title}, with {point.formatted_score} in {format_ms(point.ms)} ms"


def _summarize_latencies(cells: Sequence[Cell], budget_ms: float) -> Recommendation:
    latencies = {cell: cell.latency.total.median_ms for cell in cells if cell.latency}
    if not latencies:
        return Recommendation(None, "Nothing has been timed on this machine.", [])
    timed_slugs, slugs_within_budget = (
        {cell.variant.slug for cell in latencies if latencies[cell] <= max_ms} for max_ms in (np.inf, budget_ms)
    )
    fastest = min(latencies, key=latencies.__getitem__)
    reasons = [
        f"The fastest is {fastest.title}, in {format_ms(latencies[fastest])} ms.",
        "None has a score on these runtimes, so none is recommended. To score them, run the study with --data.",
    ]
    return Recommendation(
        None, f"Models that run within {budget_ms:g} ms: {len(slugs_within_budget)} of {len(timed_slugs)}.", reasons
    )

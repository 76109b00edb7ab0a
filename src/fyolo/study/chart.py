"""
Render mAP against latency as SVG, without matplotlib, which an embedded device may not have.

Positions are percentages and sizes are pixels, so the chart fits any width without scaling its text.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from markupsafe import Markup

from fyolo.study.markup import render_tag
from fyolo.study.recommendation import Point, format_ms

COLORS = (
    *("#2f7ed8", "#e8710a", "#1e9e5a", "#d6409f", "#8a63d2", "#12a3b4", "#b8960c"),
    *("#d93a3a", "#96664a", "#7c8b9c", "#86b817", "#f08fa8", "#4a54c9", "#0b7268"),
)
LATENCY_MARGIN = 1.3  # the factor by which the latency axis extends beyond the data
MAX_TICKS = 7
MIN_LABEL_SPACING = 5.5, 4.0  # horizontal and vertical, in percent of the chart at phone width


@dataclass(frozen=True)
class _Axes:
    min_ms: float
    max_ms: float
    min_score: float
    max_score: float
    score_step: float

    @staticmethod
    def from_points(points: Sequence[Point], budget_ms: float) -> _Axes:
        ms = [budget_ms, *(point.ms for point in points)]
        low, high = min(min(p.low, p.score) for p in points), max(max(p.high, p.score) for p in points)
        score_step = next(step for step in (1, 2, 5, 10, 20) if high - low <= step * MAX_TICKS)
        min_score = min(math.floor(low / score_step) * score_step, 100 - score_step)
        max_score = max(math.ceil(high / score_step) * score_step, min_score + score_step)
        return _Axes(min(ms) / LATENCY_MARGIN, max(ms) * LATENCY_MARGIN, min_score, max_score, score_step)

    def map_x(self, ms: float) -> float:
        return 100 * math.log(ms / self.min_ms) / math.log(self.max_ms / self.min_ms)

    def map_y(self, score: float) -> float:
        return 100 * (self.max_score - score) / (self.max_score - self.min_score)

    @property
    def ms_ticks(self) -> list[float]:
        decades = range(math.floor(math.log10(self.min_ms)), math.ceil(math.log10(self.max_ms)))
        for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            ticks = [ms for n in decades for digit in digits if self.min_ms <= (ms := digit * 10.0**n) <= self.max_ms]
            if len(ticks) <= MAX_TICKS:
                break
        return ticks


def render_chart(points: Sequence[Point], front: Sequence[Point], budget_ms: float, metric: str) -> Markup:
    axes = _Axes.from_points(points, budget_ms)
    architectures = dict.fromkeys(point.cell.architecture for point in points)
    colors = {name: COLORS[index % len(COLORS)] for index, name in enumerate(architectures)}
    fastest = {point.cell.variant.slug: point for point in sorted(points, key=lambda point: -point.ms)}
    highlighted = {point.cell for point in (*fastest.values(), *front)}
    markers = (
        _render_marker(point, axes, colors[point.cell.architecture], point.cell in highlighted)
        for point in sorted(points, key=lambda point: point.cell in highlighted)
    )
    elements = (
        _render_grid(axes),
        _render_budget(axes, budget_ms),
        _render_front_line(front, axes),
        markers,
        _render_front_labels(front, axes),
    )
    legend = (render_tag("li", render_tag("i", style=f"background:{color}"), name) for name, color in colors.items())
    return render_tag(
        "figure",
        render_tag("div.axis", metric),
        render_tag("div.plot", render_tag("svg", elements, role="img", aria_label=f"{metric} against latency")),
        render_tag("div.axis.horizontal", "Median latency of a frame, ms (log scale)"),
        render_tag("ul.legend", legend),
        render_tag(
            "figcaption",
            "Large markers are each model's fastest runtime and the Pareto front, with their confidence intervals. "
            "Small markers are the other runtimes. The line and the numbers show the Pareto front.",
        ),
    )


def _render_positioned_tag(name: str, *content: str, **percentages: float) -> Markup:
    return render_tag(name, content, **{key: f"{value:.2f}%" for key, value in percentages.items()})


def _render_grid(axes: _Axes) -> Iterator[Markup]:
    for ms in axes.ms_ticks:
        yield _render_positioned_tag("line.grid", x1=axes.map_x(ms), x2=axes.map_x(ms), y1=0, y2=100)
        yield _render_positioned_tag("text.x-tick", f"{ms:g}", x=axes.map_x(ms), y=100)
    for index in range(round((axes.max_score - axes.min_score) / axes.score_step) + 1):
        score = axes.min_score + index * axes.score_step
        yield _render_positioned_tag("line.grid", x1=0, x2=100, y1=axes.map_y(score), y2=axes.map_y(score))
        yield _render_positioned_tag("text.y-tick", f"{score:g}", x=0, y=axes.map_y(score))


def _render_budget(axes: _Axes, budget_ms: float) -> Iterator[Markup]:
    x = axes.map_x(budget_ms)
    yield _render_positioned_tag("rect.over-budget", x=x, y=0, width=100 - x, height=100)
    yield _render_positioned_tag("line.budget", x1=x, x2=x, y1=0, y2=100)
    yield _render_positioned_tag(f"text.budget.{'end' if x > 50 else 'start'}", f"budget: {budget_ms:g} ms", x=x, y=0)


def _render_front_line(front: Sequence[Point], axes: _Axes) -> Iterator[Markup]:
    """Yield the step function of the best score within each latency."""
    vertices = [(axes.map_x(point.ms), axes.map_y(point.score)) for point in front]
    for (x, y), (next_x, next_y) in pairwise([*vertices, (100, vertices[-1][1])]):
        yield _render_positioned_tag("line.front", x1=x, x2=next_x, y1=y, y2=y)
        yield _render_positioned_tag("line.front", x1=next_x, x2=next_x, y1=y, y2=next_y)


def _render_marker(point: Point, axes: _Axes, color: str, is_highlighted: bool) -> Markup:
    x = axes.map_x(point.ms)
    tooltip = render_tag("title", f"{point.cell.title}: {point.formatted_score} in {format_ms(point.ms)} ms")
    error_bar = (
        _render_positioned_tag("line", x1=x, x2=x, y1=axes.map_y(point.low), y2=axes.map_y(point.high))
        if is_highlighted
        else ""
    )
    circle = render_tag(
        "circle", tooltip, cx=f"{x:.2f}%", cy=f"{axes.map_y(point.score):.2f}%", r=5.5 if is_highlighted else 3
    )
    return render_tag("g.highlighted" if is_highlighted else "g.other", error_bar, circle, color=color)


def _render_front_labels(front: Sequence[Point], axes: _Axes) -> Iterator[Markup]:
    """Yield each point's number, in the empty area above and to its left. Of overlapping labels, keep the best."""
    previous = math.inf, -math.inf
    for number, point in reversed(list(enumerate(front, 1))):
        x, y = axes.map_x(point.ms), axes.map_y(point.score)
        if previous[0] - x > MIN_LABEL_SPACING[0] or y - previous[1] > MIN_LABEL_SPACING[1]:
            previous = x, y
            yield _render_positioned_tag("text.number", str(number), x=x, y=y)

"""Render the report: one self-contained HTML file, with no scripts or external resources."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import groupby

from markupsafe import Markup

from fyolo.evaluation.bootstrap import CONFIDENCE_LEVEL, RESAMPLE_COUNT
from fyolo.study.chart import render_chart
from fyolo.study.markup import render_tag
from fyolo.study.measurement import WARMUP_RUNS
from fyolo.study.recommendation import (
    METRICS,
    Point,
    Recommendation,
    collect_points,
    compute_relative_latency,
    find_pareto_front,
    format_ms,
    recommend_model,
)
from fyolo.study.results import Cell, Results
from fyolo.study.schema import Machine, Plan
from fyolo.study.search_space import Runtime

TITLE = "Accuracy against latency"
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="icon" href="data:,">'
)


def render_report(results: Results) -> bytes:
    style = Markup((files(__package__) / "report.css").read_text("ascii"))
    machines = (
        render_tag("section", _render_machine(machine, results.get_cells(machine), results.plan))
        for machine in results.machines
    )
    body = render_tag("h1", TITLE), render_tag("p.muted", _describe_method(results.plan)), machines
    page = render_tag(
        "html",
        render_tag("head", _HEAD, render_tag("title", TITLE), render_tag("style", style)),
        render_tag("body", body),
        lang="en",
    )
    return f"<!doctype html>\n{page}\n".encode()


def _describe_method(plan: Plan) -> str:
    if not (data := plan.data):
        return "Timing only: nothing is trained or scored. Architectures have random weights."
    evaluation_images = (
        f"{data.scored_on:,} images of {data.split}" if data.split else f"{data.scored_on:,} validation images"
    )
    bias_note = ", which also selected each model's best epoch, so scores are slightly optimistic" * data.chose_epochs
    return (
        f"Each model is trained for {plan.training_budget} on {data.trained_on:,} images, with seed {plan.seed}. "
        f"Scores are {METRICS[plan.metric]} on {evaluation_images}{bias_note}. "
        f"Parentheses show the {CONFIDENCE_LEVEL:.0%} confidence interval over "
        f"{RESAMPLE_COUNT:,} bootstrap resamples of those images; it excludes variance between training runs."
    )


def _render_machine(machine: Machine, cells: Sequence[Cell], plan: Plan) -> Iterator[Markup]:
    points, recommendation = collect_points(cells, plan.metric), recommend_model(cells, plan)
    details = sorted({f"{cell.runtime.engine} {cell.latency.detail.split()[0]}" for cell in cells if cell.latency})
    yield render_tag("h2", machine.title)
    yield render_tag(
        "p.muted",
        f"Latency is the median of {machine.runs:,} end-to-end calls after {WARMUP_RUNS} warm-up calls, "
        f"on a {machine.frame} frame: resize, network, decode and NMS. A model's runtimes are interleaved.",
        f" Engines: {', '.join(details)}." * bool(details),
    )
    yield _render_recommendation(recommendation, machine)
    if points:
        front = find_pareto_front(points)
        yield render_tag("h3", "mAP against latency")
        yield render_chart(points, front, plan.budget_ms, METRICS[plan.metric])
        yield render_tag("h3", "The Pareto front")
        yield render_tag(
            "p.muted", "A model's slower runtime is listed only if its score is higher by more than rounding error."
        )
        yield _render_front_table(front, recommendation.selected, plan)
    if timed_runtimes := {cell.runtime for cell in cells if cell.latency}:
        yield render_tag("h3", "Latency by engine")
        yield from _render_relative_latency(cells)
        yield render_tag(
            "p.muted", "In ms. Each model's lowest latency is bold, and any that exceeds the budget is red."
        )
        yield _render_runtime_table(cells, timed_runtimes, lambda row: _render_latencies(row, plan.budget_ms))
    if scored_runtimes := {cell.runtime for cell in cells if cell.scores}:
        yield render_tag("h3", "mAP by engine")
        yield _render_runtime_table(cells, scored_runtimes, lambda row: (_render_score(cell, plan) for cell in row))
    yield from _render_missing_results(cells)


def _render_recommendation(recommendation: Recommendation, machine: Machine) -> Markup:
    lines = [render_tag("p", reason) for reason in recommendation.reasons]
    if recommendation.selected:
        cell = recommendation.selected.cell
        options = ["--model", cell.model_path, "--engine", cell.runtime.engine, "--precision", cell.runtime.precision]
        options += ["--threads", str(machine.threads)] * (machine.threads > 1)
        lines.append(render_tag("p", render_tag("code", f"fyolo predict photo.jpg {shlex.join(options)}")))
    return render_tag("div.recommendation", render_tag("p.headline", recommendation.headline), lines)


def _render_table(header: Iterable[Markup], rows: Iterable[Markup]) -> Markup:
    return render_tag(
        "div.scrollable",
        render_tag("table", render_tag("thead", render_tag("tr", header)), render_tag("tbody", rows)),
        tabindex=0,
    )


def _render_front_table(front: Sequence[Point], selected: Point | None, plan: Plan) -> Markup:
    rows = (
        render_tag(
            "tr.selected" if point is selected else "tr",
            render_tag("th", f"{number}. {point.cell.model}", render_tag("small", str(point.cell.runtime))),
            _render_score(point.cell, plan),
            (
                render_tag("td.over-budget" if ms > plan.budget_ms else "td", format_ms(ms))
                for ms in (point.ms, point.p99_ms)
            ),
        )
        for number, point in enumerate(front, 1)
    )
    return _render_table((render_tag("th", name) for name in ("Model", "mAP50", "Median ms", "p99 ms")), rows)


def _render_relative_latency(cells: Sequence[Cell]) -> Iterator[Markup]:
    ratios, model_count = compute_relative_latency(cells)
    if len(ratios) < 2:
        return
    slowest = max(ratios.values())
    bars = (
        (
            render_tag("span", str(runtime)),
            render_tag("span", render_tag("i", style=f"width:{ratio / slowest:.1%}")),
            render_tag("span", f"{ratio:.2f}\N{MULTIPLICATION SIGN}"),
        )
        for runtime, ratio in ratios.items()
    )
    yield render_tag(
        "p.muted",
        f"Relative to the fastest, as a geometric mean over the models that ran on every runtime ({model_count}).",
    )
    yield render_tag("div.bars", bars)


def _render_runtime_table(
    cells: Sequence[Cell], runtimes: set[Runtime], render_row: Callable[[list[Cell]], Iterable[Markup]]
) -> Markup:
    included = (cell for cell in cells if cell.runtime in runtimes)
    rows = [list(row) for _, row in groupby(included, lambda cell: cell.variant.slug)]
    header = (
        render_tag("th", "Model"),
        *(render_tag("th", cell.runtime.engine, render_tag("small", cell.runtime.precision)) for cell in rows[0]),
    )
    return _render_table(header, (render_tag("tr", _render_model_header(row[0]), render_row(row)) for row in rows))


def _render_model_header(cell: Cell) -> Markup:
    cost, details = cell.cost, []
    if cost:
        details.append(f"{cost.macs / 1e6:,.1f} MMAC, {cost.classes} class{'es' * (cost.classes > 1)}")
    if cell.training_result and cell.training_result.fine_tuned:
        details.append("fine-tuned")
    return render_tag("th", cell.model, render_tag("small", ", ".join(details)))


def _render_latencies(row: Sequence[Cell], budget_ms: float) -> Iterator[Markup]:
    latencies = {cell: cell.latency.total.median_ms for cell in row if cell.latency}
    for cell in row:
        if cell in latencies:
            is_best, is_over_budget = latencies[cell] == min(latencies.values()), latencies[cell] > budget_ms
            classes = ".best" * is_best + ".over-budget" * is_over_budget
            yield render_tag(f"td{classes}", format_ms(latencies[cell]))
        else:
            yield _render_missing_cell(cell)


def _render_score(cell: Cell, plan: Plan) -> Markup:
    if not cell.scores:
        return _render_missing_cell(cell)
    low, high = cell.intervals[plan.metric]
    return render_tag(
        "td",
        f"{100 * cell.scores[plan.metric].value:.1f}",
        render_tag("small", f"({100 * low:.1f} to {100 * high:.1f})"),
    )


def _render_missing_cell(cell: Cell) -> Markup:
    return render_tag("td.muted", "\N{EN DASH}", title=cell.note)


def _render_missing_results(cells: Sequence[Cell]) -> Iterator[Markup]:
    """Yield each distinct reason for a missing result, with the runtimes and models that it applies to."""
    items = []
    for note in dict.fromkeys(cell.note for cell in cells if cell.note):
        scopes = []
        for name, key in (("runtime", lambda cell: str(cell.runtime)), ("model", lambda cell: cell.model)):
            affected = dict.fromkeys(key(cell) for cell in cells if cell.note == note)
            scopes.append(f"every {name}" if 1 < len(affected) == len(set(map(key, cells))) else ", ".join(affected))
        items.append(render_tag("li", note, render_tag("small", "; ".join(scopes))))
    if items:
        yield render_tag("h3", "Missing results")
        yield render_tag("ul.missing", items)

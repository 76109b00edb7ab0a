"""fyolo study"""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option

from fyolo.cli import options
from fyolo.cli.console import log_message, print_line, print_table
from fyolo.cli.train import Data, Device, Threads

Preset = Annotated[
    list[str] | None,
    Option(
        metavar="NAME", help="A grid: small (the default), or a paper's: yolo-lite or faster-yolo-lite. Repeatable."
    ),
]
Arch = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="An architecture, such as 'm1 cm=0.5 dw=4', or a model or Darknet .cfg. Repeatable."),
]
Imgsz = Annotated[
    list[str] | None, Option(metavar="N|HxW", help="An input size for every model. Repeatable. Default: their own.")
]
Engine = Annotated[
    list[str] | None, Option(metavar="NAME", help="native, onnxruntime, openvino or litert. Repeatable. Default: all.")
]
Precision = Annotated[
    list[str] | None, Option(metavar="NAME", help="fp32, int8 or bf16. Repeatable. Default: fp32 and int8.")
]
Metric = Annotated[
    str | None, Option(metavar="NAME", help="The ranking metric: map50_all_point (the default) or map50_voc07.")
]


def study(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="The study directory. An existing study is resumed.")],
    data: Data = None,
    preset: Preset = None,
    arch: Arch = None,
    imgsz: Imgsz = None,
    engine: Engine = None,
    precision: Precision = None,
    budget: Annotated[float | None, Option(metavar="MS", help="The latency budget per frame. Default: 50.")] = None,
    metric: Metric = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Training epochs per model. Default: 100.")] = None,
    hours: Annotated[float | None, Option(metavar="X", help="Training time per model.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="The split to score on. Default: validation.")] = None,
    seed: options.Seed = None,
    device: Device = None,
    train_threads: Threads = None,
    time_only: Annotated[bool, Option("--time-only", help="Neither train nor score: needs no data or torch.")] = False,
    classes: Annotated[int | None, Option(metavar="N", help="For untrained architectures. Default: 20.")] = None,
    retime: Annotated[bool, Option("--retime", help="Discard this machine's timings, and measure again.")] = False,
    runs: Annotated[int | None, Option(metavar="N", min=1, help="Timed calls per model. Default: 100.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="Threads per image. Default: 1.")] = None,
    target: options.Target = None,
) -> None:
    """Find the most accurate model within a latency budget."""
    from fyolo.study.planner import Options
    from fyolo.study.recommendation import METRICS, collect_points, find_pareto_front, format_ms, recommend_model
    from fyolo.study.runner import run_study
    from fyolo.study.storage import StudyDirectory

    provided_options: dict[str, Any] = {name: value for name, value in context.params.items() if value is not None}
    provided_options |= {"out": out, "data": data}  # `context.params` has them as strings
    try:
        results = run_study(Options(**provided_options), log_message)
    except KeyboardInterrupt:
        log_message("Interrupted. To resume the study, run the same command again.")
        raise
    plan, cells, directory = results.plan, results.get_cells(results.machines[0]), StudyDirectory(out)
    if front := find_pareto_front(collect_points(cells, plan.metric)):
        rows = ((point.cell.model, point.cell.runtime, point.formatted_score, format_ms(point.ms)) for point in front)
        print_table(("Pareto front", "Runtime", METRICS[plan.metric], "Median ms"), rows, text_column_count=2)
        print_line()
    recommendation = recommend_model(cells, plan)
    for line in (recommendation.headline, *recommendation.reasons):
        print_line(line)
    if incomplete_count := sum(bool(cell.note) for cell in cells):
        log_message(f"Cells with a missing measurement: {incomplete_count} of {len(cells)}. The report says why.")
    log_message(f"Saved {directory.report_path} and {directory.results_path}")
    if results.failed:
        log_message(f"Error: not trained, or not timed: {', '.join(results.failed)}. The report says why.")
        raise Exit(1)

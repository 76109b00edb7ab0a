"""fyolo check"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fyolo.cli import options
from fyolo.cli.console import log_message, print_json, print_line, print_table, track_progress

if TYPE_CHECKING:
    from fyolo.data.check import DatasetReport

MAX_EXAMPLES = 5  # of each kind of problem


def check(
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="The directory for images with their labels drawn.")] = Path(
        "runs", "check"
    ),
    json: options.Json = False,
) -> None:
    """Report a dataset's statistics and problems, and draw its labels."""
    from fyolo.data import open_dataset
    from fyolo.data.check import check_dataset
    from fyolo.data.visualization import save_image_grids

    report = check_dataset(open_dataset(data), partial(track_progress, description="Reading images"))
    report.dataset.check_output_directory(out)
    if json:
        print_json(report.to_dict())
    else:
        _print_contents(report)
        _print_problems(report)
    log_message(f"Label previews: {', '.join(map(str, save_image_grids(report.splits, report.dataset.names, out)))}")


def _print_contents(report: DatasetReport) -> None:
    import numpy as np

    from fyolo.data.check import Counts, count_samples

    groups = [*report.splits.items(), *([("all", report.unique_samples)] if len(report.splits) > 1 else [])]
    print_line(f"{report.dataset.path}: {report.dataset.format} format")
    print_line()
    print_table(
        ("split", *Counts._fields), ((name, *map("{:,}".format, count_samples(samples))) for name, samples in groups)
    )
    print_line()
    columns = (map("{:,}".format, report.count_boxes_by_class(samples)) for _, samples in groups)
    print_table(("class", *(name for name, _ in groups)), zip(report.dataset.names, *columns, strict=True))
    if len(sides := report.get_min_box_sides()):
        percentile_10, median = np.percentile(sides, [10, 50])
        print_line()
        print_line(
            f"Shorter box side, relative to the image: median {median:.1%}, 10th percentile {percentile_10:.1%}."
        )


def _print_problems(report: DatasetReport) -> None:
    if not report.problems:
        print_line("No problems found.")
    for kind in dict.fromkeys(problem.kind for problem in report.problems):
        messages = [problem.message for problem in report.problems if problem.kind == kind]
        print_line()
        print_line(f"{kind.capitalize()}: {len(messages):,}")
        for message in messages[:MAX_EXAMPLES]:
            print_line(f"  {message}")
        if len(messages) > MAX_EXAMPLES:
            print_line(f"  and {len(messages) - MAX_EXAMPLES:,} more, which --json lists")

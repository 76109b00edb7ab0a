"""python -m benchmarks.suite [SECTION]... [--prepare] [--only TEXT]... [--baseline NAME]..."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import cv2
import typer
from typer import Argument, Option

from benchmarks.suite.baselines import BASELINES
from benchmarks.suite.cases import Case, Directories
from benchmarks.suite.compile_time import COMPILE_CASES, report_compile_times
from benchmarks.suite.runner import MAX_CANDIDATE_SLOWDOWN, TRIAL_RUNS
from benchmarks.suite.sections import SECTIONS
from fyolo.bench.latency import get_cpu_name
from fyolo.cli.console import log_message
from fyolo.compiler.targets import get_host_target, list_runnable_targets

SECTION_NAMES = [*SECTIONS, "compile"]
PACKAGES = ("llvmlite", "openvino", "nncf", "onnxruntime", "ai-edge-litert", "ncnn", "numpy")


def main(
    sections: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(SECTION_NAMES)}. Default: all.")] = None,
    prepare: Annotated[bool, Option("--prepare", help="Only quantize and compile; needs no idle CPU.")] = False,
    only: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Cases whose name contains TEXT, such as M1 or @224.")
    ] = None,
    baseline: Annotated[
        list[str] | None, Option("--baseline", "--peer", help=f"Any of {', '.join(BASELINES)}. Default: all.")
    ] = None,
    runs: Annotated[int, Option(min=1, help="Timed calls of each candidate.")] = 20,
    models: Annotated[Path, Option(help="The directory of published models.")] = Directories.published,
    cache: Annotated[Path, Option(help="Prepared files. Delete it if a model changes.")] = Directories.cache,
    data: Annotated[Path, Option(help="The dataset that calibrates the imported models.")] = Directories.dataset,
) -> None:
    """Time the native engine against other runtimes, and print Markdown."""
    if unknown := {*(sections or ())} - {*SECTION_NAMES} | {*(baseline or ())} - {*BASELINES}:
        raise typer.BadParameter(f"unknown section or baseline {unknown.pop()!r}; see --help")

    def is_selected(case: Case) -> bool:
        return any(text.lower() in str(case).lower() for text in only or [""])

    directories = Directories(models, cache, data)
    if not prepare:
        print(_format_heading(runs))
    for name in sections or SECTION_NAMES:
        if name == "compile":
            if not prepare and (cases := list(filter(is_selected, COMPILE_CASES))):
                print("\n## Compiling", report_compile_times(cases, directories), sep="\n\n")
            continue
        full_section = SECTIONS[name]
        baselines = [key for key in full_section.baselines if key in (baseline or BASELINES)]
        section = replace(full_section, cases=list(filter(is_selected, full_section.cases)), baselines=baselines)
        if (
            section.target not in (None, *list_runnable_targets()[1:])
            or not section.cases
            or (full_section.baselines and not baselines)
        ):
            log_message(f"{name}: skipped, as its target is not an older one for this CPU, or the options exclude it")
        elif prepare:
            section.prepare_cache(directories)
        else:
            print(f"\n## {section.title}", section.run_and_report(directories, runs), sep="\n\n", flush=True)


def _format_heading(runs: int) -> str:
    versions = ", ".join([*(f"{package} {version(package)}" for package in PACKAGES), f"OpenCV {cv2.__version__}"])
    return (
        f"{get_cpu_name()}, target {get_host_target().name}. {versions}.\n\n"
        f"Batch 1, one thread, medians of {runs} interleaved runs ({TRIAL_RUNS} for a baseline that is more than "
        f"{MAX_CANDIDATE_SLOWDOWN} times slower than the fastest). Errors are the heads' RMS error over their "
        "standard deviation. The fraction of peak counts every multiplication of a direct convolution, "
        "so Winograd and row skipping can exceed 100%."
    )


if __name__ == "__main__":
    typer.run(main)

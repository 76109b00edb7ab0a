"""The `fyolo` command. Each subcommand imports its implementation lazily, to keep start-up fast."""

import atexit
import gc
import io
import sys
from functools import cache
from typing import Annotated

import typer

import fyolo
from fyolo.cli.bench import bench
from fyolo.cli.check import check
from fyolo.cli.console import print_error
from fyolo.cli.demo import demo
from fyolo.cli.export import export
from fyolo.cli.info import info
from fyolo.cli.init import init
from fyolo.cli.label import label
from fyolo.cli.predict import predict
from fyolo.cli.prune import prune
from fyolo.cli.quantize import quantize
from fyolo.cli.serve import serve
from fyolo.cli.study import study
from fyolo.cli.track import track
from fyolo.cli.train import train
from fyolo.cli.val import val
from fyolo.errors import FyoloError

_START_UP_ALLOCATION_COUNT = 300_000  # of container objects; more than the imports of `predict` create

# Plain help and usage errors: they echo the user's arguments, which must not be parsed as markup.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(predict)
app.command()(track)
app.command()(val)
app.command()(check)
app.command()(label)
app.command()(init)
app.command()(info)
app.command()(train)
app.command()(prune)
app.command()(quantize)
app.command()(export)
app.command()(bench)
app.command()(study)
app.command()(demo)
app.command()(serve)


def _print_version(requested: bool) -> None:
    if requested:
        print("fyolo", fyolo.__version__)
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Real-time object detection on CPUs."""


@cache
def _defer_garbage_collection() -> None:
    """Skip the collections during imports and at exit, which find no garbage and take a fifth of a short command."""
    thresholds = gc.get_threshold()

    def restore_thresholds(phase: str, statistics: object) -> None:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(restore_thresholds)  # a KeyboardInterrupt in a callback would be lost

    gc.set_threshold(_START_UP_ALLOCATION_COUNT)
    gc.callbacks.append(restore_thresholds)
    atexit.register(gc.freeze)


def main() -> None:
    _defer_garbage_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Line buffering delivers each result immediately, and detects a closed pipe while Typer can still handle it.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        app(prog_name="fyolo")
    except FyoloError as error:
        print_error(error)
        sys.exit(1)

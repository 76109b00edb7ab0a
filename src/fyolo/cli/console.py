"""Console output: results go to stdout, and everything else to stderr. User-provided text is escaped."""

import json
import re
import sys
from collections.abc import Generator, Iterable, Sequence

# Control characters, bidirectional overrides and line separators.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: object) -> str:
    """Return `text` as one line with control characters escaped, to prevent terminal escape injection."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_line(line: object = "") -> None:
    print(escape_control_characters(line))


def print_json(result: object) -> None:
    print(json.dumps(result))


def log_message(line: object) -> None:
    print(escape_control_characters(line), file=sys.stderr)


def print_error(error: Exception) -> None:
    for line in (*getattr(error, "__notes__", ()), *f"Error: {error}".split("\n")):
        log_message(line)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1) -> None:
    """Print aligned columns without truncation. The first `text_column_count` align left, and the others right."""
    from rich.cells import cell_len

    lines = [[escape_control_characters(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (
            cell + gap if index < text_column_count else gap + cell
            for index, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        )
        print("  ".join(cells).rstrip())


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Generator[Item]:
    """Yield `items`, with a progress bar on stderr if that is a terminal."""
    if total < 2 or not sys.stderr.isatty():
        yield from items
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    # Redirect stdout above the bar only if it is a terminal; piped results must stay on stdout.
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=escape_control_characters(description))

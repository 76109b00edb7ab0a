"""Progress on standard error: periodic log lines and, on a terminal, a bar with the remaining time."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fyolo.training.checkpoint import Epoch

LOG_INTERVAL_SECONDS = 60


class ProgressReporter:
    def __init__(self, quiet: bool) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[eta]}")
        is_hidden = quiet or not self.console.is_terminal
        self._bar = Progress(*columns, console=self.console, transient=True, refresh_per_second=2, disable=is_hidden)
        self._task = self._bar.add_task("", total=1, eta="")
        self._first_sample: tuple[float, float] | None = None
        self._log_seconds = 0.0
        self._eta = ""

    def log_message(self, line: str) -> None:
        self.console.print(line)

    @contextmanager
    def show_progress_bar(self) -> Iterator[None]:
        with self._bar:
            yield

    def update_progress(self, epoch: int, progress: float, seconds: float) -> None:
        # The rate is measured in this process only, because a resumed run may be on another machine.
        first_progress, first_seconds = self._first_sample = self._first_sample or (progress, seconds)
        if progress > first_progress:
            remaining_seconds = (1 - progress) * (seconds - first_seconds) / (progress - first_progress)
            self._eta = f"{_format_duration(remaining_seconds)} left"
        self._bar.update(self._task, description=f"epoch {epoch}", completed=progress, eta=self._eta)

    def log_step(self, epoch: int, step_count: int, steps_per_epoch: int, loss: float, seconds: float) -> None:
        """Log the position within `epoch`, unless a line was logged in the last `LOG_INTERVAL_SECONDS`."""
        if seconds - self._log_seconds >= LOG_INTERVAL_SECONDS:
            self._log_epoch(epoch, loss, f"step {step_count:,} of {steps_per_epoch:,}", seconds)

    def log_validation(self, row: Epoch, is_best: bool) -> None:
        scores = f"mAP50 {row.map50:.3f}  mAP {row.map:.3f} {'(best)' if is_best else ''}"
        self._log_epoch(row.epoch, row.total_loss, scores, row.seconds)

    def _log_epoch(self, epoch: int, loss: float, details: str, seconds: float) -> None:
        self._log_seconds = seconds
        elapsed = f"{_format_duration(seconds)} elapsed"
        self.log_message(f"epoch {epoch:4}  loss {loss:7.3f}  {details:29}  {elapsed}{self._eta and ', '}{self._eta}")


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

"""A run's directory. Each file is written atomically, and no run overwrites another."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fyolo.errors import OutputError
from fyolo.files import write_bytes
from fyolo.training.checkpoint import Epoch

RUNS_DIRECTORY = Path("runs")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def best_path(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def last_path(self) -> Path:
        return self.path / "last.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def results_path(self) -> Path:
        return self.path / "results.csv"

    @property
    def curves_path(self) -> Path:
        return self.path / "curves.png"

    @property
    def batch_path(self) -> Path:
        return self.path / "batch.jpg"

    @property
    def predictions_path(self) -> Path:
        return self.path / "predictions.jpg"

    @staticmethod
    def create_numbered(stem: str) -> RunDirectory:
        """Create the first of runs/STEM, runs/STEM-2 and so on that does not exist."""
        for index in itertools.count(1):
            path = RUNS_DIRECTORY / (stem if index == 1 else f"{stem}-{index}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            except OSError as error:
                raise OutputError(f"{path}: cannot be created ({error.strerror}). Pass a different --out.") from error
            break
        return RunDirectory(path)

    def require_unused(self, resume: bool) -> None:
        if self.checkpoint_path.exists():
            raise OutputError(f"{self.path} contains a run. Add --resume to resume it, or pass a different --out.")
        # A run that was killed at startup has written only its last model.
        output_paths = (
            self.best_path,
            self.results_path,
            self.curves_path,
            self.batch_path,
            self.predictions_path,
            *[self.last_path] * (not resume),
        )
        for path in filter(Path.exists, output_paths):
            raise OutputError(f"{path} exists, with no checkpoint to resume from. Pass a different --out.")

    def write_results(self, history: Sequence[Epoch]) -> None:
        rows = (["" if value is None else f"{value:.6g}" for _, value in epoch] for epoch in history)
        write_bytes(self.results_path, "".join(",".join(row) + "\n" for row in (Epoch.model_fields, *rows)).encode())

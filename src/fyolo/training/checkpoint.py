"""The checkpoint: one safetensors file with the tensors of a run, and the rest of its state as JSON."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fyolo.errors import FyoloError
from fyolo.files import write_bytes
from fyolo.training.options import Options

METADATA_KEY = "fyolo-run"


class TrainingError(FyoloError):
    """A run cannot continue."""


class Epoch(BaseModel):
    """A row of results.csv. `map50` and `map` are None for an epoch that was not validated."""

    epoch: int
    seconds: float = 0
    progress: float = 0
    rate: float = 0
    box_loss: float = 0
    objectness_loss: float = 0
    class_loss: float = 0
    map50: float | None = None
    map: float | None = None

    @property
    def total_loss(self) -> float:
        return self.box_loss + self.objectness_loss + self.class_loss

    @property
    def fitness(self) -> float:
        """The metric that selects the best model. On a small split, the sum is less noisy than either score."""
        return -1 if self.map50 is None or self.map is None else self.map50 + self.map


class PartialEpoch(BaseModel):
    """The completed steps of the epoch that follows the history."""

    step_count: int = 0
    loss_sums: tuple[float, float, float] = (0, 0, 0)


class State(BaseModel):
    version: Literal[2] = 2  # of the checkpoint format
    options: Options
    fine_tuning: bool
    start: Epoch = Epoch(epoch=0)  # the scores of the initial model, when fine-tuning
    known: float = 0  # the fraction of the classes that the initial model was trained on
    steps: int = 0
    seconds: float = 0
    history: list[Epoch] = []
    partial_epoch: PartialEpoch = PartialEpoch()

    @model_validator(mode="before")
    @classmethod
    def migrate_version_1(cls, fields: Any) -> Any:
        """Version 1 was written only between epochs."""
        match fields:
            case {"version": 1, "history": [] | [*_, {"seconds": _}] as history}:
                seconds = history[-1]["seconds"] if history else 0
                return fields | {"version": 2, "seconds": seconds}
        return fields

    @property
    def best_trained(self) -> Epoch:
        """The epoch with the highest fitness; the latest one in a tie."""
        return max(reversed(self.history), key=lambda epoch: epoch.fitness)

    @property
    def best(self) -> Epoch:
        return max(self.best_trained, self.start, key=lambda epoch: epoch.fitness)


def save_checkpoint(path: Path, state: State, tensors: Mapping[str, Tensor]) -> None:
    host_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(host_tensors, {METADATA_KEY: state.model_dump_json()}))


def read_state(path: Path) -> State:
    with _wrap_read_errors(path), safe_open(path, framework="pt") as file:
        return State.model_validate_json((file.metadata() or {}).get(METADATA_KEY, ""))


def restore_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Copy the values of the checkpoint at `path` into `tensors`."""
    with _wrap_read_errors(path):
        saved = load_file(path)
    if {name: t.shape for name, t in saved.items()} != {name: t.shape for name, t in tensors.items()}:
        raise TrainingError(f"{path}: its tensors do not match last.safetensors in that directory. Start a new run.")
    for name, tensor in tensors.items():
        tensor.copy_(saved[name])


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValidationError) as error:
        raise TrainingError(
            f"{path}: the checkpoint is corrupt, or from a newer fyolo. "
            "Fine-tune the run's last.safetensors with --model."
        ) from error

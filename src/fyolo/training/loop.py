"""The training loop: epochs of steps, with periodic validation, checkpoints and log lines."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fyolo.data import Sample
from fyolo.evaluation import evaluate
from fyolo.model.file import save_model
from fyolo.runtime.detector import load
from fyolo.runtime.slicing import list_windows
from fyolo.training.checkpoint import Epoch, PartialEpoch, State, TrainingError, save_checkpoint
from fyolo.training.dataloader import DataLoader
from fyolo.training.device import DeviceContext
from fyolo.training.plots import save_batch, save_curves
from fyolo.training.progress import ProgressReporter
from fyolo.training.run_directory import RunDirectory
from fyolo.training.schedule import Schedule
from fyolo.training.train_step import TrainStep

# An epoch of a small dataset takes less time than a validation, a checkpoint or a plot.
TRAINED_IMAGES_PER_VALIDATED = 25
MIN_STEPS_PER_VALIDATION = 100
CHECKPOINT_INTERVAL_SECONDS = 30
PLOT_INTERVAL_SECONDS = 120


@dataclass
class TrainingLoop:
    train_step: TrainStep
    dataloader: DataLoader
    val_samples: Sequence[Sample]
    schedule: Schedule
    state: State
    run_directory: RunDirectory
    context: DeviceContext
    reporter: ProgressReporter

    def __post_init__(self) -> None:
        self._start_time = time.monotonic() - self.state.seconds
        self._checkpoint_seconds = self._plot_seconds = self.state.seconds
        self._progress = self.schedule.get_progress(self.state.steps, self.state.seconds)
        slice_size = self.train_step.model.slice_size
        validated_count = sum(1 + len(list_windows(sample.size_hw, slice_size)) for sample in self.val_samples)
        interval = max(
            TRAINED_IMAGES_PER_VALIDATED * validated_count / len(self.dataloader.labels),
            MIN_STEPS_PER_VALIDATION / self.dataloader.steps_per_epoch,
        )
        max_interval = min(self.schedule.epochs / 4, self.schedule.patience or math.inf)
        self._validation_interval = math.ceil(min(interval, max_interval))

    def run(self) -> None:
        with self.reporter.show_progress_bar():
            while not self.context.broadcast_value(self._is_finished()):
                self.state.history.append(self._train_epoch(len(self.state.history) + 1))
                self.state.partial_epoch = PartialEpoch()
                if self.context.is_main_process:
                    self._finish_epoch(self.state.history[-1])

    def save_state(self) -> None:
        # The checkpoint is last: a run that resumes from the previous one writes the same models again.
        save_model(self.train_step.get_ema_model(), self.run_directory.last_path)
        save_checkpoint(self.run_directory.checkpoint_path, self.state, self.train_step.state)
        self._checkpoint_seconds = self.state.seconds

    def _update_clock(self) -> None:
        self.state.seconds = time.monotonic() - self._start_time

    def _is_checkpoint_due(self) -> bool:
        return self.state.seconds - self._checkpoint_seconds >= CHECKPOINT_INTERVAL_SECONDS

    def _is_finished(self) -> bool:
        state = self.state
        if state.partial_epoch.step_count or not state.history or (last := state.history[-1]).map50 is None:
            return False  # the last epoch is always validated
        best = state.best_trained  # not `best`: fine-tuning scores below its initial model before it improves
        is_stalled = self.schedule.should_stop_early(last.epoch - best.epoch, last.progress - best.progress)
        return self._progress >= 1 or is_stalled

    def _train_epoch(self, epoch: int) -> Epoch:
        state, steps_per_epoch = self.state, self.dataloader.steps_per_epoch
        first_step = min(state.partial_epoch.step_count, steps_per_epoch - 1)  # --data may have shrunk
        loss_sums = torch.tensor(state.partial_epoch.loss_sums, dtype=torch.float32, device=self.context.device)
        batches = self.dataloader.iter_epoch(
            state.options.seed, epoch, lambda: self.schedule.get_geometry(self._progress), first_step
        )
        for step_count, batch in enumerate(batches, first_step + 1):
            if state.steps == 0 and self.context.is_main_process:
                save_batch(batch, self.train_step.model.labels, self.run_directory.batch_path)
            self.train_step.module.frozen_node_count = self.schedule.count_frozen_layers(self._progress)
            learning_rate = self.schedule.get_learning_rate(state.steps, self._progress)
            state.steps += 1
            loss_sums += self.train_step.step(batch, learning_rate, state.steps)
            self._update_progress(epoch)
            if self._progress >= 1 or step_count == steps_per_epoch:
                break
            # Reading `loss_sums` waits for the GPU, so it is checked only before something is saved.
            if self.context.is_main_process and self._is_checkpoint_due():
                self._require_finite(loss_sums, epoch)
                state.partial_epoch = PartialEpoch(step_count=step_count, loss_sums=tuple(loss_sums.tolist()))
                self.save_state()
                mean_loss = sum(state.partial_epoch.loss_sums) / step_count
                self.reporter.log_step(epoch, step_count, steps_per_epoch, mean_loss, state.seconds)
        self._require_finite(loss_sums, epoch)
        losses = dict(
            zip(("box_loss", "objectness_loss", "class_loss"), (loss_sums / step_count).tolist(), strict=True)
        )
        return Epoch(epoch=epoch, seconds=state.seconds, progress=self._progress, rate=learning_rate, **losses)

    def _update_progress(self, epoch: int) -> None:
        self._update_clock()
        self._progress = self.schedule.get_progress(self.state.steps, self.state.seconds)
        if math.isfinite(self.schedule.seconds):  # each process has its own clock
            self._progress = self.context.broadcast_value(self._progress)
        self.reporter.update_progress(epoch, self._progress, self.state.seconds)

    def _require_finite(self, loss_sums: Tensor, epoch: int) -> None:
        if not torch.cat([loss_sums, *(tensor.flatten() for tensor in self.train_step.ema.values())]).isfinite().all():
            raise TrainingError(
                f"The loss or the weights became NaN or infinite in epoch {epoch}. "
                f"{self.run_directory.path} contains the last valid checkpoint and models. "
                f"Start a new run with --lr below {self.schedule.peak_learning_rate:g}."
            )

    def _finish_epoch(self, row: Epoch) -> None:
        if row.epoch % self._validation_interval == 0 or self._progress >= 1:
            self._validate_epoch(row)
        elif self._is_checkpoint_due():
            steps_per_epoch = self.dataloader.steps_per_epoch
            self.reporter.log_step(row.epoch, steps_per_epoch, steps_per_epoch, row.total_loss, row.seconds)
        else:
            return
        self.save_state()
        self.run_directory.write_results(self.state.history)
        if row.seconds - self._plot_seconds > PLOT_INTERVAL_SECONDS:
            save_curves(self.state.history, self.run_directory.curves_path)
            self._plot_seconds = row.seconds

    def _validate_epoch(self, row: Epoch) -> None:
        """Score the EMA weights on the native engine, which is what users will run."""
        model = self.train_step.get_ema_model()
        scores = evaluate(load(model), self.val_samples, model.labels)
        self._update_clock()
        row.map50, row.map, row.seconds = scores.map50, scores.map, self.state.seconds
        if self.state.best is row:
            save_model(model, self.run_directory.best_path)
        self.reporter.log_validation(row, self.state.best is row)

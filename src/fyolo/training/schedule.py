"""The settings that change during a run. All are functions of its progress, which goes from 0 to 1."""

import math
from dataclasses import dataclass

from fyolo.model.architectures.m3 import GENERIC_LAYERS
from fyolo.model.model import Model
from fyolo.training.checkpoint import State
from fyolo.training.dataloader import Geometry
from fyolo.training.model_init import has_pretrained_backbone

LEARNING_RATE = 0.02
FINE_TUNING_LEARNING_RATE = 0.008  # not for a pretrained backbone, which has layerwise decay instead
FORGETTING_PENALTY = 20  # lowers the learning rate of a pretrained model that already scores well on the dataset
WARMUP_STEPS = 50
MAX_WARMUP_FRACTION = 0.1  # of the run
DECAY_START = 0.3
FINAL_LR_FRACTION = 0.01  # of the peak
# The first layer converges early, and freezing it saves the backward pass over the largest feature map.
FREEZE_STEM_START = 0.25
MOSAIC_END = 0.9  # so that the run ends on images like those at inference
# Multi-scale ranges of the input size, in each half of the run. Small images are cheap.
EARLY_SCALE_RANGE, LATE_SCALE_RANGE = (0.75, 1.0), (0.95, 1.5)
DEFAULT_PATIENCE_FRACTION = 0.4  # of the run: much of the gain comes late, as the learning rate decays

# The default length of a run in input pixels, and its bounds in epochs. A pretrained model needs far fewer.
PIXEL_BUDGET, EPOCH_RANGE = 100_000 * 224 * 224, (100, 1000)
PRETRAINED_PIXEL_BUDGET, PRETRAINED_EPOCH_RANGE = 7_000 * 416 * 416, (7, 100)
LARGE_DATASET_SIZE = 2_000  # images


def get_default_batch_size(image_count: int) -> int:
    return 32 if image_count >= LARGE_DATASET_SIZE else 16


@dataclass(frozen=True)
class Schedule:
    """The run ends after `epochs` or `seconds`, whichever comes first."""

    epochs: float
    seconds: float
    steps_per_epoch: int
    peak_learning_rate: float
    patience: int | None
    freeze: int = 0
    multi_scale: bool = False
    mosaic_fraction: float = 0

    @staticmethod
    def from_state(state: State, model: Model, images_per_epoch: int, steps_per_epoch: int) -> Schedule:
        options, is_pretrained = state.options, has_pretrained_backbone(model)
        if is_pretrained:
            known_score = state.known * (state.start.map50 or 0)  # its score on a new class is chance
            learning_rate = LEARNING_RATE / (1 + FORGETTING_PENALTY * known_score)
            pixel_budget, (min_epochs, max_epochs) = PRETRAINED_PIXEL_BUDGET, PRETRAINED_EPOCH_RANGE
        else:
            learning_rate = FINE_TUNING_LEARNING_RATE if state.fine_tuning else LEARNING_RATE
            pixel_budget, (min_epochs, max_epochs) = PIXEL_BUDGET, EPOCH_RANGE
        epochs = min(max(round(pixel_budget / (images_per_epoch * math.prod(model.imgsz))), min_epochs), max_epochs)
        return Schedule(
            options.epochs or (math.inf if options.hours else epochs),
            (options.hours or math.inf) * 3600,
            steps_per_epoch,
            options.lr or learning_rate,
            options.patience,
            GENERIC_LAYERS * is_pretrained if options.freeze is None else options.freeze,
            options.multi_scale,
            options.mosaic,
        )

    def get_progress(self, step_count: int, seconds: float) -> float:
        return min(1.0, max(step_count / (self.epochs * self.steps_per_epoch), seconds / self.seconds))

    def get_learning_rate(self, step_count: int, progress: float) -> float:
        """Linear warmup, a plateau, then linear decay."""
        warmup = max((step_count + 1) / WARMUP_STEPS, progress / MAX_WARMUP_FRACTION)
        return self.peak_learning_rate * min(1, warmup, FINAL_LR_FRACTION + (1 - progress) / (1 - DECAY_START))

    def count_frozen_layers(self, progress: float) -> int:
        return max(self.freeze, int(progress >= FREEZE_STEM_START))

    def get_geometry(self, progress: float) -> Geometry:
        mosaic_fraction = self.mosaic_fraction if progress < MOSAIC_END else 0
        if not self.multi_scale:
            return Geometry(mosaic_fraction)
        return Geometry(mosaic_fraction, EARLY_SCALE_RANGE if progress < 0.5 else LATE_SCALE_RANGE)

    def should_stop_early(self, epochs_since_best: int, progress_since_best: float) -> bool:
        if self.patience is None:
            return progress_since_best > DEFAULT_PATIENCE_FRACTION
        return 0 < self.patience <= epochs_since_best

"""`fyolo.train`: from a dataset to a run directory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fyolo.data import Dataset, Sample, open_dataset
from fyolo.errors import DataError, OptionError
from fyolo.evaluation import evaluate
from fyolo.evaluation.holdout import format_holdout_note
from fyolo.files import StrPath
from fyolo.model.class_names import NamesSource
from fyolo.model.file import load_model, save_model
from fyolo.model.model import Model
from fyolo.model.opening import ImageSize
from fyolo.quantization import calibrate_if_accurate
from fyolo.runtime.detector import load
from fyolo.training.augment import has_sided_classes
from fyolo.training.checkpoint import Epoch, State, read_state, restore_tensors
from fyolo.training.dataloader import DataLoader
from fyolo.training.device import DeviceContext, open_device_context
from fyolo.training.loop import TrainingLoop
from fyolo.training.losses import choose_loss
from fyolo.training.losses.task_aligned import task_aligned_loss
from fyolo.training.model_init import create_initial_model, has_pretrained_backbone, inherit_slice
from fyolo.training.options import Options, parse_options
from fyolo.training.plots import save_curves, save_predictions
from fyolo.training.progress import ProgressReporter
from fyolo.training.run_directory import RunDirectory
from fyolo.training.schedule import Schedule, get_default_batch_size
from fyolo.training.splits import get_training_splits, read_extra_samples
from fyolo.training.train_step import TrainStep
from fyolo.training.windows import AddWindows, open_window_store

# torch.compile takes minutes, so it pays off only in a run that is at least this long.
MIN_COMPILED_IMAGES, MIN_COMPILED_SECONDS = 2_000_000, 15 * 60


@dataclass(frozen=True)
class TrainResult:
    """The path of a run's best model, and its validation scores. `epoch` 0 is the initial model."""

    best: Path
    epoch: int
    map50: float
    map: float


def train(
    data: StrPath | None = None,
    *,
    extra_data: StrPath | Sequence[StrPath] | None = None,
    model: StrPath | Model | None = None,
    arch: str | None = None,
    backbone: StrPath | None = None,
    out: StrPath | None = None,
    resume: bool = False,
    quiet: bool = False,
    epochs: int | None = None,
    hours: float | None = None,
    imgsz: ImageSize | None = None,
    slice: int | None = None,
    grey: bool | None = None,
    cm: float | None = None,
    dw: int | None = None,
    tile: int | None = None,
    stage5: bool | None = None,
    batch_norm: bool | None = None,
    activation: str | None = None,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    batch: int | None = None,
    lr: float | None = None,
    layer_decay: bool | None = None,
    loss: str | None = None,
    patience: int | None = None,
    flip: bool | None = None,
    mosaic: float | None = None,
    low_light: float | None = None,
    multi_scale: bool | None = None,
    freeze: int | None = None,
    keep_zeros: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    amp: bool | None = None,
    cache_gb: float | None = None,
) -> TrainResult | None:
    """Train or fine-tune a detector on the dataset `data`, and write the run to the directory `out`.

    Each keyword is the `fyolo train` option of the same name. None selects its default or, with `resume`, the value
    that the run started with. Under torchrun, every process but the first returns None.
    """
    extra_data = extra_data or None  # the CLI passes an empty list for a repeatable option that is absent
    arguments = locals()
    provided_options = {name: arguments[name] for name in Options.model_fields if arguments[name] is not None}
    provided_model = provided_options.pop("model") if isinstance(model, Model) else None
    run_directory = None if out is None else RunDirectory(Path(out))
    saved_state = _read_saved_state(run_directory, resume, has_data=data is not None)
    if saved_state:
        options = saved_state.options.merge_for_resume(provided_options)
    else:
        options = inherit_slice(parse_options(provided_options), provided_model)

    with open_window_store(options.slice) as add_windows:
        return _run_training(options, provided_model, saved_state, run_directory, add_windows, quiet)


def _run_training(
    options: Options,
    provided_model: Model | None,
    saved_state: State | None,
    run_directory: RunDirectory | None,
    add_windows: AddWindows,
    quiet: bool,
) -> TrainResult | None:
    with open_device_context(options.device, options.threads, options.amp) as context:
        reporter = ProgressReporter(quiet or not context.is_main_process)
        dataset = open_dataset(options.data)
        samples, validation = get_training_splits(dataset)
        val_samples = validation.samples
        if run_directory:
            dataset.check_output_directory(run_directory.path)
        used_splits = [name for name in dataset.split_names if name in ("train", validation.source_split)]
        _log_warnings(reporter, dataset, used_splits)
        samples = add_windows(samples)
        if saved_state and run_directory:
            state, initial = saved_state.model_copy(update={"options": options}), load_model(run_directory.last_path)
            if initial.names != dataset.names:
                raise DataError(f"{options.data}: its classes differ from those of the resumed run. Start a new run.")
        else:
            initial, fine_tuning, known = create_initial_model(options, provided_model, dataset.names, samples)
            if validation.is_holdout:
                initial = replace(initial, holdout=format_holdout_note(val_samples))
            state = State(options=options, fine_tuning=fine_tuning, known=known)
            if fine_tuning:
                scores = evaluate(load(initial), val_samples, initial.labels)
                state.start = context.broadcast_value(Epoch(epoch=0, map50=scores.map50, map=scores.map))

        dataloader = _create_dataloader(options, initial, samples, val_samples, add_windows, context, reporter)
        schedule = Schedule.from_state(state, initial, len(dataloader.image_indices), dataloader.steps_per_epoch)
        train_step = _create_train_step(options, initial, context, schedule, len(dataloader.image_indices))
        if run_directory is None:
            path = RunDirectory.create_numbered("train").path if context.is_main_process else Path()
            run_directory = RunDirectory(context.broadcast_value(path))
        loop = TrainingLoop(train_step, dataloader, val_samples, schedule, state, run_directory, context, reporter)
        if saved_state:
            restore_tensors(run_directory.checkpoint_path, train_step.state)
        elif context.is_main_process:
            loop.save_state()
        if state.fine_tuning and context.is_main_process and not state.steps:
            save_model(initial, run_directory.best_path)
        _log_summary(loop, validation.is_holdout)
        try:
            loop.run()
        except KeyboardInterrupt:
            reporter.log_message(f"Interrupted. To resume: fyolo train --resume --out {str(run_directory.path)!r}")
            raise
    return _finalize_run(loop, samples) if context.is_main_process else None


def _read_saved_state(run_directory: RunDirectory | None, resume: bool, has_data: bool) -> State | None:
    """Return the state to resume from, or None after checking that a new run can start in `run_directory`."""
    if run_directory is None:
        if resume:
            raise OptionError("--resume requires the run directory. Pass it as --out.")
        return None
    if resume and run_directory.checkpoint_path.exists():
        return read_state(run_directory.checkpoint_path)
    if resume and not has_data:
        raise OptionError(f"{run_directory.path} contains no run to resume. Check --out, or pass --data to start one.")
    run_directory.require_unused(resume)
    return None


def _create_dataloader(
    options: Options,
    model: Model,
    samples: list[Sample],
    val_samples: list[Sample],
    add_windows: AddWindows,
    context: DeviceContext,
    reporter: ProgressReporter,
) -> DataLoader:
    masks: list[NDArray[np.bool_]] = [np.ones((len(samples), model.class_count), bool)]
    for path in options.extra_data:
        dataset = open_dataset(path)
        extra = read_extra_samples(dataset, model.labels, val_samples)
        if not extra.is_labeled.all() and choose_loss(model, options.loss) is not task_aligned_loss:
            raise OptionError(
                f"--extra-data {path} labels only {extra.is_labeled.sum()} of the {model.class_count} classes, "
                "which only the loss 'aligned' supports. Train an m3 model, or label the other classes."
            )
        extra_samples = add_windows(extra.samples)
        samples = samples + extra_samples
        masks.append(np.tile(extra.is_labeled, (len(extra_samples), 1)))
        ignored = f" Ignored classes: {', '.join(extra.ignored_names)}." if extra.ignored_names else ""
        reporter.log_message(
            f"{path}: {len(extra.samples):,} images, labeled for {extra.is_labeled.sum()} of the classes.{ignored}"
        )
        _log_warnings(reporter, dataset, [extra.split_name])
    is_labeled = np.concatenate(masks)
    return DataLoader(
        model,
        samples,
        context,
        batch_size=options.batch or get_default_batch_size(len(samples)),
        flip=not has_sided_classes(model.labels) if options.flip is None else options.flip,
        cache_gb=options.cache_gb,
        dark_fraction=options.low_light,
        is_labeled=None if is_labeled.all() else is_labeled,
    )


def _create_train_step(
    options: Options, model: Model, context: DeviceContext, schedule: Schedule, images_per_epoch: int
) -> TrainStep:
    layer_decay = has_pretrained_backbone(model) if options.layer_decay is None else options.layer_decay
    train_step = TrainStep(model, context, options.loss, keep_zeros=options.keep_zeros, layerwise_lr_decay=layer_decay)
    is_long_run = schedule.epochs * images_per_epoch >= MIN_COMPILED_IMAGES and schedule.seconds >= MIN_COMPILED_SECONDS
    if is_long_run and train_step.can_compile:
        train_step.compile_forward()
    return train_step


def _log_warnings(reporter: ProgressReporter, dataset: Dataset, split_names: Sequence[str | None]) -> None:
    for line in dataset.list_warnings(*split_names):
        reporter.log_message(line)


def _log_summary(loop: TrainingLoop, is_holdout: bool) -> None:
    model, state, log = loop.train_step.model, loop.state, loop.reporter.log_message
    size = f"{model.imgsz[0]}x{model.imgsz[1]}, {model.parameter_count:,} parameters, {model.macs / 1e6:,.0f} MMAC"
    log(f"{'Fine-tuning' if state.fine_tuning else 'Training'} a model of {size}, on {loop.context}.")
    source = " held out as" if is_holdout else ""
    training_images = f"{len(loop.dataloader.labels):,} training images{' and windows' * bool(model.slice_size)}"
    log(f"{training_images}, and {len(loop.val_samples):,}{source} validation images.")
    log(f"Run directory: {str(loop.run_directory.path)!r}")
    if state.steps:
        log(f"Resuming at epoch {len(state.history) + 1}, step {state.partial_epoch.step_count + 1:,}.")
    elif state.start.map50 is not None:
        log(f"Initial mAP50 {state.start.map50:.3f}, peak learning rate {loop.schedule.peak_learning_rate:.2g}.")


def _finalize_run(loop: TrainingLoop, samples: list[Sample]) -> TrainResult:
    directory, history, best, log = loop.run_directory, loop.state.history, loop.state.best, loop.reporter.log_message
    if not best.epoch:
        log("No epoch improved on the initial model, so it remains the best.")
    elif history[-1].progress < 1 and history[-1] is not best:
        log(f"Stopped early: no improvement since epoch {best.epoch}. --patience 0 disables early stopping.")
    directory.write_results(history)
    save_curves(history, directory.curves_path)
    model = load_model(directory.best_path)
    model = calibrate_if_accurate(model, samples, loop.val_samples, model.labels)
    save_model(model, directory.best_path)
    log(f"INT8: {model.int8_report}.")
    save_predictions(load(model), loop.val_samples, directory.predictions_path)
    return TrainResult(directory.best_path, best.epoch, best.map50 or 0, best.map or 0)

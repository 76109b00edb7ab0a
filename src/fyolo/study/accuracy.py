"""Train a variant, and evaluate it on each runtime separately, because engines round differently in INT8."""

from typing import Any, get_args

import fyolo
from fyolo.errors import ModelError, OptionError
from fyolo.evaluation import bootstrap, evaluate
from fyolo.model.architectures.weight_init import is_trained
from fyolo.model.file import load_model, save_model
from fyolo.runtime.detector import Detector
from fyolo.study.measurement import format_failure, get_model_cost, try_calibrate
from fyolo.study.planner import Options, StudyDataset
from fyolo.study.schema import Failure, Metric, Plan, Score, TrainingResult
from fyolo.study.search_space import Variant
from fyolo.study.storage import StudyDirectory


def train_variant(
    variant: Variant, plan: Plan, dataset: StudyDataset, directory: StudyDirectory, options: Options
) -> TrainingResult | Failure:
    """Train `variant` or resume its training. Return an error specific to it as a `Failure`, and raise any other."""
    from fyolo.training.checkpoint import TrainingError

    try:
        initial_model = variant.load_model() if variant.digest else None
        model_options: dict[str, Any] = (
            {"model": initial_model} if initial_model else {"arch": variant.source, **variant.settings}
        )
        train_result = fyolo.train(
            dataset.data.path,
            out=directory.get_run_directory(variant),
            resume=True,
            imgsz=variant.imgsz,
            epochs=plan.epochs,
            hours=plan.hours,
            patience=0,  # no early stopping, so that every model has the same training budget
            seed=plan.seed,
            device=options.device,
            threads=options.train_threads,
            **model_options,
        )
    except (TrainingError, ModelError, MemoryError, RuntimeError) as error:  # torch's out of memory is a RuntimeError
        return format_failure(error)
    if train_result is None:
        raise OptionError("A study does not support distributed training. Run it without torchrun.")
    model = load_model(train_result.best)
    save_model(model, directory.get_model_path(variant))
    # Where training found INT8 inaccurate, the calibration goes into a copy, so that the model runs in fp32 by default.
    calibrated = try_calibrate(model, [sample.path for sample in dataset.train])
    if has_int8_copy := calibrated is not model:
        save_model(calibrated, directory.get_model_path(variant, is_int8_copy=True))
    return TrainingResult(
        cost=get_model_cost(model),
        best_epoch=train_result.epoch,
        fine_tuned=initial_model is not None and is_trained(initial_model),
        has_int8_copy=has_int8_copy,
    )


def score_detector(detector: Detector, dataset: StudyDataset) -> dict[Metric, Score]:
    scores = evaluate(detector, dataset.evaluation, dataset.names)
    resampled = bootstrap.score_resamples(scores.matches, bootstrap.draw_resamples(len(dataset.evaluation)))
    return {
        metric: Score(value=getattr(scores, metric), resampled=getattr(resampled, metric).round(5).tolist())
        for metric in get_args(Metric)
    }

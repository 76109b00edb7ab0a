"""`fyolo.val`: evaluate a model on a dataset split."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fyolo.data import Dataset, open_dataset
from fyolo.errors import DataError, ImageError, OptionError, require_extra
from fyolo.evaluation import Scores, ThresholdAnalysis, predict_samples
from fyolo.evaluation.class_mapping import ClassMapping, match_classes
from fyolo.evaluation.evaluator import EVALUATION_SETTINGS
from fyolo.evaluation.holdout import has_other_holdout, list_holdout_warnings, select_validation_set
from fyolo.files import StrPath
from fyolo.model.class_names import NamesSource
from fyolo.model.model import Model
from fyolo.model.opening import ImageSize
from fyolo.runtime.detector import DEFAULT_CONF, load


@dataclass(frozen=True, eq=False, repr=False)
class ValResult(Scores):
    """The `Scores` of a split (`map50`, `map`, `per_class`...), and what was excluded from them."""

    split: str
    class_mapping: ClassMapping
    left_out: list[str]  # an error message for each missing or unreadable image
    label_problems: list[str]  # a message for each problem in the labels of the other images
    category_ids: Sequence[int | str | None]  # the dataset's own id of each class
    thresholds: ThresholdAnalysis
    warnings: list[str]  # the lines that `fyolo val` prints about the dataset
    dataset: Dataset

    def __repr__(self) -> str:
        left_out = f", {len(self.left_out):,} left out" if self.left_out else ""
        images = f"{len(self.samples):,} images of {self.split}{left_out}"
        return f"<ValResult on {images}: map50={self.map50:.3f}, map={self.map:.3f}>"

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fyolo val --json` prints."""
        unmatched = {"model": self.class_mapping.model_only, "data": self.class_mapping.data_only}
        return {
            "split": self.split,
            **super().to_dict(),
            "unmatched": unmatched,
            "left_out": len(self.left_out),
            "thresholds": self.thresholds.to_dict(),
        }

    def save(self, out: StrPath) -> None:
        """Write the scores, COCO results and plots to the directory `out`."""
        from fyolo.evaluation.report import save_analysis, save_scores

        self.dataset.check_output_directory(Path(out))
        save_scores(self, self.category_ids, Path(out))
        save_analysis(self.thresholds, Path(out))


def val(
    model: StrPath | Model | None = None,
    data: StrPath | Dataset | None = None,
    split: str | None = None,
    *,
    out: StrPath | None = None,
    conf: float | None = None,
    iou: float | None = None,
    max_det: int | None = None,
    slice: int | None = None,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    imgsz: ImageSize | None = None,
    engine: str | None = None,
    precision: str | None = None,
    threads: int = 1,
    target: str | None = None,
    preprocess: str | None = None,
    progress: Callable[[Iterable[Any], int], Iterable[Any]] | None = None,
) -> ValResult:
    """Evaluate a model on labeled images, as `fyolo val` does. Requires the `eval` extra.

    Missing and unreadable images are skipped, and listed in the result's `left_out`.

    Args:
        model: As in `fyolo.load`, like `weights`, `names`, `imgsz`, `engine`, `precision`, `threads`, `target` and
            `preprocess`.
        data: A YOLO, Darknet, VOC, COCO, LabelMe or CVAT dataset: its directory, zip or main file.
            Required.
        split: Default: "val" or, without one, the images that `fyolo.train` holds out.
        out: A directory for the scores, COCO results and plots. Default: nothing is written.
        conf: The confidence threshold. Default: 0.25 for `thresholds`, and 0.005 for AP.
        iou: The IoU threshold of NMS. Default: 0.45.
        max_det: The maximum number of boxes per image. Default: 100, or more if an image has more objects.
        slice: The window side of sliced inference, as in a call of a `Detector`.
        progress: Wraps the iteration over the images, as `progress(items, total)`, to show a progress bar.
    """
    if data is None:
        raise OptionError("data is required: pass the directory or main file of a dataset.")
    if conf is not None and not 0 <= conf <= 1:
        raise OptionError(f"conf ({conf}) must be from 0 to 1.")
    with require_extra("eval"):  # fail before the first image, not after the last
        import faster_coco_eval  # noqa: F401

    dataset = data if isinstance(data, Dataset) else open_dataset(data)
    detector = load(model, weights, names, imgsz, engine, precision, threads, target, preprocess)
    validation = select_validation_set(dataset, split, detector.model.holdout)
    if has_other_holdout(validation, detector.model.holdout):
        raise DataError(
            f"{dataset.path}: the model was trained with other held-out images, so this dataset's holdout can contain "
            f"its training images. Add a val split, or pass --split {validation.source_split} to score every image."
        )
    samples, source = validation.samples, dataset.read_split(validation.source_split)
    if out is not None:
        dataset.check_output_directory(Path(out))
    class_mapping = match_classes(detector.names, dataset.names)
    # A holdout is selected from the readable images, so it lacks none.
    left_out = [problem.message for problem in source.problems if problem.loses_image and not validation.is_holdout]
    label_problems = [problem.message for problem in source.problems if not problem.loses_image]
    warnings = dataset.list_warnings(source.name) + list_holdout_warnings(validation, detector.model.holdout)

    # The search for the best thresholds needs the boxes below `conf` too.
    min_conf = None if conf is None else min(conf, EVALUATION_SETTINGS["conf"])
    settings = {"conf": min_conf, "iou": iou, "max_det": max_det, "slice": slice}
    overrides = {name: value for name, value in settings.items() if value is not None}
    outcomes = predict_samples(detector, samples, dataset.names, detector.workers, **overrides)
    scored, predictions = [], []
    for sample, outcome in zip(samples, progress(outcomes, len(samples)) if progress else outcomes, strict=True):
        if isinstance(outcome, ImageError):
            left_out.append(str(outcome))
        else:
            scored.append(sample)
            predictions.append(outcome)

    try:
        result = ValResult(
            scored,
            predictions if conf is None else [prediction.apply_threshold(float(conf)) for prediction in predictions],
            dataset.names,
            validation.name,
            class_mapping,
            left_out,
            label_problems,
            source.category_ids,
            ThresholdAnalysis(scored, predictions, dataset.names, DEFAULT_CONF if conf is None else float(conf)),
            warnings,
            dataset,
        )
    except DataError as error:
        for message in left_out:
            error.add_note(f"Left out: {message}")
        raise
    if out is not None:
        result.save(out)
    return result

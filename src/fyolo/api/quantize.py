"""`fyolo.quantize`: calibrate a model for INT8, and measure the accuracy drop."""

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from fyolo.api.output_path import require_model_path
from fyolo.errors import DataError, FyoloError, ImageError, OptionError
from fyolo.evaluation import Scores
from fyolo.evaluation.holdout import list_holdout_warnings, select_validation_set
from fyolo.files import StrPath
from fyolo.model.class_names import NamesSource
from fyolo.model.file import save_model
from fyolo.model.model import Model
from fyolo.model.opening import ImageSize, open_model
from fyolo.quantization.accuracy import AccuracyDrop
from fyolo.quantization.calibration import DEFAULT_IMAGE_COUNT, load_calibration_source
from fyolo.quantization.mixed_precision import calibrate_mixed_precision, list_float_convs


@dataclass(frozen=True)
class QuantizeResult:
    """A calibrated model's path and scores. `fp32` and `int8` are None if `unscored_reason` is set."""

    path: Path
    image_count: int  # of the images that it was calibrated on
    left_out: list[str]  # an error message for each unreadable calibration image
    split: str | None  # the split for scoring; None if the data has no labels
    fp32: Scores | None
    int8: Scores | None
    unscored_reason: str | None
    warnings: list[str]  # the lines that `fyolo quantize` prints about the dataset
    float_layers: list[int]  # the node indices of the convolutions that are too sensitive for INT8


def quantize(
    model: StrPath | Model,
    data: StrPath,
    out: StrPath,
    *,
    images: int | None = None,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    imgsz: ImageSize | None = None,
    preprocess: str | None = None,
) -> QuantizeResult:
    """Calibrate a model for INT8 and save it, as `fyolo quantize` does.

    Args:
        model: As in `fyolo.load`, like `weights`, `names`, `imgsz` and `preprocess`.
        data: A dataset, to calibrate on `train` and score as `fyolo.val` does; or a directory of images, to
            calibrate only.
        out: The new .safetensors file. An existing trained model is never overwritten.
        images: The maximum number of calibration images. Default: 256.
    """
    if images is not None and (not isinstance(images, Integral) or images < 1):
        raise OptionError(f"images must be an integer of at least 1, not {images!r}.")
    path, max_image_count = Path(out), images or DEFAULT_IMAGE_COUNT
    require_model_path(path, model)
    loaded_model = open_model(model, weights, names, imgsz, preprocess)
    source = load_calibration_source(Path(data))
    image_paths, validation, unscored_reason = source.image_paths, None, "The images have no labels."
    left_out: list[str] = []
    warnings: list[str] = []
    if source.dataset:
        try:
            validation = select_validation_set(source.dataset, None, loaded_model.holdout)
        except DataError as error:  # calibration does not use the labels, so it remains valid
            unscored_reason = str(error)
        else:
            used_splits = [name for name in source.dataset.split_names if name in ("train", validation.source_split)]
            warnings = source.dataset.list_warnings(*used_splits) + list_holdout_warnings(
                validation, loaded_model.holdout
            )
            scored_paths = {sample.path for sample in validation.samples}
            image_paths = [path for path in image_paths if path not in scored_paths] or image_paths
    try:
        calibrated = calibrate_mixed_precision(
            loaded_model, image_paths, max_image_count, lambda e: left_out.append(str(e))
        )
    except ImageError as error:
        for message in left_out:
            error.add_note(f"Left out: {message}")
        raise

    fp32 = int8 = None
    if source.dataset and validation:
        try:
            drop = AccuracyDrop.from_samples(calibrated, validation.samples, source.dataset.names)
            calibrated, fp32, int8 = drop.append_to_report(calibrated), drop.fp32, drop.int8
        except FyoloError as error:
            unscored_reason = str(error)
    save_model(calibrated, path)
    image_count = min(max_image_count, len(image_paths)) - len(left_out)
    split = validation.name if validation else source.scored_split
    reason, float_layers = None if int8 else unscored_reason, list_float_convs(calibrated)
    return QuantizeResult(path, image_count, left_out, split, fp32, int8, reason, warnings, float_layers)

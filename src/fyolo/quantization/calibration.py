"""INT8 calibration, and loading the images that it runs on.

The steps are channel equalization, range selection, weight rounding and bias correction.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fyolo.data import Dataset, open_dataset
from fyolo.errors import DataError, ImageError, NotADatasetError
from fyolo.imaging.discovery import find_images
from fyolo.model.channel_scales import apply_channel_scales, record_channel_scales, remove_calibration
from fyolo.model.model import Model, Pixels
from fyolo.parallel import ordered_map
from fyolo.quantization.bias_correction import apply_bias_correction, apply_weight_bias_correction
from fyolo.quantization.covariance import collect_covariances
from fyolo.quantization.equalization import compute_equalization
from fyolo.quantization.observer import Observer, apply_ranges
from fyolo.quantization.weight_rounding import apply_weight_rounding

DEFAULT_IMAGE_COUNT = 256
_COVARIANCE_IMAGE_COUNT = 32
# Means converge sooner than extremes, and bias correction runs in NumPy, with a layer's tensors for all its images.
_MEAN_PIXEL_COUNT = 16 * 320 * 320
_MIN_MEAN_IMAGE_COUNT = 8
_MAX_CORRECTION_VALUES = 1 << 26  # of the largest tensor, over all these images
DARK_GAIN = 1 / 16


def calibrate(
    model: Model,
    photos: Sequence[Path],
    count: int = DEFAULT_IMAGE_COUNT,
    unreadable: Callable[[ImageError], None] | None = None,
    half: bool = False,
) -> Model:
    """Return `model` calibrated for INT8 on at most `count` of `photos`. Its fp32 output does not change.

    An image that cannot be read is skipped, and its error is passed to `unreadable`. `half` rounds the filters to
    float16, for a model that `save_model` will store that way: the calibration must see the weights that are saved.
    """
    model = remove_calibration(model)
    observer = Observer(model)
    used_paths: list[Path] = []

    def try_preprocess(path: Path) -> Pixels | ImageError:
        try:
            return observer.read_image(path)
        except ImageError as error:
            return error

    def iter_range_images(paths: Sequence[Path]) -> Iterator[Pixels]:
        for path, result in zip(paths, ordered_map(try_preprocess, paths), strict=True):
            if isinstance(result, ImageError):
                if unreadable:
                    unreadable(result)
                continue
            used_paths.append(path)
            yield result
            if len(used_paths) % 16 == 0:
                yield from (_darken_image(result), _desaturate_image(result))
        if not used_paths:
            raise ImageError("There is no readable image to calibrate on. Pass images like those the model will see.")

    min_max = observer.collect_min_max(iter_range_images(sample_evenly(photos, count)))
    equalization = compute_equalization(model, min_max)
    equalized = apply_channel_scales(model, equalization.folded_scales)
    if half:
        weights = equalized.require_weights()
        filters = {name: w.astype(np.float16).astype(np.float32) for name, w in weights.items() if w.ndim == 4}
        equalized = equalized.with_weights({**weights, **filters})

    images = list(ordered_map(observer.read_image, sample_evenly(used_paths, _COVARIANCE_IMAGE_COUNT)))
    mean_images = sample_evenly(images, _get_mean_image_count(model))
    means, dark_means = observer.collect_means(mean_images), observer.collect_means(map(_darken_image, mean_images))
    scales = equalization.total_scales
    scaled_min_max, scaled_means = ({i: x * scales[i] for i, x in each.items()} for each in (min_max, means))
    calibrated = apply_ranges(equalized, scaled_min_max, equalization.int8_scales)
    calibrated = apply_weight_rounding(calibrated, collect_covariances(observer, images, means, dark_means, scales))
    if model.preprocessing.resize == "stretch":
        calibrated = apply_bias_correction(calibrated, mean_images, scaled_means)
    else:
        calibrated = apply_weight_bias_correction(calibrated, scaled_means)
    calibrated = record_channel_scales(calibrated, equalization.folded_scales)
    return replace(calibrated, int8_report=f"calibrated on {len(used_paths):,} image{'s' * (len(used_paths) > 1)}")


def _get_mean_image_count(model: Model) -> int:
    count = max(_MIN_MEAN_IMAGE_COUNT, _MEAN_PIXEL_COUNT // math.prod(model.imgsz))
    return min(count, max(1, _MAX_CORRECTION_VALUES // max(map(math.prod, model.shapes))))


def _darken_image(pixels: Pixels) -> Pixels:
    return np.rint(pixels * DARK_GAIN).astype(np.uint8)


def _desaturate_image(pixels: Pixels) -> Pixels:
    return np.asarray(pixels.mean(2, keepdims=True).round().astype(np.uint8).repeat(pixels.shape[2], 2))


def sample_evenly[Image](images: Sequence[Image], max_count: int) -> list[Image]:
    """Return at most `max_count` evenly spaced items of `images`. Adjacent images are often correlated."""
    indices = np.linspace(0, len(images) - 1, min(max_count, len(images))).round().astype(int)
    return [images[index] for index in indices]


@dataclass(frozen=True)
class CalibrationSource:
    image_paths: list[Path]
    dataset: Dataset | None = None
    scored_split: str | None = None


def load_calibration_source(path: Path) -> CalibrationSource:
    """Open a dataset's `train` and `val` splits, either of which can replace the other, or a directory of images."""
    try:
        dataset = open_dataset(path)
    except NotADatasetError:
        if not path.expanduser().is_dir():
            raise
        if image_paths := find_images(path.expanduser()):
            return CalibrationSource(image_paths)
        raise DataError(f"{path}: holds no images. Pass a dataset, or a directory of images.") from None
    usable = [name for name in ("train", "val") if name in dataset.split_names]
    if not usable:
        raise DataError(
            f"{path}: has no train or val split, only {', '.join(dataset.split_names)}. "
            "Pass a dataset that has one, or a directory of other images."
        )
    return CalibrationSource([sample.path for sample in dataset.read_split(usable[0]).samples], dataset, usable[-1])

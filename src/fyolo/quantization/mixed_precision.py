"""Calibration that keeps a model's most sensitive tensors in float32, if INT8 would change its detections too much."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fyolo.errors import ImageError
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.model import Model, Pixels
from fyolo.parallel import ordered_map
from fyolo.quantization.calibration import calibrate, sample_evenly
from fyolo.quantization.chain_selection import list_chain_options
from fyolo.quantization.detection_error import measure_error_variance
from fyolo.quantization.requantization import insert_requantization
from fyolo.quantization.sensitivity import find_sensitive_tensors
from fyolo.runtime.detector import load

MAX_ERROR_VARIANCE = 0.6  # of `measure_error_variance`
MAX_TIME_INCREASE = 0.15  # the estimated fraction that float32 layers may add
_MIN_ERROR_REDUCTION = 0.2  # the measured fraction without which the float32 layers are discarded
_FLOAT_MAC_TIME = 2.5  # relative to `ChainOption.time`
_IMAGE_COUNT = 48
_SENSITIVITY_IMAGE_COUNT = 4  # each runs about 20 times in NumPy


def calibrate_mixed_precision(
    model: Model, image_paths: Sequence[Path], max_image_count: int, on_unreadable: Callable[[ImageError], None]
) -> Model:
    """Like `calibrate`, but the result's graph may have `Requantize` nodes around some float32 layers."""
    model = insert_requantization(remove_calibration(model))
    calibrated = calibrate(model, image_paths, max_image_count, on_unreadable)
    if model.decoder is None:
        return calibrated
    fp32 = load(model, precision="fp32")
    images: list[Pixels] = []
    for path in sample_evenly(sample_evenly(image_paths, max_image_count), _IMAGE_COUNT):
        with suppress(ImageError):  # `calibrate` reported it
            images.append(fp32.preprocess_image(path))
    fp32_outputs = list(ordered_map(fp32.forward, images))

    def measure_variance(candidate: Model) -> float:
        return measure_error_variance(model, fp32_outputs, ordered_map(load(candidate).forward, images))

    if (variance := measure_variance(calibrated)) <= MAX_ERROR_VARIANCE:
        return calibrated
    fractions = find_sensitive_tensors(calibrated, sample_evenly(images, _SENSITIVITY_IMAGE_COUNT))
    # The fractions are estimates, so the target is lower than the limit.
    float_indices = select_float_tensors(model, fractions, 1 - MAX_ERROR_VARIANCE / 2 / variance)
    if not float_indices:
        return calibrated
    mixed = calibrate(insert_requantization(model, float_indices), image_paths, max_image_count)
    if measure_variance(mixed) > (1 - _MIN_ERROR_REDUCTION) * variance:
        return calibrated
    count = len(list_float_convs(mixed))
    return replace(mixed, int8_report=f"{mixed.int8_report}, with {count} convolution{'s' * (count != 1)} in fp32")


def select_float_tensors(model: Model, fractions: Mapping[int, float], target_fraction: float) -> set[int]:
    """Return the tensors that remove `target_fraction` of the error in the least time, within `MAX_TIME_INCREASE`.

    `fractions` has the fraction of the error that each candidate tensor causes.
    """
    base_time = _estimate_time(model, set())
    selected: set[int] = set()
    while sum(fractions[index] for index in selected) < target_fraction:
        time = _estimate_time(model, selected)
        times = {index: _estimate_time(model, selected | {index}) for index in fractions.keys() - selected}
        affordable = [index for index in sorted(times) if times[index] <= (1 + MAX_TIME_INCREASE) * base_time]
        if not affordable:
            break
        selected.add(min(affordable, key=lambda index: (times[index] - time) / fractions[index]))
    return selected


def list_float_convs(model: Model) -> list[int]:
    """Return the convolutions that run in float32 in INT8 precision."""
    return [index for index, _ in model.iter_convs() if model.graph.dtypes[index] == "float32"]


def _estimate_time(model: Model, float_indices: Set[int]) -> float:
    mixed = insert_requantization(model, float_indices)
    times = {index: list_chain_options(mixed, index)[0].time for index, _ in mixed.iter_convs()}
    for index in list_float_convs(mixed):
        # A depthwise layer is not limited by its multiplies, and gains less from INT8.
        times[index] = max(times[index], _FLOAT_MAC_TIME * mixed.count_node_macs(index))
    return sum(times.values())

"""Activation statistics, and the quantization ranges derived from them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from fyolo.compiler.targets import get_host_target
from fyolo.model.activations import ACTIVATIONS
from fyolo.model.int8 import LEVELS
from fyolo.model.model import Floats, Model, Pixels
from fyolo.parallel import get_core_count, ordered_map
from fyolo.runtime.frames import to_frame
from fyolo.runtime.native import NativeEngine
from fyolo.runtime.preprocess import Preprocessor

#: For each tensor, the minimum and the maximum of each channel in each image: (2, images, channels).
MinMax = dict[int, Floats]

# A clipped extreme counts as this many values: its neighbors are clipped too, and extremes occur at the objects.
CLIPPING_WEIGHT = 100
_MAX_WORKERS = 4  # each stores every tensor of one image
_MARGIN = 1.5  # divided by the square root of the image count, since new images exceed the extremes of a few
_LIMIT_FRACTIONS = np.geomspace(1, 1 / 16, 64, dtype=np.float32)  # of the extreme value: the candidate limits


class Observer:
    """Runs the native engine with every tensor as an output, which is several times faster than the NumPy reference."""

    def __init__(self, model: Model) -> None:
        self.model, self._indices = model, model.graph.live_indices
        graph = replace(model.graph, outputs={str(index): index for index in self._indices})
        observed = Model(graph, model.imgsz, preprocessing=model.preprocessing, weights=model.require_weights())
        target = get_host_target(None)
        self._engine = NativeEngine(observed, target, "fp32")
        self._preprocessor = Preprocessor(model.shapes[0], model.preprocessing, target)

    def read_image(self, path: Path) -> Pixels:
        """Return the network's input for the image file `path`."""
        self._preprocessor(to_frame(path, "rgb"))
        return self._preprocessor.buffers.pixels.copy()

    def trace_tensors(self, pixels: Pixels) -> dict[int, Floats]:
        return dict(zip(self._indices, self._engine.forward(pixels), strict=True))

    def collect_min_max(self, images: Iterable[Pixels]) -> MinMax:
        def measure_image(pixels: Pixels) -> list[Floats]:
            # One axis at a time: NumPy reduces short rows slowly.
            return [np.array([x.min(0).min(0), x.max(0).max(0)]) for x in self._engine.forward(pixels)]

        by_tensor = zip(*ordered_map(measure_image, images, min(_MAX_WORKERS, get_core_count())), strict=True)
        return {index: np.stack(min_max, 1) for index, min_max in zip(self._indices, by_tensor, strict=True)}

    def collect_means(self, images: Iterable[Pixels]) -> dict[int, Floats]:
        """Return each tensor, averaged over `images`."""
        means: dict[int, Floats] = {}
        for count, pixels in enumerate(images, 1):
            for index, tensor in self.trace_tensors(pixels).items():
                mean = means.setdefault(index, np.zeros_like(tensor))
                mean += (tensor - mean) / count
        return means


def apply_ranges(
    model: Model,
    min_max: MinMax,
    channel_scales: Mapping[int, Floats] = MappingProxyType({}),
    use_full_range: bool = False,
) -> Model:
    """Return `model` with each tensor's best range (its full range if `use_full_range`), and no bias corrections.

    `channel_scales` has the INT8 channel scales of some tensors, which `min_max` must already include.
    """
    calibration = {f"{index}.correction": np.zeros(conv.channels, np.float32) for index, conv in model.iter_convs()}
    calibration |= {f"{index}.channel_scale": scales for index, scales in channel_scales.items()}
    for index, (node, (height, width, _)) in enumerate(zip(model.graph, model.shapes, strict=True)):
        observed = min_max.get(index, np.zeros((2, 1, 1), np.float32))  # a dead node is not observed
        limits = np.array(
            (observed.min(), observed.max()) if use_full_range else find_best_range(observed, height * width)
        )
        if index > 0 and node.quantization == "own" and not use_full_range:
            margin = 1 + _MARGIN / observed.shape[1] ** 0.5
            output_range = np.multiply(ACTIVATIONS[node.activation].output_range, np.max(channel_scales.get(index, 1)))
            limits = np.clip(limits * margin, *output_range)
        calibration[f"{index}.range"] = limits.astype(np.float32)
    return replace(model, calibration=calibration)


def find_best_range(min_max: Floats, pixel_count: int) -> tuple[float, float]:
    """Return the range that minimizes the squared error of rounding every value plus that of clipping the extremes."""
    low_limits, low_errors = _compute_clipping_errors(-min_max[0])
    high_limits, high_errors = _compute_clipping_errors(min_max[1])
    rounding_errors = (np.add.outer(low_limits, high_limits) / LEVELS) ** 2 / 12
    errors = rounding_errors + np.add.outer(low_errors, high_errors) * CLIPPING_WEIGHT / pixel_count
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(low_limits[low]), float(high_limits[high])


def _compute_clipping_errors(maxima: Floats) -> tuple[Floats, Floats]:
    """Return candidate limits, and the mean squared error of clipping `maxima` to each."""
    limits = maxima.max(initial=0) * _LIMIT_FRACTIONS
    return limits, np.array([np.square(maxima[maxima > limit] - limit).sum() / maxima.size for limit in limits])

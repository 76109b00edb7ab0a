"""A variant is one single-threaded configuration of a baseline runtime."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.model.model import Floats, Pixels


@dataclass(frozen=True, eq=False)
class Runner:
    pixels: Pixels  # to be filled by the caller; where the runtime takes bytes, its own input buffer
    forward: Callable[[], list[Floats]]  # from `pixels` to (h, w, c) heads, which the next call may overwrite
    run_network: Callable[[], object]  # the network alone, on the last input, with nothing converted or copied


@dataclass(frozen=True, eq=False)
class Variant:
    baseline: str
    precision: str
    settings: str
    runner: Runner

    @property
    def label(self) -> str:
        return f"{self.baseline} {self.precision}"

    def __str__(self) -> str:
        return f"{self.label} ({self.settings})"


Runners = Iterator[tuple[str, Runner]]  # (description of the settings, runner)


def make_onnx_runner(image: NDArray[Any], heads: list[Floats], run_network: Callable[[], object]) -> Runner:
    """Wrap the buffers of either ONNX layout: NHWC in [0, 255], or NCHW in [0, 1]."""
    is_planar = image.shape[1] == 3
    image_hwc = image[0].transpose(1, 2, 0) if is_planar else image[0]
    pixels = image_hwc if image.dtype == np.uint8 else np.zeros(image_hwc.shape, np.uint8)
    views = [head[0].transpose(1, 2, 0) if is_planar else head[0] for head in heads]

    def forward() -> list[Floats]:
        if is_planar:
            np.multiply(pixels.transpose(2, 0, 1), np.float32(1 / 255), out=image[0])
        elif pixels is not image_hwc:
            np.copyto(image_hwc, pixels)
        run_network()
        return views

    return Runner(pixels, forward, run_network)

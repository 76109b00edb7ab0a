"""Decoded training images, cached on the training device within a memory limit."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fyolo.imaging.image_io import read_image
from fyolo.model.graph import Size
from fyolo.model.model import Pixels
from fyolo.model.preprocessing import Preprocessing, compute_placement
from fyolo.training.device import DeviceContext

# Augmentation samples the nearest pixel. From a larger copy, that is as sharp as a detector's resize.
OVERSAMPLING = 1.5


class ImageCache:
    """Returns each image as a canvas: RGB of one size, plus a last row and column of `fill` for the outside."""

    def __init__(
        self, paths: Sequence[Path], imgsz: Size, preprocessing: Preprocessing, context: DeviceContext, max_bytes: float
    ) -> None:
        self.paths, self.preprocessing, self.context = paths, preprocessing, context
        first_indices: dict[Path, int] = {}  # a dataset may list an image several times, to weight it
        self._keys = np.array([first_indices.setdefault(path, index) for index, path in enumerate(paths)])
        self.size_hw = round(imgsz[0] * OVERSAMPLING), round(imgsz[1] * OVERSAMPLING)
        # Each epoch reads every image, so eviction would not raise the hit rate.
        self.capacity = int(max_bytes // ((self.size_hw[0] + 1) * (self.size_hw[1] + 1) * 3))
        self.canvases: dict[int, Tensor] = {}

    def iter_batches(self, image_indices: NDArray[np.int64]) -> Iterator[Tensor]:
        """Yield the stacked canvases of each row of `image_indices`, while the next row is decoded."""
        batches = self._keys[image_indices]
        with ThreadPoolExecutor() as executor:

            def prefetch_rows(rows: NDArray[np.int64]) -> dict[int, Future[Pixels]]:
                missing = (key for key in set(rows.ravel().tolist()) if key not in self.canvases)
                return {key: executor.submit(self._decode_canvas, key) for key in missing}

            pending = prefetch_rows(batches[:1])
            for next_step, keys in enumerate(batches, 1):
                decoded = {key: self.context.to_device(future.result()) for key, future in pending.items()}
                self.canvases.update(list(decoded.items())[: self.capacity - len(self.canvases)])
                pending = prefetch_rows(batches[next_step : next_step + 1])
                yield torch.stack([decoded[key] if key in decoded else self.canvases[key] for key in keys.tolist()])

    def _decode_canvas(self, index: int) -> Pixels:
        rgb = read_image(self.paths[index])
        placement = compute_placement((rgb.shape[0], rgb.shape[1]), self.size_hw, self.preprocessing.resize)
        canvas = Image.new("RGB", (self.size_hw[1] + 1, self.size_hw[0] + 1), (self.preprocessing.fill,) * 3)
        size = placement.width, placement.height
        resized = Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
        canvas.paste(resized, (placement.left, placement.top))
        return np.array(canvas)

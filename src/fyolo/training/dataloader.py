"""Sampling and batching. A batch depends only on the seed, epoch and step, so a run resumes exactly at any step."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.data import Sample
from fyolo.model.graph import Size
from fyolo.model.model import Floats, Model
from fyolo.model.preprocessing import Resize, compute_placement
from fyolo.training.augment import Augmenter, ImageLabels
from fyolo.training.batch import Batch
from fyolo.training.device import DeviceContext
from fyolo.training.image_cache import ImageCache

SIZE_STEP = 32  # the coarsest stride, so that every feature pyramid fits
# Repeat factor sampling (Gupta et al., 2019): images of a class that is rarer than this are sampled more often.
RARE_CLASS_FREQUENCY = 0.03
MAX_REPEATS = 3


class Geometry(NamedTuple):
    """The augmentation settings that change during a run."""

    mosaic_fraction: float = 0
    scale_range: tuple[float, float] = (1, 1)  # of the input size


def get_targets(sample: Sample, imgsz: Size, resize: Resize) -> Floats:
    """Return a row for each training target of `sample`: xyxy as fractions of the input, and the class id."""
    placement = compute_placement(sample.size_hw, imgsz, resize)
    height, width = sample.size_hw
    scale, offset = (placement.width / width, placement.height / height), (placement.left, placement.top)
    corners = (sample.xyxy.reshape(-1, 2, 2) * scale + offset) / imgsz[::-1]
    rows = np.column_stack([corners.reshape(-1, 4), sample.class_id])
    return rows[~(sample.crowd | sample.difficult)].astype(np.float32)


def count_repeats(labels: Sequence[ImageLabels]) -> NDArray[np.int64]:
    """Return how often each image occurs in an epoch, which depends on its rarest class."""
    class_ids = [np.unique(each.boxes[:, 4]).astype(np.int64) for each in labels]
    frequencies = np.bincount(np.concatenate(class_ids)) / len(labels)
    rarest = np.array([frequencies[ids].min(initial=1) for ids in class_ids])
    return np.asarray(np.sqrt(RARE_CLASS_FREQUENCY / rarest).round().clip(1, MAX_REPEATS), np.int64)


class DataLoader:
    def __init__(
        self,
        model: Model,
        samples: Sequence[Sample],
        context: DeviceContext,
        *,
        batch_size: int,
        flip: bool,
        cache_gb: float | None,
        dark_fraction: float = 0,
        is_labeled: NDArray[np.bool_] | None = None,
    ) -> None:
        """`batch_size` is the total of all processes. `is_labeled` is (samples, classes), or None if all are true."""
        self.context, self.imgsz = context, model.imgsz
        self.labels = [
            ImageLabels(
                get_targets(sample, model.imgsz, model.preprocessing.resize),
                None if is_labeled is None else is_labeled[i],
            )
            for i, sample in enumerate(samples)
        ]
        max_bytes = context.get_default_cache_bytes() if cache_gb is None else cache_gb * 1e9
        self.cache = ImageCache(
            [sample.path for sample in samples], model.imgsz, model.preprocessing, context, max_bytes
        )
        self.augmenter = Augmenter(context, model.shapes[0].channels, flip, dark_fraction)
        self.image_indices = np.arange(len(samples)).repeat(count_repeats(self.labels))
        # Batch norm needs two images in each process.
        self.local_batch_size = max(2, math.ceil(min(batch_size, len(samples)) / context.world_size))
        self.steps_per_epoch = math.ceil(len(self.image_indices) / (self.local_batch_size * context.world_size))

    def iter_epoch(
        self, seed: int, epoch: int, get_geometry: Callable[[], Geometry] = Geometry, first_step: int = 0
    ) -> Iterator[Batch]:
        """Yield the batches of `epoch` from `first_step` on. `get_geometry` is called before each."""
        order = np.random.default_rng([seed, epoch]).permutation(self.image_indices)
        # The last batch is filled from the first, so that every step has one shape.
        shape = self.steps_per_epoch, self.context.world_size, self.local_batch_size
        batches = np.resize(order, shape)[first_step:, self.context.rank]
        stacks = self.cache.iter_batches(np.hstack([batches, batches[:, :1]]))
        for step, (indices, canvases) in enumerate(zip(batches, stacks, strict=True), first_step):
            mosaic_fraction, scale_range = get_geometry()
            size_hw = self.imgsz
            if scale_range != (1, 1):  # equal in all processes
                size_hw = self._scale_imgsz(np.random.default_rng([seed, epoch, 1 + step]).uniform(*scale_range))
            rng = np.random.default_rng([seed, epoch, 1 + step, 1 + self.context.rank])
            yield self.augmenter(canvases, [self.labels[index] for index in indices], size_hw, mosaic_fraction, rng)

    def _scale_imgsz(self, scale: float) -> Size:
        height, width = (max(1, round(side * scale / SIZE_STEP)) * SIZE_STEP for side in self.imgsz)
        return height, width

"""The training samples of `--slice`: each image, and the windows that sliced inference divides it into.

Windows are written to a temporary directory, so that an image is decoded once and not once for each of its windows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fyolo.data import Sample
from fyolo.errors import OutputError
from fyolo.imaging.image_io import encode_image, read_image
from fyolo.parallel import ordered_map
from fyolo.runtime.slicing import list_windows
from fyolo.training.augment import MIN_VISIBLE_FRACTION
from fyolo.training.splits import select_boxes

AddWindows = Callable[[Sequence[Sample]], list[Sample]]

WINDOWS_PER_EMPTY_WINDOW = 4  # an image contributes one window without objects, and one more for this many with objects


@contextmanager
def open_window_store(slice_size: int | None) -> Iterator[AddWindows]:
    """Yield a function that returns its samples and their windows, whose files exist until the block ends."""
    if not slice_size:
        yield list
        return
    with TemporaryDirectory(prefix="fyolo-windows-") as root:

        def add_windows(samples: Sequence[Sample]) -> list[Sample]:
            directory = Path(mkdtemp(dir=root))
            windows = ordered_map(lambda item: _write_windows(*item, slice_size, directory), enumerate(samples))
            return [*samples, *chain.from_iterable(windows)]

        yield add_windows


def _write_windows(sample_index: int, sample: Sample, slice_size: int, directory: Path) -> list[Sample]:
    if not len(windows := list_windows(sample.size_hw, slice_size)):
        return []
    crops = [_crop_sample(sample, box, directory / f"{sample_index}-{index}.jpg") for index, box in enumerate(windows)]
    is_selected = np.array([len(crop.xyxy) > 0 for crop in crops])
    empty_indices = np.random.default_rng(sample_index).permutation(np.flatnonzero(~is_selected))
    is_selected[empty_indices[: 1 + is_selected.sum() // WINDOWS_PER_EMPTY_WINDOW]] = True
    rgb, selected = read_image(sample.path), np.flatnonzero(is_selected)
    for index in selected:
        (left, top, right, bottom), path = windows[index], crops[index].path
        try:
            path.write_bytes(encode_image(Image.fromarray(rgb[top:bottom, left:right]), path))
        except OSError as error:
            raise OutputError(f"{path}: cannot be written ({error.strerror}). Set TMPDIR to a larger disk.") from error
    return [crops[index] for index in selected]


def _crop_sample(sample: Sample, window: NDArray[np.int64], path: Path) -> Sample:
    """Return the labels of `window`, without the boxes that are less than `MIN_VISIBLE_FRACTION` inside it."""
    width, height = (window[2:] - window[:2]).tolist()
    xyxy = (sample.xyxy - np.tile(window[:2], 2)).clip(0, [width, height, width, height])
    visible_fraction = (xyxy[:, 2:] - xyxy[:, :2]).prod(1) / (sample.xyxy[:, 2:] - sample.xyxy[:, :2]).prod(1)
    cropped = replace(sample, path=path, size_hw=(height, width), xyxy=xyxy, area=sample.area * visible_fraction)
    return select_boxes(cropped, visible_fraction >= MIN_VISIBLE_FRACTION)

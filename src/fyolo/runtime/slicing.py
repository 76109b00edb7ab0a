"""Sliced inference: detect in overlapping windows and in the whole frame, and merge the boxes."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.kernels.resize import PIXEL_FORMATS, Samples
from fyolo.errors import OptionError
from fyolo.model.graph import Size
from fyolo.runtime.frames import Frame, PlanarFrame
from fyolo.runtime.pipeline import Boxes, Settings
from fyolo.runtime.window_merging import merge_windows

MIN_SLICE = 32
MAX_WINDOWS = 10_000
MAX_BOXES_PER_WINDOW = 2_000  # merging compares all pairs of boxes in adjacent windows
MIN_OVERLAP = 0.15  # fraction of a window's side
_ALIGNMENT = 4  # pixels: a window starts on a chroma sample in every pixel format

# A window's chroma rows do not follow its luma rows, so NV12 is read as three planes, of which the last two are equal.
_NV12_PLANES = PIXEL_FORMATS["nv12"]._replace(
    samples=(Samples(0, 1, (0,)), Samples(1, 2, (0,), 2, 2), Samples(2, 2, (1,), 2, 2))
)


def validate_slice(slice_size: object) -> int:
    if not isinstance(slice_size, int | np.integer) or not (slice_size == 0 or slice_size >= MIN_SLICE):
        raise OptionError(
            f"slice is {slice_size!r}. Expected a window side of at least {MIN_SLICE} pixels, or 0 for no slicing."
        )
    return int(slice_size)


def list_windows(size_hw: Size, slice_size: int | None) -> NDArray[np.int64]:
    """Return the xyxy of evenly spaced windows that cover an image of `size_hw`, or none if it needs no slicing."""
    if not slice_size or max(size_hw) <= slice_size:
        return np.zeros((0, 4), np.int64)
    tops, lefts = (_list_window_offsets(side, slice_size) for side in size_hw)
    if len(tops) * len(lefts) > MAX_WINDOWS:
        raise OptionError(
            f"slice={slice_size} divides a {size_hw[1]}x{size_hw[0]} image into {len(tops) * len(lefts):,} windows; "
            f"the limit is {MAX_WINDOWS:,}. Use a larger slice."
        )
    top_left = np.array([(left, top) for top, left in product(tops, lefts)])
    return np.hstack([top_left, np.minimum(top_left + slice_size, size_hw[::-1])])


def detect_sliced(
    detect: Callable[[Frame | PlanarFrame, Settings], Boxes],
    frame: Frame | PlanarFrame,
    settings: Settings,
    slice_size: int,
    workers: int,
) -> Boxes:
    windows = list_windows((frame.height, frame.width), slice_size)
    if not len(windows):
        return detect(frame, settings)
    window_settings = settings._replace(max_det=min(settings.max_det, MAX_BOXES_PER_WINDOW))

    def detect_window(window: list[int] | None) -> Boxes:
        return detect(frame if window is None else crop_frame(frame, *window), window_settings)

    map_windows = _get_executor(workers, os.getpid()).map if workers > 1 else map
    boxes = list(map_windows(detect_window, [None, *windows.tolist()]))
    return merge_windows(np.vstack([[0, 0, frame.width, frame.height], windows]), boxes, settings)


def crop_frame(frame: Frame | PlanarFrame, left: int, top: int, right: int, bottom: int) -> Frame | PlanarFrame:
    """Return a view of a window of `frame`, for the compiled resize only. `left` and `top` are on a chroma sample."""
    height, width = bottom - top, right - left
    if isinstance(frame, Frame):
        rows = frame.array.reshape(len(frame.array), -1, copy=False)
        if frame.format != "nv12":
            pixel_bytes = PIXEL_FORMATS[frame.format].samples[0].step
            return Frame(rows[top:bottom, left * pixel_bytes : right * pixel_bytes], frame.format, height, width)
        chroma = rows[frame.height :]
        frame = PlanarFrame((rows, chroma, chroma), _NV12_PLANES, frame.height, frame.width, frame.to_rgb)
    planes = [
        plane[top // samples.subsampling_y :, left // samples.subsampling_x * samples.step :]
        for plane, samples in zip(frame.planes, frame.format.samples, strict=True)
    ]
    return frame._replace(planes=planes, height=height, width=width)


def _list_window_offsets(image_side: int, slice_size: int) -> list[int]:
    if (last_offset := image_side - slice_size) <= 0:
        return [0]
    step_count = math.ceil(last_offset / (slice_size * (1 - MIN_OVERLAP)))
    return [math.ceil(last_offset * step / step_count / _ALIGNMENT) * _ALIGNMENT for step in range(step_count + 1)]


@cache
def _get_executor(workers: int, process_id: int) -> ThreadPoolExecutor:
    """The threads persist, because each has its own buffers. A forked process inherits none, hence `process_id`."""
    return ThreadPoolExecutor(workers, "fyolo-slice")

import multiprocessing
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

import fyolo
from fyolo.compiler.kernels.resize import PIXEL_FORMATS, PixelFormat, Samples, Yuv
from fyolo.compiler.targets import get_host_target
from fyolo.errors import OptionError
from fyolo.model.graph import Shape
from fyolo.model.heads import box_iou
from fyolo.model.preprocessing import Preprocessing
from fyolo.runtime.frames import PlanarFrame, to_frame
from fyolo.runtime.pipeline import Pipeline, Settings
from fyolo.runtime.preprocess import Preprocessor
from fyolo.runtime.slicing import MIN_OVERLAP, crop_frame, list_windows
from fyolo.runtime.window_merging import merge_windows
from tests.runtime.test_detector import load_detector, make_image

SETTINGS = Settings(0.25, 0.45, 300, None)


def merge_perfect_detections(objects, size_hw, slice_size, sees_whole_image):
    """Merge the visible part of each of `objects`, as every window would detect it."""
    windows = np.vstack([[0, 0, *size_hw[::-1]], list_windows(size_hw, slice_size)])
    rng, boxes = np.random.default_rng(0), []
    for index, window in enumerate(windows):
        xyxy = (np.clip(objects, window[[0, 1, 0, 1]], window[[2, 3, 2, 3]]) - window[[0, 1, 0, 1]]).astype(np.float32)
        xyxy = xyxy[(xyxy[:, 2:] > xyxy[:, :2]).all(1) & (index > 0 or sees_whole_image)]
        boxes.append((xyxy, rng.uniform(0.3, 1, len(xyxy)).astype(np.float32), np.zeros(len(xyxy), np.int64)))
    return merge_windows(windows, boxes, SETTINGS)[0]


@given(st.integers(1, 3000), st.integers(700, 3000), st.integers(64, 699))
def test_windows_cover_the_image_and_overlap(height, width, slice_size):
    windows = list_windows((height, width), slice_size)
    for axis, side in enumerate((width, height)):
        starts, ends = np.unique(windows[:, [axis, axis + 2]], axis=0).T
        assert starts[0] == 0 and ends[-1] == side and (ends - starts <= slice_size).all()
        assert (ends[:-1] - starts[1:] >= MIN_OVERLAP * slice_size - 4).all()


@given(st.integers(0, 900), st.integers(0, 700), st.integers(10, 900), st.integers(10, 700), st.booleans())
def test_an_object_across_any_seams_gives_one_whole_box(left, top, width, height, sees_whole_image):
    box = np.array([[left, top, min(left + width, 1000), min(top + height, 800)]])
    np.testing.assert_allclose(merge_perfect_detections(box, (800, 1000), 256, sees_whole_image), box, atol=3)


def test_a_small_object_in_front_of_a_large_one_is_kept():
    objects = np.array([[100, 100, 400, 400], [215, 215, 240, 240]])
    assert sorted(merge_perfect_detections(objects, (500, 500), 300, True).tolist()) == objects.tolist()


def test_slicing_finds_small_objects_once_each():
    detector, image = fyolo.load(), np.full((1440, 1920, 3), 128, np.uint8)
    cat = skimage.data.chelsea()[::3, ::3]
    corners = np.array([[40, 60], [520, 400], [940, 900], [1700, 1300]])
    for left, top in corners:
        image[top : top + cat.shape[0], left : left + cat.shape[1]] = cat
    assert not detector(image, classes="cat", pixel_format="rgb")
    detections = detector(image, classes="cat", pixel_format="rgb", slice=320)
    overlaps = box_iou(detections.xyxy, np.hstack([corners, corners + cat.shape[1::-1]]))
    assert sorted(overlaps.argmax(1)) == [0, 1, 2, 3] and overlaps.max(1).min() > 0.5


@pytest.mark.parametrize("pixel_format", [*PIXEL_FORMATS, "planar"])
def test_a_window_is_resized_like_the_same_region_of_the_whole_frame(pixel_format):
    rng, (height, width) = np.random.default_rng(0), (48, 64)
    if pixel_format == "planar":
        planes = [rng.integers(0, 256, (height // step, width // step), np.uint8) for step in (1, 2, 2)]
        samples = Samples(0, 1, (0,)), Samples(1, 1, (0,), 2, 2), Samples(2, 1, (0,), 2, 2)
        frame = PlanarFrame(planes, PixelFormat(samples, Yuv()), height, width, None)
    else:
        shape = (
            height * 3 // 2 if pixel_format == "nv12" else height,
            width,
            PIXEL_FORMATS[pixel_format].samples[0].step,
        )
        frame = to_frame(rng.integers(0, 256, shape, np.uint8)[::-1], pixel_format)

    def convert_frame(each):
        preprocessor = Preprocessor(Shape(each.height, each.width, 3), Preprocessing(), get_host_target())
        preprocessor(each)
        return preprocessor.buffers.pixels

    window = convert_frame(crop_frame(frame, 12, 8, 44, 40))  # chroma is interpolated, so its border differs
    np.testing.assert_array_equal(window[1:-1, 1:-1], convert_frame(frame)[9:39, 13:43])


def test_the_image_is_not_copied():
    detector, image = load_detector(), np.zeros((3000, 4000, 3), np.uint8)
    detector(image, slice=2000, conf=0.9)
    tracemalloc.start()
    detector(image, slice=2000, conf=0.9)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2000 * 2000


def test_windows_are_processed_in_parallel(monkeypatch):
    detector, barrier = load_detector(), threading.Barrier(2, timeout=30)
    detector.workers = 2
    monkeypatch.setattr(Pipeline, "_run_network", lambda *_: barrier.wait())
    detector(np.zeros((100, 250, 3), np.uint8), slice=100, conf=1)  # three windows and the whole image


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_slice():
    detector = load_detector()
    detector.workers = 2
    detector(make_image(0), slice=64)
    process = multiprocessing.get_context("fork").Process(target=lambda: detector(make_image(0), slice=64), daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_the_default_is_the_slice_of_the_model():
    detector, image = load_detector(), make_image(0)
    sliced_detector = fyolo.load(replace(detector.model, slice_size=64))
    assert list(sliced_detector(image)) == list(detector(image, slice=64)) != list(detector(image))
    assert list(sliced_detector(image, slice=0)) == list(detector(image, slice=200)) == list(detector(image))
    assert list(next(detector.stream(image, slice=64))) == list(sliced_detector([image])[0])


def test_the_limit_and_the_class_filter_apply_to_the_merged_boxes():
    detections = load_detector()(make_image(0), slice=64, max_det=7, classes="cat")
    assert detections.class_name == ["cat"] * 7 and (np.diff(detections.confidence) <= 0).all()


def test_the_boxes_of_each_window_are_limited_without_max_det(monkeypatch):
    monkeypatch.setattr("fyolo.runtime.slicing.MAX_BOXES_PER_WINDOW", 5)
    assert 5 < len(load_detector()(make_image(0), conf=0, iou=1, max_det=None, slice=120)) <= 3 * 5


@pytest.mark.parametrize("slice_size", [-1, 8, 64.5, "640", True, 32])
def test_an_invalid_slice_is_rejected(slice_size):
    with pytest.raises(OptionError, match="slice"):
        load_detector()(np.zeros((4000, 4000), np.uint8), slice=slice_size)

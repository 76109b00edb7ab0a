import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data

import fyolo
from fyolo.errors import ImageError, OptionError
from fyolo.model.builder import GraphBuilder
from fyolo.runtime.pipeline import Pipeline
from tests.random_models import build_with_heads


def load_detector(**options):
    g = GraphBuilder()
    x = g.conv(g.conv(0, 16, 3, 2, activation="leaky"), 32, 3, 2, activation="leaky")
    return fyolo.load(
        build_with_heads(g, [x], (64, 96), 3, names=("tvmonitor", "cat", "dog"), resize="letterbox"), **options
    )


def make_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (50 + 7 * seed, 200 - 9 * seed, 3), np.uint8)


def to_rows(detections):
    return np.column_stack([detections.xyxy, detections.confidence, detections.class_id])


@pytest.mark.parametrize("threads", [1, 2])
def test_many_threads_share_one_detector(threads):
    def detect(detector, n):
        options = {"conf": 0.1 + n / 100, "classes": [None, [1], [0, 2]][n % 3], "pixel_format": ["bgr", "rgb"][n % 2]}
        return to_rows(detector(make_image(n), **options))

    sequential, shared = load_detector(threads=threads), load_detector(threads=threads)
    expected = [detect(sequential, n) for n in range(12)]
    assert all(map(len, expected))
    with ThreadPoolExecutor(6) as pool:
        for n, detections in enumerate(pool.map(lambda n: detect(shared, n % 12), range(240))):
            assert np.array_equal(detections, expected[n % 12])


def test_results_outlive_the_next_call():
    detector = load_detector()
    detections, heads = detector(make_image(0)), detector.forward(pixels := detector.preprocess_image(make_image(0)))
    copies = to_rows(detections), heads[0].copy(), pixels.copy()
    detector(make_image(1))
    detector.forward(detector.preprocess_image(make_image(1)))
    assert all(map(np.array_equal, (to_rows(detections), heads[0], pixels), copies, strict=True))


def test_a_class_filter_applies_before_the_limit_and_to_one_call_only():
    detector = load_detector()
    unfiltered = detector(make_image(0), max_det=10**6)
    filtered = detector(make_image(0), classes="TV", max_det=5)
    assert len(filtered) == 5 and np.array_equal(to_rows(filtered), to_rows(unfiltered[unfiltered.class_id == 0])[:5])
    assert np.array_equal(to_rows(detector(make_image(0), max_det=10**6)), to_rows(unfiltered))


@pytest.mark.parametrize(("pixel_format", "order"), [("rgb", [0, 1, 2]), ("bgr", [2, 1, 0]), ("bgra", [2, 1, 0, 0])])
def test_the_image_is_a_view_that_plot_does_not_modify(pixel_format, order):
    array = np.ascontiguousarray(make_image(0)[..., order])
    detections = load_detector()(array, pixel_format=pixel_format)
    detections.plot()
    assert np.shares_memory(detections.image(), array) and np.array_equal(detections.image(), make_image(0))


@pytest.mark.parametrize(
    "options", [{"conf": 25}, {"conf": np.nan}, {"iou": -0.1}, {"max_det": 0}, {"conf": None}, {"max_det": "3"}]
)
def test_out_of_range_settings_are_rejected(options):
    with pytest.raises(OptionError, match="must be from 0 to 1"):
        load_detector()(make_image(0), **options)


@pytest.mark.parametrize("pixels", [make_image(0), np.zeros((64, 96, 3)), "photo.jpg"])
def test_forward_requires_uint8_at_the_input_size(pixels):
    with pytest.raises(ImageError, match=r"forward takes uint8 \(64, 96, 3\)"):
        load_detector().forward(pixels)


@pytest.mark.parametrize("count", [0, 1, 9])
@pytest.mark.parametrize("container", [list, tuple])
def test_a_list_of_images_gives_a_list_of_results(container, count):
    detector, images = load_detector(), container(map(make_image, range(count)))
    options = {"conf": 0.1, "iou": 0.7, "max_det": 7, "classes": "cat,dog", "pixel_format": "rgb"}
    assert [list(each) for each in detector(images, **options)] == [list(detector(each, **options)) for each in images]


def test_a_list_is_processed_in_parallel(monkeypatch):
    detector, barrier = load_detector(), threading.Barrier(2, timeout=30)
    detector.workers = 2
    monkeypatch.setattr(Pipeline, "_run_network", lambda *_: barrier.wait())
    assert len(detector([make_image(0), make_image(1)])) == 2


def test_a_12_bit_array_gives_the_boxes_of_its_8_bit_equivalent():
    detector, image = fyolo.load(), skimage.data.astronaut()
    expected = detector(image, pixel_format="rgb")
    assert len(expected)
    np.testing.assert_array_equal(detector(image.astype(np.uint16) * 16 + 7, pixel_format="rgb").xyxy, expected.xyxy)


@pytest.mark.parametrize("max_det", [None, math.inf, 10**30])
def test_max_det_can_be_unlimited(max_det):
    detector = load_detector()
    counts = [len(detector(make_image(0), conf=0, iou=1, max_det=each)) for each in (max_det, 10**6)]
    assert counts[0] == counts[1] > 300


def test_a_detector_can_be_pickled():
    detector = load_detector(names=iter("abc"), imgsz="32x64")
    restored = pickle.loads(pickle.dumps(detector))
    assert repr(restored) == repr(detector) and list(restored(make_image(0))) == list(detector(make_image(0)))

"""`Detector.stream` over images, directories, patterns and iterables. tests/video covers cameras and decoding."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fyolo
from fyolo.errors import ImageError, MissingExtraError
from fyolo.model.file import save_model
from fyolo.parallel import PREFETCH_COUNT
from tests.cli.runner import run_cli
from tests.video.factories import IMAGE, make_tiny_model, write_video

IMAGE_PATHS = ["in/2.png", "in/10.png", "in/sub/[1].png"]


@pytest.fixture
def detector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    Path("in/notes.txt").touch()
    for index, path in enumerate(IMAGE_PATHS):
        Image.fromarray(np.roll(IMAGE, 20 * index, 1)).save(path)
    return fyolo.load(make_tiny_model())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("in/", IMAGE_PATHS),
        (Path("in"), IMAGE_PATHS),
        ("in/*.png", IMAGE_PATHS[:2]),
        ("in/sub/[1].png", IMAGE_PATHS[2:]),
        ([Path("in/10.png"), "in/sub", "in/2*"], [*IMAGE_PATHS[1:], IMAGE_PATHS[0]]),
        ([], []),
    ],
)
def test_image_sources_are_expanded_in_order(detector, source, expected):
    results = list(detector.stream(source, max_det=3))
    assert [each.source for each in results] == expected
    assert [list(each) for each in results] == [list(detector(path, max_det=3)) for path in expected]


def test_json_of_mixed_images_and_videos_matches_predict(detector):
    write_video("in/3.mkv", [IMAGE] * 2)
    save_model(detector.model, "m.safetensors")
    results = list(detector.stream("in"))
    expected = [("in/2.png", 0), ("in/3.mkv", 0), ("in/3.mkv", 1), ("in/10.png", 0), ("in/sub/[1].png", 0)]
    assert [(each.source, each.frame) for each in results] == expected
    lines = run_cli("predict", "in", "-m", "m.safetensors", "--json").stdout.splitlines()
    assert sorted(each.to_json() for each in results) == sorted(lines)


def test_an_infinite_iterable_of_arrays_is_consumed_lazily(detector):
    counter = itertools.count()
    results = detector.stream((IMAGE for _ in counter), pixel_format="rgb")
    assert next(counter) == 0
    first = next(results)
    assert first.source is None and list(first) == list(detector(IMAGE, pixel_format="rgb"))
    assert next(counter) <= 1 + PREFETCH_COUNT * detector.workers


@pytest.mark.parametrize(
    ("source", "message"), [("missing", "no such file"), ("*.bmp", "contains no images"), ("empty.jpg", "empty.jpg")]
)
def test_an_error_follows_all_earlier_results(detector, source, message):
    Path("empty.jpg").touch()
    sources = []
    with pytest.raises(ImageError, match=message):
        sources.extend(each.source for each in detector.stream(["in", source, "in"]))
    assert sources == IMAGE_PATHS


def test_an_animated_gif_is_read_as_a_video(detector):
    Image.fromarray(IMAGE).save("a.gif", save_all=True, append_images=[Image.fromarray(IMAGE[::-1])], duration=100)
    assert [each.frame for each in detector.stream("a.gif")] == [0, 1]


def test_only_videos_require_the_video_extra(detector, monkeypatch):
    monkeypatch.setitem(sys.modules, "fyolo.video.reader", None)
    assert len(list(detector.stream("in"))) == 3
    with pytest.raises(MissingExtraError, match="'video' extra"):
        next(detector.stream("a.mp4"))

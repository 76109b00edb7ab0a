import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fyolo
from fyolo.errors import ImageError
from fyolo.model.builder import GraphBuilder
from tests.random_models import build_with_heads
from tests.video.factories import IMAGE, write_video

RGB = np.full((300, 400, 3), (200, 100, 0), np.uint8)


@pytest.fixture
def detector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("a.png")
    g = GraphBuilder()
    return fyolo.load(build_with_heads(g, [g.conv(0, 8, 5, 8)], (32, 40)))


def test_a_result_for_a_file_retains_no_pixels(detector, monkeypatch):
    results = [*detector(["a.png", Path("a.png"), Path("a.png").read_bytes()]), *detector.stream("a.png")]
    expected = detector(RGB, pixel_format="rgb").plot()
    monkeypatch.chdir("..")
    for detections in results:
        assert detections.plot() == expected
        assert len(serialized := pickle.dumps(detections)) < RGB.nbytes / 10
        assert pickle.loads(serialized).plot() == expected


def test_a_result_for_a_video_frame_can_be_pickled(detector):
    *_, detections = detector.stream(write_video("a.mkv", [IMAGE] * 2))
    restored = pickle.loads(pickle.dumps(detections))
    assert (restored.to_json(), restored.plot()) == (detections.to_json(), detections.plot())


def test_boxes_are_never_drawn_on_a_replaced_file(detector):
    detections = detector("a.png")
    Image.new("RGB", (40, 30)).save("a.png")
    with pytest.raises(ImageError, match=r"a\.png: was changed"):
        detections.plot()
    assert detections.plot(RGB).size == (400, 300)

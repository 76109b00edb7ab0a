import io
import json

import numpy as np
import pytest
import supervision
from PIL import Image

from fyolo.errors import OutputError
from fyolo.imaging.draw import PALETTE
from fyolo.runtime.detections import Detections

NAMES = ("cat", 'é "<script>\n', "dog")
RGB = np.full((200, 300, 3), (200, 100, 0), np.uint8)


@pytest.fixture
def detections():
    xyxy = np.float32([[10.1, 40, 110, 140], [150, 50, 250, 150], [0, 160, 30, 200]])
    return Detections(xyxy, np.float32([0.9, 0.6, 0.3]), np.int32([2, 1, 2]), NAMES, (200, 300), lambda: RGB)


@pytest.mark.parametrize(
    ("key", "rows"),
    [
        (1, [1]),
        (np.int64(-1), [2]),
        (slice(2), [0, 1]),
        ([2, 0], [2, 0]),
        ([], []),
        (np.array([True, False, True]), [0, 2]),
        ([False] * 3, []),
    ],
)
def test_indexing_selects_from_every_array(detections, key, rows):
    selected = detections[key]
    assert (len(selected), selected.xyxy.shape, bool(selected)) == (len(rows), (len(rows), 4), bool(rows))
    assert list(selected) == [list(detections)[row] for row in rows]


@pytest.mark.parametrize("key", [3, [True, False]])
def test_an_invalid_index_raises_index_error(detections, key):
    with pytest.raises(IndexError):
        detections[key]


def test_repr_counts_the_classes(detections):
    assert repr(detections[[0, 2]]) == "<Detections in 300x200: 2 dog>"
    assert repr(detections[:0]) == "<Detections in 300x200: nothing>"


def test_json_is_one_line_of_plain_values(detections):
    detections.image = None  # serialization must not read the image
    line = detections[:2].to_json("a.jpg")
    assert "\n" not in line
    assert json.loads(line) == {
        "source": "a.jpg",
        "frame": 0,
        "width": 300,
        "height": 200,
        "detections": [
            {"xyxy": [10.1, 40, 110, 140], "confidence": 0.9, "class_id": 2, "name": "dog"},
            {"xyxy": [150, 50, 250, 150], "confidence": 0.6, "class_id": 1, "name": NAMES[1]},
        ],
    }


def test_plot_is_rgb_for_every_input_format(detections):
    image = detections.plot()
    assert (image.mode, image.getpixel((60, 100)), image.getpixel((10, 100))) == (
        "RGB",
        (200, 100, 0),
        PALETTE[2],
    )
    assert (
        detections.plot(RGB[..., ::-1]) == detections.plot(RGB, "rgb") == detections.plot(Image.fromarray(RGB)) == image
    )


def test_boxes_are_scaled_to_an_image_of_another_size(detections):
    assert detections.plot(Image.new("RGB", (900, 400))).getpixel((749, 250)) == PALETTE[1]


@pytest.mark.parametrize(("name", "format"), [("a.JPG", "JPEG"), ("new/b.png", "PNG"), ("c.webp", "WEBP")])
def test_save_uses_the_format_of_the_suffix(detections, tmp_path, name, format):
    with Image.open(detections.save(str(tmp_path / name))) as saved:
        assert saved.format == format
        assert np.abs(np.asarray(saved, int) - np.asarray(detections.plot())).mean() < 3


def test_save_rejects_an_unknown_format(detections, tmp_path):
    with pytest.raises(OutputError, match=r"\.png"):
        detections.save(tmp_path / "a.txt")


@pytest.mark.parametrize("count", [3, 0])
def test_conversion_to_supervision(detections, count):
    converted = detections[:count].to_supervision()
    assert converted.area == pytest.approx([9990, 10000, 1200][:count])
    assert converted["class_name"].tolist() == ["dog", NAMES[1], "dog"][:count]
    assert supervision.BoxAnnotator().annotate(np.zeros_like(RGB), converted).any() == bool(count)


def test_xywh_is_center_and_size(detections):
    assert detections[1:].xywh.tolist() == [[200, 100, 100, 100], [15, 180, 30, 40]]
    assert detections[:0].xywh.shape == (0, 4)


def test_crops_contain_the_pixels_of_each_box(detections):
    rgb = np.random.default_rng(0).integers(0, 256, RGB.shape, np.uint8)
    detections.image = lambda: rgb
    crops = detections.crop_boxes()
    assert [crop.size for crop in crops] == [(100, 100), (100, 100), (30, 40)]
    assert np.array_equal(crops[1], rgb[50:150, 150:250]) and detections.crop_boxes(rgb[..., ::-1]) == crops
    assert detections[1].crop_boxes(Image.new("RGB", (900, 400)))[0].size == (300, 200)
    assert detections[:0].crop_boxes() == []


def test_a_box_without_area_gives_a_one_pixel_crop(detections):
    detections.xyxy[0] = 300, 200, 300, 200
    assert detections.crop_boxes()[0].size == (1, 1)


@pytest.mark.parametrize(("scale", "size"), [(1, (300, 200)), (10, (1024, 683))])
def test_jupyter_displays_a_bounded_annotated_image(detections, scale, size):
    detections.image = lambda: RGB.repeat(scale, 0).repeat(scale, 1)
    with Image.open(io.BytesIO(detections._repr_jpeg_())) as shown:
        assert (shown.format, shown.size) == ("JPEG", size)
        difference = np.abs(np.asarray(shown, int) - RGB[0, 0]).max(-1)
    assert difference[size[1] // 2, size[0] * 248 // 300 : size[0] * 252 // 300].max() > 50  # the edge of a box


def test_class_name_compares_like_an_array(detections):
    assert list(detections[detections.class_name == "dog"]) == list(detections[[0, 2]])
    assert list(detections[detections.class_name != "dog"]) == list(detections[1])
    assert len(detections[(detections.class_name == "dog") & (detections.confidence > 0.5)]) == 1
    assert len(detections[np.isin(detections.class_name, ["cat", "dog"])]) == 2
    assert detections.class_name[detections.confidence < 0.5].tolist() == ["dog"]
    assert len(detections[:0][detections[:0].class_name == "dog"]) == 0


def test_class_name_is_still_a_list(detections):
    names, expected = detections.class_name, ["dog", NAMES[1], "dog"]
    assert (names == expected, names != expected, json.loads(json.dumps(names))) == (True, False, expected)
    assert (names.count("dog"), "cat" in names, names[-1], names[:1], repr(names)) == (
        2,
        False,
        "dog",
        ["dog"],
        repr(expected),
    )
    assert names and not detections[:0].class_name

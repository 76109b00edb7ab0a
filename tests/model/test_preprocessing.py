import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import OptionError
from fyolo.model.preprocessing import FAMILY_PREPROCESSING, Preprocessing, compute_placement, parse_preprocessing

sizes = st.tuples(st.integers(1, 4096), st.integers(1, 4096))


@pytest.mark.parametrize(
    ("image", "imgsz", "resize", "placement"),
    [
        ((480, 640), (160, 288), "stretch", (0, 0, 160, 288)),
        ((480, 640), (224, 224), "letterbox", (28, 0, 168, 224)),
        ((480, 640), (160, 288), "letterbox", (0, 37, 160, 213)),
        ((480, 640), (224, 224), "letterbox-top-left", (0, 0, 168, 224)),
        ((1, 1), (8, 12), "letterbox", (0, 2, 8, 8)),
        ((1, 4000), (8, 12), "letterbox", (3, 0, 1, 12)),
    ],
)
def test_placements(image, imgsz, resize, placement):
    assert compute_placement(image, imgsz, resize) == placement


@given(sizes, sizes)
def test_a_letterbox_is_centered_and_maximal(image, imgsz):
    top, left, height, width = compute_placement(image, imgsz, "letterbox")
    assert min(top, left, height - 1, width - 1) >= 0
    assert {imgsz[0] - height - 2 * top, imgsz[1] - width - 2 * left} <= {0, 1}
    assert height == imgsz[0] or width == imgsz[1]
    assert abs(height * image[1] - width * image[0]) <= max(image)  # the aspect ratio is kept to within a pixel


@pytest.mark.parametrize("family", FAMILY_PREPROCESSING)
def test_printed_settings_can_be_parsed(family):
    expected = FAMILY_PREPROCESSING[family]
    assert parse_preprocessing(family.upper(), Preprocessing(), 3) == expected
    assert str(parse_preprocessing(str(expected), Preprocessing(), 3)) == str(expected)


@pytest.mark.parametrize("text", ["yolo", "resize=crop", "fill=256", "fill=gray", "mean=1,2", "std=0", "std=nan"])
def test_invalid_settings_are_rejected(text):
    with pytest.raises(OptionError, match=f"preprocess is '{text}': .* Expected a family"):
        parse_preprocessing(text, Preprocessing(), 3)

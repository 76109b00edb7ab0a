import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fyolo.imaging.box_labels import choose_text_color, position_label, render_label
from fyolo.imaging.draw import PALETTE, draw_boxes, make_image_grid

NO_RECTANGLES = np.empty((0, 4), np.int64)


def compute_luminance(color):
    """Return the relative luminance of `color`, as WCAG 2 defines it."""
    value = np.divide(color, 255)
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]


def make_label(text, max_width=1000):
    return render_label(text, 14, PALETTE[0], max_width)


def test_a_box_is_drawn_on_its_own_pixels_of_a_copy():
    rgb = np.zeros((100, 120, 3), np.uint8)
    drawn = np.asarray(draw_boxes(rgb, [[10, 20, 50, 70]], [21]))
    expected = rgb.copy()
    expected[20:70, 10:50] = PALETTE[1]
    expected[21:69, 11:49] = 0
    assert np.array_equal(drawn, expected)
    assert not rgb.any()


def test_lines_and_labels_scale_with_the_image():
    def measure_drawn_fraction(scale):
        rgb = np.zeros((480 * scale, 640 * scale, 3), np.uint8)
        return np.asarray(draw_boxes(rgb, np.multiply([100, 100, 200, 200], scale), [0], ["dog"])).any(axis=2).mean()

    assert measure_drawn_fraction(4) == pytest.approx(measure_drawn_fraction(1), rel=0.1)


@given(
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.lists(st.tuples(st.tuples(*[st.floats(-300, 300)] * 4), st.integers(0, 999), st.text()), max_size=5),
)
def test_any_boxes_and_names_can_be_drawn(size_hw, rows):
    xyxy, class_id, labels = zip(*rows, strict=True) if rows else ([], [], [])
    assert draw_boxes(np.zeros((*size_hw, 3), np.uint8), xyxy, class_id, labels).size == size_hw[::-1]


@pytest.mark.parametrize("color", PALETTE)
def test_text_meets_wcag_contrast(color):
    darker, lighter = sorted([compute_luminance(color), compute_luminance(choose_text_color(color))])
    assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_accented_greek_and_cyrillic_letters_have_their_own_shapes():
    letters = "eéèßñøłğệλжї\u0378"  # the last is unassigned
    assert len({make_label(letter).tobytes() for letter in letters}) == len(letters)


@pytest.mark.parametrize(("raw_text", "displayed_text"), [("e\u0301", "é"), ("a\nb", "a b"), ("a\x1b\0b", "a  b")])
def test_a_label_is_one_printable_line(raw_text, displayed_text):
    assert make_label(raw_text) == make_label(displayed_text)


def test_a_long_label_fits_and_keeps_its_confidence():
    assert make_label("x" * 500 + " 0.91", 120).width <= 120
    assert make_label("x" * 500 + " 0.91", 120) != make_label("x" * 500 + " 0.97", 120)


@given(st.tuples(*[st.integers(0, 100)] * 4))
def test_a_label_stays_inside_the_image(box):
    x, y = position_label(box, (60, 15), (100, 100), NO_RECTANGLES)
    assert 0 <= x <= 40 and 0 <= y <= 85


def test_labels_use_each_free_corner_and_are_then_omitted():
    occupied = NO_RECTANGLES
    while position := position_label((50, 50, 150, 150), (40, 10), (200, 200), occupied):
        occupied = np.vstack([occupied, (*position, position[0] + 40, position[1] + 10)])
    assert occupied[0].tolist() == [50, 40, 90, 50]
    assert len(np.unique(occupied, axis=0)) == len(occupied) == 8


def test_an_image_grid_crops_no_image():
    sizes = [(400, 200), (50, 80), (100, 100), (2000, 1)]
    grid = make_image_grid([Image.new("RGB", size, color) for size, color in zip(sizes, PALETTE, strict=False)], 100)
    areas = {color: count for count, color in grid.getcolors()}
    assert [areas[color] for color in PALETTE[:4]] == [100 * 50, 50 * 80, 100 * 100, 100]

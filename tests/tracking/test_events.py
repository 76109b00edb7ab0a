import itertools

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import OptionError
from fyolo.tracking.events import RegionMonitor
from fyolo.tracking.regions import Line, Zone, make_regions
from fyolo.tracking.tracker import Tracker

LINE = Line.from_coordinates("door", (0, 300, 400, 300))
ZONE = Zone.from_coordinates("table", [(100, 100), (300, 100), (300, 300), (100, 300)])
JITTER = [(200, 300 + offset) for offset in (-6, 5, -4, 6, 6, -5, -6)] * 10
ABSENT = [None] * 50


def walk(*waypoints):
    """Return the points of a walk through `waypoints`, 10 pixels apart."""
    legs = itertools.pairwise(waypoints)
    return [tuple(point) for a, b in legs for point in np.linspace(a, b, int(np.hypot(*np.subtract(a, b)) / 10) + 1)]


def get_events(region, path, anchor="center", get_row=lambda index: (0.9, 0)):
    """Follow a 60x100 box, or given boxes, along `path` at 10 FPS. Return (kind, direction, class) for each event."""
    tracker, monitor, events = Tracker(), RegionMonitor([region], anchor), []
    for index, point in enumerate(path):
        boxes = [point if len(point) == 4 else np.add(point * 2, (-30, -50, 30, 50))] if point else []
        confidence, class_id = get_row(index)
        tracker.update(boxes, [confidence] * len(boxes), [class_id] * len(boxes), index / 10)
        transitions = monitor.update(tracker.tracks, index / 10, (600, 800))
        events += [(kind, direction, track.class_id) for kind, _, direction, track in transitions]
    directions = [direction for _, direction, _ in events]
    assert monitor.counts == {region.name: {"in": directions.count("in"), "out": directions.count("out")}}
    return events


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (walk((200, 400), (200, 200)), ["in"]),
        (walk((200, 200), (200, 400), (200, 200)), ["out", "in"]),
        (walk((200, 400), (200, 300)) + JITTER + walk((200, 300), (200, 200)), ["in"]),
        (walk((200, 400), (200, 300)) + JITTER + walk((200, 300), (200, 400)), []),
        (JITTER[:-2] + ABSENT + JITTER[1:] + ABSENT, []),
        (walk((500, 400), (500, 200)), []),
        (walk((500, 400), (500, 200), (200, 200), (200, 400)), ["out"]),
        (walk((200, 450), (200, 340)) + [None] * 8 + walk((200, 250), (200, 200)), ["in"]),
        (walk((200, 400), (200, 294)) + ABSENT, ["in"]),
        ([(200, 320)] * 20 + [(200, 265)] + [(200, 320)] * 20, []),
    ],
    ids=["up", "twice", "jitter", "retreat", "parked", "beside", "around", "occluded", "disappears", "outlier"],
)
def test_line_crossings(path, expected):
    assert get_events(LINE, path) == [("cross", direction, 0) for direction in expected]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (walk((200, 400), (200, 200)), ["enter"]),
        (walk((200, 400), (200, 200), (200, 450), (200, 200)), ["enter", "exit", "enter"]),
        (walk((200, 400), (200, 200), (200, 300)) + JITTER + walk((200, 300), (200, 450)), ["enter", "exit"]),
        ([(200, 200)] * 10 + [None] * 20 + [(200, 200)] * 10, ["enter"]),
        ([(200, 200)] * 10 + ABSENT, ["enter", "exit"]),
        (walk((200, 400), (200, 297), (200, 400)), []),
    ],
    ids=["enters", "twice", "jitter", "occluded", "disappears", "grazes"],
)
def test_zone_visits(path, expected):
    assert [kind for kind, _, _ in get_events(ZONE, path)] == expected


def test_a_crossing_before_confirmation_counts():
    events = get_events(LINE, walk((200, 350), (200, 150)), get_row=lambda index: (0.15 if index < 12 else 0.9, 0))
    assert events == [("cross", "in", 0)]


def test_events_wait_for_a_contested_class():
    events = get_events(ZONE, [(200, 200)] * 30, get_row=lambda index: (0.9, int(index in (0, 2, 3))))
    assert events == [("enter", "in", 0)]


def test_a_box_that_shrinks_at_the_frame_edge_does_not_cross():
    line = Line.from_coordinates("door", (0, 300, 800, 300))
    path = [(700 + 5 * n, 150 + 6 * n, 800, 380) for n in range(18)]
    assert get_events(line, path[:1] * 5 + path + ABSENT) == []


def test_the_bottom_anchor_is_inside_a_zone_that_reaches_the_frame_edge():
    zone = Zone.from_coordinates("floor", (0, 560, 800, 560, 800, 600, 0, 600))
    assert get_events(zone, [(200, 550)] * 10, "bottom") == [("enter", "in", 0)]
    assert get_events(zone, [(200, 550)] * 10, "center") == []


@given(st.integers(-5, 25), st.integers(-5, 25))
def test_zone_distance_matches_opencv(x, y):
    corners = np.array([(0, 0), (20, 0), (20, 20), (10, 5), (0, 20)], np.float32)
    distance = Zone.from_coordinates("concave", corners).get_signed_distance((x, y), (2, 2))
    assert 2 * distance == pytest.approx(cv2.pointPolygonTest(corners, (x, y), True), abs=1e-5)


@pytest.mark.parametrize("coordinates", ["0,300,400,300", " (0, 300), (400.0, 300) ", np.array([[0, 300], [400, 300]])])
def test_coordinate_formats(coordinates):
    assert Line.from_coordinates("door", coordinates) == LINE


@pytest.mark.parametrize(
    ("lines", "zones", "message"),
    [
        ({"a": (0, 1, 2)}, None, "expected X1,Y1,X2,Y2"),
        ({"a": "0,1,2,nan"}, None, "expected X1,Y1,X2,Y2"),
        ({"a": (5, 5, 5, 5)}, None, "length is 0"),
        ({"a": (0, 0.6, 1, 0.6)}, None, "not fractions"),
        (None, {"a": (0, 0, 50, 50)}, "3 to 1,000 corners"),
        (None, {"a": (0, 0, 5, 5, 9, 9)}, "area is 0"),
        ({"a": (0, 0, 9, 9)}, {"a": (0, 0, 0, 9, 9, 9)}, "Two regions"),
        ([(0, 0, 9, 9)], None, "map names"),
    ],
)
def test_invalid_regions(lines, zones, message):
    with pytest.raises(OptionError, match=message):
        RegionMonitor(make_regions(lines, zones))

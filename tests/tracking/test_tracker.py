import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import OptionError
from fyolo.model.heads import box_iou
from fyolo.tracking.boxes import compute_iou, find_duplicates, find_overlaps
from fyolo.tracking.tracker import Tracker

BOXES = st.tuples(*[st.integers(0, 40)] * 4).map(lambda box: (box[0], box[1], box[0] + box[2], box[1] + box[3]))


def make_box(x, y=100):
    return x - 20, y - 50, x + 20, y + 50


def run_tracker(frames):
    """Return {detection index: (id, class)} for each (time, rows) of `frames`. A row is (box, confidence, class)."""
    tracker, results = Tracker(), []
    for time, rows in frames:
        tracks = tracker.update(*(zip(*rows, strict=True) if rows else ([], [], [])), time)
        results.append({index: (track.tracker_id, track.class_id) for index, track in tracks.items()})
    return results


def get_identities(results):
    return {identity for result in results for identity in result.values()}


@given(st.lists(BOXES, min_size=1, max_size=8), st.sampled_from([0, 0.3]))
def test_geometry_matches_the_reference_iou(boxes, buffer_scale):
    sizes = np.array(boxes)[:, 2:] - np.array(boxes)[:, :2]
    buffered = boxes + buffer_scale * np.hstack([-sizes, sizes])
    expected = box_iou(buffered, buffered)
    assert np.allclose([[compute_iou(a, b, buffer_scale) for b in boxes] for a in boxes], expected)
    assert set(find_overlaps(boxes, boxes, buffer_scale)) >= set(map(tuple, np.argwhere(expected > 1e-9)))
    duplicates = np.argwhere(np.triu(box_iou(boxes, boxes) > 0.111, 1)).tolist()
    assert sorted(map(sorted, find_duplicates(boxes, 0.111))) == duplicates


@pytest.mark.parametrize("fps", [5, 30])
@pytest.mark.parametrize(("gap_seconds", "expected_ids"), [(2, {1}), (4, {1, 2})])
def test_an_identity_survives_an_occlusion_up_to_the_timeout(fps, gap_seconds, expected_ids):
    times = np.arange(8 * fps) / fps
    frames = [(time, [] if 2 < time < 2 + gap_seconds else [(make_box(60 * time), 0.9, 0)]) for time in times]
    assert {tracker_id for tracker_id, _ in get_identities(run_tracker(frames))} == expected_ids


def test_dropped_frames_are_bridged_with_real_times():
    """After each gap the follower is where the leader was, so a filter that counts frames would swap them."""
    times = [*np.arange(30) / 30, 1.5, 1.53, 2.03, 2.53]
    results = run_tracker([(t, [(make_box(200 * t + 100), 0.9, 0), (make_box(200 * t), 0.9, 0)]) for t in times])
    assert results[1:] == [{0: (1, 0), 1: (2, 0)}] * (len(times) - 1)


def test_objects_that_pass_each_other_keep_their_ids():
    results = run_tracker(
        [
            (n / 10, [(make_box(10 * n), 0.9, 0)] + [(make_box(400 - 10 * n), 0.8, 0)] * (abs(n - 20) > 2))
            for n in range(40)
        ]
    )
    assert results[5] == results[-1] == {0: (1, 0), 1: (2, 0)}


def test_a_stationary_object_survives_an_outage():
    frames = [(time, [(make_box(100 + time % 0.3), 0.9, 0)]) for time in (0, 0.1, 0.2, 0.3, 0.4, 0.5, 600, 600.1)]
    assert get_identities(run_tracker(frames)) == {(1, 0)}


def test_weak_detections_continue_a_track_but_confirm_none():
    frames = [(n / 10, [(make_box(100), 0.9 if n < 3 else 0.15, 0), (make_box(300), 0.2, 0)]) for n in range(100)]
    assert run_tracker(frames)[1:] == [{0: (1, 0)}] * 99


def test_a_false_positive_in_one_frame_gets_no_id():
    assert not get_identities(run_tracker([(n / 10, [(make_box(100), 1.0, 0)] * (n % 10 == 0)) for n in range(50)]))


@pytest.mark.parametrize("classes", [[[0], [0], [1]], [[0], [1]], [[0, 1], [1, 0], [0]]])
def test_a_flickering_class_gives_one_track_with_one_class(classes):
    frames = [(n / 10, [(make_box(3 * n), 0.6, class_id) for class_id in classes[n % len(classes)]]) for n in range(90)]
    results = run_tracker(frames)
    assert get_identities(results) == {(1, 0)} and all(len(result) == 1 for result in results[3:])


def test_an_object_in_front_of_another_class_gets_its_own_track():
    frames = [(n / 10, [(make_box(100), 0.6, 1) if n < 50 else (make_box(110), 0.9, 0)]) for n in range(60)]
    assert run_tracker(frames)[-1] == {0: (2, 0)}


@given(st.lists(st.lists(st.tuples(BOXES, st.floats(0, 1), st.integers(0, 2)), max_size=6), max_size=12))
def test_any_boxes_get_distinct_positive_ids(frames):
    for result, rows in zip(run_tracker(enumerate(frames)), frames, strict=True):
        tracker_ids = {tracker_id for tracker_id, _ in result.values()}
        assert len(tracker_ids) == len(result) and 0 not in tracker_ids and set(result) <= set(range(len(rows)))


def test_state_is_bounded():
    tracker = Tracker()
    for n in range(2000):
        tracker.update([make_box(n // 5 * 100), make_box(0, 500)], [0.9, 0.9], [0, 0], n / 10)
    assert len(tracker.tracks) < 10 and max(len(track.trail) for track in tracker.tracks) < 40


@pytest.mark.parametrize("time", [0.5, float("nan")])
def test_time_must_not_decrease(time):
    with pytest.raises(OptionError, match="time="):
        run_tracker([(1, []), (time, [])])

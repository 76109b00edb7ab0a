"""Associate detections across frames.

The method is ByteTrack's, in which weak detections continue a track, with C-BIoU's fallback to enlarged boxes and
Hybrid-SORT's height term. Weak detections also start tentative tracks, so that an object's path is known from before
its confirmation.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from fyolo.errors import OptionError, require_extra
from fyolo.tracking.boxes import Box, compute_iou, find_duplicates, find_overlaps
from fyolo.tracking.motion import BoxFilter

with require_extra("video"):
    from scipy.optimize import linear_sum_assignment

TrailPoint = tuple[float, Box]  # a time and the filtered box

WEAK_CONF_RATIO = 0.4  # of `conf`, down to which detections are useful: ByteTrack's 0.1 for the default of 0.25
TRAIL_SECONDS = 3.0

_MIN_STRONG_IOU, _MIN_WEAK_IOU = 0.2, 0.5  # ByteTrack's
_BUFFER_SCALE = 0.3  # C-BIoU's: the fraction of a box's size that is added on each side
# Boxes that do not overlap with this smaller buffer have a buffered IoU below `_MIN_STRONG_IOU`.
_GATE_SCALE = ((1 + 2 * _BUFFER_SCALE) * (1 - _MIN_STRONG_IOU) - 1) / 2
_SAME_OBJECT_IOU = 0.7  # above which two boxes are one object, whatever their classes
_RECENCY_SECONDS = 1.0  # the time constant with which a lost track's claim to a detection decays
_TIER_WEIGHT = 1e-3  # of each tier of matches, relative to the previous one
_MAX_LOST_SECONDS = 3.0
_MAX_MISSED_FRAMES = 2

_VOTE_SECONDS = 10.0  # the time constant with which votes for a class decay
_VOTE_HYSTERESIS = 1.2  # the lead that another class needs to replace that of a confirmed track
_RIVAL_VOTE_RATIO = 0.25  # of the leading class's votes, from which another class is plausible too
_MAX_CONTESTED_SECONDS = 1.0


@dataclass(slots=True)
class _Measurement:
    """One object in one frame: its most confident detection, with the classes of all that coincide with it."""

    detection_index: int
    xyxy: Box
    confidence: float
    class_confidences: dict[int, float]  # the highest first


class Track:
    """One object. `tracker_id` is 0 while it is tentative, and `trail` has its recent boxes, the newest last."""

    def __init__(self, measurement: _Measurement, time: float) -> None:
        self.filter, self.trail = BoxFilter(measurement.xyxy, time), deque([(time, measurement.xyxy)])
        self.tracker_id, self.confirmation_time, self.evidence, self.missed_frame_count = 0, math.inf, 0.0, 0
        self._votes = dict(measurement.class_confidences)
        self.class_id = next(iter(self._votes))

    @property
    def xyxy(self) -> Box:
        """The filtered box at the last match."""
        return self.trail[-1][1]

    def add_measurement(self, measurement: _Measurement, time: float) -> None:
        votes, decay = self._votes, math.exp((self.filter.time - time) / _VOTE_SECONDS)
        for class_id in votes:
            votes[class_id] *= decay
        for class_id, confidence in measurement.class_confidences.items():
            votes[class_id] = votes.get(class_id, 0) + confidence
            if votes[class_id] > votes[self.class_id] * (_VOTE_HYSTERESIS if self.tracker_id else 1):
                self.class_id = class_id
        self.missed_frame_count = 0
        self.trail.append((time, self.filter.update(measurement.xyxy, time)))
        while len(self.trail) > 2 and self.trail[0][0] < time - TRAIL_SECONDS:
            self.trail.popleft()

    def is_class_plausible(self, class_id: int) -> bool:
        return self._votes.get(class_id, 0) >= _RIVAL_VOTE_RATIO * self._votes[self.class_id]

    def is_class_settled(self, time: float) -> bool:
        """Return whether the track is confirmed, and has either one plausible class or had time for a vote."""
        age = time - self.confirmation_time
        return age >= _MAX_CONTESTED_SECONDS or (age >= 0 and sum(map(self.is_class_plausible, self._votes)) == 1)

    def is_expired(self, time: float) -> bool:
        """Only frames without the object are evidence of its absence, so a gap in the video alone expires no track."""
        return self.missed_frame_count > _MAX_MISSED_FRAMES and (
            not self.tracker_id or time - self.filter.time > _MAX_LOST_SECONDS
        )


class Tracker:
    """Tracks the objects of one video. `tracks` has those that have not expired, visible or not.

    Args:
        conf: The confidence above which a detection is strong. Only strong detections confirm a track.
        tracker_ids: The source of new ids, which several trackers can share. Default: 1, 2, 3 and so on.
    """

    def __init__(self, conf: float = 0.25, tracker_ids: Iterator[int] | None = None) -> None:
        if not 0 <= conf <= 1:
            raise OptionError(f"conf={conf} must be in [0, 1].")
        self.tracks: list[Track] = []
        self._conf, self._tracker_ids, self._time = conf, tracker_ids or count(1), -math.inf

    def update(self, xyxy: ArrayLike, confidence: ArrayLike, class_id: ArrayLike, time: float) -> dict[int, Track]:
        """Process the detections of the frame at `time`, in seconds. Return the confirmed tracks by detection index."""
        if not self._time <= time < math.inf:
            raise OptionError(f"time={time} must be finite, and not before the previous frame's ({self._time}).")
        self._time = time
        measurements = _merge_detections(xyxy, confidence, class_id)
        matches = self._match_measurements(measurements) if self.tracks and measurements else {}
        for track in self.tracks:
            track.missed_frame_count += 1
        confirmed_tracks = {}
        for index, measurement in enumerate(measurements):
            if index in matches:
                (track := matches[index]).add_measurement(measurement, time)
            else:
                self.tracks.append(track := Track(measurement, time))
            if track.tracker_id or self._confirm_track(track, measurement.confidence):
                confirmed_tracks[measurement.detection_index] = track
        self.tracks = [track for track in self.tracks if not track.is_expired(time)]
        return confirmed_tracks

    def _confirm_track(self, track: Track, confidence: float) -> bool:
        """Accumulate evidence for `track`, as in a CUSUM test: 1 for a certain detection, and 0 for one at `conf`."""
        track.evidence = max(0, track.evidence + (confidence - self._conf) / (1 - self._conf or 1))
        if track.evidence >= 1 and len(track.trail) > 1:
            track.tracker_id, track.confirmation_time = next(self._tracker_ids), self._time
        return bool(track.tracker_id)

    def _match_measurements(self, measurements: list[_Measurement]) -> dict[int, Track]:
        """Return the track that each of `measurements` continues, by its index, if there is one."""
        predicted = [track.filter.predict_box(self._time) for track in self.tracks]
        scores = np.zeros((len(predicted), len(measurements)))
        for row, column in find_overlaps(predicted, [each.xyxy for each in measurements], _GATE_SCALE):
            scores[row, column] = self._score_match(self.tracks[row], predicted[row], measurements[column])
        rows, columns = linear_sum_assignment(scores, maximize=True)
        pairs = zip(rows.tolist(), columns.tolist(), strict=True)
        return {column: self.tracks[row] for row, column in pairs if scores[row, column]}

    def _score_match(self, track: Track, predicted: Box, measurement: _Measurement) -> float:
        """Return how well `measurement` continues `track`, or 0 if it cannot.

        Each tier of matches outweighs those after it, so that one assignment does the work of a cascade.
        """
        xyxy, confidence, class_ids = measurement.xyxy, measurement.confidence, measurement.class_confidences
        iou, is_strong = compute_iou(predicted, xyxy), confidence > self._conf
        if track.class_id not in class_ids and not any(map(track.is_class_plausible, class_ids)):
            # Either the class flickers, or another object passes in front.
            tier, score = 4, iou * (iou >= (_SAME_OBJECT_IOU if track.tracker_id else _MIN_WEAK_IOU))
        elif track.tracker_id and is_strong and iou >= _MIN_STRONG_IOU:
            tier, score = 0, iou * confidence
        elif track.tracker_id and iou >= _MIN_WEAK_IOU:
            tier, score = 1, iou
        elif track.tracker_id and not is_strong:
            return 0
        elif (buffered_iou := compute_iou(predicted, xyxy, _BUFFER_SCALE)) >= _MIN_STRONG_IOU:
            tier, score = (2, buffered_iou) if track.tracker_id else (3, buffered_iou * confidence)
        else:
            return 0
        height = predicted[3] - predicted[1] + 1
        score *= height / (height + abs(predicted[1] - xyxy[1]) + abs(predicted[3] - xyxy[3]))
        if track.missed_frame_count:
            score *= math.exp(-min(self._time - track.filter.time, _MAX_LOST_SECONDS) / _RECENCY_SECONDS)
        return score * _TIER_WEIGHT**tier


def _merge_detections(xyxy: ArrayLike, confidence: ArrayLike, class_id: ArrayLike) -> list[_Measurement]:
    """Apply class-agnostic NMS, as per-class NMS leaves an object with a box for each likely class."""
    boxes = list(map(tuple, np.asarray(xyxy).tolist()))
    confidences, class_ids = np.asarray(confidence).tolist(), np.asarray(class_id).tolist()
    duplicates = defaultdict(list)
    for first, second in find_duplicates(boxes, _SAME_OBJECT_IOU):
        duplicates[first].append(second)
        duplicates[second].append(first)
    measurements: dict[int, _Measurement] = {}
    for index in sorted(range(len(boxes)), key=confidences.__getitem__, reverse=True):
        for other in duplicates.get(index, ()):
            if other in measurements:
                measurements[other].class_confidences.setdefault(class_ids[index], confidences[index])
                break
        else:
            class_confidences = {class_ids[index]: confidences[index]}
            measurements[index] = _Measurement(index, boxes[index], confidences[index], class_confidences)
    return list(measurements.values())

"""Turn tracks into debounced events: crossing a line, and entering or leaving a zone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from fyolo.errors import OptionError
from fyolo.tracking.boxes import Box, find_touched_edges
from fyolo.tracking.regions import Line, Point, Region
from fyolo.tracking.tracker import Track, TrailPoint

Anchor = Literal["center", "bottom"]
Direction = Literal["in", "out"]
EventKind = Literal["cross", "enter", "exit"]
Counts = dict[str, dict[Direction, int]]  # by region name

_MARGIN = 0.1  # the hysteresis around a boundary, in box sizes
_DEBOUNCE_SECONDS = 0.1  # so that one outlying box is no event
_DWELL_SECONDS = 0.5
_INSET = 2  # pixels, so that an anchor on the frame's edge is inside a zone that reaches the edge
_TRUNCATION_ERROR = 0.4  # of the anchor along a frame edge that cuts the object off, in box sizes


class Transition(NamedTuple):
    kind: EventKind
    region: Region
    direction: Direction
    track: Track


def get_anchor_point(xyxy: Box, anchor: Anchor) -> Point:
    left, top, right, bottom = xyxy
    return (left + right) / 2, bottom if anchor == "bottom" else (top + bottom) / 2


class RegionMonitor:
    """Follows the confirmed tracks of one video relative to `regions`.

    `counts` is replaced, never modified, so a reference to it is a snapshot.
    """

    def __init__(self, regions: Sequence[Region], anchor: Anchor = "center") -> None:
        self.counts: Counts = {}
        for region in regions:
            if region.name in self.counts:
                raise OptionError(f"Two regions are named {region.name!r}. Give each line and zone its own name.")
            self.counts[region.name] = {"in": 0, "out": 0}
        if anchor not in ("center", "bottom"):
            raise OptionError(f"anchor={anchor!r} must be 'center' or 'bottom'.")
        self.regions, self.anchor = regions, anchor
        self._states: dict[Track, list[_State]] = {}

    def update(self, tracks: Sequence[Track], time: float, size_hw: tuple[int, int]) -> list[Transition]:
        """Return the transitions of the frame at `time`. `tracks` are all that have not expired."""
        if not self.regions:
            return []
        previous_states, self._states = self._states, {}
        transitions: list[Transition] = []
        for track in tracks:
            if track in previous_states or track.is_class_settled(time):
                self._states[track] = previous_states.pop(track, []) or [
                    (_LineState if isinstance(region, Line) else _ZoneState)(region, self.anchor, size_hw)
                    for region in self.regions
                ]
                transitions += self._follow_track(track, time)
        for track, states in previous_states.items():
            transitions += (state.make_transition(track) for state in states if state.resolve_loss(is_expired=True))
        for _, region, direction, _ in transitions:
            counts = self.counts[region.name]
            self.counts = self.counts | {region.name: counts | {direction: counts[direction] + 1}}
        return transitions

    def _follow_track(self, track: Track, time: float) -> Iterator[Transition]:
        """Process the new points of `track`. The first time, those are its whole trail."""
        states = self._states[track]
        new_points = list(takewhile(lambda point: point[0] > states[0].seen_time, reversed(track.trail)))
        for point in reversed(new_points):
            yield from (state.make_transition(track) for state in states if state.add_point(point))
        if time - track.filter.time > _DWELL_SECONDS:
            yield from (state.make_transition(track) for state in states if state.resolve_loss(is_expired=False))


class _State(ABC):
    """The relation of one track to one region. Methods return whether `is_in` has changed with an event."""

    def __init__(self, region: Region, anchor: Anchor, size_hw: tuple[int, int]) -> None:
        self.region, self._anchor, self._size_hw = region, anchor, size_hw
        self.is_in = False  # debounced
        self.seen_time = -math.inf
        self._time: float | None = None  # of the last point that was not ambiguous
        self._point, self._distance = (0.0, 0.0), 0.0
        self._side_change_time = 0.0

    def add_point(self, trail_point: TrailPoint) -> bool:
        time, xyxy = trail_point
        self.seen_time = time
        (x, y), (height, width) = get_anchor_point(xyxy, self._anchor), self._size_hw
        point = min(max(x, _INSET), width - _INSET), min(max(y, _INSET), height - _INSET)
        size_wh = max(xyxy[2] - xyxy[0], 1), max(xyxy[3] - xyxy[1], 1)
        if self._is_ambiguous(xyxy, point, size_wh):
            return False
        distance = self.region.get_signed_distance(point, size_wh)
        if self._time is None or (distance > 0) != (self._distance > 0):
            self._side_change_time = time if self._time is None else (self._time + time) / 2
            self._note_side_change(point, distance)
        self._time, self._point, self._distance = time, point, distance
        return self._debounce_event(abs(distance) >= _MARGIN, time - self._side_change_time)

    def _is_ambiguous(self, xyxy: Box, point: Point, size_wh: Point) -> bool:
        return False

    def _note_side_change(self, point: Point, distance: float) -> None:  # noqa: B027 (optional)
        """Called for the first point, and for each that is on the other side than its predecessor."""

    @abstractmethod
    def _debounce_event(self, is_beyond_margin: bool, seconds_on_side: float) -> bool: ...

    @abstractmethod
    def resolve_loss(self, is_expired: bool) -> bool:
        """Handle a track that is no longer detected."""

    @abstractmethod
    def make_transition(self, track: Track) -> Transition: ...


class _LineState(_State):
    region: Line
    _passed_between_ends = _has_left_margin = False

    def _is_ambiguous(self, xyxy: Box, point: Point, size_wh: Point) -> bool:
        """A person who leaves at the side may last be seen as one leg, which moves the box down but is no crossing."""
        is_y_uncertain, is_x_uncertain = find_touched_edges(xyxy, self._size_hw)
        if not (is_x_uncertain or is_y_uncertain):
            return False
        (x, y), (width, height) = point, size_wh
        dx, dy = _TRUNCATION_ERROR * width * is_x_uncertain, _TRUNCATION_ERROR * height * is_y_uncertain
        extremes = (x - dx, y), (x + dx, y), (x, y - dy), (x, y + dy)
        return len({self.region.get_signed_distance(extreme, size_wh) > 0 for extreme in extremes}) > 1

    def _note_side_change(self, point: Point, distance: float) -> None:
        if self._time is None:
            self.is_in = distance > 0
        else:
            self._passed_between_ends = self.region.has_ends_across(self._point, point)

    def _debounce_event(self, is_beyond_margin: bool, seconds_on_side: float) -> bool:
        self._has_left_margin |= is_beyond_margin
        return is_beyond_margin and seconds_on_side >= _DEBOUNCE_SECONDS and self._accept_side()

    def resolve_loss(self, is_expired: bool) -> bool:
        """An object that disappears just behind the line has crossed it, unless it has only ever stood on it."""
        return self._has_left_margin and self._accept_side()

    def make_transition(self, track: Track) -> Transition:
        return Transition("cross", self.region, "in" if self.is_in else "out", track)

    def _accept_side(self) -> bool:
        was_in, self.is_in = self.is_in, self._distance > 0
        return was_in != self.is_in and self._passed_between_ends


class _ZoneState(_State):
    def _debounce_event(self, is_beyond_margin: bool, seconds_on_side: float) -> bool:
        was_in = self.is_in
        if self._distance > 0:
            self.is_in |= seconds_on_side >= (_DEBOUNCE_SECONDS if is_beyond_margin else _DWELL_SECONDS)
        elif is_beyond_margin and seconds_on_side >= _DWELL_SECONDS:
            self.is_in = False
        return was_in != self.is_in

    def resolve_loss(self, is_expired: bool) -> bool:
        was_in = self.is_in
        self.is_in &= not is_expired
        return was_in != self.is_in

    def make_transition(self, track: Track) -> Transition:
        if self.is_in:
            return Transition("enter", self.region, "in", track)
        return Transition("exit", self.region, "out", track)

"""The output of `fyolo track` for one video: tracks, events, crops and a summary."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import PurePath
from typing import cast

from fyolo.cli.console import log_message, print_line
from fyolo.cli.predict_video import VideoOutput
from fyolo.prediction.crop_writer import TrackCropWriter
from fyolo.prediction.image_writer import ImageWriter
from fyolo.runtime.stream import FrameDetections
from fyolo.runtime.tracking import Event, TrackedDetections, VideoTracker
from fyolo.tracking.regions import Line
from fyolo.video.source import Source

_EVENT_PHRASES = {"cross": "crossed {region} ({direction})", "enter": "entered {region}", "exit": "left {region}"}


class TrackOutput(VideoOutput):
    """Tracks the frames of `video` with `tracker`. `region_suffix` limits a drawn region to this video."""

    def __init__(
        self,
        video: Source,
        tracker: VideoTracker,
        image_writer: ImageWriter | None,
        json: bool,
        events_only: bool,
        region_suffix: str,
    ) -> None:
        super().__init__(video, image_writer and replace(image_writer, crops=False), json or events_only)
        self._tracker, self._events_only, self._region_suffix = tracker, events_only, region_suffix
        self._class_by_active_id: dict[int, str] = {}
        self._expired_counts = Counter[str]()  # by class name
        self._event_counts = defaultdict[tuple[str, str], Counter[str]](Counter)  # by region and direction
        self._crop_writer = None
        if image_writer and image_writer.crops:
            self._crop_writer = TrackCropWriter(image_writer.output_directory, PurePath(video.name))
            self.callback(self._crop_writer.flush_tracks)

    def add_frame(self, detections: FrameDetections) -> FrameDetections:
        tracked = self._tracker.track_frame(detections)
        for event in tracked.events:
            self._event_counts[event.region, event.direction][event.name] += 1
        active_ids = {track.tracker_id for track in self._tracker.tracker.tracks}
        if self._crop_writer:
            self._crop_writer.add_frame(tracked)
            self._crop_writer.flush_tracks(active_ids)
        super().add_frame(tracked)
        self._class_by_active_id |= _get_class_names(tracked)
        self._expired_counts.update(map(self._class_by_active_id.pop, self._class_by_active_id.keys() - active_ids))
        return tracked

    def print_frame(self, detections: FrameDetections) -> None:
        tracked = cast(TrackedDetections, detections)
        if self._events_only:
            for event in tracked.events:
                print(event.to_json())
        elif self.json:
            print(tracked.to_json())
        elif tracked.counts:
            for event in tracked.events:
                self.print_message(event.time, _describe_event(event))
        else:
            for tracker_id, name in _get_class_names(tracked).items():
                if tracker_id not in self._class_by_active_id:
                    self.print_message(tracked.time, f"{name} #{tracker_id} appeared")

    def get_preview_metadata(self, detections: FrameDetections) -> dict[str, object]:
        height, width = cast(TrackedDetections, detections).overlay.size_hw
        region_space = {"width": width, "height": height, "suffix": self._region_suffix}
        return super().get_preview_metadata(detections) | {"regionSpace": region_space}

    def log_summary(self) -> None:
        super().log_summary()
        if not self.frame_count:
            return
        track_counts = self._expired_counts + Counter(self._class_by_active_id.values())
        lines = [_format_count(track_counts, "track" + "s" * (track_counts.total() != 1))]
        for region in self._tracker.monitor.regions:
            words = ("in", "out") if isinstance(region, Line) else ("entered", "left")
            counts = self._event_counts[region.name, "in"], self._event_counts[region.name, "out"]
            lines.append(f"{region.name}: {', '.join(map(_format_count, counts, words, strict=True))}")
        for line in lines:
            (log_message if self.json else print_line)(f"{self.video.display_name}: {line}")


def _get_class_names(detections: TrackedDetections) -> dict[int, str]:
    return dict(zip(detections.overlay.trails, detections.class_name, strict=True))


def _describe_event(event: Event) -> str:
    return f"{event.name} #{event.tracker_id} {_EVENT_PHRASES[event.event].format_map(event._asdict())}"


def _format_count(class_counts: Counter[str], word: str) -> str:
    """Return text such as "3 in (2 person, 1 dog)"."""
    details = ", ".join(f"{count:,} {name}" for name, count in class_counts.most_common())
    return f"{class_counts.total():,} {word}" + f" ({details})" * bool(details)

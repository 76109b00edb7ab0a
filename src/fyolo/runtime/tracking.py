"""`Detector.track`: identities and events for the frames of videos and cameras."""

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from fyolo.imaging.draw import draw_labels, draw_outlines
from fyolo.imaging.image_io import ImageSource
from fyolo.model.class_names import Classes, resolve_class_ids
from fyolo.model.model import Pixels
from fyolo.runtime.frames import to_frame
from fyolo.runtime.sources import group_videos, make_image_sequence
from fyolo.runtime.stream import (
    FrameDetections,
    StreamSource,
    VideoDetector,
    detect_videos,
    expand_sources,
    raise_errors,
)
from fyolo.tracking.events import Anchor, Counts, Direction, EventKind, RegionMonitor
from fyolo.tracking.overlay import Overlay
from fyolo.tracking.regions import Region
from fyolo.tracking.tracker import WEAK_CONF_RATIO, Tracker
from fyolo.video.source import Source

if TYPE_CHECKING:
    from fyolo.runtime.detector import Detector


class Event(NamedTuple):
    """A track crossed a line, or entered or left a zone. `frame` and `time` are those of the frame that reports it."""

    event: EventKind
    region: str
    direction: Direction
    tracker_id: int
    name: str  # of the track's class
    source: str | None
    frame: int
    time: float

    def to_json(self) -> str:
        """Return the line that `fyolo track --events` prints."""
        return json.dumps(self._asdict())


@dataclass(slots=True, eq=False, repr=False)
class TrackedDetections(FrameDetections):
    """The confirmed tracks that were detected in one frame, with their filtered boxes and majority classes."""

    events: list[Event]
    overlay: Overlay

    @property
    def counts(self) -> Counts:
        """The number of events so far in this source, as in `counts["door"]["in"]`."""
        return self.overlay.counts

    def plot(self, image: ImageSource | Pixels | None = None, pixel_format: str = "bgr") -> Image.Image:
        """Like `Detections.plot`, with a color for each track, and with the trails, regions and counts."""
        rgb, xyxy = self._scale_to_image(image, pixel_format)
        canvas, tracker_ids = Image.fromarray(rgb), np.asarray(self.tracker_id).tolist()
        texts = [f"{name} #{tracker_id}" for name, tracker_id in zip(self.class_name, tracker_ids, strict=True)]
        region_labels = self.overlay.draw_shapes(canvas, tracker_ids)
        draw_labels(canvas, region_labels + draw_outlines(canvas, xyxy, tracker_ids, texts))
        return canvas


class VideoTracker:
    """The tracking state of one video.

    Tracks and regions are in the pixels of its first frame, so both survive a change of resolution.
    """

    def __init__(self, conf: float, regions: Sequence[Region], anchor: Anchor, tracker_ids: Iterator[int]) -> None:
        self.tracker, self.monitor = Tracker(conf, tracker_ids), RegionMonitor(regions, anchor)
        self._size_hw: tuple[int, int] | None = None

    def track_frame(self, frame: FrameDetections) -> TrackedDetections:
        if not self._size_hw:
            self._size_hw = frame.size_hw
            for region in self.monitor.regions:
                region.check_bounds(frame.size_hw, frame.source)
        frame_bounds = np.array(frame.size_hw[::-1] * 2)
        scale = self._size_hw[::-1] * 2 / frame_bounds
        tracks = self.tracker.update(frame.xyxy * scale, frame.confidence, frame.class_id, frame.time)
        position = frame.source, frame.frame, round(frame.time, 6)
        events = [
            Event(kind, region.name, direction, track.tracker_id, frame.names[track.class_id], *position)
            for kind, region, direction, track in self.monitor.update(self.tracker.tracks, frame.time, self._size_hw)
        ]
        xyxy = np.array([track.xyxy for track in tracks.values()]).reshape(-1, 4) / scale
        trails = {track.tracker_id: tuple(track.trail) for track in tracks.values()}
        return TrackedDetections(
            xyxy=xyxy.clip(0, frame_bounds).astype(np.float32),
            confidence=frame.confidence[list(tracks)],
            class_id=np.array([track.class_id for track in tracks.values()], frame.class_id.dtype),
            tracker_id=np.array(list(trails), int),
            names=frame.names,
            size_hw=frame.size_hw,
            image=frame.image,
            source=frame.source,
            frame=frame.frame,
            time=frame.time,
            dropped=frame.dropped,
            decoded_frame=frame.decoded_frame,
            events=events,
            overlay=Overlay(self._size_hw, self.monitor.anchor, trails, self.monitor.regions, self.monitor.counts),
        )


def make_video_detector(
    detector: Detector,
    conf: float,
    iou: float,
    max_det: float | None,
    classes: Classes | None,
    slice_size: int | None,
    timeout: float,
    retry: float,
) -> VideoDetector:
    """Return `detect_videos` for a tracker with the threshold `conf`, which also needs the weak detections below it."""
    class_ids = None if classes is None else resolve_class_ids(classes, detector.names)
    detect = partial(
        detector, conf=WEAK_CONF_RATIO * conf, iou=iou, max_det=max_det, classes=class_ids, slice=slice_size
    )
    return partial(detect_videos, detect, workers=detector.workers, timeout=timeout, retry=retry)


def track_sources(
    detect_group: VideoDetector,
    sources: StreamSource | Iterable[StreamSource],
    make_tracker: Callable[[Iterator[int]], VideoTracker],
    fps: float,
    pixel_format: str,
) -> Generator[TrackedDetections]:
    """Yield the tracks of each frame of `sources`. Each video has its own tracker, and ids are unique among them."""
    tracker_ids = count(1)
    for are_videos, items in groupby(expand_sources(sources), lambda item: isinstance(item, Source)):
        for videos in group_videos(items if are_videos else iter_image_sequences(items, fps, pixel_format)):
            trackers = [make_tracker(tracker_ids) for _ in videos]
            for position, detections in raise_errors(detect_group(videos), len(videos)):
                yield trackers[position].track_frame(detections)


def iter_image_sequences(images: Iterable[Any], fps: float, pixel_format: str = "rgb") -> Iterator[Source]:
    """Yield a video for each run of `images` that are in one directory or in memory. Consume each before the next."""

    def get_directory(image: Any) -> str | None:
        return (os.path.dirname(image) or ".") if isinstance(image, str) else None  # noqa: PTH120 (keeps it as typed)

    def copy_pixels(image: Any) -> Any:
        """Copy an array before the next is requested, as its producer may reuse the buffer."""
        return image if isinstance(image, str) else np.array(to_frame(image, pixel_format).to_rgb())

    for directory, group in groupby(images, get_directory):
        yield make_image_sequence(map(copy_pixels, group), directory, fps)

"""`Detector.stream`: lazy detection over videos, cameras, images, directories, patterns and iterables of them."""

import json
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, groupby
from pathlib import PurePath
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from PIL import Image

from fyolo.errors import FyoloError, ImageError, VideoError, require_extra
from fyolo.imaging.discovery import is_image
from fyolo.imaging.image_io import ImageSource
from fyolo.model.model import Pixels
from fyolo.parallel import ordered_map
from fyolo.runtime.detections import Detections
from fyolo.runtime.frames import PlanarFrame, to_frame
from fyolo.runtime.sources import group_videos, is_directory_or_pattern, iter_files
from fyolo.video.source import Source, VideoSource, is_video, parse_source

if TYPE_CHECKING:
    from fyolo.video.frame import DecodedFrame

StreamSource = VideoSource | Source | ImageSource | Pixels

_IN_MEMORY_IMAGE_TYPES = np.ndarray, Image.Image, bytes, bytearray, memoryview

_log = logging.getLogger("fyolo")


@dataclass(slots=True, eq=False, repr=False)
class StreamDetections(Detections):
    """The detections of one item of a stream. For a still image, `frame`, `time` and `dropped` are 0."""

    source: str | None  # without any password; None for an in-memory image
    frame: int  # index from 0, including dropped frames
    time: float  # seconds since the first frame
    dropped: int  # frames dropped so far

    def to_json(self, source: str | None = None, frame: int | None = None) -> str:
        """Return the line that `fyolo predict --json` prints. `source` and `frame` override those fields."""
        header = {"source": source or self.source, "frame": self.frame if frame is None else frame}
        timing = {"time": round(self.time, 6), "dropped": self.dropped} if isinstance(self, FrameDetections) else {}
        return json.dumps({**header, **timing, **self.to_dict()})


@dataclass(slots=True, eq=False, repr=False)
class FrameDetections(StreamDetections):
    """The detections of one video frame. It retains the frame, for `plot`, `save` and `image`."""

    decoded_frame: "DecodedFrame"  # noqa: UP037 (quoted, so that `inspect` can read it without the video extra)


class VideoEnd(NamedTuple):
    """Follows the last frame of a video. `error` is set if it ended early."""

    error: FyoloError | None = None


# The position of a video in its group, with its next frame or its end.
VideoResult = tuple[int, FrameDetections | VideoEnd]
VideoDetector = Callable[[Sequence[Source]], Generator[VideoResult]]  # `detect_videos` with its settings bound


def detect_sources(
    detect: Callable[..., Detections],
    sources: StreamSource | Iterable[StreamSource],
    workers: int,
    timeout: float,
    retry: float,
) -> Generator[StreamDetections]:
    """Yield the detections of each image and video frame of `sources`, in order. Consecutive cameras interleave."""

    def detect_image(image: Any) -> StreamDetections:
        detections = detect(image)
        source = image if isinstance(image, str) else None
        return StreamDetections(*_get_fields(detections), detections.image, source, 0, 0.0, 0)

    with _defer_errors(expand_sources(sources)) as items:
        for are_videos, group in groupby(items, lambda item: isinstance(item, Source)):
            if not are_videos:
                yield from ordered_map(detect_image, group, workers)
                continue
            for videos in group_videos(group):
                for _, detections in raise_errors(detect_videos(detect, videos, workers, timeout, retry), len(videos)):
                    yield detections


def detect_videos(
    detect: Callable[..., Detections], videos: Sequence[Source], workers: int, timeout: float, retry: float
) -> Generator[VideoResult]:
    """Yield the results of `videos`, which is one group of `group_videos`."""
    if len(videos) > 1:
        yield from _detect_cameras(detect, videos, workers, timeout, retry)
        return
    try:
        with closing(_detect_video(detect, videos[0], workers, timeout, retry)) as frames:
            for detections in frames:
                yield 0, detections
    except (VideoError, ImageError) as error:
        yield 0, VideoEnd(error)
    else:
        yield 0, VideoEnd()


def raise_errors(results: Generator[VideoResult], video_count: int) -> Generator[tuple[int, FrameDetections]]:
    """Yield the frames of `results`. The error of one camera is logged, and raised once the others have ended."""
    first_error = None
    with closing(results):
        for position, result in results:
            if not isinstance(result, VideoEnd):
                yield position, result
            elif result.error:
                first_error = first_error or result.error
                if video_count > 1:
                    _log.error("%s", result.error)
    if first_error:
        raise first_error


def _detect_video(
    detect: Callable[..., Detections], source: Source, workers: int, timeout: float, retry: float
) -> Generator[FrameDetections]:
    """Yield the detections of every frame of a file or an image sequence, or of the newest frame of a live source."""
    with require_extra("video"):
        from fyolo.video.reader import read_video

    def detect_frame(numbered_frame: tuple[int, DecodedFrame]) -> FrameDetections:
        return _detect_frame(detect, source, *numbered_frame)

    decoded = _read_images(source, workers) if source.kind == "images" else read_video(source, timeout, retry)
    with closing(decoded):
        first = next(decoded)
        with _defer_errors(enumerate(chain([first], decoded))) as frames:
            # Live frames are not prefetched, as they would become stale in the queue.
            yield from map(detect_frame, frames) if first.live else ordered_map(detect_frame, frames, workers)


def _detect_cameras(
    detect: Callable[..., Detections], cameras: Sequence[Source], workers: int, timeout: float, retry: float
) -> Generator[VideoResult]:
    """Serve `cameras` in round-robin order on `workers` threads.

    A camera joins the workers' queue only when it has a frame, so one that stalls occupies no worker. It joins again
    only after its result has been consumed, so it has at most one frame in flight.
    """
    with require_extra("video"):
        from fyolo.video.reader import VideoReader, stop_readers

    connected = threading.Event()
    readers = [VideoReader(camera, timeout, retry, connected) for camera in cameras]
    frame_counters = [count() for _ in cameras]
    completed: SimpleQueue[Future[VideoResult]] = SimpleQueue()

    def detect_next_frame(position: int) -> VideoResult:
        try:
            if decoded := readers[position].get_frame():
                return position, _detect_frame(detect, cameras[position], next(frame_counters[position]), decoded)
        except (VideoError, ImageError) as error:
            return position, VideoEnd(error)
        return position, VideoEnd()

    def schedule_camera(position: int) -> None:
        readers[position].call_when_ready(
            lambda: pool.submit(detect_next_frame, position).add_done_callback(completed.put)
        )

    with ThreadPoolExecutor(workers, "fyolo-detector") as pool:
        try:
            for position, reader in enumerate(readers):
                reader.start()
                schedule_camera(position)
            running_count = len(readers)
            while running_count:
                position, result = completed.get().result()
                yield position, result
                if isinstance(result, VideoEnd):
                    running_count -= 1
                else:
                    schedule_camera(position)
        finally:
            stop_readers(readers)


def _detect_frame(
    detect: Callable[..., Detections], source: Source, processed_count: int, decoded: DecodedFrame
) -> FrameDetections:
    (planes, format), frame = decoded.get_layout(), decoded.frame
    if isinstance(format, str):
        detections = detect(planes[0], pixel_format=format)
    else:
        detections = detect(PlanarFrame(planes, format, frame.height, frame.width, decoded.to_rgb))
    position = source.display_name, decoded.index, decoded.time, decoded.index - processed_count
    return FrameDetections(*_get_fields(detections), decoded.to_rgb, *position, decoded)


def _read_images(source: Source, workers: int) -> Generator[DecodedFrame]:
    """Yield the images of the sequence `source` as frames. Those that are arrays must be RGB."""
    from fyolo.video.frame import DecodedFrame

    interval = 1 / cast(float, source.mode.fps)
    for index, rgb in enumerate(ordered_map(lambda image: to_frame(image, "rgb").to_rgb(), source.location, workers)):
        yield replace(DecodedFrame.from_rgb(rgb, index * interval, interval, False), index=index)


def _get_fields(detections: Detections) -> tuple[Any, Any, Any, Any, Any]:
    return detections.xyxy, detections.confidence, detections.class_id, detections.names, detections.size_hw


def expand_sources(sources: Any) -> Iterator[Any]:
    """Yield a `Source` for each video, a `str` for each image file, and in-memory images unchanged."""
    if isinstance(sources, _IN_MEMORY_IMAGE_TYPES):
        yield sources
    elif isinstance(sources, Iterable) and not isinstance(sources, str):
        for each in sources:
            yield from expand_sources(each)
    elif (source := parse_source(sources)).kind != "file":
        yield source
    elif is_directory_or_pattern(path := source.location) or not (os.path.lexists(path) or is_video(PurePath(path))):
        for file in iter_files(path):  # raises for a missing path
            yield parse_source(file.source) if is_video(PurePath(file.source)) else file.source
    else:
        # A GIF that is named explicitly is read as a video, as it may be animated.
        yield path if is_image(PurePath(path)) and not path.lower().endswith(".gif") else source


@contextmanager
def _defer_errors[Item](items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """End `items` at an error, and raise it after the block, so that prefetching loses no earlier result."""
    errors: list[FyoloError] = []

    def iter_until_error() -> Iterator[Item]:
        try:
            yield from items
        except FyoloError as error:
            errors.append(error)

    yield iter_until_error()
    if errors:
        raise errors[0]

"""Write an annotated video and per-frame YOLO labels and crops on a background thread."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Self

from fyolo.errors import OutputError
from fyolo.files import atomic_write
from fyolo.prediction.crop_writer import write_crops
from fyolo.prediction.image_writer import format_yolo_labels
from fyolo.runtime.stream import FrameDetections
from fyolo.video.encoder import VideoEncoder

MAX_PENDING_FRAMES = 4  # beyond this, a file waits for the writer and a camera drops frames


class VideoWriter:
    """Creates the file at the first frame, and finalizes it however the `with` block exits."""

    def __init__(self, output_directory: Path, name: str, labels: bool, confidences: bool, crops: bool = False) -> None:
        self.saved_path: Path | None = None  # once the file is complete
        self._path: Path | None = None
        self._output_directory, self._name = output_directory, Path(name)
        self._labels, self._confidences, self._crops = labels, confidences, crops
        self._encoder: VideoEncoder | None = None
        self._executor = ThreadPoolExecutor(1, "fyolo-writer")
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Python joins the thread at exit, so even a second Ctrl-C cannot prevent it from closing the file.
        self._pending.append(self._executor.submit(self._close_encoder))
        self._executor.shutdown()
        for future in self._pending:
            future.result()
        self.saved_path = self._path

    def write_frame(self, detections: FrameDetections) -> None:
        self._pending.append(self._executor.submit(self._encode_frame, detections))
        if len(self._pending) > MAX_PENDING_FRAMES:
            self._pending[0].result()  # a failed future stays queued, so that the file does not count as saved
            self._pending.popleft()

    def _encode_frame(self, detections: FrameDetections) -> None:
        self._path = self._path or self._reserve_path()
        self._encoder = self._encoder or VideoEncoder(self._path, detections.decoded_frame)
        self._encoder.write_frame(detections.plot(), detections.time, detections.decoded_frame.duration)
        if self._labels:
            with atomic_write(self._get_label_directory(self._path) / f"{detections.frame:06}.txt") as temporary_path:
                temporary_path.write_text(format_yolo_labels(detections, self._confidences))
        if self._crops:
            stem = self._path.relative_to(self._output_directory).with_suffix("")
            write_crops(self._output_directory, stem / f"{detections.frame:06}", detections)

    def _close_encoder(self) -> None:
        if self._encoder:
            self._encoder.close()

    def _reserve_path(self) -> Path:
        """Create the video file under the first name that is unused both for it and for its label directory."""
        for attempt in count(1):
            path = self._output_directory / self._name.with_name(
                f"{self._name.stem}{f'~{attempt}' * (attempt > 1)}.mp4"
            )
            if os.path.lexists(path) or (self._labels and os.path.lexists(self._get_label_directory(path))):
                continue
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(exist_ok=False)
                break
            except OSError as error:
                if not os.path.lexists(path):  # otherwise another process created it first
                    raise OutputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from error
        return path

    def _get_label_directory(self, video: Path) -> Path:
        return self._output_directory / "labels" / video.relative_to(self._output_directory).with_suffix("")

"""The part of `fyolo predict` and `fyolo track` that processes videos, cameras and streams."""

import os
import signal
import socket
import sys
import time
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import count

from fyolo.cli.console import log_message, print_error, print_line, track_progress
from fyolo.errors import require_extra
from fyolo.prediction.image_writer import ImageWriter
from fyolo.runtime.sources import group_videos
from fyolo.runtime.stream import FrameDetections, VideoDetector, VideoEnd, VideoResult
from fyolo.video.preview import PreviewServer
from fyolo.video.source import Source

with require_extra("video"):
    from fyolo.prediction.video_writer import VideoWriter
    from fyolo.video.decoder import count_frames


class VideoOutput(ExitStack):
    """Prints and saves the results of one video. Closing it finalizes its files and logs a summary."""

    def __init__(self, video: Source, image_writer: ImageWriter | None, json: bool) -> None:
        super().__init__()
        self.video, self.json = video, json
        self.frame_count, self.start_time = 0, 0.0
        self._dropped, self._last_summary = 0, ""
        self.callback(self.log_summary)
        self._video_writer = image_writer and self.enter_context(
            VideoWriter(
                image_writer.output_directory,
                video.name,
                image_writer.labels,
                image_writer.confidences,
                image_writer.crops,
            )
        )

    def add_frame(self, detections: FrameDetections) -> FrameDetections:
        """Print and save `detections`, and return what the preview shows."""
        self.start_time = self.start_time or time.perf_counter()
        self.print_frame(detections)
        self.frame_count, self._dropped = self.frame_count + 1, detections.dropped
        if self._video_writer:
            self._video_writer.write_frame(detections)
        return detections

    def print_frame(self, detections: FrameDetections) -> None:
        if self.json:
            print(detections.to_json())
        elif (summary := detections.summary()) != self._last_summary:
            self.print_message(detections.time, summary)
            self._last_summary = summary

    def print_message(self, frame_time: float, message: str) -> None:
        print_line(f"{self.video.display_name} at {frame_time:.2f} s: {message}")

    def get_preview_metadata(self, detections: FrameDetections) -> dict[str, object]:
        return {"source": self.video.display_name, "summary": detections.summary(), "dropped": detections.dropped}

    def log_summary(self) -> None:
        if not (frame_count := self.frame_count):
            return
        seconds = time.perf_counter() - self.start_time
        report = f"{self.video.display_name}: {frame_count:,} frame{'s' * (frame_count != 1)} in {seconds:.2f} s"
        report += f" ({frame_count / seconds:.1f} FPS)" * (frame_count > 1)
        report += f", and {self._dropped:,} dropped" * bool(self._dropped)
        saved_path = self._video_writer and self._video_writer.saved_path
        log_message(f"{report}. Saved in {saved_path}" if saved_path else f"{report}.")


def predict_videos(
    videos: Sequence[Source],
    detect_videos: VideoDetector,
    open_output: Callable[[int, Source], VideoOutput],
    preview_address: tuple[str | None, int | None] | None,
) -> int:
    """Process `videos`, with a preview on `preview_address` (host, port) if set. Return the failure count.

    `open_output` takes the index of a video in `videos`, and the video.
    """
    groups, indices, failure_count = list(group_videos(videos)), count(), 0
    with _exit_on_sigterm(), PreviewServer(*preview_address) if preview_address else nullcontext() as preview:
        if preview:
            _announce_preview(preview)
        for group in groups:
            with ExitStack() as stack:
                outputs = [stack.enter_context(open_output(next(indices), video)) for video in group]
                results = stack.enter_context(closing(detect_videos(group)))
                total = count_frames(group[0]) if group[0].kind == "file" and sys.stderr.isatty() else 0
                progress = stack.enter_context(closing(track_progress(results, total, "Detecting")))
                failure_count += _dispatch_results(progress, outputs, preview)
    return failure_count


def _dispatch_results(results: Iterator[VideoResult], outputs: list[VideoOutput], preview: PreviewServer | None) -> int:
    """Pass each of `results` to its video's output and to `preview`. Return the failure count."""
    failure_count = 0
    if preview:
        preview.set_sources([output.video.display_name for output in outputs])
    for position, result in results:
        output = outputs[position]
        if isinstance(result, VideoEnd):
            output.close()
            if result.error:
                print_error(result.error)
                failure_count += 1
                if preview:
                    preview.report_error(result.error)
            continue
        if preview and len(outputs) == 1 and not result.decoded_frame.live:  # play a file in real time
            time.sleep(max(0, output.start_time + result.time - time.perf_counter()))
        detections = output.add_frame(result)
        if preview:
            preview.publish_frame(detections.plot, output.get_preview_metadata(detections), position)
    return failure_count


def _announce_preview(preview: PreviewServer) -> None:
    log_message(f"Preview: {preview.url}")
    if preview.is_loopback:
        # The client's address and port, then the server's.
        ssh_connection = os.environ.get("SSH_CONNECTION", "").split()
        hostname = ssh_connection[2] if len(ssh_connection) == 4 else socket.gethostname()
        tunnel = f"{preview.port}:{preview.url.split('/')[2]}"
        log_message(f"From another computer, first run: ssh -L {tunnel} {os.environ.get('USER', 'USER')}@{hostname}")
    else:
        log_message("Anyone who can reach this address can watch.")
    has_display = sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if has_display and "SSH_CONNECTION" not in os.environ and sys.stdout.isatty():  # a browser may print into a pipe
        webbrowser.open(preview.url)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that the video file is finalized as on Ctrl-C."""
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)

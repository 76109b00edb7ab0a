"""The measurements in docs/video.md.

python -m benchmarks.video rate|age|memory [--model M] [--video FILE]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from itertools import count, islice
from pathlib import Path

import fyolo
from fyolo.model.file import save_model
from fyolo.parallel import get_core_count, ordered_map
from fyolo.prediction.video_writer import VideoWriter
from fyolo.runtime.frames import PlanarFrame
from fyolo.video.reader import read_video
from fyolo.video.source import parse_source
from tests.video.camera_servers import RtspCamera, iter_paced, make_jpeg, send_mjpeg, serve_http
from tests.video.factories import make_tiny_model, read_stamp

FRAME_COUNT, ROUND_COUNT = 500, 3


def measure_rate(options: argparse.Namespace, output_directory: Path) -> None:
    """Measure the FPS of each stage alone, on one core and on all, and of the pipelines, interleaved."""
    detector = fyolo.load(options.model)
    results = list(islice(detector.stream(options.video), FRAME_COUNT))

    def detect_frame(detections):
        return detector(PlanarFrame(*detections.decoded_frame.get_layout(), *detections.size_hw, detections.image))

    def write_video(frames):
        with VideoWriter(output_directory, "out.mp4", labels=False, confidences=False) as writer:
            deque(map(writer.write_frame, frames), 0)

    def stream_detections():
        return (
            detections for detections in islice(detector.stream(options.video), FRAME_COUNT) if detections.to_json()
        )

    stages = {
        "decode": lambda: deque(islice(read_video(parse_source(options.video), 10, 0), FRAME_COUNT), 0),
        "detect": lambda: deque(
            ordered_map(detect_frame, results) if get_core_count() > 1 else map(detect_frame, results), 0
        ),
        "write": lambda: write_video(results),
    }
    pipelines = {
        "decode + detect": lambda: deque(stream_detections(), 0),
        "decode + detect + write": lambda: write_video(stream_detections()),
    }
    available_cores = os.sched_getaffinity(0)
    rates = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for cores, jobs in ({min(available_cores)}, stages), (available_cores, stages | pipelines):
            os.sched_setaffinity(0, cores)
            for name, job in jobs.items():
                start = time.perf_counter()
                job()
                rates[name, len(cores)].append(len(results) / (time.perf_counter() - start))
    fps = {key: statistics.median(samples) for key, samples in rates.items()}
    core_count = len(available_cores)
    for name in stages:
        print(f"{name}: {fps[name, 1]:.0f} FPS on one core, {fps[name, core_count]:.0f} on {core_count}")
    for name in pipelines:
        pipeline_fps, stage_names = fps[name, core_count], name.split(" + ")
        max_fps = core_count / sum(1 / fps[stage, 1] for stage in stage_names)
        print(f"{name}: {pipeline_fps:.0f} FPS")
        for used_cores in (1, core_count):
            slowest_fps = min(fps[stage, used_cores] for stage in stage_names)
            print(
                f"  {pipeline_fps / slowest_fps:.0%} of the slowest stage on {used_cores} core{'s' * (used_cores > 1)}"
            )
        print(f"  {pipeline_fps / max_fps:.0%} of the upper bound for all stages sharing those cores")


def measure_age(options: argparse.Namespace, output_directory: Path) -> None:
    """Measure the time from an RTSP camera's capture of a frame until a slow consumer has its detections."""
    detector, camera = fyolo.load(options.model), RtspCamera(output_directory, frame_rate=30)
    consumer_seconds, ages = 0.11, []
    with camera.start_streaming((480, 640)):
        for detections in islice(detector.stream(camera.url), 83):
            now = time.perf_counter()
            ages.append(1000 * (now - camera.capture_times[read_stamp(detections.image())]))
            time.sleep(consumer_seconds)
    initial_ages, ages = ages[:3], ages[3:]
    print(
        f"Age: median {statistics.median(ages):.0f} ms, at most {max(ages):.0f} ms; {detections.dropped} frames dropped"
    )
    print(f"The first three, while connecting: {', '.join(f'{ms:.0f}' for ms in initial_ages)} ms")
    print(f"Two frame times are {2000 / 30:.0f} ms, and the consumer takes {1000 * consumer_seconds:.0f} ms")


def measure_memory(options: argparse.Namespace, output_directory: Path) -> None:
    """Measure the resident memory of `fyolo predict --json --out` on a fast stream of tiny frames."""
    save_model(make_tiny_model(), model := output_directory / "tiny.safetensors")
    jpegs = [make_jpeg(index) for index in range(100)]
    with serve_http(
        lambda request: send_mjpeg(request, (jpegs[index % 100] for index in iter_paced(3000, count())))
    ) as url:
        command = ["-m", "fyolo", "predict", url, "--model", model, "--json", "--max-det", "1"]
        command += ["--out", output_directory]
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as process:
            for frame_count, _ in enumerate(islice(process.stdout, 100_000), 1):
                if frame_count in (1000, 10_000, 25_000, 50_000, 75_000, 100_000):
                    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                    print(f"{frame_count:7,} frames: {pages * resource.getpagesize() / 1e6:.1f} MB", flush=True)
            process.stdout.close()


if __name__ == "__main__":
    measurements = {"rate": measure_rate, "age": measure_age, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--model")
    parser.add_argument("--video")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measurements[arguments.measurement](arguments, Path(temporary_directory))

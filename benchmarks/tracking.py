"""The measurements in docs/track.md.

pip install --no-deps trackers trackeval
python -m benchmarks.tracking mot DIRECTORY [--model M]...
python -m benchmarks.tracking people|cameras people.mp4 [--model M]...
python -m benchmarks.tracking memory
"""

import argparse
import configparser
import json
import resource
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

import fyolo
from fyolo.runtime.detector import DEFAULT_CONF
from fyolo.tracking.tracker import WEAK_CONF_RATIO, Tracker
from tests.tracking.factories import make_box_detector, make_frame
from tests.video.camera_servers import RtspCamera

MIN_CONF = WEAK_CONF_RATIO * DEFAULT_CONF
ROUND_COUNT = 3
BUNDLED_MODELS = ["m3-fast", "m3-accurate"]


def read_public_detections(sequence, frame_count):
    """Return (xyxy, confidence) for each frame. The scores are unbounded, so each is replaced by its quantile."""
    rows = np.loadtxt(sequence / "det/det.txt", delimiter=",")
    xyxy = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]) - 1
    confidence = (rows[:, 6].argsort().argsort() + 0.5) / len(rows)
    masks = ((rows[:, 0] == number) & (confidence > MIN_CONF) for number in range(1, frame_count + 1))
    return [(xyxy[mask], confidence[mask]) for mask in masks]


def run_fyolo(frames, fps):
    """Return (ids, xyxy) for each frame, and the tracker's CPU seconds for each frame."""
    tracker, results, seconds = Tracker(), [], []
    for index, (xyxy, confidence) in enumerate(frames):
        class_id = np.zeros(len(xyxy), int)
        start = time.thread_time()
        tracks = tracker.update(xyxy, confidence, class_id, index / fps).values()
        results.append(([track.tracker_id for track in tracks], [track.xyxy for track in tracks]))
        seconds.append(time.thread_time() - start)
    return results, seconds


def run_bytetrack(frames, fps, **options):
    import supervision
    from trackers import ByteTrackTracker

    tracker, results, seconds = ByteTrackTracker(frame_rate=fps, **options), [], []
    for xyxy, confidence in frames:
        detections = supervision.Detections(xyxy, confidence=confidence)
        start = time.thread_time()
        tracked = tracker.update(detections)
        seconds.append(time.thread_time() - start)
        is_confirmed = tracked.tracker_id >= 0
        results.append((tracked.tracker_id[is_confirmed], tracked.xyxy[is_confirmed]))
    return results, seconds


def score_sequence(sequence, results):
    """Return TrackEval's HOTA and identity statistics, with MOTChallenge's preprocessing."""
    from trackeval.datasets import MotChallenge2DBox
    from trackeval.metrics import HOTA, Identity

    with TemporaryDirectory() as directory:
        (path := Path(directory, "tracker/data", f"{sequence.name}.txt")).parent.mkdir(parents=True)
        path.write_text(
            "".join(
                f"{number},{tracker_id},{left + 1},{top + 1},{right - left},{bottom - top},1,-1,-1,-1\n"
                for number, (tracker_ids, boxes) in enumerate(results, 1)
                for tracker_id, (left, top, right, bottom) in zip(tracker_ids, boxes, strict=True)
            )
        )
        dataset = MotChallenge2DBox(
            {
                "GT_FOLDER": str(sequence.parent),
                "TRACKERS_FOLDER": directory,
                "BENCHMARK": "MOT16" if sequence.name.startswith("MOT") else "MOT15",
                "SEQ_INFO": {sequence.name: len(results)},
                "SKIP_SPLIT_FOL": True,
                "PRINT_CONFIG": False,
            }
        )
        data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("tracker", sequence.name), "pedestrian")
    return HOTA().eval_sequence(data) | Identity({"PRINT_CONFIG": False}).eval_sequence(data)


def measure_mot(options):
    """Compare the trackers on the same detections. Each frame's time is its minimum over interleaved rounds."""
    from trackeval.metrics import HOTA, Identity

    thresholds = {"track_activation_threshold": DEFAULT_CONF, "high_conf_det_threshold": DEFAULT_CONF}
    trackers = {"fyolo": run_fyolo, "ByteTrack": run_bytetrack, "ByteTrack, 0.25": partial(run_bytetrack, **thresholds)}
    sequences = sorted(path.parent for path in options.path.glob("*/seqinfo.ini"))
    print(f"HOTA/IDF1 on {', '.join(sequence.name for sequence in sequences)}, and on all")
    for model in options.model or ["public", *BUNDLED_MODELS]:
        scores, seconds, frame_count = {name: {} for name in trackers}, Counter(), 0
        detector = None if model == "public" else fyolo.load(model)
        for sequence in sequences:
            (config := configparser.ConfigParser()).read(sequence / "seqinfo.ini")
            if detector:
                stream = detector.stream(sequence / "img1", MIN_CONF, classes="person")
                frames = [(detections.xyxy, detections.confidence) for detections in stream]
            else:
                frames = read_public_detections(sequence, config.getint("Sequence", "seqLength"))
            fps = config.getfloat("Sequence", "frameRate")
            rounds = [{name: run(frames, fps) for name, run in trackers.items()} for _ in range(ROUND_COUNT)]
            frame_count += len(frames)
            for name in trackers:
                scores[name][sequence.name] = score_sequence(sequence, rounds[0][name][0])
                seconds[name] += np.min([runs[name][1] for runs in rounds], axis=0).sum()
        print(f"Detections: {Path(model).name}")
        for name, results in scores.items():
            total = HOTA().combine_sequences(results) | Identity({"PRINT_CONFIG": False}).combine_sequences(results)
            cells = (f"{100 * each['HOTA'].mean():.1f}/{100 * each['IDF1']:.1f}" for each in [*results.values(), total])
            timing = f"{1e6 * seconds[name] / frame_count:.0f} us, {seconds[name] / seconds['ByteTrack']:.2f}x"
            print(f"  {name:16}", *cells, timing, sep="  ", flush=True)


def count_people(options):
    """Count the visitors of people.mp4 at several lines and in a zone, with no class filter."""
    lines = {f"y={y}": (0, y, 768, y) for y in (240, 260, 280, 300)}
    zones = {"zone": (380, 60, 560, 60, 560, 330, 380, 330)}
    for model in options.model or BUNDLED_MODELS:
        counts, person_ids = Counter(), set()
        for detections in fyolo.load(model).track(options.path, lines=lines, zones=zones):
            counts.update((event.region, event.direction) for event in detections.events if event.name == "person")
            person_ids.update(detections.tracker_id[detections.class_name == "person"].tolist())
        cells = (f"{name}: {counts[name, 'in']} in, {counts[name, 'out']} out" for name in lines | zones)
        print(Path(model).name, f"{len(person_ids)} person ids", *cells, sep="; ", flush=True)


def measure_memory(options):
    """Measure the resident memory of `detector.track` while objects keep crossing a line and a zone."""

    def iter_frames():
        for index in range(100_000):
            if (left := 4 * (index % 30)) < 100:
                yield make_frame((left, 20, left + 24, 60))
            else:
                yield make_frame()

    regions = {"lines": {"line": (64, 96, 64, 0)}, "zones": {"zone": (40, 0, 90, 0, 90, 96, 40, 96)}}
    for detections in make_box_detector().track(iter_frames(), fps=10, **regions):
        if (frame_count := detections.frame + 1) in (1000, 10_000, 50_000, 100_000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(
                f"{frame_count:7,} frames: {pages * resource.getpagesize() / 1e6:.1f} MB, {detections.counts}",
                flush=True,
            )


def measure_cameras(options, frame_rate=10, phase_seconds=8):
    """Run `fyolo track` on four RTSP cameras that each show one visitor of people.mp4, and restart the last."""
    height, width = size_hw = 216, 384
    with av.open(options.path) as container:
        clips = []
        for start_seconds in 10, 30, 56, 100:
            container.seek(start_seconds * av.time_base)
            frames = islice((frame for frame in container.decode(video=0) if frame.time >= start_seconds), 20)
            clips.append([frame.to_ndarray(format="rgb24", height=height, width=width) for frame in frames])

    with ExitStack() as stack:
        cameras = [
            RtspCamera(
                Path(stack.enter_context(TemporaryDirectory())),
                frame_rate,
                lambda index, _, loop=clip + clip[::-1]: loop[index % len(loop)],
            )
            for clip in clips
        ]
        start_last_camera = partial(cameras[-1].start_streaming, size_hw)
        for camera in cameras[:-1]:
            stack.enter_context(camera.start_streaming(size_hw))
        (last_camera := stack.enter_context(ExitStack())).enter_context(start_last_camera())
        command = ["-m", "fyolo", "track", *(camera.url for camera in cameras), "--json", "--classes", "person"]
        command += ["--model", *options.model[:1]] if options.model else []
        process = stack.enter_context(subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE))
        stack.callback(process.terminate)
        records = map(json.loads, process.stdout)
        sources = [f"rtsp://{camera.url.rpartition('@')[2]}" for camera in cameras]

        def wait_for_tracks():
            pending = set(sources)
            while pending:
                pending -= {record["source"]} if (record := next(records))["detections"] else set()

        def measure_phase(name):
            frame_counts, tracker_ids = Counter(), {source: set() for source in sources}
            deadline = time.monotonic() + phase_seconds
            while time.monotonic() < deadline:
                frame_counts[(record := next(records))["source"]] += 1
                tracker_ids[record["source"]].update(box["tracker_id"] for box in record["detections"])
            cells = (
                f"{frame_counts[each] / phase_seconds:4.1f} FPS, ids {sorted(tracker_ids[each])}" for each in sources
            )
            print(f"{name:10}", *cells, sep=" | ", flush=True)

        wait_for_tracks()
        measure_phase("All up")
        last_camera.close()
        measure_phase("Stopped")
        last_camera.enter_context(start_last_camera())
        wait_for_tracks()
        measure_phase("Restarted")


if __name__ == "__main__":
    measurements = {"mot": measure_mot, "people": count_people, "memory": measure_memory, "cameras": measure_cameras}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--model", action="append", help="For mot, 'public' selects the sequences' det.txt.")
    arguments = parser.parse_args()
    measurements[arguments.measurement](arguments)

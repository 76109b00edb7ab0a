"""Compare sliced inference with the unsliced model and with supervision's InferenceSlicer, on VisDrone2019-DET val.

    python benchmarks/slicing.py VISDRONE [--model M] [--slice N] [--images N] [--peer-engine ENGINE]

VISDRONE has `images/`, and `labels/` in YOLO format with VisDrone's ten classes. Every third sequence was used to
choose the overlap and the merge rule, and is excluded. Decoding is not timed. By default supervision runs the same
detector, so that only the windows, the threads and the merging differ.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import supervision

import fyolo
from fyolo.data import Sample, open_dataset
from fyolo.evaluation import Prediction, Scores
from fyolo.imaging.image_io import read_image
from fyolo.model.model import Pixels
from fyolo.quantization.calibration import sample_evenly
from fyolo.runtime.slicing import MIN_OVERLAP

NAMES = "person", "vehicle", "other"  # the last is not scored
# pedestrian, people, bicycle, car, van, truck, tricycle, awning-tricycle, bus, motor
VISDRONE_TO_CLASS_ID = np.array([0, 0, 2, 1, 1, 1, 2, 2, 1, 2])
COCO_TO_CLASS_ID = {"person": 0, "car": 1, "truck": 1, "bus": 1}
SCORED_CONF, TIMED_CONF, MAX_DET = 0.005, 0.25, 1000


def load_samples(path: Path, for_tuning: bool = False) -> list[Sample]:
    samples = open_dataset(path).split(None)
    tuning_sequences = set(sorted({sample.path.name[:7] for sample in samples})[::3])
    return [
        replace(sample, class_id=VISDRONE_TO_CLASS_ID[sample.class_id])
        for sample in samples
        if (sample.path.name[:7] in tuning_sequences) == for_tuning
    ]


def create_methods(
    detector: fyolo.Detector, peer_detector: fyolo.Detector, slice_size: int, conf: float
) -> dict[str, Callable[[Pixels], Any]]:
    settings = {"conf": conf, "max_det": MAX_DET, "classes": list(COCO_TO_CLASS_ID), "pixel_format": "rgb"}
    create_slicer = partial(
        supervision.InferenceSlicer,
        lambda window: peer_detector(window, **settings).to_supervision(),
        slice_size,
        round(MIN_OVERLAP * slice_size),
    )
    return {
        "unsliced": partial(detector, **settings),
        "fyolo": partial(detector, slice=slice_size, **settings),
        "supervision": create_slicer(),
        f"supervision, {detector.workers} threads": create_slicer(thread_workers=detector.workers),
    }


def time_call(method: Callable[[Pixels], Any], image: Pixels) -> tuple[Any, float, float]:
    """Return the result, and the wall time and the CPU time of all threads in ms."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    return method(image), 1000 * (time.perf_counter() - wall_start), 1000 * (time.process_time() - cpu_start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--slice", type=int, default=512)
    parser.add_argument("--images", type=int, default=1000, help="the maximum number of images")
    parser.add_argument("--peer-engine", help="the engine that supervision's slicer calls")
    arguments = parser.parse_args()
    detector, samples = fyolo.load(arguments.model), sample_evenly(load_samples(arguments.data), arguments.images)
    to_class_id = np.array([COCO_TO_CLASS_ID.get(name, -1) for name in detector.names])
    peer_detector = fyolo.load(arguments.model, engine=arguments.peer_engine)
    scored_methods, timed_methods = (
        create_methods(detector, peer_detector, arguments.slice, conf) for conf in (SCORED_CONF, TIMED_CONF)
    )
    predictions, times = defaultdict(list), defaultdict(list)
    for sample in samples:
        image = read_image(sample.path)
        for name in scored_methods:
            boxes, *scored_times = time_call(scored_methods[name], image)
            times[name].append([*time_call(timed_methods[name], image)[1:], *scored_times])
            predictions[name].append(Prediction(boxes.xyxy, boxes.confidence, to_class_id[boxes.class_id]))

    print(f"{len(samples)} images, {detector}, slice {arguments.slice}\n")
    time_columns = " | ".join(f"ms at conf {conf} | CPU ms" for conf in (TIMED_CONF, SCORED_CONF))
    print(f"| Method | AP50 | person | vehicle | {time_columns} |\n{'|---' * 8}|")
    for name, rows in predictions.items():
        per_class = Scores(samples, rows, NAMES).per_class
        ap50 = [100 * per_class[each].ap50 for each in NAMES[:2]]
        values = np.mean(ap50), *ap50, *np.median(times[name], 0)
        print(f"| {name} | {' | '.join(f'{value:.1f}' for value in values)} |")


if __name__ == "__main__":
    main()

"""Compare a fixed input shape with one that follows the frame, on center crops of several aspect ratios.

python benchmarks/input_shape.py DATA [--split val] [--model M] [--imgsz N] [--images N]
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import fyolo
from fyolo.data import Sample, open_dataset
from fyolo.evaluation import Prediction, Scores
from fyolo.evaluation.class_mapping import match_classes
from fyolo.evaluation.evaluator import EVALUATION_SETTINGS
from fyolo.imaging.image_io import read_image
from fyolo.quantization.calibration import sample_evenly

ASPECT_RATIOS = {"9:16": 9 / 16, "16:9": 16 / 9, "32:9": 32 / 9}
MIN_VISIBLE_FRACTION = 0.3  # an object with less of its box in the crop is neither a miss nor a false positive


def crop_sample(sample: Sample, aspect_ratio: float) -> tuple[Sample, tuple[slice, slice]]:
    """Return the labels and the rows and columns of the largest centered crop with `aspect_ratio`."""
    full_height, full_width = sample.size_hw
    height, width = (
        min(full_height, round(full_width / aspect_ratio)),
        min(full_width, round(full_height * aspect_ratio)),
    )
    top, left = (full_height - height) // 2, (full_width - width) // 2
    xyxy = (sample.xyxy - [left, top, left, top]).clip(0, [width, height, width, height])
    visible_fraction = (xyxy[:, 2:] - xyxy[:, :2]).prod(1) / (sample.xyxy[:, 2:] - sample.xyxy[:, :2]).prod(1)
    difficult = sample.difficult | (visible_fraction < MIN_VISIBLE_FRACTION)
    cropped = replace(sample, size_hw=(height, width), xyxy=xyxy, difficult=difficult)
    return cropped, (slice(top, top + height), slice(left, left + width))


def score_crops(
    detectors: Sequence[fyolo.Detector], samples: Sequence[Sample], names: Sequence[str], aspect_ratio: float
) -> list[tuple[Scores, float]]:
    """Return each detector's scores, and its median CPU time in ms. The detectors are interleaved."""
    to_data = np.array([-1 if each is None else each for each in match_classes(detectors[0].names, names).to_data])
    crops = [crop_sample(sample, aspect_ratio) for sample in samples]
    predictions, seconds = ([[] for _ in detectors] for _ in range(2))
    for sample, region in crops:
        image = read_image(sample.path)[region]
        for index, detector in enumerate(detectors):
            start = time.thread_time()
            boxes = detector(image, pixel_format="rgb", **EVALUATION_SETTINGS)
            seconds[index].append(time.thread_time() - start)
            prediction = Prediction(boxes.xyxy, boxes.confidence, to_data[boxes.class_id])
            predictions[index].append(prediction.select_rows(prediction.class_id >= 0))
    return [
        (Scores([sample for sample, _ in crops], rows, names), 1000 * float(np.median(times)))
        for rows, times in zip(predictions, seconds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split")
    parser.add_argument("--model")
    parser.add_argument("--imgsz", type=int)
    parser.add_argument("--images", type=int, default=500, help="the maximum number of images")
    arguments = parser.parse_args()
    dataset, detector = open_dataset(arguments.data), fyolo.load(arguments.model, imgsz=arguments.imgsz)
    detectors = fyolo.load(detector.model, imgsz=detector.model.imgsz), detector
    samples = sample_evenly(dataset.split(arguments.split), arguments.images)
    print(f"{len(samples)} images, {detector}\n\n| Frame | Input | AP50 | AP | ms |\n{'|---' * 5}|")
    for name, aspect_ratio in ASPECT_RATIOS.items():
        results = score_crops(detectors, samples, dataset.names, aspect_ratio)
        for each, (scores, milliseconds) in zip(detectors, results, strict=True):
            height, width = each.get_model(scores.samples[0].size_hw).imgsz
            values = 100 * scores.map50, 100 * scores.map, milliseconds
            print(f"| {name} | {height}x{width} | {' | '.join(f'{value:.1f}' for value in values)} |")


if __name__ == "__main__":
    main()

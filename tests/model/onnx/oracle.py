"""Runs an unmodified ONNX file on ONNX Runtime, and decodes its outputs as each family's authors do."""

from typing import NamedTuple

import numpy as np

from fyolo.compiler.targets import get_host_target
from fyolo.model import reference
from fyolo.model.model import Model
from fyolo.runtime.detector import Detector
from fyolo.runtime.engines.onnxruntime import create_session

COMPARED_BOX_COUNT = 20


def run_file(path, model, pixels):
    """Return the file's outputs for RGB `pixels`, normalized as `model.preprocessing` states."""
    session, preprocessing = create_session(str(path)), model.preprocessing
    image = (
        pixels[..., :: -1 if preprocessing.channel_order == "bgr" else 1] / 255 - preprocessing.mean
    ) / preprocessing.std
    feeds = {}
    for value in session.get_inputs():
        batch_size = value.shape[0] if isinstance(value.shape[0], int) else 1
        tensor = image.transpose(2, 0, 1) if len(value.shape) == 4 else np.ones(2)
        feeds[value.name] = np.stack([tensor] * batch_size).astype(np.float16 if "16" in value.type else np.float32)
    return [output.astype(np.float64) for output in session.run(None, feeds)]


def make_cells(imgsz, strides):
    """Return each cell's xy and stride."""
    cells = [(x, y, s) for s in strides for y in range(-(-imgsz[0] // s)) for x in range(-(-imgsz[1] // s))]
    return np.array(cells)[:, :2], np.array(cells)[:, 2:]


def convert_to_xyxy(center, size):
    return np.hstack([center - size / 2, center + size / 2])


def decode_distributions(logits, imgsz, cell_offset):
    cells, strides = (each[: len(logits)] for each in make_cells(imgsz, (8, 16, 32, 64)))
    weights = np.exp(logits.reshape(len(logits), 4, -1))
    distances = weights @ np.arange(weights.shape[2]) / weights.sum(2)
    return np.hstack([cells + cell_offset - distances[:, :2], cells + cell_offset + distances[:, 2:]]) * strides


def decode_outputs(outputs, model):
    """Return xyxy boxes, and their scores for each class."""
    first, class_count, imgsz = outputs[0], model.class_count, model.imgsz
    if first.ndim == 2:  # Paddle's NMS
        rows = first[:, [2, 3, 4, 5, 1, 0]]
    elif model.family == "picodet":
        scores, logits = (
            np.concatenate(each, 1)[0] for each in (outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :])
        )
        return decode_distributions(logits, imgsz, 0.5), scores
    elif model.family == "nanodet":
        return decode_distributions(first[0, :, class_count:], imgsz, 0), first[0, :, :class_count]
    elif model.family == "yolox":
        (cells, strides), rows = make_cells(imgsz, (8, 16, 32)), first[0]
        return convert_to_xyxy((rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4]) * strides), rows[:, 4:5] * rows[
            :, 5:
        ]
    elif first.shape[2] == 5:  # MMDeploy's NMS
        rows = np.column_stack([first[0], outputs[1][0]])
    elif first.shape[2] == model.candidate_count:
        return convert_to_xyxy(first[0, :2].T, first[0, 2:4].T), first[0, 4 : 4 + class_count].T
    elif first.shape[1] == 3 * len(make_cells(imgsz, (8, 16, 32))[0]):  # YOLOv5
        return convert_to_xyxy(first[0, :, :2], first[0, :, 2:4]), first[0, :, 4:5] * first[0, :, 5 : 5 + class_count]
    else:
        rows = first[0]
    return rows[:, :4], np.eye(class_count)[rows[:, 5].astype(int)] * rows[:, 4:5]


def measure_disagreement(detector, path, image):
    """Return how many boxes were compared, and the largest differences in pixels and in score.

    Each of the file's best boxes is compared with the nearest of the detector's, without NMS. Where the file has not
    selected among its boxes, each of the detector's best is also compared with the nearest of the file's.
    """
    pixels, (height, width) = detector.preprocess_image(image), detector.model.imgsz
    boxes, scores = decode_outputs(run_file(path, detector.model, pixels), detector.model)
    boxes = boxes.clip(0, (width, height) * 2)
    scores = scores * (boxes[:, 2:] > boxes[:, :2]).all(1, keepdims=True)
    box_ids, class_ids = np.unravel_index(np.argsort(-scores, None)[:1000], scores.shape)
    expected = np.column_stack([boxes[box_ids], scores[box_ids, class_ids], class_ids])
    expected = expected[expected[:, 4] > 0]
    detections = detector(
        pixels, conf=expected[-1, 4] / 2 if len(expected) else 0.25, iou=1, max_det=30_000, pixel_format="rgb"
    )
    actual = np.column_stack([detections.xyxy, detections.confidence, detections.class_id])
    pairs = [(expected[:COMPARED_BOX_COUNT], actual)]
    if len(boxes) == detector.model.candidate_count:
        pairs.append((actual[:COMPARED_BOX_COUNT], expected))
    errors = [np.zeros(6)]
    for rows, others in pairs:
        for row in rows:
            differences = abs(others[others[:, 5] == row[5]] - row)
            errors.append(differences[(differences @ [1, 1, 1, 1, 100, 0]).argmin()])
    return len(pairs[0][0]), np.max(errors, 0)[:4].max(), np.max(errors, 0)[4]


class ReferenceEngine(NamedTuple):
    """Runs the NumPy reference, which spares a test the network's compilation."""

    model: Model
    name: str = "reference"
    detail: str = "fp32"

    def forward(self, pixels):
        return reference.forward(self.model, pixels)


def make_image(imgsz):
    return (
        np.random.default_rng(1).integers(0, 256, (imgsz[0] // 4, imgsz[1] // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )


def assert_boxes_match(model, path, image=None):
    """`model` is a `Model` or a `Detector`. The tolerances are those that docs/onnx.md states."""
    detector = model if isinstance(model, Detector) else Detector(model, ReferenceEngine, get_host_target(None))
    image = make_image(detector.model.imgsz) if image is None else image
    box_count, pixel_error, score_error = measure_disagreement(detector, path, image)
    assert box_count >= 5
    assert pixel_error < 0.5
    assert score_error < 0.001

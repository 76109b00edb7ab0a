"""Frames with white boxes, and a detector that finds exactly those."""

import numpy as np
from scipy import ndimage

import fyolo
from fyolo.runtime.frames import to_frame
from tests.video.factories import make_tiny_model

NAMES = ["person", "dog", "car"]


def make_frame(*boxes, size_hw=(96, 128)):
    frame = np.zeros((*size_hw, 3), np.uint8)
    for left, top, right, bottom in boxes:
        frame[top:bottom, left:right] = 255
    return frame


def make_box_detector():
    """Return a `Detector` that reports each bright blob as a person with a confidence of 0.9."""

    def detect_blobs(image, settings, pixel_format, slice_size):
        rgb = (image if hasattr(image, "to_rgb") else to_frame(image, pixel_format)).to_rgb()
        blobs = ndimage.find_objects(ndimage.label(rgb[..., 1] > 127)[0])
        xyxy = np.array([(x.start, y.start, x.stop, y.stop) for y, x in blobs], np.float32).reshape(-1, 4)
        confidence, class_id = np.full(len(xyxy), 0.9, np.float32), np.zeros(len(xyxy), int)
        return fyolo.Detections(xyxy, confidence, class_id, NAMES, rgb.shape[:2], lambda: rgb)

    detector = fyolo.load(make_tiny_model(), names=NAMES)
    detector._detect_image = detect_blobs
    return detector

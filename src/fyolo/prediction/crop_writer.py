"""Write crops of detected objects to `crops/CLASS/`, without overwriting any file."""

import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from fyolo.errors import OutputError
from fyolo.imaging.image_io import encode_image
from fyolo.runtime.detections import Detections
from fyolo.tracking.boxes import find_touched_edges

_MAX_CLASS_NAME_LENGTH = 60  # characters; at 4 bytes each, within the file name limit of 255 bytes
_EDGE_PENALTY = 0.5  # a box at the frame's edge probably shows only part of its object
_MIN_QUALITY_GAIN = 1.05  # cropping converts the whole frame to RGB, so it is skipped for a smaller gain


@dataclass
class _BestCrop:
    quality: float
    image: Image.Image
    class_name: str = ""


class TrackCropWriter:
    """Keeps the best crop of each track of the video `name`, and writes it as `crops/CLASS/STEM_ID.jpg`."""

    def __init__(self, output_directory: Path, name: PurePath) -> None:
        self._output_directory, self._name = output_directory, name
        self._best_crops: dict[int, _BestCrop] = {}  # by tracker id

    def add_frame(self, detections: Detections) -> None:
        tracker_ids, qualities = np.asarray(detections.tracker_id).tolist(), _estimate_quality(detections)
        improved = [
            index
            for index, tracker_id in enumerate(tracker_ids)
            if tracker_id not in self._best_crops
            or qualities[index] > _MIN_QUALITY_GAIN * self._best_crops[tracker_id].quality
        ]
        for index, crop in zip(improved, detections[improved].crop_boxes() if improved else [], strict=True):
            self._best_crops[tracker_ids[index]] = _BestCrop(qualities[index], crop)
        for tracker_id, class_name in zip(tracker_ids, detections.class_name, strict=True):
            self._best_crops[tracker_id].class_name = class_name

    def flush_tracks(self, active_ids: Container[int] = ()) -> None:
        """Write and release the crops of all tracks but `active_ids`."""
        for tracker_id in [tracker_id for tracker_id in self._best_crops if tracker_id not in active_ids]:
            best, name = self._best_crops.pop(tracker_id), self._name.with_name(f"{self._name.stem}_{tracker_id}.jpg")
            _write_crop(self._output_directory, best.class_name, name, best.image)


def write_crops(output_directory: Path, name: PurePath, detections: Detections) -> None:
    """Write each box of the image `name` as `crops/CLASS/STEM_N.jpg`, with N from 1 in descending confidence."""
    crops = detections.crop_boxes() if len(detections) else []
    for box_number, (crop, class_name) in enumerate(zip(crops, detections.class_name, strict=True), 1):
        _write_crop(output_directory, class_name, name.with_name(f"{name.stem}_{box_number}.jpg"), crop)


def _estimate_quality(detections: Detections) -> list[float]:
    """Return a score for each box that is high if it is confident, large and entirely in the frame."""
    is_at_edge = [any(find_touched_edges(xyxy, detections.size_hw)) for xyxy in detections.xyxy.tolist()]
    size = np.sqrt(detections.xywh[:, 2:].prod(axis=1))
    return list(detections.confidence * size * np.where(is_at_edge, _EDGE_PENALTY, 1))


def _write_crop(output_directory: Path, class_name: str, name: PurePath, crop: Image.Image) -> None:
    """Write `crop` as `crops/CLASS/NAME`. If that exists, the stem gets a suffix such as ~2."""
    class_directory = re.sub(r"[^\w -]", "_", class_name)[:_MAX_CLASS_NAME_LENGTH].strip() or "_"
    path = first_path = output_directory / "crops" / class_directory / name
    content, attempt = encode_image(crop, name), 1
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while not _create_file(path, content):
            attempt += 1
            path = first_path.with_stem(f"{first_path.stem}~{attempt}")
    except OSError as error:
        raise OutputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from error


def _create_file(path: Path, content: bytes) -> bool:
    """Write `content` to a new file, or return False if `path` exists."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True

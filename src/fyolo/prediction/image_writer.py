"""Write annotated images and YOLO labels to a directory, without overwriting any file."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np

from fyolo.errors import OutputError
from fyolo.files import atomic_write, read_text, write_bytes
from fyolo.imaging.image_io import ENCODINGS, encode_image
from fyolo.model.class_names import MAX_NAMES_BYTES
from fyolo.prediction.crop_writer import write_crops
from fyolo.runtime.detections import Detections
from fyolo.runtime.sources import SourceFile

Commit = Callable[[], None]


@dataclass
class ImageWriter:
    output_directory: Path
    labels: bool = False
    confidences: bool = False
    crops: bool = False
    renamed: int = field(default=0, init=False)
    _collision_counts: Counter[PurePath] = field(default_factory=Counter, init=False)

    def write_class_names(self, names: Sequence[str]) -> None:
        """Write `labels/classes.txt`, or raise `OutputError` if it exists and gives the class ids other names."""
        path = self.output_directory / "labels" / "classes.txt"
        lines = [" ".join(name.split()) or str(class_id) for class_id, name in enumerate(names)]
        if not os.path.lexists(path):
            write_bytes(path, "".join(f"{line}\n" for line in lines).encode())
        elif [line.strip() for line in read_text(path, OutputError, MAX_NAMES_BYTES).strip().split("\n")] != lines:
            raise OutputError(
                f"{path}: lists other classes than the model's, so the new labels would get wrong names. "
                "Pass a different --out."
            )

    def prepare_write(self, image: SourceFile, detections: Detections) -> Commit:
        """Draw and encode on the current thread, and return the write step, which must run in input order."""
        name = PurePath(image.name)
        if name.suffix.lower() not in ENCODINGS:
            name = name.with_suffix(".jpg")
        files = {self.output_directory / name: encode_image(detections.plot(), name)}
        if self.labels:
            files[self.output_directory / "labels" / name.with_suffix(".txt")] = format_yolo_labels(
                detections, self.confidences
            ).encode()
        if self.crops:
            write_crops(self.output_directory, name, detections)
        return lambda: self._write_files(name, files)

    def _write_files(self, name: PurePath, files: dict[Path, bytes]) -> None:
        """Write `files`. If any path exists, all get the same unused suffix, so that an image and its labels match."""
        paths = list(files)
        while any(map(os.path.lexists, paths)):
            self._collision_counts[name] += 1
            paths = [path.with_stem(f"{path.stem}~{self._collision_counts[name] + 1}") for path in files]
        self.renamed += paths != list(files)
        for path, content in zip(paths, files.values(), strict=True):
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(content)


def format_yolo_labels(detections: Detections, confidences: bool) -> str:
    """Return a line for each box: its class id, its center and size as fractions of the image, and any tracker id."""
    corners = detections.xyxy.reshape(-1, 2, 2) / detections.size_hw[::-1]
    columns = [corners.mean(axis=1), corners[:, 1] - corners[:, 0], *[detections.confidence] * confidences]
    rows = zip(detections.class_id.tolist(), np.column_stack(columns).tolist(), strict=True)
    lines = [f"{class_id} {' '.join(f'{value:.6f}' for value in row)}" for class_id, row in rows]
    if detections.tracker_id is not None:
        lines = [f"{line} {tracker_id}" for line, tracker_id in zip(lines, detections.tracker_id.tolist(), strict=True)]
    return "".join(f"{line}\n" for line in lines)

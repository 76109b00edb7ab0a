"""Write a model-labeled dataset: unchanged copies of the images, and COCO JSON in the layout that CVAT imports."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from fyolo.errors import OutputError
from fyolo.files import write_bytes
from fyolo.imaging.discovery import is_ignored_file
from fyolo.prediction.image_writer import Commit
from fyolo.runtime.detections import Detections
from fyolo.runtime.sources import SourceFile

IMAGE_DIRECTORY = PurePath("images", "default")
ANNOTATION_FILE = PurePath("annotations", "instances_default.json")


class DatasetWriter:
    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self._directory = directory
        self.category_ids = {name: index for index, name in enumerate(dict.fromkeys(class_names), 1)}
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self._stem_counts: Counter[str] = Counter()

    def prepare_write(self, image: SourceFile, detections: Detections) -> Commit:
        """Return the write step, which must run in input order. It retains no pixels."""
        rows, size_hw = list(detections), detections.size_hw

        def add_image() -> None:
            name, image_id = self._choose_name(PurePath(image.name)), len(self.images) + 1
            (path := self._directory / IMAGE_DIRECTORY / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image.source, path)
            self.images.append({"id": image_id, "file_name": name, "width": size_hw[1], "height": size_hw[0]})
            for (left, top, right, bottom), confidence, _, class_name in rows:
                width, height = round(right - left, 2), round(bottom - top, 2)
                if width > 0 and height > 0:
                    self.annotations.append(
                        {
                            "id": len(self.annotations) + 1,
                            "image_id": image_id,
                            "category_id": self.category_ids[class_name],
                            "bbox": [left, top, width, height],
                            "area": round(width * height, 2),
                            "segmentation": [],
                            "iscrowd": 0,
                            "score": confidence,
                        }
                    )

        return add_image

    def write_annotations(self, description: str) -> None:
        content = {
            "info": {"description": description},
            "licenses": [],
            "categories": [{"id": index, "name": name} for name, index in self.category_ids.items()],
            "images": self.images,
            "annotations": self.annotations,
        }
        write_bytes(self._directory / ANNOTATION_FILE, json.dumps(content).encode())

    def _choose_name(self, name: PurePath) -> str:
        """CVAT identifies an image by its path without the suffix, and some file systems ignore case."""
        unique_name = name
        while self._stem_counts[key := str(unique_name.with_suffix("")).casefold()]:
            self._stem_counts[key] += 1
            unique_name = name.with_stem(f"{unique_name.stem}~{self._stem_counts[key]}")
        self._stem_counts[key] = 1
        return unique_name.as_posix()


@contextmanager
def create_dataset(output_directory: Path, class_names: Sequence[str], description: str) -> Iterator[DatasetWriter]:
    """Yield a writer. The dataset appears in `output_directory` if the block succeeds and adds an image."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if not all(path.name.startswith(".") or is_ignored_file(path.name) for path in output_directory.iterdir()):
            raise OutputError(f"{output_directory}: is not empty, and may contain corrected labels. Pass a new --out.")
        with TemporaryDirectory(prefix=".partial-", dir=output_directory) as staging_directory:
            yield (writer := DatasetWriter(Path(staging_directory), class_names))
            if writer.images:
                writer.write_annotations(description)
                for name in (IMAGE_DIRECTORY.parts[0], ANNOTATION_FILE.parts[0]):
                    Path(staging_directory, name).rename(output_directory / name)
    except OSError as error:
        raise OutputError(f"{output_directory}: cannot be written ({error.strerror}). Pass another --out.") from error

"""Read, detect and encode images on all cores, and yield the results in input order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

from fyolo.errors import ImageError
from fyolo.imaging.image_io import read_first_frame
from fyolo.model.model import Pixels
from fyolo.parallel import ordered_map
from fyolo.prediction.image_writer import Commit
from fyolo.runtime.detections import Detections
from fyolo.runtime.sources import SourceFile


class Writer(Protocol):
    def prepare_write(self, image: SourceFile, detections: Detections) -> Commit: ...


class ImageResult(NamedTuple):
    image: SourceFile
    outcome: Detections | ImageError
    has_several_frames: bool = False


def detect_images(
    detect: Callable[[Pixels], Detections], images: Iterable[SourceFile], writer: Writer | None, workers: int
) -> Iterator[ImageResult]:
    """Yield each image with its detections, after `writer` has saved them, or with the error from reading it."""

    def process_image(image: SourceFile) -> tuple[ImageResult, Commit | None]:
        try:
            rgb, has_several_frames = read_first_frame(image.source)
        except ImageError as error:
            return ImageResult(image, error), None
        detections = detect(rgb)
        commit = writer.prepare_write(image, detections) if writer else None
        detections = replace(detections, image=image.read_pixels)  # a queued result retains no pixels
        return ImageResult(image, detections, has_several_frames), commit

    for result, commit in ordered_map(process_image, images, workers):
        if commit:
            commit()
        yield result

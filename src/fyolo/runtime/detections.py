"""The result of detection in one image."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from fyolo.errors import MissingExtraError
from fyolo.files import StrPath, write_bytes
from fyolo.imaging.image_io import ImageSource, encode_image
from fyolo.model.graph import Size
from fyolo.model.model import Floats, Pixels
from fyolo.runtime.frames import to_frame

if TYPE_CHECKING:
    import supervision

_MAX_NOTEBOOK_SIDE = 1024  # pixels


class Detection(NamedTuple):
    """One box as Python values. `xyxy` is rounded to 2 decimals, and `confidence` to 4."""

    xyxy: list[float]
    confidence: float
    class_id: int
    name: str


class ClassNames(list[str]):
    """A list that also acts as supervision's array: comparing it with a name returns a mask, and a mask indexes it."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return ClassNames(super().__getitem__(key))
        return ClassNames(np.array(self, object)[key]) if np.ndim(key) else super().__getitem__(key)

    def tolist(self) -> list[str]:
        return list(self)


@dataclass(slots=True, eq=False, repr=False)
class Detections:
    """Parallel arrays in descending confidence, in pixels of the EXIF-transposed image.

    Indexing selects boxes, and iteration yields a `Detection` for each.
    """

    xyxy: Floats  # (n, 4): left, top, right, bottom
    confidence: Floats
    class_id: NDArray[np.integer]
    names: Sequence[str]  # of all the model's classes, by class_id
    size_hw: Size
    image: Callable[[], Pixels]  # returns the input as RGB; called only to draw or crop
    tracker_id: NDArray[np.integer] | None = field(default=None, kw_only=True)  # None outside `Detector.track`

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, key: int | slice | ArrayLike) -> Detections:
        """Return the boxes that `key` selects: a mask, a slice, an index or a list of indices."""
        rows = np.atleast_1d(np.arange(len(self))[key])  # type: ignore[index]
        return replace(
            self,
            xyxy=self.xyxy[rows],
            confidence=self.confidence[rows],
            class_id=self.class_id[rows],
            tracker_id=None if self.tracker_id is None else self.tracker_id[rows],
        )

    def __iter__(self) -> Iterator[Detection]:
        xyxy, confidence = self.xyxy.astype(float).round(2), self.confidence.astype(float).round(4)
        return map(Detection, xyxy.tolist(), confidence.tolist(), self.class_id.tolist(), self.class_name, strict=True)

    def __repr__(self) -> str:
        return f"<Detections in {self.size_hw[1]}x{self.size_hw[0]}: {self.summary()}>"

    @property
    def class_name(self) -> ClassNames:
        """The class name of each box. `detections[detections.class_name == "person"]` selects one class."""
        return ClassNames(self.names[index] for index in self.class_id.tolist())

    @property
    def xywh(self) -> Floats:
        """(n, 4): center x, center y, width and height in pixels, as in Ultralytics."""
        top_left, bottom_right = self.xyxy[:, :2], self.xyxy[:, 2:]
        return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])

    def summary(self) -> str:
        """Return the box count of each class, such as "2 person, 1 dog"."""
        counts = Counter(self.class_name).most_common()
        return ", ".join(f"{count} {'of class ' * name.isdigit()}{name}" for name, count in counts) or "nothing"

    def to_dict(self) -> dict[str, Any]:
        """Return the `width`, `height` and `detections` of `to_json`."""
        rows = [row._asdict() for row in self]
        if self.tracker_id is not None:
            for row, tracker_id in zip(rows, self.tracker_id.tolist(), strict=True):
                row["tracker_id"] = tracker_id
        return {"width": self.size_hw[1], "height": self.size_hw[0], "detections": rows}

    def to_json(self, source: str | None = None, frame: int = 0) -> str:
        """Return the line that `fyolo predict --json` prints."""
        return json.dumps({"source": source, "frame": frame, **self.to_dict()})

    def to_supervision(self) -> "supervision.Detections":  # noqa: UP037 (quoted, so that `inspect` can read it)
        """Return a `supervision.Detections`, with `class_name` in its data."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise MissingExtraError(f"{error.name} is missing. Run: pip install supervision") from error
        return supervision.Detections(
            xyxy=self.xyxy.copy(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.astype(int),
            tracker_id=None if self.tracker_id is None else self.tracker_id.astype(int),
            data={"class_name": np.array(self.class_name, str)},
        )

    def plot(self, image: ImageSource | Pixels | None = None, pixel_format: str = "bgr") -> Image.Image:
        """Return a new RGB PIL image with the boxes drawn on the detector's input, or on `image`.

        Boxes are scaled to the size of `image`. If it is an array, `pixel_format` is its layout.
        """
        from fyolo.imaging.draw import draw_boxes

        rgb, xyxy = self._scale_to_image(image, pixel_format)
        return draw_boxes(rgb, xyxy, self.class_id, [f"{row.name} {row.confidence:.2f}" for row in self])

    def crop_boxes(self, image: ImageSource | Pixels | None = None, pixel_format: str = "bgr") -> list[Image.Image]:
        """Return a new RGB PIL image for each box, cropped from the detector's input or, as in `plot`, from `image`.

        Boxes are rounded outward to whole pixels and clipped to the image. A crop is at least 1x1.
        """
        rgb, xyxy = self._scale_to_image(image, pixel_format)
        size = np.array(rgb.shape[1::-1])
        top_left = np.floor(xyxy[:, :2]).clip(0, size - 1)
        bottom_right = np.ceil(xyxy[:, 2:]).clip(top_left + 1, size)
        boxes = np.hstack([top_left, bottom_right]).astype(int)
        return [Image.fromarray(rgb[top:bottom, left:right].copy()) for left, top, right, bottom in boxes]

    def save(self, path: StrPath, image: ImageSource | Pixels | None = None, pixel_format: str = "bgr") -> Path:
        """Write the result of `plot` to `path`, in the format of its suffix."""
        path = Path(path)
        write_bytes(path, encode_image(self.plot(image, pixel_format), path))
        return path

    def _repr_jpeg_(self) -> bytes:
        """Return the image that Jupyter displays. It is downscaled before drawing, so that labels stay legible."""
        thumbnail = Image.fromarray(self.image())
        thumbnail.thumbnail((_MAX_NOTEBOOK_SIDE, _MAX_NOTEBOOK_SIDE))
        return encode_image(self.plot(thumbnail), Path("detections.jpg"))

    def _scale_to_image(
        self, image: ImageSource | Pixels | None, pixel_format: str
    ) -> tuple[Pixels, NDArray[np.floating]]:
        """Return `image` (default: the detector's input) as RGB, and `xyxy` in its pixels."""
        rgb = self.image() if image is None else to_frame(image, pixel_format).to_rgb()
        return rgb, self.xyxy * np.tile(np.divide(rgb.shape[1::-1], self.size_hw[::-1]), 2)

"""The decoder: how a graph's outputs become boxes and scores.

A head reads one output. For each cell and anchor, that tensor contains the box coder's fields, then the score coder's
objectness or background logit if it has one, then one logit for each class. Three combinations have a name, `kind`:

| kind     | box coder                     | score coder                       |
|----------|-------------------------------|-----------------------------------|
| `region` | YOLO, anchors in cells        | softmax, times objectness         |
| `yolo`   | YOLO, anchors in input pixels | sigmoid, times objectness         |
| `ssd`    | SSD, anchors in fractions     | softmax that includes background  |

The coders are formulas over `Math`, which every back end evaluates on its own values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import batched
from math import inf
from operator import add
from typing import Any, Literal, Protocol, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fyolo.errors import ModelError
from fyolo.model.graph import Size
from fyolo.model.math_ops import Math

Anchors = tuple[tuple[float, float], ...]  # width, height
HeadKind = Literal["region", "yolo", "ssd"]

BOX_FIELD_COUNT = 5  # the fields before the class logits, in a head of any `HeadKind`
SSD_CENTER_VARIANCE = 0.1
SSD_SIZE_VARIANCE = 0.2
MAX_DFL_BINS = 64


class BoxCoder(ABC):
    """Decodes a candidate's box. The compiled decoder runs it only on candidates that can pass the threshold."""

    type: str  # the name in model files
    anchors: Anchors
    anchor_unit: Literal["cell", "pixel", "input"]

    @property
    def field_count(self) -> int:
        return 4

    def check_fields(self) -> None:
        if not self.anchors or not all(0 < size < inf for anchor in self.anchors for size in anchor):
            raise ModelError(f"a head's anchors must be positive numbers, not {str(self.anchors)[:60]}")

    def get_priors(self, grid: Size, imgsz: Size) -> list[tuple[float, float]]:
        """Return the anchors' widths and heights as fractions of the input."""
        rows, columns = {"cell": grid, "pixel": imgsz, "input": (1, 1)}[self.anchor_unit]
        return [(width / columns, height / rows) for width, height in self.anchors]

    @abstractmethod
    def decode_xyxy(
        self, fields: Sequence[Any], cell_xy: Sequence[Any], grid: Size, prior_wh: Sequence[Any], math: Math
    ) -> tuple[Any, Any, Any, Any]:
        """Return left, top, right and bottom as fractions of the input, from `field_count` raw `fields`."""


class CenterSizeBoxCoder(BoxCoder):
    """The fields are x and y offsets from the cell, then encodings of the width and height relative to the anchor."""

    @abstractmethod
    def decode_axis(self, offset: Any, size_field: Any, cell: Any, cell_count: int, prior: Any, math: Math) -> Any:
        """Return the center and the size along one axis, as fractions of the input."""

    def decode_xyxy(
        self, fields: Sequence[Any], cell_xy: Sequence[Any], grid: Size, prior_wh: Sequence[Any], math: Math
    ) -> tuple[Any, Any, Any, Any]:
        x, width = self.decode_axis(fields[0], fields[2], cell_xy[0], grid[1], prior_wh[0], math)
        y, height = self.decode_axis(fields[1], fields[3], cell_xy[1], grid[0], prior_wh[1], math)
        return x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5


@dataclass(frozen=True)
class YoloBoxCoder(CenterSizeBoxCoder):
    """YOLOv2 to v4. A center can lie anywhere in a square of `scale_xy` cells around the center of its cell."""

    anchors: Anchors
    anchor_unit: Literal["cell", "pixel"] = "pixel"
    scale_xy: float = 1.0
    type: Literal["yolo"] = "yolo"

    def check_fields(self) -> None:
        super().check_fields()
        if not 0 < self.scale_xy < inf:
            raise ModelError(f"a head's scale_xy must be a positive number, not {self.scale_xy}")

    def decode_axis(self, offset: Any, size_field: Any, cell: Any, cell_count: int, prior: Any, math: Math) -> Any:
        cell_offset = math.sigmoid(offset) * self.scale_xy - (self.scale_xy - 1) / 2
        return (cell + cell_offset) / cell_count, math.exp(size_field) * prior


@dataclass(frozen=True)
class Yolov5BoxCoder(CenterSizeBoxCoder):
    """YOLOv5, v7 and Darknet's `new_coords`. The size is from 0 to 4 times the anchor's."""

    anchors: Anchors
    scale_xy: float = 2.0  # as in `YoloBoxCoder`
    type: Literal["yolov5"] = "yolov5"

    anchor_unit = "pixel"

    def check_fields(self) -> None:
        YoloBoxCoder(self.anchors, scale_xy=self.scale_xy).check_fields()

    def decode_axis(self, offset: Any, size_field: Any, cell: Any, cell_count: int, prior: Any, math: Math) -> Any:
        size_root = math.sigmoid(size_field) * 2
        center = cell + math.sigmoid(offset) * self.scale_xy - (self.scale_xy - 1) / 2
        return center / cell_count, size_root * size_root * prior


@dataclass(frozen=True)
class SsdBoxCoder(CenterSizeBoxCoder):
    anchors: Anchors
    type: Literal["ssd"] = "ssd"

    anchor_unit = "input"

    def decode_axis(self, offset: Any, size_field: Any, cell: Any, cell_count: int, prior: Any, math: Math) -> Any:
        center = (cell + 0.5) / cell_count + offset * SSD_CENTER_VARIANCE * prior
        return center, math.exp(size_field * SSD_SIZE_VARIANCE) * prior


@dataclass(frozen=True, kw_only=True)
class AnchorFreeBoxCoder(BoxCoder):
    """One box for each cell. Its only anchor is the cell, so `prior_wh` is a cell's size as a fraction of the input."""

    stride: int | None = None  # a cell's side in pixels, if the last cells may extend past the input

    @property
    def anchors(self) -> Anchors:  # type: ignore[override]
        return ((float(self.stride or 1),) * 2,)

    @property
    def anchor_unit(self) -> Literal["cell", "pixel"]:  # type: ignore[override]
        return "pixel" if self.stride else "cell"


@dataclass(frozen=True)
class YoloxBoxCoder(AnchorFreeBoxCoder, CenterSizeBoxCoder):
    type: Literal["yolox"] = "yolox"

    def decode_axis(self, offset: Any, size_field: Any, cell: Any, cell_count: int, prior: Any, math: Math) -> Any:
        return (cell + offset) * prior, math.exp(size_field) * prior


@dataclass(frozen=True)
class CornerBoxCoder(AnchorFreeBoxCoder):
    """The fields are the box's edges as fractions of the input, for a network that decodes its own boxes."""

    type: Literal["corner"] = "corner"

    def decode_xyxy(
        self, fields: Sequence[Any], cell_xy: Sequence[Any], grid: Size, prior_wh: Sequence[Any], math: Math
    ) -> tuple[Any, Any, Any, Any]:
        return fields[0], fields[1], fields[2], fields[3]


@dataclass(frozen=True, kw_only=True)
class EdgeDistanceBoxCoder(AnchorFreeBoxCoder):
    """The box is given by the distances in cells from a point of the cell to its left, top, right and bottom."""

    cell_offset: float = 0.5  # of that point: 0.5 is the cell's center, and 0 its top left corner

    def check_fields(self) -> None:
        super().check_fields()
        if not 0 <= self.cell_offset <= 1:
            raise ModelError(f"a head's cell_offset must be from 0 to 1, not {self.cell_offset}")

    @abstractmethod
    def decode_distances(self, fields: Sequence[Any], math: Math) -> Sequence[Any]: ...

    def decode_xyxy(
        self, fields: Sequence[Any], cell_xy: Sequence[Any], grid: Size, prior_wh: Sequence[Any], math: Math
    ) -> tuple[Any, Any, Any, Any]:
        left, top, right, bottom = self.decode_distances(fields, math)
        x, y, (width, height) = cell_xy[0] + self.cell_offset, cell_xy[1] + self.cell_offset, prior_wh
        return (x - left) * width, (y - top) * height, (x + right) * width, (y + bottom) * height


@dataclass(frozen=True)
class DistanceBoxCoder(EdgeDistanceBoxCoder):
    """The fields are the distances, as in YOLO26, or their logarithms, as in the larger RTMDets."""

    is_logarithmic: bool = False
    type: Literal["distance"] = "distance"

    def decode_distances(self, fields: Sequence[Any], math: Math) -> Sequence[Any]:
        return [math.exp(field) if self.is_logarithmic else field for field in fields[:4]]


@dataclass(frozen=True)
class DflBoxCoder(EdgeDistanceBoxCoder):
    """Distribution focal loss, as in YOLOv8: each distance is the mean bin index under a softmax of its own logits."""

    bin_count: int = 16
    type: Literal["dfl"] = "dfl"

    @property
    def field_count(self) -> int:
        return 4 * self.bin_count

    def check_fields(self) -> None:
        super().check_fields()
        if not 2 <= self.bin_count <= MAX_DFL_BINS:
            raise ModelError(f"a head's bin_count must be from 2 to {MAX_DFL_BINS}, not {self.bin_count}")

    def decode_distances(self, fields: Sequence[Any], math: Math) -> Sequence[Any]:
        distances = []
        for logits in batched(fields[: self.field_count], self.bin_count, strict=True):
            max_logit = reduce(math.maximum, logits)
            weights = [math.exp(logit - max_logit) for logit in logits]
            distances.append(
                reduce(add, (weight * index for index, weight in enumerate(weights))) / reduce(add, weights)
            )
        return distances


class ClassLogits(Protocol):
    """A back end's reductions over the class logits of each candidate."""

    def reduce_max(self) -> Any: ...

    def reduce_sum(self, function: Callable[[Any], Any]) -> Any:
        """Return the sum of `function(logit)` over the classes."""


@dataclass(frozen=True)
class SigmoidScoreCoder:
    """Independent class probabilities. They are multiplied by the sigmoid of an objectness logit, if there is one."""

    extra_logit: Literal["objectness"] | None = "objectness"
    type: Literal["sigmoid"] = "sigmoid"

    def get_logit_bound(self, logits: ClassLogits, extra_logit: Any, math: Math) -> Any:
        """Return an upper bound on the logit of the candidate's scores that needs no exponential."""
        return extra_logit if self.extra_logit else logits.reduce_max()

    def build_score_function(self, logits: ClassLogits, extra_logit: Any, math: Math) -> Callable[[Any], Any]:
        """Return the function from any of the candidate's class logits to their scores."""
        return (lambda x: math.sigmoid(x) * math.sigmoid(extra_logit)) if self.extra_logit else math.sigmoid


@dataclass(frozen=True)
class GeometricMeanScoreCoder:
    """The geometric mean of the sigmoids of the class logit and the objectness logit, as in the second PicoDet."""

    extra_logit: Literal["objectness"] = "objectness"
    type: Literal["geometric_mean"] = "geometric_mean"

    def get_logit_bound(self, logits: ClassLogits, extra_logit: Any, math: Math) -> Any:
        max_logit = logits.reduce_max()
        return math.maximum(max_logit, max_logit * 0.5) + 1  # exceeds logit(sqrt(sigmoid(max_logit)))

    def build_score_function(self, logits: ClassLogits, extra_logit: Any, math: Math) -> Callable[[Any], Any]:
        return lambda x: math.sqrt(math.sigmoid(x) * math.sigmoid(extra_logit))


@dataclass(frozen=True)
class SoftmaxScoreCoder:
    """Mutually exclusive classes. Objectness multiplies the softmax, whereas a background logit is part of it."""

    extra_logit: Literal["objectness", "background"]
    type: Literal["softmax"] = "softmax"

    def get_logit_bound(self, logits: ClassLogits, extra_logit: Any, math: Math) -> Any:
        return logits.reduce_max() - extra_logit if self.extra_logit == "background" else extra_logit

    def build_score_function(self, logits: ClassLogits, extra_logit: Any, math: Math) -> Callable[[Any], Any]:
        has_background = self.extra_logit == "background"
        max_logit = math.maximum(logits.reduce_max(), extra_logit) if has_background else logits.reduce_max()
        total = logits.reduce_sum(lambda x: math.exp(x - max_logit))
        factor = (
            1 / (total + math.exp(extra_logit - max_logit)) if has_background else math.sigmoid(extra_logit) / total
        )
        return lambda x: math.exp(x - max_logit) * factor


AnyBoxCoder = (
    YoloBoxCoder | Yolov5BoxCoder | SsdBoxCoder | YoloxBoxCoder | CornerBoxCoder | DistanceBoxCoder | DflBoxCoder
)
AnyScoreCoder = SigmoidScoreCoder | GeometricMeanScoreCoder | SoftmaxScoreCoder


@dataclass(frozen=True)
class Head:
    output: str  # a key of `Graph.outputs`
    box_coder: AnyBoxCoder
    score_coder: AnyScoreCoder

    @classmethod
    def from_kind(cls, output: str, kind: HeadKind, anchors: Anchors, scale_xy: float = 1.0) -> Head:
        match kind:
            case "region":
                return cls(output, YoloBoxCoder(anchors, "cell", scale_xy), SoftmaxScoreCoder("objectness"))
            case "yolo":
                return cls(output, YoloBoxCoder(anchors, "pixel", scale_xy), SigmoidScoreCoder("objectness"))
            case "ssd":
                return cls(output, SsdBoxCoder(anchors), SoftmaxScoreCoder("background"))

    @property
    def kind(self) -> str:
        """The `HeadKind` of this combination of coders or, for any other, their types joined by "+"."""
        kinds = (k for k in get_args(HeadKind) if self == Head.from_kind(self.output, k, self.anchors, self.scale_xy))
        return next(kinds, f"{self.box_coder.type}+{self.score_coder.type}")

    @property
    def anchors(self) -> Anchors:
        return self.box_coder.anchors

    @property
    def scale_xy(self) -> float:
        return self.box_coder.scale_xy if isinstance(self.box_coder, YoloBoxCoder) else 1.0

    @property
    def class_offset(self) -> int:
        """The index of the first class logit among a candidate's fields."""
        return self.box_coder.field_count + (self.score_coder.extra_logit is not None)

    def count_channels(self, class_count: int) -> int:
        return len(self.anchors) * (self.class_offset + class_count)


@dataclass(frozen=True)
class Decoder:
    """One head for each output of the graph, in order, and the rule that selects the final boxes.

    "nms" is per-class non-maximum suppression. "top_k" takes the highest scores, for models that predict no duplicates.
    """

    heads: tuple[Head, ...]
    class_count: int
    selector: Literal["nms", "top_k"] = "nms"

    def get_iou_threshold(self, iou: float) -> float:
        """Return the threshold at which NMS equals the selector, given the caller's `iou`."""
        return iou if self.selector == "nms" else 1.0


def box_iou(boxes: ArrayLike, others: ArrayLike, crowd: ArrayLike = False) -> NDArray[np.float64]:
    """Return the IoU of each of `boxes` with each of `others`. Where `crowd` is set, divide by the box's own area."""
    first, second = np.asarray(boxes, np.float64)[..., None, :], np.asarray(others, np.float64)
    sizes = np.minimum(first[..., 2:], second[:, 2:]) - np.maximum(first[..., :2], second[:, :2])
    intersection, area = sizes.clip(0).prod(-1), (first[..., 2:] - first[..., :2]).prod(-1)
    union = np.where(crowd, area, area + (second[:, 2:] - second[:, :2]).prod(-1) - intersection)
    return np.asarray(intersection / np.maximum(union, np.finfo(np.float64).tiny))

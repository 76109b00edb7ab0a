"""The layouts of outputs that are already decoded, recognized by their shapes.

They serve a file that another runtime runs as it is, and whose head `match_decoder` does not recognize.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from fyolo.errors import ModelError, OptionError
from fyolo.model.graph import Size
from fyolo.model.math_ops import Array
from fyolo.model.onnx.metadata import count_keypoint_fields
from fyolo.model.onnx.protobuf import UnsupportedModelError

MAX_ROWS = 1000  # of an output that the graph has already selected
_STRIDES = (4, 8, 16, 32, 64, 128)
_YOLOV5_ANCHOR_COUNT = 3

#: From the file's outputs to xyxy boxes in pixels, (candidates, 4), and scores, (candidates, classes).
ReadOutputs = Callable[[Sequence[Array]], tuple[Array, Array]]


class OutputLayout(NamedTuple):
    read_outputs: ReadOutputs
    selector: Literal["nms", "top_k"]
    exporter: Literal["ultralytics", "paddle", "mmdeploy"]


def match_output_layout(
    shapes: Sequence[tuple[int, ...]],
    imgsz: Size,
    metadata: Mapping[str, str],
    class_count: int | None,
    has_selection: bool,
) -> OutputLayout:
    """`has_selection` is whether the graph selects boxes. Its rows then have class ids, and need `class_count`."""
    cell_counts = [math.prod(-(-size // stride) for size in imgsz) for stride in _STRIDES]
    totals = {sum(cell_counts[start:stop]) for start, stop in combinations(range(len(_STRIDES) + 1), 2)}
    anchor_totals = {_YOLOV5_ANCHOR_COUNT * total for total in totals}
    extra_count = count_keypoint_fields(metadata) + sum(shape[1] for shape in shapes[1:] if len(shape) == 4)

    def select_rows(read_rows: Callable[[Sequence[Array]], Array]) -> ReadOutputs:
        if class_count is None:
            raise OptionError("The outputs of this file do not show how many classes it has. Pass --names.")
        return lambda outputs: _expand_rows(read_rows(outputs), class_count)

    match shapes if metadata.get("task", "detect") in ("detect", "segment", "pose") else None:
        case [(1, _, field_count), *_] if has_selection and field_count == 6 + extra_count:
            return OutputLayout(select_rows(lambda outputs: outputs[0][0]), "top_k", "ultralytics")
        case [(1, count, field_count), *_] if count in anchor_totals and count > field_count > 5 + extra_count:
            return OutputLayout(partial(_read_yolov5_rows, stop=field_count - extra_count), "nms", "ultralytics")
        case [(1, field_count, count), *_] if count in totals and field_count > 4 + extra_count and not has_selection:
            return OutputLayout(partial(_read_columns, stop=field_count - extra_count), "nms", "ultralytics")
        case [(_, 6), (1,)]:
            return OutputLayout(select_rows(lambda outputs: outputs[0][:, [2, 3, 4, 5, 1, 0]]), "top_k", "paddle")
        case [(1, count, 5), (1, label_count)] if count == label_count:
            read_outputs = select_rows(lambda outputs: np.column_stack([outputs[0][0], outputs[1][0]]))
            return OutputLayout(read_outputs, "top_k", "mmdeploy")
    raise UnsupportedModelError(
        None, f"its outputs {str(list(map(list, shapes)))[:200]} are not laid out as in a supported family"
    )


def _convert_to_xyxy(xywh: Array) -> Array:
    return np.hstack([xywh[:, :2] - xywh[:, 2:] / 2, xywh[:, :2] + xywh[:, 2:] / 2])


def _read_columns(outputs: Sequence[Array], stop: int) -> tuple[Array, Array]:
    rows = outputs[0][0].T
    return _convert_to_xyxy(rows[:, :4]), rows[:, 4:stop]


def _read_yolov5_rows(outputs: Sequence[Array], stop: int) -> tuple[Array, Array]:
    rows = outputs[0][0]
    return _convert_to_xyxy(rows[:, :4]), rows[:, 4:5] * rows[:, 5:stop]


def _expand_rows(rows: Array, class_count: int) -> tuple[Array, Array]:
    """Return `MAX_ROWS` candidates, from rows of xyxy, score and class id. A negative id marks padding."""
    rows = rows[rows[:, 5] >= 0][:MAX_ROWS]
    if (rows[:, 5] >= class_count).any():
        raise ModelError(f"The model output class id {rows[:, 5].max():g}, but has {class_count} names. Pass --names.")
    boxes, scores = np.zeros((MAX_ROWS, 4), np.float32), np.zeros((MAX_ROWS, class_count), np.float32)
    boxes[: len(rows)] = rows[:, :4]
    scores[np.arange(len(rows)), rows[:, 5].astype(int)] = rows[:, 4]
    return boxes, scores

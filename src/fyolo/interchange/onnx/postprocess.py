"""Decoding and NMS as ONNX operators. Candidates are ordered by head, row, column and anchor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fyolo.errors import OptionError
from fyolo.interchange.onnx.graph_builder import FLOAT, Value
from fyolo.model.heads import Head
from fyolo.model.model import Model

MAX_DET = 100_000


@dataclass(frozen=True)
class Nms:
    conf: float = 0.25
    iou: float = 0.45
    max_det: int = 300

    def __post_init__(self) -> None:
        if not (0 <= self.conf <= 1 and 0 <= self.iou <= 1 and 1 <= self.max_det <= MAX_DET):
            raise OptionError(f"conf and iou must be from 0 to 1, and max_det from 1 to {MAX_DET:,}; got {self}.")


def add_decoding(model: Model, raw_heads: list[Value]) -> tuple[Value, Value]:
    """Return xyxy boxes as fractions of the input, (1, 4, candidates), and scores, (1, classes, candidates)."""
    decoded = [_decode_head(model, head, raw) for head, raw in zip(model.heads, raw_heads, strict=True)]
    xyxy, scores = (raw_heads[0].graph.add_op("Concat", *parts, axis=2) for parts in zip(*decoded, strict=True))
    return xyxy, scores


def add_candidates(model: Model, xyxy: Value, scores: Value) -> Value:
    """Return (1, 4 + classes, candidates): center and size in input pixels, then the scores."""
    low, high = (xyxy.slice_axis(1, start, start + 2) * np.reshape(model.imgsz[::-1], (2, 1)) for start in (0, 2))
    return ((low + high) * 0.5).apply_op("Concat", high - low, scores, axis=1)


def add_nms(model: Model, xyxy: Value, scores: Value, nms: Nms) -> Value:
    """Return (1, max_det, 6): xyxy in input pixels, score and class, by descending score, padded with zeros."""
    xyxy = xyxy.apply_op("Clip", 0.0, 1.0)
    shorter_side = (xyxy.slice_axis(1, 2, 4) - xyxy.slice_axis(1, 0, 2)).apply_op("ReduceMin", axes=[1])
    scores = scores * shorter_side.apply_op("Greater", 0.0).apply_op("Cast", to=FLOAT)  # drops boxes outside the image
    iou = model.require_decoder().get_iou_threshold(nms.iou)
    boxes = xyxy.apply_op("Transpose", perm=[0, 2, 1]) * (model.imgsz[::-1] * 2)
    kept = boxes.apply_op("NonMaxSuppression", scores, [nms.max_det], [float(iou)], [float(nms.conf)])
    rows = boxes.apply_op("GatherND", kept.apply_op("Gather", [0, 2], axis=1)).apply_op(
        "Concat",
        scores.apply_op("GatherND", kept).apply_op("Unsqueeze", [1]),
        kept.slice_axis(1, 1, 2).apply_op("Cast", to=FLOAT),
        axis=1,
    )
    # The padding gives the output a fixed shape, and TopK at least `max_det` rows.
    rows = rows.apply_op("Pad", [0, 0, nms.max_det, 0])
    _, best = rows.graph.add_multi_output_op("TopK", 2, rows.apply_op("Gather", 4, axis=1), [nms.max_det])
    return rows.apply_op("Gather", best).apply_op("Reshape", [1, nms.max_det, 6])


class _ClassLogits(NamedTuple):
    values: Value  # (1, classes, candidates)
    class_count: int

    def reduce_max(self) -> Value:
        return self.values.apply_op("ReduceMax", axes=[1])

    def reduce_sum(self, function: Callable[[Value], Value]) -> Value:
        # Not ReduceSum: OpenCV 5.1 rewrites any division by it as a plain Softmax, which would drop the objectness.
        return function(self.values).apply_op("ReduceMean", axes=[1]) * self.class_count


def _decode_head(model: Model, head: Head, raw: Value) -> tuple[Value, Value]:
    graph, grid, anchor_count = raw.graph, model.get_grid(head), len(head.anchors)
    depth = head.class_offset + model.class_count
    by_anchor = raw.apply_op("Reshape", [anchor_count, depth, -1])
    fields = by_anchor.apply_op("Transpose", perm=[1, 2, 0]).apply_op("Reshape", [1, depth, -1])
    y, x, anchor = np.indices((*grid, anchor_count)).reshape(3, -1)
    prior_wh = list(np.array(model.get_priors(head))[anchor].T)
    leading_fields = [fields.slice_axis(1, index, index + 1) for index in range(head.class_offset)]
    xyxy = graph.add_op("Concat", *head.box_coder.decode_xyxy(leading_fields, (x, y), grid, prior_wh, graph), axis=1)
    logits = fields.slice_axis(1, head.class_offset, depth)
    extra_logit = leading_fields[-1] if head.score_coder.extra_logit else None
    return xyxy, head.score_coder.build_score_function(_ClassLogits(logits, model.class_count), extra_logit, graph)(
        logits
    )

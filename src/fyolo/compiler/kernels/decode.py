"""Decode raw heads into candidates: the boxes and scores that exceed their thresholds."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from fyolo.compiler.ir import F32, I32, INDEX, U32, U64, Index, Value, Variable
from fyolo.compiler.vector_ops import concat_vectors, extract_lanes, load_partial, reduce_lanes
from fyolo.model.graph import Shape, Size
from fyolo.model.heads import Head
from fyolo.model.math_ops import PortableMath

BOX = F32.with_lanes(4)
_PADDING_LOGIT = -1e30
LOGIT_MARGIN = 0.01  # so that rounding in the fast logit test never drops a score that the exact test would keep


class Filters(NamedTuple):
    """The caller's postprocessing settings, as IR values."""

    min_logit: Value  # the logit of the lowest threshold
    thresholds: Value  # a pointer to one float for each class
    scale: Value  # from fractions of the input to pixels of the image, for x, y, x, y
    shift: Value
    limit: Value


class Candidates:
    """The box of each anchor, and a 64-bit key for each score above its threshold. Keys sort in result order."""

    def __init__(self, boxes: Value, keys: Value, class_count: int) -> None:
        self.boxes, self.keys, self._class_count = boxes, keys, class_count
        self.count = Variable(boxes.function.coerce_operand(0, INDEX))

    def add_candidate(self, anchor: Value, class_id: Value, score: Value) -> None:
        inverted_index = (anchor * self._class_count + class_id).cast_to(U32) ^ 0xFFFFFFFF
        count = self.count.get()
        self.keys.store(score.bitcast_to(U32).cast_to(U64) << 32 | inverted_index.cast_to(U64), count * U64.bytes)
        self.count.set(count + 1)

    def decode_key(self, key: Value) -> tuple[Value, Value, Value]:
        """Return the box, score and class id that `key` encodes."""
        index = (key.cast_to(U32) ^ 0xFFFFFFFF).bitcast_to(I32).cast_to(INDEX)
        anchor = index // self._class_count
        box = self.boxes.load(BOX, anchor * BOX.bytes)
        return box, (key >> 32).cast_to(U32).bitcast_to(F32), (index - anchor * self._class_count).cast_to(I32)


class _ClassLogits(NamedTuple):
    """The class logits of one candidate, in memory."""

    pointer: Value
    class_count: int
    lanes: int

    def iter_vectors(self) -> Iterator[tuple[Index, int, Value]]:
        """Yield the first class id, the class count and the logits of each vector."""
        vector_type = F32.with_lanes(self.lanes)
        for first, count in self.pointer.function.for_tiles(self.class_count, self.lanes):
            yield first, count, load_partial(self.pointer + first * F32.bytes, vector_type, count, _PADDING_LOGIT)

    def reduce_max(self) -> Value:
        return self._reduce_vectors(lambda logits: logits, self.pointer.function.maximum, _PADDING_LOGIT)

    def reduce_sum(self, function: Callable[[Value], Value]) -> Value:
        return self._reduce_vectors(function, Value.__add__, 0)

    def _reduce_vectors(
        self, function: Callable[[Value], Value], combine: Callable[[Value, Value], Value], initial: float
    ) -> Value:
        result = Variable(self.pointer.function.coerce_operand(initial, F32.with_lanes(self.lanes)))
        for _, _, vector in self.iter_vectors():
            result.set(combine(result.get(), function(vector)))
        return reduce_lanes(result.get(), combine)


class HeadScanner:
    """Decodes one head. Almost every anchor is rejected by comparing logits, before any exponential."""

    def __init__(
        self, head: Head, shape: Shape, imgsz: Size, lanes: int, filters: Filters, candidates: Candidates
    ) -> None:
        self._head, self._grid, self._filters, self._candidates = head, (shape.height, shape.width), filters, candidates
        self._priors, self._lanes = head.box_coder.get_priors(self._grid, imgsz), lanes
        self._class_count = shape.channels // len(head.anchors) - head.class_offset
        self._f = filters.min_logit.function
        self._math = PortableMath(self._f)

    def scan_head(self, raw: Value, row_mask: Value | None, first_anchor: int) -> None:
        """Add the candidates of the head at `raw`. If there is a `row_mask`, read only the rows that it marks."""
        f, head = self._f, self._head
        for anchor in self._iter_anchors(row_mask):
            fields = raw + anchor * (head.class_offset + self._class_count) * F32.bytes
            logits = _ClassLogits(fields + head.class_offset * F32.bytes, self._class_count, self._lanes)
            extra_logit = fields.load(F32, head.box_coder.field_count * F32.bytes)
            logit_bound = head.score_coder.get_logit_bound(logits, extra_logit, self._math)
            with f.if_then(logit_bound > self._filters.min_logit - LOGIT_MARGIN):
                anchor = f.coerce_operand(anchor, INDEX)
                box = self._decode_box(fields, anchor)
                size = extract_lanes(box, 2, 2) - extract_lanes(box, 0, 2)
                with f.if_then((extract_lanes(size, 0, 1) > 0) & (extract_lanes(size, 1, 1) > 0)):
                    self._candidates.boxes.store(box, (anchor + first_anchor) * BOX.bytes)
                    self._emit_scores(logits, extra_logit, anchor + first_anchor)

    def _iter_anchors(self, row_mask: Value | None) -> Iterator[Index]:
        f, anchors_per_row = self._f, self._grid[1] * len(self._head.anchors)
        for row in f.for_range(self._grid[0]):
            with nullcontext() if row_mask is None else f.if_then(row_mask.load(I32, row * I32.bytes) > 0):
                for anchor in f.for_range(anchors_per_row):
                    yield row * anchors_per_row + anchor

    def _decode_box(self, fields: Value, anchor: Value) -> Value:
        f, filters, (_, columns) = self._f, self._filters, self._grid
        cell = anchor // len(self._priors)
        row, prior_index = cell // columns, anchor - cell * len(self._priors)
        prior = [f.coerce_operand(dimension, F32) for dimension in self._priors[0]]
        for index, prior_size in enumerate(self._priors[1:], 1):
            prior = [
                f.select(prior_index.equals(index), dimension, other)
                for dimension, other in zip(prior_size, prior, strict=True)
            ]
        raw = [fields.load(F32, n * F32.bytes) for n in range(self._head.box_coder.field_count)]
        xyxy = self._head.box_coder.decode_xyxy(
            raw, [(cell - row * columns).cast_to(F32), row.cast_to(F32)], self._grid, prior, self._math
        )
        return f.clamp(concat_vectors(xyxy) * filters.scale + filters.shift, 0, filters.limit)

    def _emit_scores(self, logits: _ClassLogits, extra_logit: Value, anchor: Value) -> None:
        f = self._f
        compute_scores = self._head.score_coder.build_score_function(logits, extra_logit, self._math)
        for first, count, vector in logits.iter_vectors():
            scores = compute_scores(vector)
            # The unused end of the key array is scratch for extracting lanes, safely past where keys are appended.
            lanes = self._candidates.keys + (self._candidates.count.get() + self._lanes) * U64.bytes
            lanes.store(scores)
            for lane in f.for_range(count):
                score, class_id = lanes.load(F32, lane * F32.bytes), f.coerce_operand(first + lane, INDEX)
                with f.if_then(score > self._filters.thresholds.load(F32, class_id * F32.bytes)):
                    self._candidates.add_candidate(anchor, class_id, f.minimum(score, 1))

"""Postprocessing in one compiled function: decode and NMS, from raw heads to final boxes."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from fyolo.compiler.heads_layout import HeadsLayout
from fyolo.compiler.ir import F32, I32, INDEX, POINTER, U64, Function
from fyolo.compiler.kernels.decode import BOX, Candidates, Filters, HeadScanner
from fyolo.compiler.kernels.nms import emit_nms
from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import round_up
from fyolo.model.graph import Size
from fyolo.model.heads import Decoder
from fyolo.model.model import Model


class PostprocessSettings(NamedTuple):
    """The structure that the function reads. In memory, the count of results follows it."""

    scale_x: float  # from fractions of the input to pixels of the image
    scale_y: float
    shift_x: float
    shift_y: float
    width: float
    height: float
    min_logit: float  # the logit of the lowest threshold
    iou: float
    max_det: int


SETTINGS = struct.Struct("8fi")
COUNT_OFFSET = SETTINGS.size


@dataclass(frozen=True)
class PostprocessProgram:
    """Exports `boxes(heads, settings, thresholds, scratch, results)`. There is one threshold for each class."""

    target: Target
    decoder: Decoder
    layout: HeadsLayout
    imgsz: Size
    anchors: int

    @classmethod
    def from_model(cls, model: Model, target: Target, layout: HeadsLayout | None = None) -> PostprocessProgram:
        """`layout` is that of the network which fills the heads buffer. By default, every row is read."""
        layout = layout or HeadsLayout(tuple(model.output_shapes))
        return cls(target, model.require_decoder(), layout, model.imgsz, model.candidate_count)

    @property
    def class_count(self) -> int:
        return self.decoder.class_count

    @property
    def scratch_bytes(self) -> int:
        """Large enough for every score to exceed its threshold, so that no candidate is ever dropped."""
        return self._keys_offset + (self.anchors * self.class_count + 2 * self.target.lanes) * U64.bytes

    @property
    def _keys_offset(self) -> int:
        return round_up(self.anchors * BOX.bytes + self.class_count * I32.bytes, ALIGNMENT)

    def build_functions(self) -> list[Function]:
        f = Function("boxes", [POINTER] * 5, exported=True)
        raw, settings, thresholds, scratch, results = f.parameters

        def get_field_offset(name: str) -> int:
            return PostprocessSettings._fields.index(name) * 4

        pairs = (
            settings.load(F32.with_lanes(2), get_field_offset(name)).shuffle([0, 1, 0, 1])
            for name in ("scale_x", "shift_x", "width")
        )
        filters = Filters(settings.load(F32, get_field_offset("min_logit")), thresholds, *pairs)
        candidates = Candidates(scratch, scratch + self._keys_offset, self.class_count)
        first_anchor, row_masks = 0, {index: raw + offset for index, offset in self.layout.mask_offsets.items()}
        for index, (head, shape) in enumerate(zip(self.decoder.heads, self.layout.shapes, strict=True)):
            scanner = HeadScanner(head, shape, self.imgsz, self.target.lanes, filters, candidates)
            scanner.scan_head(raw + self.layout.head_offsets[index], row_masks.get(index), first_anchor)
            first_anchor += shape.height * shape.width * len(head.anchors)

        iou, max_det = (
            settings.load(F32, get_field_offset("iou")),
            settings.load(I32, get_field_offset("max_det")).cast_to(INDEX),
        )
        nms_iou = iou if self.decoder.selector == "nms" else None
        count = emit_nms(candidates, nms_iou, max_det, results, scratch + self.anchors * BOX.bytes, self.class_count)
        settings.store(count.cast_to(I32), COUNT_OFFSET)
        return [f]

"""A complete detector as one program, from camera frame to boxes, for the exports that run without Python."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fyolo.compiler.driver import NetworkPlan, plan_network
from fyolo.compiler.ir import F32, I32, INDEX, POINTER, Function, Value
from fyolo.compiler.kernels.postprocess import COUNT_OFFSET, PostprocessProgram, PostprocessSettings
from fyolo.compiler.kernels.resize import PIXEL_FORMATS, ResizeProgram
from fyolo.compiler.layers import Precision
from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.targets import Target
from fyolo.compiler.vector_ops import round_up
from fyolo.model.model import Model
from fyolo.model.preprocessing import compute_placement, get_image_transform

#: The 32-bit fields of a request: two floats, then integers. `most` is max_det, and `count` is an output.
REQUEST = ("conf", "iou", "most", "classes", "count")
_LOWEST_LOGIT = -3e38  # C has no literal for infinity


@dataclass(frozen=True, eq=False)
class Standalone:
    """Exports `detect(workspace, constants, plane 0, plane 1, format, stride, h, w, request, classes, results)`.

    `format` is an index into `formats`. `classes` points to as many 32-bit class ids as the request's `classes` field
    specifies; 0 selects all. `results` has capacity for the request's `most` results of `kernels.nms.RESULT_WORDS`
    each. The workspace needs no initialization. The function validates nothing: its caller rejects invalid sizes and
    class ids.
    """

    model: Model
    network: NetworkPlan
    formats: tuple[str, ...]
    max_width: int  # of a frame, in pixels

    @classmethod
    def from_model(
        cls, model: Model, target: Target, precision: Precision, formats: Sequence[str], max_width: int
    ) -> Standalone:
        return cls(model, plan_network(model, target, precision, skip_rows=True), tuple(formats), max_width)

    @property
    def target(self) -> Target:
        return self.network.program.target

    @property
    def workspace_bytes(self) -> int:
        """Preprocessing, the network and postprocessing run sequentially, so they share their scratch memory."""
        scratch = [
            self._postprocess_program.scratch_bytes,
            *(program.scratch_bytes for program in self._resize_programs),
        ]
        return sum(self._section_sizes) + round_up(max(self.network.workspace_bytes, *scratch), ALIGNMENT)

    @property
    def heads_offset(self) -> int:
        """The workspace offset at which a call leaves the network's raw heads. They are complete if `conf` is 0."""
        return self._section_sizes[0]

    def build_functions(self) -> list[Function]:
        resizes = [program.build_functions() for program in self._resize_programs]
        network, postprocess = self.network.program.build_functions(), self._postprocess_program.build_functions()
        for name, (*_, resize) in zip(self.formats, resizes, strict=True):
            resize.name = f"resize_{name}"
        parts = [function for program in (*resizes, network, postprocess) for function in program]
        for function in parts:
            function.exported = False

        f = Function("detect", [POINTER] * 4 + [INDEX] * 4 + [POINTER] * 3, exported=True)
        workspace, constants, *planes, format, stride, height, width, request, classes, results = f.parameters
        pixels, heads, settings, thresholds, scratch = (workspace + sum(self._section_sizes[:n]) for n in range(5))
        placement = compute_placement(
            (height, width), self.model.imgsz, self.model.preprocessing.resize, f.minimum, f.maximum
        )
        for index, (*_, resize) in enumerate(resizes):
            with f.if_then(format.equals(index)):
                f.call_function(resize, pixels, scratch, *planes, stride, height, width, *placement)

        def load_field(field: str) -> Value:
            return request.load(F32 if field in REQUEST[:2] else I32, REQUEST.index(field) * 4)

        min_logit = _emit_logit_lower_bound(load_field("conf"))
        heads.store(min_logit, self.network.heads_layout.min_logit_offset)
        f.call_function(network[-1], pixels, heads, scratch, constants)

        size = height.cast_to(F32), width.cast_to(F32)
        transform = get_image_transform(
            size, self.model.imgsz, [f.coerce_operand(coordinate, INDEX).cast_to(F32) for coordinate in placement]
        )
        values = (
            *transform,
            size[1],
            size[0],
            min_logit,
            load_field("iou"),
            load_field("most"),
        )
        for index, (_, value) in enumerate(zip(PostprocessSettings._fields, values, strict=True)):
            settings.store(value, index * 4)
        self._emit_thresholds(thresholds, load_field("conf"), classes, load_field("classes").cast_to(INDEX))
        f.call_function(postprocess[-1], heads, settings, thresholds, scratch, results)
        request.store(settings.load(I32, COUNT_OFFSET), REQUEST.index("count") * 4)
        return [*parts, f]

    def _emit_thresholds(self, thresholds: Value, conf: Value, classes: Value, count: Value) -> None:
        f = conf.function
        for class_id in f.for_range(self.model.class_count):
            thresholds.store(f.select(count.equals(0), conf, 2), class_id * F32.bytes)  # no score is above 2
        for n in f.for_range(count):
            thresholds.store(conf, classes.load(I32, n * I32.bytes).cast_to(INDEX) * F32.bytes)

    @property
    def _resize_programs(self) -> list[ResizeProgram]:
        shape, fill = self.model.shapes[0], self.model.preprocessing.fill
        return [ResizeProgram(self.target, shape, PIXEL_FORMATS[name], self.max_width, fill) for name in self.formats]

    @property
    def _postprocess_program(self) -> PostprocessProgram:
        return PostprocessProgram.from_model(self.model, self.target, self.network.heads_layout)

    @property
    def _section_sizes(self) -> list[int]:
        """The sizes in bytes of the pixels, the heads, the settings and the thresholds."""
        heads = self.network.heads_layout.size
        sizes = math.prod(self.model.shapes[0]), heads, COUNT_OFFSET + I32.bytes, self.model.class_count * F32.bytes
        return [round_up(size, ALIGNMENT) for size in sizes]


def _emit_logit_lower_bound(probability: Value) -> Value:
    """Approximate logit(`probability`) from below, within 0.06.

    A float's bits are nearly its logarithm, so no library call is needed.
    """
    f = probability.function
    odds = probability / f.maximum(1 - probability, 1e-6)
    logit = (odds.bitcast_to(I32) - (127 << 23)).cast_to(F32) * (math.log(2) / (1 << 23))
    return f.select(probability > 0, logit, _LOWEST_LOGIT)

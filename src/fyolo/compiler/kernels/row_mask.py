"""The kernels of row skipping: one marks the rows of a head that can pass the threshold, and one runs only those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import F32, I32, INDEX, Function, Value, Variable
from fyolo.compiler.kernels.base import InputRegion, Kernel, Steps
from fyolo.compiler.kernels.decode import LOGIT_MARGIN
from fyolo.compiler.kernels.epilogue import get_stored_zero_point
from fyolo.compiler.layers import Layer
from fyolo.compiler.layout import Cursor
from fyolo.compiler.vector_ops import reduce_lanes, reduce_pairwise
from fyolo.model.graph import Window
from fyolo.model.int8 import IDENTITY_QUANT_PARAMS


@dataclass(frozen=True)
class RowMaskKernel(Kernel):
    """Writes the 32-bit integer 1 for each row whose largest logit reaches the threshold, and 0 for any other row.

    The sources are the logits and the threshold. Bytes are compared as bytes, and only the maximum is dequantized.
    """

    channels: range  # of the logits

    def get_input_region(self, source: int) -> InputRegion:
        return InputRegion(Window(stride=0 if source else 1))

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        params = layer.sources[0].quant_params or IDENTITY_QUANT_PARAMS
        return [np.array([params.scale, get_stored_zero_point(params, self.sources[0].element)], np.float32)]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        (logits, min_logit), (constants,) = sources, extra_pointers
        for row in f.for_range(steps.count):
            max_logit = self._emit_row_maximum(logits.offset_by(row))
            if logits.view.element != F32:
                max_logit = (max_logit.cast_to(I32).cast_to(F32) - constants.load(F32, F32.bytes)) * constants.load(F32)
            is_rejected = max_logit < min_logit.load(1) - LOGIT_MARGIN
            output.offset_by(row).pointer.store(f.select(is_rejected, f.coerce_operand(0, I32), 1))

    def _emit_row_maximum(self, row: Cursor) -> Value:
        f, channels = row.pointer.function, self.channels
        lanes = min(self.target.vector_bytes // row.view.element.bytes, 1 << len(channels).bit_length() - 1)
        starts = [min(start, channels.stop - lanes) for start in channels[::lanes]]  # the last two vectors may overlap
        maximum = Variable(row.offset_by(channel=channels.start).load(lanes))
        for x in f.for_range(row.view.width):
            vectors = [row.offset_by(0, x, start).load(lanes) for start in starts]
            maximum.set(f.maximum(maximum.get(), reduce_pairwise(vectors, f.maximum)))
        return reduce_lanes(maximum.get(), f.maximum)


@dataclass(frozen=True)
class RowSkippingKernel(Kernel):
    """Runs `kernel` only for the steps that a marked row of a head depends on. The last source is the row mask."""

    kernel: Kernel
    head_rows: tuple[range, ...]  # for each step, the rows of the head that depend on it

    @property
    def rows(self) -> int:
        return self.kernel.rows

    @property
    def scratch_bytes(self) -> int:
        return self.kernel.scratch_bytes

    def get_input_region(self, source: int) -> InputRegion:
        if source < len(self.kernel.sources):
            return self.kernel.get_input_region(source)
        return InputRegion(Window(max(rows.stop for rows in self.head_rows), stride=0))

    def pack_constants(self, layer: Layer) -> list[NDArray[Any]]:
        table = np.array([(rows.start, len(rows)) for rows in self.head_rows], np.int32)
        return [table, *self.kernel.pack_constants(replace(layer, sources=layer.sources[:-1]))]

    def emit_body(
        self, f: Function, steps: Steps, output: Cursor, sources: Sequence[Cursor], extra_pointers: Sequence[Value]
    ) -> None:
        """Pass each run of consecutive steps to `kernel` at once, so that a full mask costs nothing."""
        (*sources, mask), (table, *extra_pointers) = sources, extra_pointers
        kernel = replace(self.kernel, partition=self.partition)
        step, is_needed = Variable(f.coerce_operand(0, INDEX)), Variable(f.coerce_operand(0, INDEX))
        with f.while_loop(lambda: step.get() < steps.count):
            start = step.get()
            with f.do_while(lambda: (is_needed.get() > 0) & (step.get() < steps.count)):
                is_needed.set(_emit_any_marked(mask, table + (steps.first + step.get()) * (2 * I32.bytes)))
                step.set(step.get() + 1)
            count = step.get() - start - 1 + is_needed.get()
            with f.if_then(count > 0):
                cursors = [
                    source.offset_by(start * kernel.get_input_region(index).rows.stride)
                    for index, source in enumerate(sources)
                ]
                run = Steps(steps.first + start, count)
                kernel.emit_body(f, run, output.offset_by(start * self.rows), cursors, extra_pointers)


def _emit_any_marked(mask: Cursor, table_entry: Value) -> Value:
    """Return 1 if `mask` marks any of the rows whose start and count are at `table_entry`, and otherwise 0."""
    f = table_entry.function
    start, count = (table_entry.load(I32, offset).cast_to(INDEX) for offset in (0, I32.bytes))
    result = Variable(f.coerce_operand(0, I32))
    for row in f.for_range(count):
        result.set(result.get() | mask.offset_by(start + row).pointer.load(I32))
    return result.get().cast_to(INDEX)

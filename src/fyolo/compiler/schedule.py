"""Schedule the calls that run a fusion group.

The last stage advances one row tile (a few output rows) at a time, and each earlier stage computes only the rows needed
for it. A tensor inside a group is a sliding buffer of a few rows: those that the next tile reads again are moved to its
top. All of this is resolved at compile time, so the program is a flat list of calls with constant arguments.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from fyolo.compiler.fusion import FusionGroup
from fyolo.compiler.kernel_selection import Stage
from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.layers import Layer, Tensor
from fyolo.compiler.layout import ALIGNMENT, View
from fyolo.compiler.memory import Address, Buffer
from fyolo.compiler.vector_ops import ceil_div
from fyolo.model.graph import Window
from fyolo.model.ops import Conv

ROW_TILE_BYTES = 256 << 10  # of new rows in each row tile, summed over the group's tensors


class Call(NamedTuple):
    stage: Stage  # the stage that the profiler attributes the call to
    routine: Kernel | Literal["fill", "slide"]
    scalars: tuple[int, ...]
    addresses: tuple[Address, ...]


@dataclass
class RowBuffer:
    """The rows of a tensor that `buffer` currently contains. Rows outside [0, height) are padding."""

    buffer: Buffer
    view: View
    row_range: range

    def get_row_address(self, row: int) -> Address:
        return Address(self.buffer, (row - self.row_range.start) * self.view.row_bytes)

    def get_pixel_address(self, row: int, byte_offset: int = 0) -> Address:
        """Return the address of the first pixel of `row`, plus `byte_offset`."""
        return Address(self.buffer, self.get_row_address(row).offset + self.view.left + byte_offset)


def get_input_rows(window: Window, steps: range) -> range:
    top = -window.pad_begin
    return range(top + steps.start * window.stride, top + (steps.stop - 1) * window.stride + window.size)


def get_enclosing_range(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop))


def split_range(steps: range, max_part_count: int) -> list[range]:
    """Split `steps` into at most `max_part_count` ranges of nearly equal length."""
    boundaries = sorted({steps.start + len(steps) * n // max_part_count for n in range(max_part_count + 1)})
    return [range(*pair) for pair in pairwise(boundaries)]


def _count_row_tiles(group: FusionGroup, step_count: int) -> int:
    """Return the number of row tiles for `step_count` steps of the last stage of `group`."""
    *inner_stages, last = group
    total_bytes = sum(stage.kernel.output.row_bytes * stage.layer.output.shape.height for stage in inner_stages)
    tile_bytes, layer = ROW_TILE_BYTES, last.layer
    if not inner_stages and isinstance(layer.node, Conv) and layer.node.groups == 1:
        # It reads its input again for each block of filters, and its weights again for each row tile.
        total_bytes = last.kernel.sources[0].row_bytes * layer.sources[0].shape.height
        tile_bytes = max(tile_bytes, layer.weight_bytes)
    return max(1, ceil_div(total_bytes * step_count, last.steps * tile_bytes))


class ThreadSchedule:
    """One thread's calls, which compute `steps` of the last stage of `group`.

    A group's schedules can run concurrently.
    """

    def __init__(
        self,
        group: FusionGroup,
        steps: range,
        full_tensors: Mapping[Tensor, RowBuffer],
        constant_addresses: Mapping[Layer, Sequence[Address]],
        padding_patterns: Mapping[Tensor, Address],
    ) -> None:
        self._group, self._constant_addresses, self._padding_patterns = group, constant_addresses, padding_patterns
        self._scratch = Buffer("workspace", max(stage.kernel.scratch_bytes for stage in group))
        row_buffers = {
            stage.layer.output: RowBuffer(Buffer("workspace"), stage.kernel.output, range(0)) for stage in group[:-1]
        }
        self._row_buffers = {**full_tensors, **row_buffers}
        self._next_step = {stage: stage_steps.start for stage, (stage_steps, _) in self._compute_demand(steps).items()}
        #: Buffers private to this schedule.
        self.buffers = [self._scratch, *(rows.buffer for rows in row_buffers.values())]

        row_tiles = split_range(steps, _count_row_tiles(group, len(steps)))
        tile_calls = [
            call for row_tile in row_tiles for call in self._schedule_row_tile(row_tile, row_tile is row_tiles[0])
        ]
        self.calls = [*self._fill_side_padding(steps), *tile_calls]

    def _compute_demand(self, row_tile: range) -> dict[Stage, tuple[range, range]]:
        """Return, for each stage, the steps that `row_tile` depends on and the output rows that are read."""
        last = self._group[-1]
        row_range, rows = self._row_buffers[last.layer.output].row_range, last.kernel.rows
        output_rows = range(
            row_tile.start * rows or row_range.start,
            row_range.stop if row_tile.stop == last.steps else row_tile.stop * rows,
        )
        read, demand = {last.layer.output: output_rows}, {}
        for stage in reversed(self._group):
            required_rows, rows = read[stage.layer.output], stage.kernel.rows
            steps = range(max(required_rows.start, 0) // rows, min(ceil_div(required_rows.stop, rows), stage.steps))
            demand[stage] = steps, required_rows
            for source, window in stage.source_rows:
                needed = get_input_rows(window, steps)
                read[source] = get_enclosing_range(needed, read.get(source, needed))
        return demand

    def _schedule_row_tile(self, row_tile: range, is_first_tile: bool) -> Iterator[Call]:
        demand = self._compute_demand(row_tile)
        for stage in self._group:
            (steps, read), first, rows = demand[stage], self._next_step[stage], stage.kernel.rows
            output, height = self._row_buffers[stage.layer.output], stage.layer.output.shape.height
            if stage is not self._group[-1]:
                kept = min(first * rows, self._find_first_live_row(stage.layer.output))
                yield from self._slide_row_buffer(stage, range(kept, max(read.stop, steps.stop * rows)))
            if is_first_tile:
                yield from self._fill_padding_rows(stage, range(read.start, 0))
            if first < steps.stop:
                sources = [
                    self._row_buffers[source].get_pixel_address(get_input_rows(window, range(first, steps.stop)).start)
                    for source, window in stage.source_rows
                ]
                scratch = [Address(self._scratch)] if stage.kernel.scratch_bytes else []
                addresses = (
                    output.get_pixel_address(first * rows),
                    *sources,
                    *self._constant_addresses[stage.layer],
                    *scratch,
                )
                yield Call(stage, stage.kernel, (first, steps.stop - first), addresses)
                self._next_step[stage] = steps.stop
            yield from self._fill_padding_rows(stage, range(max(height, output.row_range.start), read.stop))

    def _find_first_live_row(self, tensor: Tensor) -> int:
        reads = ((stage, window) for stage in self._group for source, window in stage.source_rows if source is tensor)
        return min(self._next_step[stage] * window.stride - window.pad_begin for stage, window in reads)

    def _slide_row_buffer(self, stage: Stage, row_range: range) -> Iterator[Call]:
        """Move the row buffer of `stage` to `row_range`, keeping the rows that it already contains."""
        row_buffer = self._row_buffers[stage.layer.output]
        kept = range(row_range.start, row_buffer.row_range.stop) if row_buffer.row_range else range(0)
        if kept and row_range.start > row_buffer.row_range.start:
            line_count = len(kept) * row_buffer.view.row_bytes // ALIGNMENT
            yield Call(
                stage, "slide", (line_count,), (Address(row_buffer.buffer), row_buffer.get_row_address(row_range.start))
            )
        row_buffer.row_range = row_range
        row_buffer.buffer.size = max(row_buffer.buffer.size, len(row_range) * row_buffer.view.row_bytes)

    def _fill_padding_rows(self, stage: Stage, rows: range) -> Iterator[Call]:
        output = self._row_buffers[stage.layer.output]
        yield from self._fill_padding(stage, output.get_row_address(rows.start), len(rows), output.view.row_bytes)

    def _fill_side_padding(self, steps: range) -> Iterator[Call]:
        """Fill the left and right padding. Kernels never write there, so once is enough for all row tiles."""
        for stage in self._group:
            output = self._row_buffers[stage.layer.output]
            view, top, count = output.view, output.row_range.start, output.buffer.size // output.view.row_bytes
            if stage is self._group[-1]:
                top, count = steps.start * stage.kernel.rows, len(steps) * stage.kernel.rows
            yield from self._fill_padding(stage, output.get_row_address(top), count, view.left)
            yield from self._fill_padding(stage, output.get_pixel_address(top, view.inner_bytes), count, view.right)

    def _fill_padding(self, stage: Stage, start: Address, rows: int, size: int) -> Iterator[Call]:
        if rows and size:
            scalars = rows, stage.kernel.output.row_bytes, size // ALIGNMENT
            yield Call(stage, "fill", scalars, (start, self._padding_patterns[stage.layer.output]))

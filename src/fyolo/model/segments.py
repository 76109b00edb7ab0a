"""Describes a selection of channels as the fewest contiguous ranges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fyolo.model.graph import MAX_CHANNELS, ChannelIds, Op, Shape
from fyolo.model.math_ops import Array


class Segment(NamedTuple):
    """The channels in [`start`, `stop`) of one source."""

    source: int
    start: int
    stop: int


@dataclass(frozen=True)
class SegmentCopy(Op):
    """A concat of slices of its inputs. Only the compiler creates one, so it is not in a model file."""

    inputs: tuple[int, ...]
    segments: tuple[Segment, ...]
    op: str = "segment_copy"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0]._replace(channels=sum(stop - start for _, start, stop in self.segments))

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return self.map_channels(operands)[0]

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [np.concatenate([operand_ids[source][..., start:stop] for source, start, stop in self.segments], -1)]


def make_channel_ids(source: int, channel_count: int) -> ChannelIds:
    """Return an id for each channel of `source`. The ids of different sources are never consecutive."""
    return source * (MAX_CHANNELS + 1) + np.arange(channel_count)


def split_into_segments(ids: ChannelIds) -> tuple[Segment, ...]:
    """Return the segments whose concatenation has the channels `ids`, which are from `make_channel_ids`."""
    runs = np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1)
    starts = (divmod(int(run[0]), MAX_CHANNELS + 1) for run in runs)
    return tuple(Segment(source, start, start + len(run)) for (source, start), run in zip(starts, runs, strict=True))


def find_segments(node: Op, operand_channels: Sequence[int]) -> tuple[Segment, ...]:
    """Return the channels that `node` selects. Each source is a position in its operands."""
    (ids,) = node.map_channels([make_channel_ids(*operand) for operand in enumerate(operand_channels)])
    return split_into_segments(ids)

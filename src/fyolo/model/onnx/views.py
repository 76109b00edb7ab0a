"""What the converter knows about an ONNX tensor, in terms of the imported graph's nodes.

Reshapes, transposes and slices are not converted one by one. They run on arrays of element ids, and the node that
consumes the result finds out whether they amount to a channel selection, a space-to-depth or the heads of an attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.model.graph import MAX_SIDE, ChannelIds, Shape
from fyolo.model.onnx.network_builder import find_sources

_PIXEL_BITS = (MAX_SIDE * MAX_SIDE - 1).bit_length()


@dataclass(frozen=True)
class FeatureMap:
    """An NCHW tensor whose channels are channels of nodes. `padding` is that of a Pad node that was deferred."""

    channel_ids: ChannelIds
    padding: tuple[int, int] = (0, 0)  # at the top and left, and at the bottom and right


@dataclass(frozen=True)
class View:
    """Any rearrangement of nodes' elements, times `scale`. The images of a batch all have the same ids."""

    element_ids: NDArray[np.int64]  # the channel id, then the row-major pixel index in the low `_PIXEL_BITS`
    scale: float = 1.0

    @classmethod
    def from_channels(cls, channel_ids: ChannelIds, pixel_indices: NDArray[np.int64]) -> View:
        return cls(channel_ids << _PIXEL_BITS | pixel_indices)

    def split_ids(self) -> tuple[ChannelIds, NDArray[np.int64]]:
        """Return the channel id and the pixel index of each element."""
        return self.element_ids >> _PIXEL_BITS, self.element_ids & ((1 << _PIXEL_BITS) - 1)


class Subsampling(NamedTuple):
    """Channel n has the pixels (`factor` * y + `rows[n]`, `factor` * x + `columns[n]`) of `channel_ids[n]`."""

    channel_ids: ChannelIds
    factor: int
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]


def match_subsampling(view: View, shapes: Sequence[Shape]) -> Subsampling | None:
    """Return how the NCHW `view` samples the nodes with `shapes`. A `factor` of 1 is a plain channel selection."""
    if view.element_ids.ndim != 4 or view.element_ids.size == 0 or view.scale != 1:
        return None
    element_ids, (height, width) = view.element_ids[0], view.element_ids.shape[2:]
    channel_ids, first_pixels = View(element_ids[:, 0, 0]).split_ids()
    sizes = {shapes[index][:2] for index in find_sources(channel_ids)}
    factor = min(sizes)[0] // height
    if sizes != {(height * factor, width * factor)}:
        return None
    rows, columns = np.divmod(first_pixels, width * factor)
    steps = (np.arange(height)[:, None] * width * factor + np.arange(width)) * factor
    if max(rows.max(), columns.max()) >= factor or not np.array_equal(element_ids, element_ids[:, :1, :1] + steps):
        return None
    return Subsampling(channel_ids, factor, rows, columns)

"""The layout of the heads buffer, through which the network passes its outputs to the decoder."""

import math
from dataclasses import dataclass
from itertools import accumulate

from fyolo.compiler.ir import F32, I32
from fyolo.model.graph import Shape


@dataclass(frozen=True)
class HeadsLayout:
    """The buffer starts with the heads, as consecutive (h, w, c) floats. Offsets are in bytes.

    If any head is gated (see `row_skipping`), there follow a float that the caller sets to the logit of the confidence
    threshold and, for each row of each gated head, a 32-bit integer that the network sets to 1 if it computed the row.
    """

    shapes: tuple[Shape, ...]
    gated_indices: tuple[int, ...] = ()

    @property
    def head_offsets(self) -> list[int]:
        return list(accumulate((math.prod(shape) * F32.bytes for shape in self.shapes[:-1]), initial=0))

    @property
    def min_logit_offset(self) -> int:
        return sum(map(math.prod, self.shapes)) * F32.bytes

    @property
    def mask_offsets(self) -> dict[int, int]:
        """The offset of each row mask, by the index of its head."""
        offsets = accumulate(self._mask_sizes, initial=self.min_logit_offset + F32.bytes)
        return dict(zip(self.gated_indices, offsets, strict=False))

    @property
    def size(self) -> int:
        return self.min_logit_offset + F32.bytes + sum(self._mask_sizes)

    @property
    def _mask_sizes(self) -> list[int]:
        return [self.shapes[index].height * I32.bytes for index in self.gated_indices]

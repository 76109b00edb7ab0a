"""A model's heads as one list of candidate boxes."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from fyolo.model.heads import BOX_FIELD_COUNT
from fyolo.model.math_ops import Math
from fyolo.model.model import Model

MAX_LOG_WH = 12.0  # keeps exp() finite


class Predictions(NamedTuple):
    """Each tensor is (batch, candidates, ...)."""

    xyxy: Tensor
    objectness: Tensor  # a logit; for SSD, that of the background
    classes: Tensor  # logits


class Candidates:
    """Candidates are ordered by head, row, column and anchor. Lengths are fractions of the input, x before y."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.grids = [model.get_grid(head) for head in model.heads]
        self.slices: list[slice] = []
        geometry: list[tuple[float, ...]] = []
        layout: list[tuple[int, int, int]] = []
        cells: list[tuple[int, int, int]] = []
        for head, (rows, columns) in zip(model.heads, self.grids, strict=True):
            start, anchor_count = len(cells), len(head.anchors)
            anchor_indices = range(len(geometry), len(geometry) + anchor_count)
            for index, prior in enumerate(model.get_priors(head)):
                geometry.append((*prior, columns, rows, head.scale_xy / 2))
                layout.append((start + index, anchor_count, anchor_count * columns))
            cells += [(x, y, anchor) for y in range(rows) for x in range(columns) for anchor in anchor_indices]
            self.slices.append(slice(start, len(cells)))
        self.count = len(cells)
        self.input_size = torch.tensor(model.imgsz[::-1], device=device)
        # For each anchor. `max_center_offset` is how many cells a box's center can lie from that of its cell.
        self.prior, self.grid_size, self.max_center_offset = torch.tensor(geometry, device=device).split(2, 1)
        self._first_index, self._strides = torch.tensor(layout, device=device).split([1, 2], 1)
        # For each candidate: its cell, its index among the anchors of all heads, and the center of its cell.
        self.cell = torch.tensor(cells, device=device)[:, :2].float()
        self.anchor = torch.tensor(cells, device=device)[:, 2]
        self.center = (self.cell + 0.5) / self.grid_size[self.anchor]

    def get_indices(self, cell: Tensor) -> Tensor:
        """Return the candidate index of each `cell`, which has shape (..., anchors, 2)."""
        return torch.add(self._first_index[:, 0], (cell.long() * self._strides).sum(-1))

    def decode_outputs(self, outputs: Sequence[Tensor]) -> Predictions:
        parts = []
        for head, grid, rows, output in zip(self.model.heads, self.grids, self.slices, outputs, strict=True):
            raw = output.reshape(len(output), -1, BOX_FIELD_COUNT + self.model.class_count)
            box, objectness, classes = raw.split([BOX_FIELD_COUNT - 1, 1, self.model.class_count], 2)
            fields = box.float().clamp(max=MAX_LOG_WH).unbind(2)
            prior = self.prior[self.anchor[rows]]
            xyxy = head.box_coder.decode_xyxy(
                fields, self.cell[rows].unbind(1), grid, prior.unbind(1), cast(Math, torch)
            )
            parts.append((torch.stack(xyxy, 2), objectness.squeeze(2).float(), classes))
        return Predictions(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))

    def compute_class_loss(self, logits: Tensor, class_id: Tensor) -> Tensor:
        """Return each row's cross-entropy, over a softmax or sigmoids as the heads decode it."""
        if self.model.heads[0].kind == "region":
            return functional.cross_entropy(logits.float(), class_id, reduction="none")
        target = functional.one_hot(class_id, self.model.class_count).float()
        return functional.binary_cross_entropy_with_logits(logits.float(), target, reduction="none").sum(1)

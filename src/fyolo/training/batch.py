"""A training batch, as the data loader passes it to the loss."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional


class LabelCoverage(NamedTuple):
    """The classes that are annotated in each mosaic tile. Others may be present there, so they get no loss."""

    split_xy: Tensor  # (batch, 2): where the four tiles meet, as fractions of the input
    is_labeled: Tensor  # (batch, 4, classes), with tiles in row-major order


class Targets(NamedTuple):
    """All boxes of a batch, in parallel tensors. `xyxy` is in fractions of the input."""

    image_index: Tensor
    class_id: Tensor
    xyxy: Tensor
    coverage: LabelCoverage | None = None  # None if every image is annotated for every class

    def pad_to(self, min_count: int) -> Targets:
        """Append empty boxes, which the task-aligned loss ignores, until there are at least `min_count`."""
        padding = 0, max(0, min_count - len(self.xyxy))
        image_index, class_id = (functional.pad(column, padding) for column in (self.image_index, self.class_id))
        return Targets(image_index, class_id, functional.pad(self.xyxy, (0, 0, *padding)), self.coverage)


class Batch(NamedTuple):
    images: Tensor
    targets: Targets

"""The losses by name."""

from collections.abc import Callable

from fyolo.errors import ModelError, OptionError
from fyolo.model.model import Model
from fyolo.training.batch import Targets
from fyolo.training.losses.candidates import Candidates, Predictions
from fyolo.training.losses.common import LossTerms
from fyolo.training.losses.multibox import multibox_loss
from fyolo.training.losses.quality import quality_loss
from fyolo.training.losses.region import region_loss
from fyolo.training.losses.task_aligned import task_aligned_loss

Loss = Callable[[Candidates, Predictions, Targets], LossTerms]

_YOLO_LOSSES: dict[str, Loss] = {"quality": quality_loss, "region": region_loss}
# By kind of head, with its default first.
LOSSES: dict[str, dict[str, Loss]] = {"region": _YOLO_LOSSES, "yolo": _YOLO_LOSSES, "ssd": {"multibox": multibox_loss}}


def choose_loss(model: Model, name: str | None) -> Loss:
    kind = model.heads[0].kind
    if any(head.kind not in LOSSES for head in model.heads):
        raise ModelError(
            f"This model cannot be trained: there are losses only for {', '.join(LOSSES)} heads, as in fyolo's and "
            "Darknet's models. To transfer what it detects, run `fyolo label` with it, and train on that dataset."
        )
    if any(head.kind != kind for head in model.heads):
        raise ModelError("This model has heads of different kinds, which cannot be trained together. Use one kind.")
    anchor_free = kind == "yolo" and all(len(head.anchors) == 1 and head.scale_xy >= 3 for head in model.heads)
    losses = {"aligned": task_aligned_loss} if anchor_free else LOSSES[kind]
    if name is not None and name not in losses:
        raise OptionError(f"The loss '{name}' does not suit this model's heads. Choose from: {', '.join(losses)}.")
    return losses[name or next(iter(losses))]

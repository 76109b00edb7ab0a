"""The plots of a run: its curves, an augmented batch, and the best model's detections."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from fyolo.data import Sample
from fyolo.errors import require_extra
from fyolo.files import atomic_write, write_bytes
from fyolo.imaging.draw import draw_boxes, make_image_grid
from fyolo.imaging.image_io import encode_image
from fyolo.runtime.detector import Detector
from fyolo.training.batch import Batch
from fyolo.training.checkpoint import Epoch

with require_extra("train"):
    from matplotlib.figure import Figure

MAX_GRID_IMAGES = 16


def save_curves(history: Sequence[Epoch], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = {"Training loss": ("box_loss", "objectness_loss", "class_loss"), "Validation": ("map50", "map")}
    for axes, (title, columns) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for column in columns:
            rows = [row for row in history if getattr(row, column) is not None]
            axes.plot([row.epoch for row in rows], [getattr(row, column) for row in rows], ".-", ms=3, label=column)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path)


def save_batch(batch: Batch, names: Sequence[str], path: Path) -> None:
    tiles = []
    for index, image in enumerate(batch.images[:MAX_GRID_IMAGES]):
        rgb = (image.float() * 255).byte().permute(1, 2, 0).expand(-1, -1, 3).cpu().numpy()
        is_in_image = batch.targets.image_index == index
        class_id, xyxy = (column[is_in_image].cpu().numpy() for column in (batch.targets.class_id, batch.targets.xyxy))
        tiles.append(draw_boxes(rgb, xyxy * (rgb.shape[1::-1] * 2), class_id, [names[i] for i in class_id]))
    _save_image_grid(tiles, path)


def save_predictions(detector: Detector, samples: Sequence[Sample], path: Path) -> None:
    selected = samples[:: max(1, len(samples) // MAX_GRID_IMAGES)][:MAX_GRID_IMAGES]
    _save_image_grid([detector(sample.path).plot() for sample in selected], path)


def _save_image_grid(tiles: Sequence[Image.Image], path: Path) -> None:
    write_bytes(path, encode_image(make_image_grid(tiles), path))

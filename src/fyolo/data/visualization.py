"""Render a dataset's labels on its images, which reveals a wrong class or a shifted box faster than statistics do."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fyolo.data.sample import Sample
from fyolo.errors import OutputError
from fyolo.files import write_bytes
from fyolo.imaging.draw import draw_boxes, make_image_grid, shrink_image
from fyolo.imaging.image_io import encode_image, read_image
from fyolo.parallel import ordered_map

MAX_GRID_IMAGES = 16
GRID_CELL_SIZE = 480


def save_image_grids(
    splits: Mapping[str, Sequence[Sample]], names: Sequence[str], output_directory: Path
) -> list[Path]:
    """Write an image grid to `output_directory` for each of `splits` that has images. Return the paths."""
    image_directories = {sample.path.parent for samples in splits.values() for sample in samples}
    if output_directory.resolve() in map(Path.resolve, image_directories):
        raise OutputError(
            f"{output_directory}: contains the dataset's images, so the grids would become part of it. "
            "Pass a different --out."
        )
    paths = {
        output_directory / f"labels-{name.replace('/', '-')}.jpg": samples
        for name, samples in splits.items()
        if samples
    }
    for path, samples in paths.items():
        write_bytes(path, encode_image(_render_grid(samples, names), path))
    return list(paths)


def _render_grid(samples: Sequence[Sample], names: Sequence[str]) -> Image.Image:
    """Return a grid of evenly spaced `samples` with their labels."""
    indices = np.linspace(0, len(samples) - 1, min(MAX_GRID_IMAGES, len(samples))).round().astype(int)
    return make_image_grid(
        list(ordered_map(lambda index: _render_sample(samples[index], names), indices)), GRID_CELL_SIZE
    )


def _render_sample(sample: Sample, names: Sequence[str]) -> Image.Image:
    # Before drawing, so that labels stay legible.
    image = shrink_image(Image.fromarray(read_image(sample.path)), GRID_CELL_SIZE)
    scale = np.tile(np.divide(image.size, sample.size_hw[::-1]), 2)
    labels = [
        names[class_id] + (" (crowd)" if crowd else " (difficult)" if difficult else "")
        for class_id, difficult, crowd in zip(sample.class_id, sample.difficult, sample.crowd, strict=True)
    ]
    return draw_boxes(np.asarray(image), sample.xyxy * scale, sample.class_id, labels)

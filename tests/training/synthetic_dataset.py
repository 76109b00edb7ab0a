"""A dataset of colored rectangles on noise, and small batches of boxes."""

import numpy as np
import torch
from PIL import Image

from fyolo.data import open_dataset
from fyolo.training.batch import Targets
from fyolo.training.device import DeviceContext

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30)}
CPU = DeviceContext(torch.device("cpu"), torch.float32)


def write_shapes(directory, train=12, val=4, size_hw=(72, 96), names=tuple(COLORS)):
    """A YOLO dataset with one rectangle in each image, red and green alternately."""
    rng = np.random.default_rng(0)
    splits = {split: count for split, count in {"train": train, "val": val}.items() if count}
    for split, count in splits.items():
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for index in range(count):
            rgb = rng.integers(90, 160, (*size_hw, 3), dtype=np.uint8)
            size = (rng.uniform(0.25, 0.5, 2) * size_hw).astype(int)
            corner = rng.integers(0, size_hw - size)
            rgb[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]] = [*COLORS.values()][index % 2]
            Image.fromarray(rgb).save(directory / "images" / split / f"frame{index}.png")
            (y, x), (height, width) = (corner + size / 2) / size_hw, size / size_hw
            (directory / "labels" / split / f"frame{index}.txt").write_text(f"{index % 2} {x} {y} {width} {height}\n")
    lines = [*(f"{split}: images/{split}" for split in splits), f"names: {list(names)}"]
    (directory / "data.yaml").write_text("\n".join(lines))
    return directory


def make_shape_samples(directory, **options):
    return open_dataset(write_shapes(directory, **options)).split("train")


def make_targets(*rows):
    """Each row is an image, a class and four corners."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Targets(table[:, 0].long(), table[:, 1].long(), table[:, 2:])

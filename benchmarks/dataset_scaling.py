"""CPU time and peak memory of opening a dataset in each format, at two sizes.

    python -m benchmarks.dataset_scaling [IMAGE_COUNT ...]

Each directory has 10 images with the same file names, which is the worst case for matching labels to images.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path, PurePosixPath

from fyolo.data import open_dataset
from tests.data.factories import write_files
from tests.data.generators import GENERATORS, Item, encode_png

OBJECTS = [(0, (2, 2, 22, 30)), (1, (30, 2, 50, 30))]


def read_peak_megabytes() -> float:
    """Return this process's peak resident memory on Linux. `ru_maxrss` would include its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure_dataset(path: str, image_count: int) -> None:
    start_time, start_megabytes = time.process_time(), read_peak_megabytes()
    dataset = open_dataset(path)
    assert not dataset.list_warnings("train", "val")
    assert len(dataset.split("train")) + len(dataset.split("val")) == image_count
    print(f"{time.process_time() - start_time:.1f} s, {read_peak_megabytes() - start_megabytes:.0f} MB")


def main(image_counts: list[int]) -> None:
    for format, generate_files in GENERATORS.items():
        cells = []
        for image_count in image_counts:
            items = [
                Item("train" if index % 10 else "val", PurePosixPath(f"clip{index // 10}/{index % 10}.png"), OBJECTS)
                for index in range(image_count)
            ]
            images = dict.fromkeys((f"images/{item.path}" for item in items), encode_png())
            with tempfile.TemporaryDirectory() as directory:
                write_files(Path(directory), generate_files(items) | images)
                script = f"from {__spec__.name} import measure_dataset; measure_dataset({directory!r}, {image_count})"
                cells.append(subprocess.check_output([sys.executable, "-c", script], text=True).strip())
        print(f"| {format} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [5_000, 50_000])

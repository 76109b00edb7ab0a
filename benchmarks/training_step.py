"""The time of a training step, and of its parts.

python benchmarks/training_step.py DATA [--arch m1] [--imgsz 224] [--threads 1] [--no-amp]

Without --arch, it fine-tunes the default model, with the layers frozen that `fyolo train` freezes.
"""

import itertools
from functools import partial
from pathlib import Path

import typer

from fyolo.bench.timing import time_interleaved
from fyolo.cli.console import print_line, print_table
from fyolo.data import open_dataset
from fyolo.model.architectures.m3 import GENERIC_LAYERS
from fyolo.training.dataloader import DataLoader, Geometry
from fyolo.training.device import open_device_context
from fyolo.training.model_init import create_initial_model
from fyolo.training.options import Options
from fyolo.training.train_step import TrainStep

BATCH_SIZE = 16


def main(
    data: Path,
    arch: str | None = None,
    imgsz: int = 256,
    threads: int | None = None,
    amp: bool | None = None,
    runs: int = 20,
) -> None:
    dataset, options = open_dataset(data), Options(data=data, arch=arch, imgsz=(imgsz, imgsz))
    samples = dataset.split("train")[: 4 * BATCH_SIZE]
    model = create_initial_model(options, None, dataset.names, samples).model
    with open_device_context("cpu", threads, amp) as context:
        train_step = TrainStep(model, context)
        train_step.module.frozen_node_count = 0 if arch else GENERIC_LAYERS
        loader = DataLoader(model, samples, context, batch_size=BATCH_SIZE, flip=True, cache_gb=None)
        get_geometry = partial(Geometry, options.mosaic)
        batches = (batch for epoch in itertools.count() for batch in loader.iter_epoch(0, epoch, get_geometry))
        *_, fixed_batch = itertools.islice(batches, loader.steps_per_epoch)  # the first epoch fills the cache

        def run_network() -> None:
            train_step.module.zero_grad()
            sum(head.sum() for head in train_step.module(fixed_batch.images)).backward()

        def run_network_and_loss() -> None:
            train_step.module.zero_grad()
            train_step.compute_losses(next(batches)).sum().backward()

        jobs = {
            "forward and backward": run_network,
            "with data, augmentation, assignment and loss": run_network_and_loss,
            "with the optimizer and the EMA too": lambda: train_step.step(next(batches), 0.001, 100),
        }
        times = {name: timing.median_ms for name, timing in time_interleaved(jobs, runs).items()}
        print_line(f"{arch or 'm3-fast'} at {imgsz}, batch {BATCH_SIZE}, {context}")
    base_ms = times["forward and backward"]
    rows = (
        (name, f"{ms:.1f}", f"{ms / base_ms - 1:+.0%}", f"{BATCH_SIZE / ms * 1000:.0f}") for name, ms in times.items()
    )
    print_table(("step", "median ms", "added", "images/s"), rows)


if __name__ == "__main__":
    typer.run(main)

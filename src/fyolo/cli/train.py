"""fyolo train"""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from fyolo.cli import options
from fyolo.cli.console import print_line

Data = Annotated[
    Path | None,
    Option(
        "--data",
        "-d",
        metavar="PATH",
        help="A YOLO, Darknet, VOC, COCO, LabelMe or CVAT dataset: its directory, zip or main file.",
    ),
]
Epochs = Annotated[
    int | None,
    Option(metavar="N", help="Default: 7 to 100 for a pretrained m3, else 100 to 1,000; more for fewer images."),
]
Hours = Annotated[float | None, Option(metavar="X", help="A time budget, which the schedule fits itself to.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. Default: the best available.")]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads for torch. Default: one for each core.")]


def train(
    context: Context,
    data: Data = None,
    extra_data: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH", help="Another dataset to train on, which may label only some of the classes. Repeatable."
        ),
    ] = None,
    arch: options.Arch = None,
    model: Annotated[
        str | None,
        Option("--model", "-m", metavar="MODEL", help="A model or a .cfg, in place of --arch. Default: m3-fast."),
    ] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="SOURCE", help="Start m3 from ImageNet: a name on the Hugging Face hub, a directory or a file."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run directory. Default: a new one under runs/.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run in --out, with its options.")] = False,
    epochs: Epochs = None,
    hours: Hours = None,
    imgsz: options.ArchImgsz = None,
    slice: Annotated[
        int | None,
        Option(metavar="N", help="For small objects in large images: also train on NxN windows, and detect with them."),
    ] = None,
    grey: options.Grey = None,
    cm: options.Cm = None,
    dw: options.Dw = None,
    tile: options.Tile = None,
    stage5: options.Stage5 = None,
    batch_norm: options.BatchNorm = None,
    activation: options.Activation = None,
    weights: options.Weights = None,
    names: options.Names = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Over all processes. Default: 16, or 32 from 2,000 images.")
    ] = None,
    lr: Annotated[
        float | None,
        Option(metavar="X", help="The peak learning rate. Default: 0.02, or less to fine-tune."),
    ] = None,
    layer_decay: Annotated[
        bool | None,
        Option(
            "--layer-decay/--no-layer-decay", help="Lower --lr toward the first layer. Default: for a pretrained m3."
        ),
    ] = None,
    loss: Annotated[
        str | None,
        Option(metavar="NAME", help="quality (the default) or region (the paper's). SSD and m3 have their own."),
    ] = None,
    patience: Annotated[
        int | None,
        Option(metavar="N", help="Stop after N epochs without improvement; 0 never does. Default: 40% of the run."),
    ] = None,
    flip: Annotated[
        bool | None,
        Option("--flip/--no-flip", help="Mirror images. Default: on, unless a class name says left or right."),
    ] = None,
    mosaic: Annotated[
        float | None, Option(metavar="0..1", help="The fraction of images that are four-image mosaics. Default: 0.5.")
    ] = None,
    low_light: Annotated[
        float | None,
        Option(
            metavar="0..1",
            help="The fraction of images to darken; half as many turn gray. Default: 0.",
        ),
    ] = None,
    multi_scale: Annotated[
        bool | None, Option("--multi-scale", help="Vary the size of batches, so that larger inputs work too.")
    ] = None,
    freeze: Annotated[
        int | None, Option(metavar="N", help="The first N layers are frozen. Default: 5 for a pretrained m3, else 0.")
    ] = None,
    keep_zeros: Annotated[bool | None, Option("--keep-zeros", help="Weights that pruning made zero stay zero.")] = None,
    seed: options.Seed = None,
    device: Device = None,
    threads: Threads = None,
    amp: Annotated[bool | None, Option("--amp/--no-amp", help="bfloat16. Default: where the hardware has it.")] = None,
    cache_gb: Annotated[
        float | None,
        Option(metavar="X", help="Memory for decoded images, per process. Default: 4, or half of the free GPU memory."),
    ] = None,
) -> None:
    """Train or fine-tune a detector on labeled images."""
    from fyolo.training import trainer

    if trained := trainer.train(**context.params):
        print_line(
            f"{trained.best}: epoch {trained.epoch}, validation mAP50 {trained.map50:.3f}, mAP {trained.map:.3f}"
        )

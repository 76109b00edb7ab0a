"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="m3-fast, m3-accurate, a .safetensors model, an .onnx detector or a Darknet .cfg.",
    ),
]
Weights = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="Darknet weights. Default: the .weights file beside the cfg.")
]
Names = Annotated[
    str | None, Option("--names", metavar="NAMES", help="Class names: voc, coco, or a file with one name per line.")
]
Imgsz = Annotated[
    str | None,
    Option(
        "--imgsz",
        metavar="N|HxW",
        help="The input size. Default: the model's own. HxW also stops its shape from following the frame's.",
    ),
]
Preprocess = Annotated[
    str | None,
    Option(
        "--preprocess",
        metavar="SETTINGS",
        help='A family such as yolox, or settings such as "resize=stretch channel_order=bgr".',
    ),
]
Engine = Annotated[
    str | None, Option("--engine", metavar="ENGINE", help="native (the default), onnxruntime, openvino or litert.")
]
Precision = Annotated[
    str | None, Option("--precision", metavar="fp32|int8", help="Default: int8 for a calibrated model, else fp32.")
]
Threads = Annotated[int, Option("--threads", metavar="N", min=1, help="Threads per image.")]
Target = Annotated[
    str | None,
    Option("--target", metavar="TARGET", help="An instruction set, such as avx2 or neon. Default: this CPU's best."),
]
Data = Annotated[
    Path,
    Option(
        "--data",
        "-d",
        metavar="PATH",
        help="A YOLO, Darknet, VOC, COCO, LabelMe or CVAT dataset: its directory, zip or main file.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


ARCH_HELP = (
    "yolo-lite, m1, m2, m3, tiny-yolov2, tiny-yolov3, tiny-yolov4, mobilenetv1-yolov4, mobilenetv1-ssd "
    "or mobilenetv2-ssd."
)

Arch = Annotated[str | None, Option("--arch", metavar="NAME", help=ARCH_HELP)]
ArchImgsz = Annotated[
    str | None,
    Option(
        "--imgsz",
        metavar="N|HxW",
        help="The network's input size. Default: the model's own, else 224; to train on small objects, up to 416.",
    ),
]
Grey = Annotated[bool | None, Option("--grey/--colour", help="One input channel, or three. Default: color.")]
Cm = Annotated[
    float | None, Option("--cm", metavar="X", help="m1 to m3, and MobileNets: width multiplier. Default: 1.")
]
Dw = Annotated[int | None, Option("--dw", metavar="N", help="The expansion factor. Default: 1 for m1, 4 for m2.")]
Tile = Annotated[int | None, Option("--tile", metavar="N", help="m1, m2: widths are multiples of this. Default: 8.")]
Stage5 = Annotated[
    bool | None, Option("--stage5/--no-stage5", help="m1, m2: a fifth downsampling. Default: for inputs >= 224.")
]
BatchNorm = Annotated[bool | None, Option("--batch-norm/--no-batch-norm", help="yolo-lite. Default: none.")]
Activation = Annotated[
    str | None, Option("--activation", metavar="NAME", help="yolo-lite: leaky (the default), relu or relu6.")
]
Seed = Annotated[int | None, Option("--seed", metavar="N", min=0, help="The random seed. Default: 0.")]

"""The options that `predict` shares with `track`, `label` and `val`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fyolo.errors import OptionError

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        help="Images, videos, directories, patterns like 'a/**/*.jpg', a webcam index, picamera, or a URL. "
        "A camera takes options, as in 0,size=1280x720,fps=30,format=mjpeg.",
    ),
]
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="Save annotated images and videos here.")]
SaveTxt = Annotated[bool, Option("--save-txt", help="Also save YOLO labels, in DIR/labels.")]
SaveConf = Annotated[bool, Option("--save-conf", help="Save the labels with a column of confidences.")]
SaveCrop = Annotated[bool, Option("--save-crop", help="Also save an image of each object, in DIR/crops.")]

Conf = Annotated[float, Option("--conf", metavar="0..1", help="The confidence threshold.")]
Iou = Annotated[float, Option("--iou", metavar="0..1", help="The IoU threshold of per-class NMS.")]
MaxDet = Annotated[int, Option("--max-det", metavar="N", help="The maximum number of boxes per image.")]
Classes = Annotated[
    list[str] | None, Option("--classes", metavar="A,B", help="Keep only these classes, by name or id.")
]
Slice = Annotated[
    int | None,
    Option(
        "--slice",
        metavar="N",
        help="For small objects, also detect in overlapping NxN windows. Default: as the model was trained; 0 is off.",
    ),
]

Show = Annotated[bool, Option("--show", help="Preview videos and cameras in the browser.")]
Host = Annotated[str | None, Option("--host", metavar="ADDRESS", help="The preview's bind address. Default: loopback.")]
Port = Annotated[int | None, Option("--port", metavar="N", min=0, max=65535, help="Default: 8090, if it is free.")]
Timeout = Annotated[float, Option("--timeout", metavar="SECONDS", help="Reconnect after this long without a frame.")]
Retry = Annotated[float, Option("--retry", metavar="SECONDS", help="How long to keep reconnecting to a stream.")]


def get_preview_address(show: bool, host: str | None, port: int | None) -> tuple[str | None, int | None] | None:
    """Return the preview's `host` and `port`, or None without --show."""
    if (host is not None or port is not None) and not show:
        raise OptionError("--host and --port apply to the preview. Add --show.")
    return (host, port) if show else None

"""fyolo track"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Exit, Option

import fyolo
from fyolo.cli import detection_options, options
from fyolo.errors import OptionError

if TYPE_CHECKING:
    from fyolo.tracking.regions import Region
    from fyolo.video.source import Source

DEFAULT_OUT = Path("runs", "track")

_REGION_PATTERN = re.compile(r"\s*(?P<name>[^=]*?[^=\s])(?:@(?P<number>[0-9]{1,9}))?\s*=(?P<coordinates>.*)", re.DOTALL)


def track(
    sources: detection_options.Sources,
    lines: Annotated[
        list[str] | None,
        Option(
            "--line",
            metavar="NAME=X1,Y1,X2,Y2",
            help="Count crossings, in pixels. Across a line from left to right, up is in. "
            "NAME@2 applies only to the second source. Repeatable.",
        ),
    ] = None,
    zones: Annotated[
        list[str] | None,
        Option("--zone", metavar="NAME=X1,Y1,X2,Y2,X3,Y3...", help="Count visits to a polygon. Named like --line."),
    ] = None,
    anchor: Annotated[
        str, Option(metavar="center|bottom", help="The point of a box that lines and zones test.")
    ] = "center",
    events: Annotated[bool, Option("--events", help="Print only events, as JSON lines.")] = False,
    model: options.Model = None,
    out: detection_options.Out = None,
    save_txt: detection_options.SaveTxt = False,
    save_conf: detection_options.SaveConf = False,
    save_crop: detection_options.SaveCrop = False,
    json: options.Json = False,
    conf: Annotated[float, Option(metavar="0..1", help="The confidence threshold for confirming a track.")] = 0.25,
    iou: detection_options.Iou = 0.45,
    max_det: detection_options.MaxDet = 300,
    classes: detection_options.Classes = None,
    slice: detection_options.Slice = None,
    fps: Annotated[float, Option(metavar="N", help="The frame rate of a sequence of images.")] = 25,
    preview: detection_options.Show = False,
    host: detection_options.Host = None,
    port: detection_options.Port = None,
    timeout: detection_options.Timeout = 10,
    retry: detection_options.Retry = math.inf,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    engine: options.Engine = None,
    precision: options.Precision = None,
    threads: options.Threads = 1,
    target: options.Target = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Follow objects through videos and cameras, and count them at lines and zones."""
    from fyolo.cli.predict_video import predict_videos
    from fyolo.cli.track_video import TrackOutput
    from fyolo.prediction.image_writer import ImageWriter
    from fyolo.runtime.tracking import VideoTracker, make_video_detector
    from fyolo.tracking.events import Anchor
    from fyolo.tracking.regions import Line, Zone

    if events and not (lines or zones):
        raise OptionError("--events reports lines and zones. Add --line or --zone, which --show helps to draw.")
    preview_address = detection_options.get_preview_address(preview, host, port)
    save_labels = save_txt or save_conf
    out = out or (DEFAULT_OUT if save_labels or save_crop else None)
    videos = _list_videos(sources, out, fps)
    regions = [
        _parse_region(region_type, text, len(videos))
        for region_type, texts in ((Line, lines), (Zone, zones))
        for text in texts or ()
    ]
    tracker_ids = count(1)
    trackers = {
        number: VideoTracker(
            conf, [region for region, only in regions if only in (None, number)], cast(Anchor, anchor), tracker_ids
        )
        for number in range(1, len(videos) + 1)
    }
    detector = fyolo.load(model, weights, names, imgsz, engine, precision, threads, target, preprocess)
    detect_videos = make_video_detector(detector, conf, iou, max_det, classes or None, slice, timeout, retry)
    writer = ImageWriter(out, save_labels, save_conf, save_crop) if out else None
    if writer and save_labels:
        writer.write_class_names(detector.names)

    def open_output(index: int, video: Source) -> TrackOutput:
        number = index + 1
        return TrackOutput(video, trackers.pop(number), writer, json, events, f"@{number}" * (len(videos) > 1))

    if predict_videos(videos, detect_videos, open_output, preview_address):
        raise Exit(1)


def _list_videos(sources: Sequence[str], out: Path | None, fps: float) -> list[Source]:
    """Return the videos of `sources`, preceded by one for each directory of images."""
    from fyolo.runtime.sources import list_sources
    from fyolo.runtime.tracking import iter_image_sequences

    images, videos = list_sources(sources, out)
    sequences = iter_image_sequences((image.source for image in images), fps)
    return [replace(sequence, location=list(sequence.location)) for sequence in sequences] + videos


def _parse_region(region_type: type[Region], text: str, source_count: int) -> tuple[Region, int | None]:
    """Return the region that `text` describes, and the number of its source, or None if it applies to all."""
    option = f"--{region_type.__name__.lower()}"
    if not (match := _REGION_PATTERN.fullmatch(text)):
        raise OptionError(f"{option} needs a name before its coordinates, as in {option} door={region_type.syntax}.")
    number = int(match["number"]) if match["number"] else None
    if number is not None and not 1 <= number <= source_count:
        raise OptionError(f"{option} {match['name']}@{number}: the source number must be in [1, {source_count}].")
    return region_type.from_coordinates(match["name"], match["coordinates"]), number

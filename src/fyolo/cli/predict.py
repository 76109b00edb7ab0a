"""fyolo predict"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

import fyolo
from fyolo.cli import detection_options, options
from fyolo.cli.console import log_message, print_error, print_line, track_progress
from fyolo.errors import ImageError, OptionError

if TYPE_CHECKING:
    from fyolo.model.model import Pixels
    from fyolo.prediction.image_writer import ImageWriter
    from fyolo.runtime.sources import SourceFile

DEFAULT_OUT = Path("runs", "predict")
MIN_SLICE_HINT_RATIO = 5  # of an image's longer side to the input's


def predict(
    sources: detection_options.Sources,
    model: options.Model = None,
    out: detection_options.Out = None,
    save_txt: detection_options.SaveTxt = False,
    save_conf: detection_options.SaveConf = False,
    save_crop: detection_options.SaveCrop = False,
    json: options.Json = False,
    conf: detection_options.Conf = 0.25,
    iou: detection_options.Iou = 0.45,
    max_det: detection_options.MaxDet = 300,
    classes: detection_options.Classes = None,
    slice: detection_options.Slice = None,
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
    """Detect objects in images, videos, cameras and streams."""
    from fyolo.model.class_names import resolve_class_ids
    from fyolo.prediction.image_writer import ImageWriter
    from fyolo.runtime.sources import list_sources

    save_labels = save_txt or save_conf
    out = out or (DEFAULT_OUT if save_labels or save_crop else None)
    images, videos = list_sources(sources, out)
    preview_address = detection_options.get_preview_address(preview, host, port)
    if preview and not videos:
        raise OptionError("--show previews videos and cameras. To see images with their boxes, use --out DIR.")
    detector = fyolo.load(model, weights, names, imgsz, engine, precision, threads, target, preprocess)
    class_filter = resolve_class_ids(classes, detector.names) if classes else None
    writer, failure_count = ImageWriter(out, save_labels, save_conf, save_crop) if out else None, 0
    if writer and save_labels:
        writer.write_class_names(detector.names)
    detect: Callable[..., fyolo.Detections] = partial(
        detector, conf=conf, iou=iou, max_det=max_det, classes=class_filter, pixel_format="rgb", slice=slice
    )
    if slice is None and not detector.model.slice_size:
        detect = _add_slice_hint(detect, max(detector.model.imgsz))
    if images:
        failure_count += _detect_in_images(images, detect, detector.workers, writer, json)
    if videos:
        from fyolo.cli.predict_video import VideoOutput, predict_videos
        from fyolo.runtime.stream import detect_videos

        stream = partial(detect_videos, detect, workers=detector.workers, timeout=timeout, retry=retry)
        failure_count += predict_videos(
            videos, stream, lambda _, video: VideoOutput(video, writer, json), preview_address
        )
    if failure_count:
        raise Exit(1)


def _add_slice_hint(detect: Callable[..., fyolo.Detections], input_side: int) -> Callable[..., fyolo.Detections]:
    """Wrap `detect`, so that it suggests --slice once, for the first image that is many times `input_side`."""
    first_hint = threading.Lock()

    def detect_with_hint(image: Any, **settings: Any) -> fyolo.Detections:
        detections = detect(image, **settings)
        height, width = detections.size_hw
        if (ratio := max(height, width) / input_side) >= MIN_SLICE_HINT_RATIO and first_hint.acquire(blocking=False):
            log_message(
                f"A {width}x{height} image is {ratio:.0f} times the size of the model's input. "
                f"To find small objects, add --slice {2 * input_side}."
            )
        return detections

    return detect_with_hint


def _detect_in_images(
    images: list[SourceFile],
    detect: Callable[[Pixels], fyolo.Detections],
    workers: int,
    writer: ImageWriter | None,
    json: bool,
) -> int:
    """Print the results and a summary, and return the number of unreadable images."""
    from fyolo.prediction.pipeline import detect_images

    start, failure_count = time.perf_counter(), 0
    results = detect_images(detect, images, writer, workers)
    for image, outcome, has_several_frames in track_progress(results, len(images), "Detecting"):
        if isinstance(outcome, ImageError):
            print_error(outcome)
            failure_count += 1
            continue
        if has_several_frames:
            log_message(f"{image.source}: has several frames, and only the first is used.")
        if json:
            print(outcome.to_json(image.source))
        else:
            print_line(f"{image.source}: {outcome.summary()}")

    image_count = len(images) - failure_count
    report = [f"{image_count:,} image{'s' * (image_count != 1)} in {time.perf_counter() - start:.2f} s."]
    if failure_count:
        report.append(f"{failure_count:,} could not be read.")
    if image_count and not json and not writer:
        report.append("Add --out DIR for annotated images, or --json for the boxes.")
    if image_count and writer:
        report.append(f"Saved in {writer.output_directory}")
        if writer.renamed:
            report.append(f"({writer.renamed:,} with a suffix such as ~2, as the name already exists)")
    log_message(" ".join(report))
    return failure_count

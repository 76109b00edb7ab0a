"""fyolo label"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import fyolo
from fyolo.cli import detection_options, options
from fyolo.cli.console import log_message, print_error, print_line, track_progress
from fyolo.errors import ImageError


def label(
    sources: Annotated[list[str], Argument(metavar="IMAGES", help="Images, directories, or patterns like 'a/*.jpg'.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory for the dataset.")],
    model: options.Model = None,
    conf: detection_options.Conf = 0.25,
    iou: detection_options.Iou = 0.45,
    max_det: detection_options.MaxDet = 300,
    classes: detection_options.Classes = None,
    slice: detection_options.Slice = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    engine: options.Engine = None,
    precision: options.Precision = None,
    threads: options.Threads = 1,
    target: options.Target = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Make a model-labeled dataset from images, to correct or to train on."""
    from fyolo.imaging.discovery import is_image
    from fyolo.model import bundled
    from fyolo.model.class_names import resolve_class_ids
    from fyolo.prediction.dataset_writer import create_dataset
    from fyolo.prediction.pipeline import detect_images
    from fyolo.runtime.sources import iter_files

    files = list({file.source: file for source in sources for file in iter_files(source, out)}.values())
    images = [file for file in files if is_image(Path(file.name))]
    if not images:
        raise ImageError(f"{', '.join(sources)}: no file has an image suffix. Save a video's frames as images first.")
    if skipped_count := len(files) - len(images):
        log_message(f"Skipped {skipped_count:,} of the files, which are not images.")
    detector = fyolo.load(model, weights, names, imgsz, engine, precision, threads, target, preprocess)
    class_ids = resolve_class_ids(classes, detector.names) if classes else range(len(detector.names))
    detect = partial(detector, conf=conf, iou=iou, max_det=max_det, classes=class_ids, pixel_format="rgb", slice=slice)
    description = f"Model-labeled by {Path(model or bundled.DEFAULT).name}, at conf {conf:g}"
    with create_dataset(out, [detector.names[class_id] for class_id in class_ids], description) as writer:
        results = detect_images(detect, images, writer, detector.workers)
        for result in track_progress(results, len(images), "Labeling"):
            if isinstance(result.outcome, ImageError):
                print_error(result.outcome)

    if writer.images:
        empty_count = len(writer.images) - len({annotation["image_id"] for annotation in writer.annotations})
        counts = f"boxes: {len(writer.annotations):,}, images: {len(writer.images):,}, without a box: {empty_count:,}"
        print_line(f"{out}: model-labeled {counts}")
        log_message(f"Correct the labels in CVAT or Label Studio, or run: fyolo train --data {str(out)!r}")
    if failure_count := len(images) - len(writer.images):
        log_message(f"{failure_count:,} could not be read.")
        raise Exit(1)

"""A format is a module whose `detect_dataset(path)` returns a `Dataset`, or None if `path` has another format."""

from pathlib import Path

from fyolo.data.archive import extract_archive
from fyolo.data.dataset import Dataset
from fyolo.data.formats import coco, cvat, darknet, labelme, voc, yolo, yolo_directory
from fyolo.data.inventory import has_annotations
from fyolo.data.paths import list_directory, list_files
from fyolo.data.split_names import SPLIT_WORDS
from fyolo.errors import DataError, NotADatasetError
from fyolo.files import StrPath
from fyolo.imaging.discovery import is_image

# Formats with a descriptor file come before those that are recognized only by their layout.
FORMATS = (
    yolo.detect_dataset,
    darknet.detect_dataset,
    coco.detect_dataset,
    cvat.detect_dataset,
    voc.detect_dataset,
    labelme.detect_dataset,
    yolo_directory.detect_dataset,
)


def open_dataset(path: StrPath) -> Dataset:
    """Open the dataset at `path`: its directory or zip file, or its data.yaml, obj.data, COCO JSON or CVAT XML file."""
    input_path = Path(path).expanduser()
    if not input_path.exists():
        raise DataError(f"{input_path}: no such file or directory. Check the path.")
    if input_path.is_dir():
        resolved_path = _skip_wrapper_directories(input_path.resolve())
    elif input_path.suffix.lower() == ".zip":
        resolved_path = _skip_wrapper_directories(extract_archive(input_path))
    else:
        resolved_path = input_path.parent.resolve() / input_path.name
    for detect_dataset in FORMATS:
        if dataset := detect_dataset(resolved_path):
            return dataset
    raise NotADatasetError(f"{input_path}: not a labeled dataset. {_explain_contents(resolved_path)}")


def _explain_contents(path: Path) -> str:
    """Return what `path` lacks to be a dataset, and a hint."""
    files = list_files(path)
    image_count = sum(map(is_image, files))
    if label_files := list(filter(has_annotations, files)):
        counts = f"It has {len(label_files):,} label file{'s' * (len(label_files) > 1)}, such as {label_files[0]},"
        if image_count:
            return f"{counts} but none is in a known format and has the stem of an image. Rename or convert them."
        return f"{counts} and no images. Add the images, or export the dataset again with them."
    if archive := next((file for file in files if file.suffix.lower() == ".zip"), None):
        return f"If {archive} is the dataset, pass that file."
    if image_count:
        return (
            f"It has {image_count:,} image{'s' * (image_count > 1)} and no labels. Draw a box around each object in a "
            "labeling tool such as CVAT, Label Studio or LabelMe, and export as YOLO, COCO, VOC, CVAT or LabelMe. "
            "To start from a model's boxes, run `fyolo label`."
        )
    return (
        "Pass a data.yaml, an obj.data, a COCO JSON or CVAT XML file, or a directory or zip file that contains one of "
        "them, or images with their YOLO .txt, VOC .xml or LabelMe .json labels."
    )


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend while `directory` contains only one subdirectory, as is common after extracting an archive."""
    match list_directory(directory):
        case [child] if child.is_dir() and not child.is_symlink() and child.name.lower() not in SPLIT_WORDS:
            return _skip_wrapper_directories(child)
    return directory

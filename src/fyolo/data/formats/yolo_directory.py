"""Images and YOLO labels without a descriptor file, as in the SPL dataset and the output of labeling tools."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from fyolo.data.dataset import Dataset
from fyolo.data.formats.per_image import Layout, make_dataset, match_layout
from fyolo.data.formats.yolo_labels import NAMES_FILES, is_names_file, read_boxes, read_class_names, read_labels
from fyolo.data.inventory import list_search_roots
from fyolo.data.paths import list_files
from fyolo.data.sample import MAX_CLASSES
from fyolo.data.split_names import infer_split_name
from fyolo.errors import DataError

SETTINGS_FILES = {"data.yaml", "obj.data"}
SPL_DIRECTORY = "SPLObjDetectDatasetV2"
SPL_NAMES = ("ball", "robot", "goal_post", "penalty_spot")  # its archive has no names file

Names = tuple[str, ...]


def detect_dataset(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    # `path` may be an `images` directory, or a directory in one.
    other_files = [file for root in list_search_roots([path], path) if root != path for file in list_files(root)]
    layout = match_layout(path, ".txt", lambda file: not is_names_file(file), other_files)
    if settings_file := next((file for file in layout.files if file.name in SETTINGS_FILES), None):
        raise DataError(f"{path}: not a dataset, but it contains one. Pass {settings_file}")
    if not layout.label_files:
        return None
    names_by_directory = _find_class_names(layout, [*filter(is_names_file, (*layout.files, *other_files))])
    names_lists = list(dict.fromkeys(names_by_directory.values()))
    names = names_lists[0]
    for other_names in names_lists[1:]:
        known_names = set(names)
        names += tuple(name for name in dict.fromkeys(other_names) if name not in known_names)
    ids_by_name = {name: class_id for class_id, name in enumerate(names)}
    class_ids = {names_list: [ids_by_name[name] for name in names_list] for names_list in names_lists}
    class_ids[names_lists[0]] = list(range(len(names_lists[0])))  # even if a name repeats
    ids_by_directory = {directory: class_ids[names_list] for directory, names_list in names_by_directory.items()}
    return make_dataset(
        layout, "YOLO", names, lambda image, file: read_labels(image, file, ids_by_directory[file.parent])
    )


def _find_class_names(layout: Layout, names_files: list[Path]) -> dict[Path, Names]:
    """Return the class names for each label directory, from the nearest of `names_files`. `train` comes first."""
    image_directories = {file.parent: image.parent for image, file in layout.label_files.items()}
    if not names_files:
        return dict.fromkeys(image_directories, _get_default_names(list(layout.label_files.values())))
    files_by_directory = defaultdict(list)
    for file in names_files:
        files_by_directory[file.parent].append(file)
    read_names = cache(lambda directory: _read_unanimous_names(files_by_directory.get(directory) or names_files))
    names = {}
    for directory in sorted(image_directories, key=lambda path: infer_split_name(*path.parts[-2:]) != "train"):
        nearby = (directory, image_directories[directory], *directory.parents)
        names[directory] = read_names(next(filter(files_by_directory.__contains__, nearby), None))
    return names


def _read_unanimous_names(files: list[Path]) -> Names:
    # labels.txt is also a common name for other files, so it has the lowest priority.
    first_file, *other_files = [file for file in files if file.name.lower() != NAMES_FILES[-1]] or files
    names = read_class_names(first_file)
    if other_file := next((file for file in other_files if read_class_names(file) != names), None):
        raise DataError(f"{first_file} and {other_file} list different classes. Keep one next to each set of labels.")
    return names


def _get_default_names(label_files: list[Path]) -> Names:
    if SPL_DIRECTORY in label_files[0].parts:
        return SPL_NAMES
    max_class_id = max((box.class_id for file in label_files for box in read_boxes(file, MAX_CLASSES)), default=-1)
    return tuple(map(str, range(max_class_id + 1)))

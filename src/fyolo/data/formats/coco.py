"""COCO JSON, one file per split: in `annotations/` as in the official dataset, or next to each split's images."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from fyolo.data.dataset import Dataset, Reader
from fyolo.data.formats.coco_json import Category, Id, parse_instances, report_memory_error
from fyolo.data.paths import PathResolver, list_directory
from fyolo.data.sample import MAX_JSON_BYTES, Box, Labels, Problem
from fyolo.data.split_names import DEFAULT_SPLIT, infer_split_name
from fyolo.errors import DataError
from fyolo.files import read_text

DEFAULT_NAME_PATTERN = re.compile(r"^instances_|\.coco\.json$")


def detect_dataset(path: Path) -> Dataset | None:
    categories = {
        file: file_categories
        for file in _find_json_files(path)
        if (file_categories := _read_categories(file, is_explicit=file == path))
    }
    if not categories:
        return None
    splits = _name_splits(list(categories))
    names = tuple(dict.fromkeys(category.name for file in splits.values() for category in categories[file]))
    readers: dict[str, Reader] = {split: partial(_read_split, file, names) for split, file in splits.items()}
    ids = {split: _get_category_ids(categories[file], names) for split, file in splits.items()}
    # A file that is passed explicitly excludes the other splits' files on purpose.
    shared_files = {*categories, *([] if path.is_dir() else list_directory(path.parent, "*.json"))}
    return Dataset(path, "COCO", names, readers, category_ids=ids, shared_files=shared_files)


def _find_json_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" else []
    files = [
        file
        for directory in (path, *list_directory(path, "*/"))
        for file in list_directory(directory, "*.[jJ][sS][oO][nN]")
    ]
    # The official directory also has caption, keypoint and stuff annotations.
    return [file for file in files if file.name.startswith("instances_")] or files


def _read_categories(file: Path, is_explicit: bool) -> list[Category]:
    """Return the categories of `file`, sorted by id.

    Only that list is parsed, so that evaluating `val` does not wait for `train`. Unless `is_explicit`, a file that does
    not look like COCO has none.
    """
    with report_memory_error(file):
        text = read_text(file, DataError, MAX_JSON_BYTES)
    if not (is_explicit or DEFAULT_NAME_PATTERN.search(file.name) or ('"images"' in text and '"file_name"' in text)):
        return []
    starts = [match.end() for match in re.finditer(r'"categories"\s*:\s*(?=\[)', text)]
    categories = None
    if len(starts) == 1:
        # On failure, parsing the whole file reports the error and its position.
        with suppress(ValueError, RecursionError):
            categories = TypeAdapter(list[Category]).validate_python(json.JSONDecoder().raw_decode(text, starts[0])[0])
    categories = categories or parse_instances(file, text).categories
    parents = {category.supercategory for category in categories}

    def is_placeholder(category: Category) -> bool:
        """Detect Roboflow's category 0: the project's name, added as the parent of the real categories."""
        parent = category.id == 0 and category.supercategory == "none" and category.name in parents
        return parent and not re.search(r'"category_id"\s*:\s*"?0\b', text)

    real_categories = [category for category in categories if not is_placeholder(category)]
    return sorted(real_categories, key=lambda category: (len(str(category.id)), str(category.id)))


def _name_splits(files: list[Path]) -> dict[str, Path]:
    splits = {infer_split_name(file.parent.name, file.stem) or DEFAULT_SPLIT: file for file in files}
    if len(splits) < len(files):  # such as val2014 and val2017
        splits = {file.stem.removeprefix("instances_"): file for file in files}
    if len(splits) < len(files):
        splits = {f"{file.parent.name}/{file.stem}": file for file in files}
    return dict(sorted(splits.items(), key=lambda entry: entry[0] != "train"))  # train sets the order of the classes


def _get_category_ids(categories: list[Category], names: tuple[str, ...]) -> list[Id | None]:
    ids = {category.name: category.id for category in reversed(categories)}
    return [ids.get(name) for name in names]


def _read_split(file: Path, names: tuple[str, ...]) -> Iterator[Labels | Problem]:
    with report_memory_error(file):
        instances = parse_instances(file, read_text(file, DataError, MAX_JSON_BYTES))
    images = {str(image.id): image for image in instances.images}
    if len(images) < len(instances.images) or len({str(category.id) for category in instances.categories}) < len(
        instances.categories
    ):
        raise DataError(f"{file}: two images or two categories have the same id. Make the ids unique.")
    class_ids_by_name = {name: class_index for class_index, name in enumerate(names)}
    class_ids_by_category = {
        str(category.id): class_ids_by_name.get(category.name) for category in instances.categories
    }

    boxes: dict[str, bytearray] = defaultdict(bytearray)
    box_class_ids = defaultdict(list)
    for index, (image_id, category_id, packed_box) in enumerate(instances.annotations):
        if (class_id := class_ids_by_category.get(str(category_id))) is None:
            raise DataError(f"{file}: annotations[{index}]: no category has the id {category_id}. Add it.")
        if str(image_id) not in images:
            yield Problem("no image", f"{file}: annotations[{index}]: no image has the id {image_id}. Add it.")
        boxes[str(image_id)] += packed_box
        box_class_ids[str(image_id)].append(class_id)

    references = [(image.file_name, str(file)) for image in images.values()]
    paths = PathResolver(*_list_image_directories(file)).find_images(references)
    for (key, image), path in zip(images.items(), paths, strict=True):
        if isinstance(path, Problem):
            yield path
            continue
        table = np.frombuffer(boxes.pop(key, bytearray())).reshape(-1, len(Box._fields))
        table[:, 4] = box_class_ids.pop(key, [])
        yield Labels(path, file, table, False, (image.height or 0, image.width or 0), image.id, image.file_name)


def _list_image_directories(file: Path) -> list[Path]:
    """Return the candidate image directories for `file`.

    Those named after the split come first, because two splits may use the same file names.
    """
    root = file.parent.parent if file.parent.name.lower() in ("annotations", "labels") else file.parent
    common_directories = [
        *(child for child in list_directory(root) if child.name.lower() in ("images", "jpegimages", "data")),
        root,
    ]
    split, split_stem = infer_split_name(file.stem), file.stem.removeprefix("instances_")
    subdirectories = [child for directory in common_directories for child in list_directory(directory, "*/")]
    split_directories = [
        child
        for child in subdirectories
        if child.name == split_stem or (split and infer_split_name(child.name) == split)
    ]
    split_directories.sort(key=lambda child: child.name != split_stem)
    return [
        *split_directories,
        *(directory / "images" for directory in split_directories),
        file.parent,
        *common_directories,
        file.parent.parent,
    ]

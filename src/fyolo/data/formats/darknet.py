"""Darknet's `obj.data`: `key = value` lines that point to a names file and to lists of images."""

from functools import partial
from pathlib import Path

from fyolo.data.dataset import Dataset, Reader
from fyolo.data.formats.yolo_labels import read_class_names
from fyolo.data.formats.yolo_sources import read_sources
from fyolo.data.paths import PathResolver, find_settings_file
from fyolo.data.sample import MAX_SETTINGS_BYTES
from fyolo.data.split_names import SPLIT_WORDS
from fyolo.errors import DataError
from fyolo.files import read_text


def detect_dataset(path: Path) -> Dataset | None:
    file = find_settings_file(path, (".data",), r"names\s*=")
    if file is None:
        return None
    settings = _read_settings(file)
    # Paths are relative to Darknet's working directory, which is usually the parent directory.
    resolver = PathResolver(file.parent, file.parent.parent)
    if "names" not in settings:
        raise DataError(f"{file}: has no 'names' key. Add a line such as 'names = obj.names'.")
    names = read_class_names(resolver.require_path(*settings["names"]))
    class_count, location = settings.get("classes", (str(len(names)), ""))
    if class_count != str(len(names)):
        raise DataError(f"{location}: classes is {class_count}, but there are {len(names)} names. Correct one of them.")

    readers: dict[str, Reader] = {
        SPLIT_WORDS[key]: partial(read_sources, [value], resolver, location, names)
        for key, (value, location) in settings.items()
        if key in SPLIT_WORDS
    }
    if not readers:
        raise DataError(f"{file}: defines no split. Add a line such as 'train = train.txt'.")
    return Dataset(file, "Darknet", names, readers)


def _read_settings(file: Path) -> dict[str, tuple[str, str]]:
    """Return, for each key in `file`, its value and its location for error messages."""
    settings = {}
    for line_number, line in enumerate(read_text(file, DataError, MAX_SETTINGS_BYTES).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith(("#", ";")):
            continue
        key, equals, value = line.partition(" #")[0].partition("=")
        if not equals:
            raise DataError(f"{file}, line {line_number}: not of the form 'key = value'. Correct or delete the line.")
        if value := value.strip().strip("\"'"):
            settings[key.strip().lower()] = value, f"{file}, line {line_number}"
    return settings

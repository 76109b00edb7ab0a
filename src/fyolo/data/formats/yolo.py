"""Ultralytics' and Roboflow's `data.yaml`, which lists the class names and the images of each split."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from fyolo.data.dataset import Dataset, Reader
from fyolo.data.formats.yolo_sources import read_sources
from fyolo.data.paths import PathResolver, find_settings_file, normalize_path, parse_path
from fyolo.data.sample import MAX_CLASSES, MAX_SETTINGS_BYTES, Problem
from fyolo.data.split_names import SPLIT_WORDS
from fyolo.errors import DataError
from fyolo.files import read_text
from fyolo.model.class_names import normalize_class_name

MAX_REPOSITORY_DEPTH = 4  # directory levels between a repository's root and its YAML file


def detect_dataset(path: Path) -> Dataset | None:
    file = find_settings_file(path, (".yaml", ".yml"), r"(names|nc)\b")
    if file is None:
        return None
    settings = _read_settings(file)
    names, sources = _parse_names(file, settings), _parse_sources(file, settings)
    resolver = _make_resolver(file, settings.get("path"), [path for paths in sources.values() for path in paths])

    readers: dict[str, Reader] = {}
    problems = []
    for key, paths in sources.items():
        split, location = SPLIT_WORDS[key], f"{file}, {key}"
        # Roboflow lists a test split even if it created none.
        if split == "test" and not any(map(resolver.find_path, paths)):
            problems.append(Problem("missing", resolver.format_not_found(paths[0], location)))
        elif split in readers:
            raise DataError(f"{location}: another key also defines the split '{split}'. Delete one of them.")
        else:
            readers[split] = partial(read_sources, paths, resolver, location, names, "kpt_shape" in settings)
    if not readers:
        raise DataError(f"{file}: defines no split. Add a line such as 'train: images/train'.")
    roots = {root.resolve() for paths in sources.values() for root in map(resolver.find_path, paths) if root}
    return Dataset(file, "YOLO", names, readers, problems, is_image_directory=partial(_is_inside, roots))


def _is_inside(roots: set[Path], directory: Path) -> bool:
    return any(map(directory.is_relative_to, roots))


def _parse_sources(file: Path, settings: dict[str, Any]) -> dict[str, list[str]]:
    sources = {}
    for key, value in settings.items():
        if key in SPLIT_WORDS and value and value not in ("null", "~"):
            sources[key] = value if isinstance(value, list) else [value]
            if not all(isinstance(source, str) for source in sources[key]):
                raise DataError(f"{file}, {key}: must be a path, or a list of paths.")
    return sources


def _make_resolver(file: Path, root_text: object, sources: list[str]) -> PathResolver:
    """Return the resolver for `sources`. `root_text` is the key `path`, relative to `file` or to a repository root."""
    if not (isinstance(root_text, str) and root_text and sources):
        return PathResolver(file.parent)
    root = PathResolver(file.parent).find_path(root_text)
    resolver = PathResolver(root, file.parent) if root else PathResolver(file.parent)
    if any(map(resolver.find_path, sources)):
        return resolver
    bases = file.parents[: MAX_REPOSITORY_DEPTH + 1]
    # Ultralytics resolves `path` against a directory named `datasets`.
    candidates = [base / prefix / parse_path(root_text) for prefix in ("", "datasets") for base in bases]
    for root in map(normalize_path, filter(os.path.isdir, candidates)):
        if any(os.path.exists(root / parse_path(source)) for source in sources):  # noqa: PTH110
            return PathResolver(root)
    raise DataError(
        f"{file}, path: '{sources[0]}' does not exist in '{root_text}'. Correct the key 'path'. "
        f"Tried: {', '.join(dict.fromkeys(map(os.path.normpath, candidates)))}"
    )


def _read_settings(file: Path) -> dict[str, Any]:
    # YAML forbids tabs and no-break spaces, which are common in hand-edited files. The base loader keeps class names
    # such as "no" or "010" as strings.
    text = read_text(file, DataError, MAX_SETTINGS_BYTES).expandtabs(2).replace("\N{NO-BREAK SPACE}", " ")
    try:
        settings = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise DataError(f"{file}, line {line}: not valid YAML ({error.problem}). Correct the line.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{file}: not YAML text. Save it as plain UTF-8.") from error
    if not isinstance(settings, dict):
        raise DataError(f"{file}: must be a mapping with the keys train, val and names.")
    return {str(key).lower(): value for key, value in settings.items()}


def _parse_names(file: Path, settings: dict[str, Any]) -> tuple[str, ...]:
    names, class_count = settings.get("names"), _parse_int(settings.get("nc"))
    if not names and class_count is not None:
        names = list(map(str, range(min(class_count, MAX_CLASSES + 1))))
    elif isinstance(names, dict):
        names_by_id = {_parse_int(key): name for key, name in names.items()}
        if names_by_id.keys() != set(range(len(names))):
            raise DataError(f"{file}: the keys of names must be the integers 0 to {len(names) - 1}. Renumber them.")
        names = [names_by_id[class_id] for class_id in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DataError(f"{file}: names must list the classes, as in 'names: [ball, robot]'.")
    if class_count is not None and class_count != len(names) <= MAX_CLASSES:
        raise DataError(f"{file}: nc is {class_count}, but there are {len(names)} names. Correct one, or delete nc.")
    return tuple(map(normalize_class_name, names))


def _parse_int(value: object) -> int | None:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else None

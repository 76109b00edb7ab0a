"""Reading and matching class names, and resolving class filters."""

import operator
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from fyolo.errors import ModelError, OptionError
from fyolo.files import StrPath, read_text
from fyolo.model.graph import MAX_CHANNELS

NamesSource = StrPath | Iterable[str]

MAX_NAMES_BYTES = 1 << 20

VOC = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog",
    "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
COCO = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange", "broccoli",
    "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet",
    "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink",
    "refrigerator", "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip

_BUILT_IN_NAMES = {"voc": VOC, "coco": COCO}
_COCO_SPELLING = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


Classes = int | str | Iterable[int | str]


def read_names(source: NamesSource) -> tuple[str, ...]:
    """Return names from "voc", "coco", a list, a string such as "cat,dog", or a file with one name on each line."""
    if isinstance(source, str) and source.lower() in _BUILT_IN_NAMES:
        return _BUILT_IN_NAMES[source.lower()]
    if isinstance(source, str) and "," in source and not _is_file_path(source):
        return _strip_names(source.split(","))
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source))
    return tuple(map(str, source))


def validate_class_count(class_count: int) -> int:
    if class_count > MAX_CHANNELS:
        raise OptionError(f"classes is {class_count:,}; the limit is {MAX_CHANNELS:,}.")
    return class_count


def match_names(names: Sequence[str], candidates: Sequence[str]) -> list[int | None]:
    """Return, for each of `names`, the index of the same class in `candidates`, or None.

    Equal names match first. The rest match across letter case, separators, and the spellings of VOC and COCO.
    """
    exact_names = set(names)
    exact = {name: index for index, name in reversed(list(enumerate(candidates)))}
    loose = {_get_match_key(name): index for name, index in exact.items() if name not in exact_names}
    return [exact.get(name, loose.get(_get_match_key(name))) for name in names]


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, stripped, with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _get_match_key(name: str) -> str:
    word = re.sub(r"[ _/-]", "", normalize_class_name(name).casefold())
    return _COCO_SPELLING.get(word, word)


def _is_file_path(text: str) -> bool:
    # A mistyped path with a comma in it must raise an error, not be split into two names.
    return text.lower().endswith((".names", ".txt")) or os.path.exists(text)  # noqa: PTH110 (Path's fails on long text)


def _read_file(path: Path) -> tuple[str, ...]:
    # Read line by line, these would produce wrong names, possibly of the right count.
    if path.suffix.lower() in (".yaml", ".yml", ".json", ".data", ".cfg"):
        raise ModelError(f"{path}: not a names file. Pass a text file with one class name on each line.")
    names = _strip_names(read_text(path, ModelError, MAX_NAMES_BYTES).split("\n"))
    if not names:
        raise ModelError(f"{path}: contains no names. Write one class name on each line.")
    return names


def _strip_names(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, parts)))


def resolve_class_ids(classes: Classes, names: tuple[str, ...]) -> list[int]:
    """Return the ids of `classes`, which are names, ids, or lists such as "person,tv,3"."""
    ids: list[int] = []
    for each in [classes] if isinstance(classes, str) or not isinstance(classes, Iterable) else classes:
        ids += _parse_class_list(each, names) if isinstance(each, str) else [_validate_class_id(each, names)]
    return ids


@lru_cache(maxsize=1024)  # callers pass the same names for every frame
def _parse_class_list(text: str, names: tuple[str, ...]) -> tuple[int, ...]:
    """A class name takes precedence over a list or an id with the same text."""
    ids = []
    for word in [text] if text in names else map(str.strip, text.strip(", ").split(",")):
        if (match := match_names([word], names)[0]) is not None:
            ids += [class_id for class_id, name in enumerate(names) if name == names[match]]
        else:
            ids.append(_validate_class_id(int(word) if re.fullmatch(r"\d{1,18}", word) else word, names))
    return tuple(ids)


def _validate_class_id(value: object, names: Sequence[str]) -> int:
    if hasattr(value, "__index__") and 0 <= (class_id := operator.index(value)) < len(names):
        return class_id
    raise OptionError(f"The model has no class {value!r}. Its classes are: {', '.join(names)}.")

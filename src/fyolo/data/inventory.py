"""List the label files of any format near a dataset's images, independently of the reader that loads the dataset."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fyolo.data.matching import ImageIndex, Match, is_role_directory
from fyolo.data.paths import list_directory, list_files
from fyolo.imaging.discovery import is_image

LABEL_DIRECTORIES = ("labels", "annotations")
MAX_ROLE_DEPTH = 3  # directory levels between `images` and an image, where the dataset's root is unknown
SNIFF_BYTES = 1 << 16

_NUMBER = rb"[-+]?[.,]?\d[\d.,eE+-]*+"
_CONTENT_PATTERNS = {
    ".txt": re.compile(
        rb"\A(?:\xef\xbb\xbf)?(?:\s|#.*+)*+[^\s,;]++(?:[ \t,;]++%s){4}|\A\W{0,3}\d+(,[\d.]+){4}" % _NUMBER
    ),
    ".xml": re.compile(rb"<object[\s>]|<annotations[\s>]"),
    ".json": re.compile(rb'"(?:shapes|annotations)"\s*:\s*\[\s*\{|"(?:file_name|bbox)"\s*:'),
}
# Files of the official COCO dataset for tasks other than detection.
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


def read_prefix(file: Path) -> bytes:
    """Return the first `SNIFF_BYTES` of `file`, or nothing if it is not a readable regular file."""
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as stream:
            return stream.read(SNIFF_BYTES)
    except OSError:
        return b""


def has_annotations(file: Path) -> bool:
    """Return whether `file` starts like a label file, of any format, that has at least one object."""
    pattern = _CONTENT_PATTERNS.get(file.suffix.lower())
    return bool(pattern and not file.name.startswith(_OTHER_TASK_PREFIXES) and pattern.search(read_prefix(file)))


def list_search_roots(directories: Iterable[Path], dataset_root: Path) -> tuple[Path, ...]:
    """Return the disjoint trees that contain `directories` and their parallel trees, such as `labels` for `images`."""
    list_label_directories = cache(
        lambda parent: [child for child in list_directory(parent, "*/") if child.name.lower() in LABEL_DIRECTORIES]
    )
    roots = set()
    for directory in directories:
        ancestors = (directory, *directory.parents[:MAX_ROLE_DEPTH])
        role_root = next((path for path in ancestors if path.name and is_role_directory(path.name)), None)
        if role_root is None:
            roots.add(directory)
            continue
        # A `role_root` outside the dataset, such as ~/Pictures, also contains unrelated files.
        if role_root.is_relative_to(dataset_root):
            subtree = Path()
        elif directory.is_relative_to(dataset_root):
            subtree = dataset_root.relative_to(role_root)
        else:
            subtree = Path(*directory.relative_to(role_root).parts[:1])
        roots.update(root / subtree for root in (role_root, *list_label_directories(role_root.parent)))
    return tuple(sorted(root for root in roots if roots.isdisjoint(root.parents)))


def match_label_files(roots: Iterable[Path]) -> dict[Path, Match]:
    """Return the images that each file under `roots` with a label suffix names."""
    files = [file for root in roots for file in list_files(root)]
    label_files = (file for file in files if file.suffix.lower() in _CONTENT_PATTERNS)
    return ImageIndex(filter(is_image, files), label_files).matches

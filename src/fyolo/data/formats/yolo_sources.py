"""The splits of a `data.yaml` or an `obj.data`: image directories and image lists, with YOLO label files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fyolo.data.formats.split_lists import read_list
from fyolo.data.formats.yolo_labels import read_class_names, read_labels
from fyolo.data.matching import IMAGE_DIRECTORIES, list_image_stems, normalize_stem
from fyolo.data.paths import PathResolver, list_directory
from fyolo.data.sample import Labels, Problem, stack_boxes
from fyolo.errors import DataError
from fyolo.imaging.discovery import find_images, is_image


def read_sources(
    sources: Iterable[str], resolver: PathResolver, location: str, names: Sequence[str], has_keypoints: bool = False
) -> Iterator[Labels | Problem]:
    """Read a split whose `sources` are image directories, or text files that list images."""
    list_label_roots = cache(lambda parent: list_directory(parent, "[lL][aA][bB][eE][lL][sS]/"))

    @cache
    def find_label_files(image_directory: Path) -> dict[str, Path]:
        """Return the label files by image stem: in the parallel `labels` tree, or else next to the images."""
        directories = [image_directory, image_directory / "labels"]
        for root in (image_directory, *image_directory.parents):
            if root.name.lower() in IMAGE_DIRECTORIES:
                directories += [labels / image_directory.relative_to(root) for labels in list_label_roots(root.parent)]
                break
        files = [file for directory in directories for file in list_directory(directory, "*.[tT][xX][tT]")]
        for file in files:
            if file.name == "classes.txt":
                _check_class_order(file, names, location)
        aliases = {stem: file for file in files for stem in list_image_stems(file)[1:]}
        return aliases | {normalize_stem(file.stem): file for file in files}

    for path_text in sources:
        for image, reference, list_location in _list_images(resolver.require_path(path_text, location), resolver):
            if isinstance(image, Problem):
                yield image
                continue
            file = find_label_files(image.parent).get(normalize_stem(image.stem))
            labels = (
                read_labels(image, file, range(len(names)), has_keypoints)
                if file
                else Labels(image, image, stack_boxes())
            )
            yield replace(labels, reference=reference, list_location=list_location) if reference else labels


def _list_images(source: Path, resolver: PathResolver) -> list[tuple[Path | Problem, str, str]]:
    """Return each image of `source`, with its listed path and that path's location if `source` is a list."""
    if source.is_dir() or is_image(source):
        return [(image, "", "") for image in (find_images(source) if source.is_dir() else [source])]
    references = read_list(source)
    images = PathResolver(source.parent, *resolver.bases).find_images(references)
    return [(image, *reference) for image, reference in zip(images, references, strict=True)]


def _check_class_order(file: Path, names: Sequence[str], location: str) -> None:
    """Raise if the names `file`, which labelImg saves with the labels, gives one of `names` another class id."""
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    for class_id, name in enumerate(read_class_names(file) if file.stat().st_size else ()):
        if name in class_ids and name not in names[class_id : class_id + 1]:
            raise DataError(
                f"{file}: '{name}' is class {class_id}, but it is class {class_ids[name]} for {location}. "
                "Correct the order of the names, or delete this file if it is outdated."
            )

"""Expand the files, directories, glob patterns, cameras and URLs that a user passes into images and videos."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice, takewhile
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from fyolo.errors import ImageError, OptionError
from fyolo.imaging.discovery import is_ignored_file, is_image, natural_sort_key, walk_images
from fyolo.imaging.image_io import read_image
from fyolo.model.model import Pixels
from fyolo.video.source import CameraMode, Source, is_video, parse_source, redact_password

MAX_CAMERAS = 128  # at once; each takes a thread, a connection and a decoder

_WILDCARD = re.compile(r"[*?[]")


class SourceFile(NamedTuple):
    source: str
    name: str  # the relative path of its outputs

    def read_pixels(self) -> Pixels:
        return read_image(self.source)


def list_sources(sources: Iterable[str], out: Path | None = None) -> tuple[list[SourceFile], list[Source]]:
    """Return the images and the videos of `sources`. Cameras and streams come last, as they may never end.

    The lists are complete before anything is written to `out`, so that no output is read as an input.
    """
    parsed = [parse_source(source) for source in sources]
    files = [file for source in parsed if source.kind == "file" for file in iter_files(source.location, out)]
    live = [source for source in parsed if source.kind != "file"]
    videos = [replace(parse_source(file.source), name=file.name) for file in files if is_video(PurePath(file.name))]
    return [file for file in files if not is_video(PurePath(file.name))], videos + live


def make_image_sequence(images: Iterable[Any], directory: str | None, fps: float) -> Source:
    """Return the video whose frames are `images`, at `fps`. `directory` is None for in-memory images."""
    if not 0 < fps < math.inf:
        raise OptionError(f"fps={fps} must be finite and above 0.")
    name = f"{Path(directory or 'images').resolve().name or 'images'}.mp4"
    return Source("images", images, directory or "images", name, CameraMode(fps=fps))


def group_videos(videos: Iterable[Source]) -> Iterator[list[Source]]:
    """Yield the groups that run one after another: each file alone, and consecutive cameras together.

    Cameras whose masked URLs are equal get the suffixes #1, #2 and so on, which are their positions in the group.
    """
    for are_cameras, group in groupby(videos, lambda video: video.is_camera):
        if not are_cameras:
            yield from ([video] for video in group)
            continue
        if len(cameras := list(islice(group, MAX_CAMERAS + 1))) > MAX_CAMERAS:
            raise OptionError(f"There are more than {MAX_CAMERAS} cameras and URLs. Divide them among several runs.")
        name_counts = Counter(camera.display_name for camera in cameras)
        yield [
            replace(camera, display_name=f"{camera.display_name}#{number}")
            if name_counts[camera.display_name] > 1
            else camera
            for number, camera in enumerate(cameras, 1)
        ]


def is_directory_or_pattern(source: str) -> bool:
    """An existing file is not a pattern, even if its name contains wildcard characters."""
    return Path(source).is_dir() if os.path.lexists(source) else bool(_WILDCARD.search(source))


def iter_files(source: str, out: Path | None = None) -> Iterator[SourceFile]:
    """Yield the file `source`, or the images and videos of a directory or pattern except those under `out`."""
    path, exists = Path(source), os.path.lexists(source)
    if not is_directory_or_pattern(source):
        if not exists:
            raise ImageError(f"{redact_password(source)}: no such file or directory. Check the path.")
        if not is_ignored_file(path.name):  # a shell's * also matches files such as Thumbs.db
            yield SourceFile(source, path.name)
        return
    if exists:
        root, paths = path, walk_images(path, _is_image_or_video)
    else:
        pattern = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
        root, paths = Path(*takewhile(lambda part: not _WILDCARD.search(part), pattern.parts)), _iter_matches(pattern)
    files = _iter_relative_files(root, paths, out)
    if (first := next(files, None)) is None:
        raise ImageError(
            f"{source if exists else redact_password(source)}: contains no images or videos. "
            "Pass an image, a video, a directory of them, or a pattern such as '*.jpg'."
        )
    yield first
    yield from files


def _is_image_or_video(path: PurePath) -> bool:
    return is_image(path) or is_video(path)


def _iter_matches(pattern: Path) -> Iterator[Path]:
    matches = sorted(set(glob.iglob(str(pattern), recursive=True)), key=natural_sort_key)  # noqa: PTH207 (may be absolute)
    for path in map(Path, matches):
        if not path.is_dir():
            yield from filter(_is_image_or_video, [path])
        elif "**" not in pattern.parts:  # a recursive pattern matches the directory's files itself
            yield from walk_images(path, _is_image_or_video)


def _iter_relative_files(root: Path, paths: Iterable[Path], out: Path | None) -> Iterator[SourceFile]:
    base = root.resolve()
    excluded_directory = out.resolve() if out and base in out.resolve().parents else None
    for path in paths:
        name = path.relative_to(root)
        if not (excluded_directory and (base / name).is_relative_to(excluded_directory)):
            # With a pattern such as */../*.jpg, outputs must still stay inside the output directory.
            yield SourceFile(str(path), name.name if ".." in name.parts else str(name))

"""Parse a video source, and format its name without passwords and tokens."""

import os
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, Protocol

from fyolo.errors import OptionError, VideoError
from fyolo.files import StrPath
from fyolo.video.redaction import redact_password as redact_password
from fyolo.video.redaction import redact_url_path

SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".3gp", ".ogv", ".y4m", ".dav"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".265", ".hevc"}
)
SCHEMES = ("rtsp", "rtsps", "http", "https")

_URL_PATTERN = re.compile(r"\s*([a-z][a-z0-9+.-]+)://([^/?#]*)(.*?)\s*", re.IGNORECASE | re.DOTALL)
_HOST_PATTERN = re.compile(r"([\w.-]+|\[[\w:.%]+\])(:[0-9]+)?")
_WEBCAM_PATTERN = re.compile(r"[0-9]{1,3}|/dev/video[0-9]+|/dev/v4l/.+")
_PICAMERA_PATTERN = re.compile(r"picamera2?(?::([0-9]{1,3}))?")
_CAMERA_OPTION_PATTERN = re.compile(
    r"size=(?P<width>[1-9][0-9]{0,3})x(?P<height>[1-9][0-9]{0,3})"
    r"|fps=(?P<fps>(?=.*[1-9])[0-9]{1,3}(?:\.[0-9]{1,6})?)"
    r"|format=(?P<format>\w+)"
)


class PiCamera(Protocol):
    """A `picamera2.Picamera2`."""

    def capture_array(self, *arguments: Any, **options: Any) -> Any: ...


VideoSource = StrPath | int | PiCamera


@dataclass(frozen=True)
class CameraMode:
    """The settings to request from a camera. None selects the default."""

    size_wh: tuple[int, int] | None = None
    fps: float | None = None
    format: str | None = None  # FFmpeg's name of a pixel format or a codec


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "images", "url", "webcam", "picamera"]
    location: Any = field(repr=False)  # the path, images, URL or camera to open; may contain a password
    display_name: str
    name: str  # the relative path of its output file
    mode: CameraMode = CameraMode()

    @property
    def is_camera(self) -> bool:
        """Whether it may never end. That includes every URL, as only opening one shows whether it is a file."""
        return self.kind not in ("file", "images")


def is_video(path: PurePath) -> bool:
    """Return whether `path` has a video suffix and is not hidden. The file is not read."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def parse_source(source: VideoSource | Source) -> Source:
    """Parse `source` as a camera, a URL or otherwise a file. An existing file takes precedence over a camera index."""
    if isinstance(source, Source):
        return source
    if hasattr(source, "capture_array"):
        return Source("picamera", source, "picamera", "picamera.mp4")
    if not isinstance(source, str | int | os.PathLike):
        raise VideoError(f"Cannot stream a {type(source).__name__}. Pass a path, a camera index or a URL.")
    text = str(source) if isinstance(source, int) else os.fspath(source)
    if url := _URL_PATTERN.fullmatch(text):
        return _parse_url(*url.groups())
    if isinstance(source, int) or not (os.path.isfile(text) or os.path.isdir(text)):  # noqa: PTH112, PTH113 (long names)
        name, *options = re.split(r",(?=\w+=)", text)
        if _WEBCAM_PATTERN.fullmatch(name):
            return Source("webcam", name, name, f"webcam-{PurePath(name).name}.mp4", _parse_camera_mode(name, options))
        if camera := _PICAMERA_PATTERN.fullmatch(name):
            mode = _parse_camera_mode(name, options)
            if mode.format:
                raise OptionError(f"{name}: format={mode.format} applies only to webcams. Remove it.")
            return Source("picamera", int(camera[1] or 0), name, "picamera.mp4", mode)
    return Source("file", text, text if os.path.lexists(text) else redact_password(text), PurePath(text).name)


def _parse_camera_mode(camera: str, options: list[str]) -> CameraMode:
    values: dict[str, str] = {}
    for option in options:
        if not (match := _CAMERA_OPTION_PATTERN.fullmatch(option)):
            raise OptionError(f"{camera}: invalid option {option!r}. Example: {camera},size=1280x720,fps=30")
        values |= {name: value for name, value in match.groupdict().items() if value}
    return CameraMode(
        (int(values["width"]), int(values["height"])) if "width" in values else None,
        float(values["fps"]) if "fps" in values else None,
        values.get("format"),
    )


def _parse_url(scheme: str, authority: str, path_and_query: str) -> Source:
    scheme, host = scheme.lower(), authority.rpartition("@")[2]
    if scheme not in SCHEMES:
        raise VideoError(f"Unsupported URL scheme {scheme}://. Use one of: {', '.join(SCHEMES)}.")
    # So that part of a password is never parsed as the host.
    if "@" in path_and_query or not _HOST_PATTERN.fullmatch(host):
        raise VideoError(
            f"The URL is not of the form {scheme}://user:password@host:port/path. Put it in quotes. "
            "In a password write / as %2F, ? as %3F and # as %23, and after the host write @ as %40."
        )
    path = redact_url_path(path_and_query)
    name = "-".join(re.findall(r"[\w.]+", re.sub(r"\.\w+$", "", path.partition("?")[0]), re.ASCII))
    stem = re.sub(r"[^\w.]+", "-", f"{host}-{name}").strip("-.")[:100]
    return Source("url", f"{scheme}://{authority}{path_and_query}", f"{scheme}://{host}{path}", f"{stem}.mp4")

"""Mask the passwords and tokens in a stream's URL.

A token can look like any name, so nothing is recognized as secret: only what is known to be harmless is shown.
"""

import re

MASK = "***"

# The words in the paths of common cameras and streaming servers.
_PATH_WORDS = (
    "api av axis bin camera cam cgi channels channel chunklist ch clip default faststream feed h264 h265 hevc high hls "
    "image index isapi jpeg jpg live low main manifest master media mjpeg mjpg onvif playlist preview profile "
    "realmonitor snapshot streaming streams stream sub track unicast videos video"
)
_WORD_PATTERN = f"(?:{_PATH_WORDS.replace(' ', '|')})"
_HARMLESS_STEM_PATTERN = re.compile(
    rf"(?:{_WORD_PATTERN}(?:[_-]?[0-9]{{1,3}})?[_-]?){{1,4}}|[0-9]{{1,3}}|[a-z]?|\.\.?", re.IGNORECASE
)
_SUFFIX_PATTERN = re.compile(r"\.(?:amp|avi|cgi|flv|h26[45]|m3u8|mjpe?g|mkv|mov|mp4|mpd|php|sdp|ts|webm)$", re.I)
_PARAMETER_PATTERN = re.compile(r"([a-z_-]{1,24})=([^=].*)", re.IGNORECASE | re.DOTALL)
_MISTYPED_URL_PATTERN = re.compile(r"\s*(?:(?:rtsps?|https?):?/+[^/?]+|[\w.-]+:[0-9]+|[0-9]+(?:\.[0-9]+){3})(?=[/?])")


def redact_url_path(path_and_query: str) -> str:
    """Mask `path_and_query`, the part of a URL after its host, except for common words and channel numbers."""
    path, separator, query = path_and_query.partition("?")
    parameters = "&".join(map(_redact_parameter, query.split("&"))) if query else ""
    return "/".join(map(_redact_segment, path.split("/"))) + separator + parameters


def redact_password(text: str) -> str:
    """Mask any password or token in `text`: the name of a file that does not exist, which may be a mistyped URL."""
    if "@" not in text and (origin := _MISTYPED_URL_PATTERN.match(text)):
        return origin[0] + redact_url_path(text[origin.end() :])
    if ":" not in text and "?" not in text:
        return text
    return re.sub(r"(?s)(:(?=.*@)|=|\?(?=[\w%+-]{8})).*", rf"\1{MASK}", text)


def _redact_segment(segment: str) -> str:
    if parameter := _PARAMETER_PATTERN.fullmatch(segment):
        return f"{parameter[1]}={MASK}"
    stem = _SUFFIX_PATTERN.sub("", segment)
    return segment if _HARMLESS_STEM_PATTERN.fullmatch(stem) else MASK + segment[len(stem) :]


def _redact_parameter(text: str) -> str:
    if not (parameter := _PARAMETER_PATTERN.fullmatch(text)):
        return MASK
    return text if re.fullmatch("[0-9]{1,2}", parameter[2]) else f"{parameter[1]}={MASK}"

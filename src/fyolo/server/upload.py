"""Parse a request body: an encoded image, or a multipart form that contains one."""

from http import HTTPStatus
from typing import NamedTuple

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from fyolo.server.errors import HttpError

MAX_PART_COUNT = 32


class Upload(NamedTuple):
    """A body that is not a form is the field `image`."""

    fields: dict[str, bytes]
    file_name: str | None = None  # of `image`


def is_multipart(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def parse_upload(content_type: str, body: bytes) -> Upload:
    if not is_multipart(content_type):
        return Upload({"image": body})
    boundary = parse_options_header(content_type)[1].get("boundary", "")
    fields: dict[str, bytes] = {}
    file_name = None
    try:
        with PushMultipartParser(boundary, max_segment_count=MAX_PART_COUNT) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    if (name := event.name or "") in fields:
                        raise MultipartError(f"The field {name!r} is repeated")
                    fields[name] = b""
                    file_name = event.filename if name == "image" else file_name
                elif event:
                    fields[name] += event
    except MultipartError as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"The multipart body is malformed: {error}.") from None
    return Upload(fields, file_name)

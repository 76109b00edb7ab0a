"""The two protocols, fyolo's and DeepStack's. Each maps a parsed request to its JSON, on a worker thread."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from PIL import Image

from fyolo.errors import ImageError, OptionError
from fyolo.imaging.image_io import read_image
from fyolo.model.class_names import COCO, match_names
from fyolo.runtime.detections import Detections
from fyolo.runtime.detector import Detector
from fyolo.server.errors import HttpError
from fyolo.server.upload import Upload

DEEPSTACK_MAX_DET = 20  # Frigate copies the predictions into an array of this length, and crashes on more
MAX_VALUE_LENGTH = 4096  # characters of a parameter
MAX_REQUEST_MAX_DET = 10_000
_WARM_UP_SIZE = 320, 320  # Frigate's default

Query = Sequence[tuple[str, str]]

_OPTION_PARSERS: dict[str, Callable[[str], object]] = {
    "conf": float,
    "iou": float,
    "max_det": int,
    "classes": str,
}


class Endpoints:
    """`defaults` are keywords of the detector's call, which a request may override."""

    def __init__(self, detector: Detector, defaults: Mapping[str, Any], max_pixels: int) -> None:
        self._detector, self._defaults, self._max_pixels = detector, dict(defaults), max_pixels
        self._deepstack_labels = get_deepstack_labels(detector.names)
        # This validates `defaults` and compiles the resize, which would delay the first request.
        Image.new("RGB", _WARM_UP_SIZE).save(encoded := io.BytesIO(), "JPEG")
        detector(encoded.getvalue(), **defaults)

    def detect(self, upload: Upload, query: Query) -> str:
        """Return the line that `fyolo predict --json` prints."""
        options = _parse_options([*query, *_decode_fields(upload, excluded=("image", "api_key"))])
        return self._detect_objects(upload, self._defaults | options).to_json(upload.file_name)

    def detect_deepstack(self, upload: Upload, query: Query) -> str:
        """Return DeepStack's response. Like DeepStack, it ignores unknown form fields."""
        options = {"max_det": DEEPSTACK_MAX_DET} | self._defaults | _parse_options(query)
        if min_confidence := upload.fields.get("min_confidence"):
            options["conf"] = _parse_value("min_confidence", min_confidence.decode(errors="replace"), float)
        predictions = [
            {"label": self._deepstack_labels[row.class_id], "confidence": row.confidence}
            | dict(zip(("x_min", "y_min", "x_max", "y_max"), map(round, row.xyxy), strict=True))
            for row in self._detect_objects(upload, options)
        ]
        return json.dumps({"success": True, "predictions": predictions})

    def _detect_objects(self, upload: Upload, options: Mapping[str, Any]) -> Detections:
        if not (image := upload.fields.get("image")):
            raise ImageError("The request has no image. Send it as the body, or as the multipart form field 'image'.")
        return self._detector(read_image(image, self._check_image_size), pixel_format="rgb", **options)

    def _check_image_size(self, height: int, width: int) -> None:
        if height * width > self._max_pixels:
            reason = f"The image is {width}x{height}, which exceeds --max-megapixels {self._max_pixels / 1e6:g}."
            raise HttpError(HTTPStatus.CONTENT_TOO_LARGE, reason)


def get_deepstack_labels(names: Sequence[str]) -> list[str]:
    """Return `names` in COCO's spelling if all are COCO classes, as VOC's are, and otherwise unchanged.

    Frigate and Home Assistant know only that spelling, and Frigate drops every prediction after an unknown label.
    """
    labels = [COCO[index] for index in match_names(names, COCO) if index is not None]
    return labels if len(labels) == len(names) else list(names)


def _decode_fields(upload: Upload, excluded: Sequence[str]) -> Query:
    return [(name, value.decode(errors="replace")) for name, value in upload.fields.items() if name not in excluded]


def _parse_options(parameters: Query) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, text in parameters:
        if name not in _OPTION_PARSERS:
            raise OptionError(
                f"Unknown parameter {name!r:.40}. Use image for the file, or one of: {', '.join(_OPTION_PARSERS)}."
            )
        if name in options:
            raise OptionError(f"The parameter {name} is repeated. Pass it once; separate classes with commas.")
        options[name] = _parse_value(name, text, _OPTION_PARSERS[name])
    if options.get("max_det", 0) > MAX_REQUEST_MAX_DET:
        raise OptionError(f"max_det is {options['max_det']}. A request may ask for at most {MAX_REQUEST_MAX_DET:,}.")
    return options


def _parse_value(name: str, text: str, parser: Callable[[str], object]) -> object:
    if len(text) > MAX_VALUE_LENGTH:
        raise OptionError(f"The value of {name} is longer than {MAX_VALUE_LENGTH:,} characters.")
    try:
        return parser(text)
    except ValueError:
        raise OptionError(f"{name} is {text!r}. It must be {'an integer' if parser is int else 'a number'}.") from None

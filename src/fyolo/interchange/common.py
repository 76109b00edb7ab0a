"""What the ONNX and TFLite converters share."""

import sys

import numpy as np

from fyolo.model.file import METADATA_KEY, serialize_stable_description
from fyolo.model.model import Floats, Model, flush_subnormals
from fyolo.model.ops import WindowOp


def get_float_conv(model: Model, index: int, max_pixel_value: float = 1.0) -> tuple[Floats, Floats]:
    """Return the OIHW weight and the bias of convolution `index`, for an image from 0 to `max_pixel_value`."""
    weight, bias = model.fold_batch_norm(index)
    divisor = np.float32(max_pixel_value if model.graph[index].inputs == (0,) else 1)
    return flush_subnormals(weight / divisor), flush_subnormals(bias)


def get_effective_pad_end(model: Model, index: int) -> list[int]:
    """Return the bottom and right padding of node `index`, without the part that no window reads."""
    node = model.graph[index]
    assert isinstance(node, WindowOp)
    window, sizes = node.window, zip(model.shapes[node.inputs[0]][:2], model.shapes[index][:2], strict=True)
    return [
        max(0, (output_size - 1) * window.stride + window.extent - window.pad_begin - input_size)
        for input_size, output_size in sizes
    ]


def build_metadata(model: Model) -> dict[str, str]:
    """Return an export's metadata. The provenance is omitted, because it may name a user's files."""
    return {METADATA_KEY: serialize_stable_description(model.without_provenance())}


def hide_openvino_telemetry() -> None:
    """Importing OpenVINO writes a client id and reports to Google Analytics, unless this package fails to import."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

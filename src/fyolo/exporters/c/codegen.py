"""Generate the source files of a C export, including its self-test.

The self-test's expected network outputs come from the NumPy reference, not from the compiled kernels.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from textwrap import fill
from typing import NamedTuple

import numpy as np

from fyolo.compiler.ir import F32
from fyolo.compiler.kernels.resize import PIXEL_FORMATS
from fyolo.compiler.layers import Precision
from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.render.c import render_c
from fyolo.compiler.render.c_dialects import get_dialect
from fyolo.compiler.standalone import Standalone
from fyolo.compiler.targets import Target, get_host_target
from fyolo.errors import OptionError
from fyolo.exporters.verification import SMALL_SCORE, TOLERANCE, compute_reference_heads
from fyolo.imaging.image_io import MAX_SIDE
from fyolo.model.model import Floats, Model, Pixels
from fyolo.runtime.detections import Detections
from fyolo.runtime.detector import DEFAULT_CONF, DEFAULT_IOU, DEFAULT_MAX_DET, Detector

MAX_WIDTH = 8192  # the workspace holds two rows of a frame


_TEST_IMAGE_SHAPE = 18, 24, 3
_SAMPLED_OUTPUT_COUNT = 127  # a prime, so that the samples cover every kind of channel
_TEST_BOX_COUNT = 8
_UNESCAPED_BYTES = set(range(ord(" "), ord("~") + 1)) - set(b'"\\?')  # two question marks may start a trigraph
_BYTE_LITERALS = [chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in range(256)]
_BYTES_PER_LINE = 64


class FileNames(NamedTuple):
    header: str
    source: str
    example: str
    cmake: str = "CMakeLists.txt"

    @classmethod
    def from_prefix(cls, prefix: str) -> FileNames:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,39}", prefix):
            raise OptionError(
                f"The prefix {prefix!r} is not a valid C identifier. Use a letter, then up to 39 letters, digits and _."
            )
        return cls(f"{prefix}.h", f"{prefix}.c", f"{prefix}_example.c")


class Sources(NamedTuple):
    files: dict[str, bytes]  # by name
    weight_bytes: int
    workspace_bytes: int


def generate_sources(model: Model, target: Target, precision: Precision, prefix: str) -> Sources:
    model.require_weights()
    names, program = (
        FileNames.from_prefix(prefix),
        Standalone.from_model(model, target, precision, list(PIXEL_FORMATS), MAX_WIDTH),
    )
    weights, (height, width) = program.network.constants.bytes, model.imgsz
    workspace_bytes = program.workspace_bytes + ALIGNMENT  # room to align it
    fields = build_self_test_fields(model, precision) | {
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "summary": f"an object detector in {precision} for the target {target.name}",
        "classes": model.class_count,
        "input_height": height,
        "input_width": width,
        "max_height": MAX_SIDE,
        "max_width": MAX_WIDTH,
        "conf": DEFAULT_CONF,
        "iou": DEFAULT_IOU,
        "max_boxes": DEFAULT_MAX_DET,
        "formats": ",\n".join(f"  {prefix}_{name}".upper() for name in program.formats),
        "layouts": ", ".join(map(_format_layout, program.formats)),
        "cmake_clang_options": _format_cmake_clang_options(target, prefix),
        "alignment": ALIGNMENT,
        "workspace_bytes": workspace_bytes,
        "heads_offset": program.heads_offset,
        "kernels": render_c(program.build_functions(), target),
        "weights": format_string_literal(weights.tobytes()),
        "names": ",\n".join(format_string_literal(name.encode(errors="replace")) for name in model.labels),
    }
    templates = (
        files(__package__) / "templates" / name for name in ("header.h", "source.c", "example.c", "CMakeLists.txt")
    )
    texts = (Template(template.read_text("ascii")).substitute(fields).encode() for template in templates)
    return Sources(dict(zip(names, texts, strict=True)), len(weights), workspace_bytes)


def _format_cmake_clang_options(target: Target, prefix: str) -> str:
    if not (requirements := get_dialect(target).clang_requirements):
        return ""
    command = f"target_compile_options({prefix} PRIVATE {requirements[1]})"
    return f'if(CMAKE_C_COMPILER_ID MATCHES "Clang")\n  {command}\nendif()\n'


def _format_layout(format: str) -> str:
    samples = PIXEL_FORMATS[format].samples
    return f"{{{samples[0].step}, {samples[-1].subsampling_x}, {samples[-1].subsampling_y}}}"


@dataclass
class _ReferenceEngine:
    """The NumPy reference, as an engine."""

    model: Model
    precision: Precision
    name: str = "reference"
    detail: str = ""

    def forward(self, pixels: Pixels) -> list[Floats]:
        return compute_reference_heads(self.model, pixels, self.precision)


def build_self_test_fields(model: Model, precision: Precision) -> dict[str, object]:
    """Return the template fields of the self-test."""
    image = np.random.default_rng(0).integers(0, 256, _TEST_IMAGE_SHAPE, np.uint8)
    detector = Detector(model, lambda each: _ReferenceEngine(each, precision), get_host_target())
    outputs = np.concatenate([head.ravel() for head in detector.forward(detector.preprocess_image(image, "rgb"))])
    step = max(1, len(outputs) // _SAMPLED_OUTPUT_COUNT) | 1
    detections = detector(image, conf=0, iou=1, max_det=_TEST_BOX_COUNT + 1, pixel_format="rgb")
    return {
        "image": format_string_literal(image.tobytes()),
        "image_height": _TEST_IMAGE_SHAPE[0],
        "image_width": _TEST_IMAGE_SHAPE[1],
        "outputs": format_float_literals(outputs[::step]),
        "output_step": step * F32.bytes,
        "output_tolerance": format_float_literal(0 if precision == "int8" else TOLERANCE * float(abs(outputs).max())),
        "best": ",\n".join(_format_boxes(detections)) or "    {0, 0, 0, 0, 0, -1, 0}",
        "best_count": min(len(detections), _TEST_BOX_COUNT),
        "tolerance": format_float_literal(TOLERANCE),
        "min_score_tolerance": format_float_literal(TOLERANCE * SMALL_SCORE),
        "box_tolerance": format_float_literal(TOLERANCE * max(_TEST_IMAGE_SHAPE)),
    }


def _format_boxes(detections: Detections) -> list[str]:
    rows = []
    for box, score, class_id in zip(
        detections.xyxy[:_TEST_BOX_COUNT], detections.confidence, detections.class_id, strict=False
    ):
        tied = (abs(detections.confidence - score) <= 2 * TOLERANCE * (score + SMALL_SCORE)).sum() > 1
        rows.append(f"    {{{', '.join(map(format_float_literal, (*box, score)))}, {-1 if tied else class_id}, 0}}")
    return rows


def format_string_literal(content: bytes) -> str:
    """Return `content` as a C string literal, which compiles about 50 times faster than an array initializer."""
    text = content.decode("latin-1")
    return "\n".join(
        f'  "{text[offset : offset + _BYTES_PER_LINE].translate(_BYTE_LITERALS)}"'
        for offset in range(0, len(text) or 1, _BYTES_PER_LINE)
    )


def format_float_literal(value: float) -> str:
    """Return `value` with nine significant digits, which round-trip a float32."""
    return f"{value:.8e}f"


def format_float_literals(values: Iterable[float]) -> str:
    return fill(", ".join(map(format_float_literal, values)), 120, initial_indent="    ", subsequent_indent="    ")

"""The models and images that the benchmarks run on.

The images come from scikit-image's wheel, and are in the public domain.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import skimage.data

from fyolo.cli.console import log_message
from fyolo.data import open_dataset
from fyolo.imaging.image_io import read_image
from fyolo.model import reference
from fyolo.model.architectures import build_architecture
from fyolo.model.bundled import SIZES
from fyolo.model.file import load_model, save_model
from fyolo.model.graph import Size
from fyolo.model.heads import BOX_FIELD_COUNT
from fyolo.model.model import Model, Pixels
from fyolo.model.opening import open_model
from fyolo.quantization import calibrate
from fyolo.quantization.mixed_precision import calibrate_mixed_precision
from fyolo.runtime.detector import DEFAULT_CONF

IMAGE_FILES = [
    Path(skimage.data.data_dir) / name for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
]
CLASS_COUNT = 4  # as in the Faster YOLO-LITE paper
CANDIDATE_BOX_COUNT = 20  # scores above the threshold before NMS: a few objects, each detected several times
_CALIBRATION_IMAGE_COUNT = 48
_YOLO_LITE = "yolo-lite/tiny-yolov2-trial3-noBatch.cfg"
_YOLO_FASTEST = "darknet/yolo-fastest-voc.cfg"


def resize_image(rgb: Pixels, size: Size) -> Pixels:
    return np.asarray(cv2.resize(rgb, size[::-1]))


def load_frame() -> Pixels:
    """Return the 640x480 RGB frame that every benchmark runs on."""
    return resize_image(read_image(IMAGE_FILES[0]), (480, 640))


@dataclass(frozen=True)
class Directories:
    published: Path = Path("../shared/models")
    cache: Path = Path("build/benchmarks")
    dataset: Path = Path("../shared/data/voc07")  # enough photos to find an imported model's sensitive layers


@dataclass(frozen=True)
class Case:
    name: str
    imgsz: str
    source: str  # a file among the published models, a bundled model or an architecture
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}@{self.imgsz}"

    @property
    def is_imported(self) -> bool:
        return self.source.endswith(".onnx")

    def get_model_path(self, directories: Directories) -> Path:
        """Return the path of the calibrated model. The baselines cache their files in the same directory."""
        return directories.cache / str(self) / "model.safetensors"

    def load_model(self, directories: Directories) -> Model:
        path = self.get_model_path(directories)
        if self.source in SIZES:
            path.parent.mkdir(parents=True, exist_ok=True)
            return open_model(self.source)
        if not path.exists():
            save_model(self._build_model(directories), path)
        return load_model(path)

    def _build_model(self, directories: Directories) -> Model:
        if not self.source.endswith((".cfg", ".onnx")):
            model = bias_heads(build_architecture(self.source, CLASS_COUNT, self.imgsz, **self.settings))
            return calibrate(model, IMAGE_FILES)
        model = open_model(directories.published / self.source, imgsz=self.imgsz)
        if not self.is_imported:
            return calibrate(model, IMAGE_FILES)
        image_paths = [sample.path for sample in open_dataset(directories.dataset).split("train")]
        return calibrate_mixed_precision(model, image_paths, _CALIBRATION_IMAGE_COUNT, lambda e: log_message(str(e)))


def bias_heads(model: Model) -> Model:
    """Scale and bias an untrained model's heads so that it yields as many candidate boxes as a trained one."""
    weights, pixels = dict(model.require_weights()), resize_image(load_frame(), model.imgsz)
    outputs, objectness_directions = [], []
    for index, head, output in zip(
        model.graph.output_indices, model.heads, reference.forward(model, pixels), strict=True
    ):
        bias, mean = weights[f"{index}.bias"], output.mean((0, 1))
        field_indices = np.arange(len(bias)) % (BOX_FIELD_COUNT + model.class_count)
        std = (output - mean).std() or 1  # zero for a head with one cell
        channel_scale = (np.where(field_indices < 4, 0.4, 2) / std).astype(np.float32)  # boxes vary less than scores
        weights[f"{index}.weight"] = weights[f"{index}.weight"] * channel_scale[:, None, None, None]
        weights[f"{index}.bias"] = (bias - mean) * channel_scale
        outputs.append((output - mean) * channel_scale)
        objectness_directions.append(
            (field_indices == BOX_FIELD_COUNT - 1) * np.float32(-1 if head.kind == "ssd" else 1)
        )
    bias_offset = 0.0
    for step in 16 / 2.0 ** np.arange(12):
        _, scores = reference.decode_heads(
            model, [x + bias_offset * direction for x, direction in zip(outputs, objectness_directions, strict=True)]
        )
        bias_offset += float(-step if (scores > DEFAULT_CONF).sum() > CANDIDATE_BOX_COUNT else step)
    for index, direction in zip(model.graph.output_indices, objectness_directions, strict=True):
        weights[f"{index}.bias"] += bias_offset * direction
    return replace(model, weights=weights)


def _make_paper_case(arch: str, cm: float, dw: int, imgsz: str) -> Case:
    return Case(f"{arch.upper()}-{cm}-{dw}", imgsz, arch, {"cm": cm, "dw": dw})


PUBLISHED_CASES = [Case("YOLO-LITE", "224", _YOLO_LITE), Case("Yolo-Fastest", "320", _YOLO_FASTEST)]
PAPER_CASES = [
    case
    for imgsz in ("128", "224", "416")
    for case in (
        Case("YOLO-LITE", imgsz, _YOLO_LITE),
        _make_paper_case("m1", 1, 1, imgsz),
        _make_paper_case("m1", 0.5, 4, imgsz),
        _make_paper_case("m2", 1, 4, imgsz),
        _make_paper_case("m2", 0.5, 4, imgsz),
    )
]
BUNDLED_CASES = [Case(name, str(height), name) for name, (height, _) in SIZES.items()]
IMPORTED_CASES = [
    *(Case("YOLOv8n", imgsz, "onnx/yolov8n-c.onnx") for imgsz in ("320", "640")),
    *(Case("YOLO11n", imgsz, "onnx/yolo11n-web.onnx") for imgsz in ("320", "640")),
    *(Case("YOLO26n", imgsz, "onnx/yolo26n-web.onnx") for imgsz in ("320", "640")),
    Case("NanoDet-Plus", "320", "onnx/nanodet-plus-m-320.onnx"),
    Case("PicoDet-S", "320", "rivals/picodet-s-320.onnx"),
    Case("YOLOX-nano", "416", "onnx/yolox-nano.onnx"),
]
OTHER_CASES = [
    PUBLISHED_CASES[1],
    Case("MobileNetV1-SSD", "224", "mobilenetv1-ssd"),
    Case("MobileNetV2-SSD", "224", "mobilenetv2-ssd"),
    Case("Tiny-YOLOv4", "224", "tiny-yolov4"),
    Case("YOLO-LITE", "160x288", _YOLO_LITE),
    _make_paper_case("m2", 1, 4, "160x288"),
    Case("YOLO-LITE", "199x251", _YOLO_LITE),
    Case("M1-0.7-3-tile-1", "199x251", "m1", {"cm": 0.7, "dw": 3, "tile": 1}),  # channel counts leave partial vectors
]
CASES = {str(case): case for case in (*PAPER_CASES, *BUNDLED_CASES, *IMPORTED_CASES, *OTHER_CASES)}

"""Export randomly initialized Ultralytics models, at widths, sizes and options that published files do not cover.

    python benchmarks/ultralytics_exports.py DIRECTORY
    python benchmarks/onnx_agreement.py IMAGE DIRECTORY/*.onnx

It needs the `ultralytics` package, which is not a dependency of fyolo. It downloads nothing.
"""

import os
import sys
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
from ultralytics import YOLO
from ultralytics.nn import tasks
from ultralytics.utils import DEFAULT_CFG_DICT

# The configuration, the class count and the options of `YOLO.export`.
CASES = [
    ("yolo12n", 3, {"imgsz": 256}),
    ("yolo12l", 2, {"imgsz": (128, 192), "dynamic": True, "simplify": False}),
    ("yolo11s", 4, {"imgsz": (192, 320)}),
    ("yolo11m", 64, {"imgsz": 160, "simplify": False, "opset": 12}),
    ("yolo11n", 7, {"imgsz": 224, "nms": True}),
    ("yolo11n", 5, {"imgsz": 160, "batch": 2}),
    ("yolo11n", 6, {"imgsz": 160, "quantize": 16}),
    ("yolo11n-seg", 32, {"imgsz": 160, "nms": True}),
    ("yolo11n-obb", 2, {"imgsz": 160}),
    ("yolo26s", 1, {"imgsz": 288}),
    ("yolo26n", 9, {"imgsz": 224, "nms": False, "dynamic": True}),
    ("yolo26n-p2", 4, {"imgsz": 192}),
    ("yolo26n-seg", 3, {"imgsz": 192, "nms": False}),
    ("yolov10s", 12, {"imgsz": 224, "nms": False}),
    ("yolov8s", 20, {"imgsz": (256, 160), "simplify": False}),
    ("yolov8n-p6", 3, {"imgsz": 256}),
    ("yolov8n-ghost", 3, {"imgsz": 160}),
    ("yolov8n-pose", 1, {"imgsz": 160, "nms": True, "dynamic": True}),
    ("yolov5s", 2, {"imgsz": 192}),
    ("yolov6n", 2, {"imgsz": 160}),
    ("yolov9t", 2, {"imgsz": 160}),
]


def export_case(directory: Path, config: str, class_count: int, options: dict[str, object]) -> None:
    torch.manual_seed(0)
    wrapper = YOLO(f"{config}.yaml")
    wrapper.model = model = type(wrapper.model)(tasks.yaml_model_load(f"{config}.yaml"), nc=class_count, verbose=False)
    model.args, model.task, model.pt_path = (
        DEFAULT_CFG_DICT,
        wrapper.task,
        str(directory / f"{config}-{class_count}.pt"),
    )
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.2, 0.4)  # small enough that rounding errors do not grow with depth
    with torch.no_grad():  # sets the running statistics, without which the outputs would hardly depend on the image
        noise = (torch.nn.functional.interpolate(torch.randn(2, 3, side, side), size=128) for side in (2, 8, 32, 128))
        model.train()(0.5 + 0.2 * sum(noise))  # more contrast than a photo at every scale, so that none saturates it
        for name, parameter in model.model[-1].named_parameters():
            if "cv3" in name and name.endswith(".2.bias"):
                parameter.fill_(-1.0)  # so that some scores pass the threshold of an NMS in the graph
    wrapper.export(format="onnx", device="cpu", **options)


def main() -> None:
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    for config, class_count, options in CASES:
        if not (directory / f"{config}-{class_count}.onnx").exists():
            export_case(directory, config, class_count, options)


if __name__ == "__main__":
    main()

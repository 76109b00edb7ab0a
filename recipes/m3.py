"""Train M3 on COCO and VOC as published, and write it in the form of the bundled weights.

    python recipes/m3.py coco VOCdevkit/VOC2007 VOCdevkit/VOC2012

Run it again to resume. To ship the result, copy runs/m3/m3.safetensors to src/fyolo/model/bundled/.
"""

import sys
from pathlib import Path
from typing import Any

import fyolo
from fyolo.data import open_dataset
from fyolo.model.architectures.m3 import BACKBONE
from fyolo.model.file import load_model, save_model
from fyolo.quantization import calibrate

OPTIONS: dict[str, Any] = {
    "backbone": BACKBONE,
    "imgsz": 256,
    "multi_scale": True,
    "epochs": 100,
    "patience": 0,
    "batch": 128,
    "lr": 0.006,
    "layer_decay": False,
    "freeze": 0,
    "low_light": 0.1,
}


def build_weights(coco: str, voc: list[str], run_directory: Path, options: dict[str, Any]) -> None:
    if fyolo.train(coco, extra_data=voc, out=run_directory, resume=True, **options):
        # The last model, not the best: val2017 is for reporting, so it must not select a checkpoint.
        model = load_model(run_directory / "last.safetensors")
        image_paths = [sample.path for sample in open_dataset(coco).split("train")]
        save_model(calibrate(model, image_paths, half=True), run_directory / "m3.safetensors", half=True)


if __name__ == "__main__":
    build_weights(sys.argv[1], sys.argv[2:], Path("runs/m3"), OPTIONS)

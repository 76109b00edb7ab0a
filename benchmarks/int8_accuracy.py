"""The accuracy of INT8, beside fp32 and beside weights that are rounded to nearest, without chain bounds.

python benchmarks/int8_accuracy.py yolo-fastest-voc.cfg --names voc --calibration voc07 --data voc07 --split test
python benchmarks/int8_accuracy.py yolo11n.onnx --imgsz 320 --calibration photos/ --data coco
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import fyolo
from fyolo.model.model import Model
from fyolo.model.opening import open_model
from fyolo.quantization.calibration import DEFAULT_IMAGE_COUNT, load_calibration_source
from fyolo.quantization.mixed_precision import calibrate_mixed_precision

VARIANTS = ("fp32", "nearest", "int8")


def build_variant(model: Model, variant: str, image_paths: list[Path]) -> Model:
    if variant == "fp32":
        return model
    no_rounding = patch("fyolo.quantization.calibration.apply_weight_rounding", lambda calibrated, _: calibrated)
    with no_rounding if variant == "nearest" else nullcontext():
        return calibrate_mixed_precision(model, image_paths, DEFAULT_IMAGE_COUNT, print)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--calibration", type=Path, required=True, help="a dataset, or a directory of images")
    parser.add_argument("--data", type=Path, required=True, help="the dataset to score")
    parser.add_argument("--split")
    parser.add_argument("--names")
    parser.add_argument("--imgsz")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    image_paths = load_calibration_source(args.calibration).image_paths
    for name in args.models:
        model = open_model(name, names=args.names, imgsz=args.imgsz)
        for variant in args.variants:
            built, precision = build_variant(model, variant, image_paths), "fp32" if variant == "fp32" else "int8"
            scores = fyolo.val(built, args.data, args.split, precision=precision)
            print(
                f"{Path(name).stem} {variant}: mAP50 {100 * scores.map50:.2f}, mAP {100 * scores.map:.2f}", flush=True
            )


if __name__ == "__main__":
    main()

"""Compare fyolo's boxes with those of ONNX Runtime on the unmodified file, given the same input tensor.

    python benchmarks/onnx_agreement.py IMAGE FILE.onnx... [--engine onnxruntime]

For each file, it prints the largest difference between one of the best boxes and the file's nearest one.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

import fyolo

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.model.onnx.oracle import measure_disagreement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--engine")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for path in arguments.files:
        start = time.process_time()
        try:
            detector = fyolo.load(path, engine=arguments.engine)
        except fyolo.FyoloError as error:
            print(f"{path.name:32} rejected: {str(error).removeprefix(f'{path}: ')}", flush=True)
            continue
        load_seconds = time.process_time() - start
        box_count, pixel_error, score_error = measure_disagreement(detector, path, arguments.image)
        print(
            f"{path.name:32} {detector.model.family:12} {box_count:3} boxes  {pixel_error:.4f} px  "
            f"{score_error:.6f} in score  {load_seconds:.1f} s to load",
            flush=True,
        )


if __name__ == "__main__":
    main()

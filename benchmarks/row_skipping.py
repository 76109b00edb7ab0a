"""Measure how much of the network's time row skipping saves on photos, at predict's threshold and at val's."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import fyolo
from benchmarks.suite.cases import CASES, Directories
from benchmarks.suite.tables import format_table
from fyolo.compiler import jit
from fyolo.compiler.driver import plan_network
from fyolo.compiler.layers import Precision
from fyolo.compiler.memory import AlignedBuffer
from fyolo.compiler.program import REGIONS
from fyolo.evaluation.evaluator import EVALUATION_SETTINGS
from fyolo.model.model import Model
from fyolo.quantization.calibration import sample_evenly
from fyolo.runtime.detector import DEFAULT_CONF

THRESHOLDS = DEFAULT_CONF, EVALUATION_SETTINGS["conf"]
DEFAULT_CASES = ["YOLOv8n@320", "YOLO11n@320", "YOLO11n@640", "YOLO26n@320", "YOLOX-nano@416", "m3-fast@256"]
RUNS_PER_IMAGE = 3


def measure_mean_ms(model: Model, precision: Precision, image_paths: Sequence[Path]) -> list[float]:
    """Return the network's mean time without row skipping, and then with it at each of `THRESHOLDS`."""
    detector = fyolo.load(model, imgsz=model.imgsz, precision=precision)
    dense = plan_network(model, detector.target, precision)
    run_dense = jit.load_function(dense.program, "network", len(REGIONS))
    heads, workspace = AlignedBuffer(detector.engine.heads_layout.size), AlignedBuffer(dense.workspace_bytes)
    seconds = []
    for pixels in map(detector.preprocess_image, image_paths):
        addresses = pixels.ctypes.data, heads.address
        jobs = [
            partial(run_dense, *addresses, workspace.address, dense.constants.address),
            *(partial(detector.engine.run, *addresses, conf) for conf in THRESHOLDS),
        ]
        seconds.append([min(_measure_cpu_seconds(job) for _ in range(RUNS_PER_IMAGE)) for job in jobs])
    return list(np.mean(seconds, 0) * 1e3)


def _measure_cpu_seconds(job: Callable[[], object]) -> float:
    start = time.thread_time()
    job()
    return time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help="the suite's cases")
    parser.add_argument("--precision", default="int8", choices=["fp32", "int8"])
    parser.add_argument(
        "--images", type=Path, default=Path("../shared/data/coco-val"), help="a directory of WebP files"
    )
    parser.add_argument("--count", type=int, default=30, help="the number of images")
    arguments = parser.parse_args()
    image_paths, rows = sample_evenly(sorted(arguments.images.rglob("*.webp")), arguments.count), []
    for name in arguments.cases:
        dense_ms, *times = measure_mean_ms(CASES[name].load_model(Directories()), arguments.precision, image_paths)
        rows.append([name, f"{dense_ms:.2f}", *(f"{dense_ms / ms:.2f}x" for ms in times)])
    header = ["Model", "Every row, ms", *(f"Speedup at `conf` {conf}" for conf in THRESHOLDS)]
    print(format_table(f"Row skipping, {arguments.precision}", header, rows))


if __name__ == "__main__":
    main()

"""Measure a whole `fyolo predict` process on one image: first with an empty cache, and then again."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.suite.cases import CASES, IMAGE_FILES, Case, Directories
from benchmarks.suite.tables import format_table

COMPILE_CASES = [CASES[name] for name in ("m3-fast@256", "YOLO-LITE@224", "YOLO11n@640")]
_WARM_RUNS = 3


def report_compile_times(cases: Sequence[Case], directories: Directories) -> str:
    rows = []
    for case in cases:
        case.load_model(directories)
        calibrated = case.get_model_path(directories)
        models = {"INT8": calibrated if calibrated.exists() else case.source}
        if case.is_imported:
            models["ONNX file, fp32"] = directories.published / case.source
        for label, model in models.items():
            with tempfile.TemporaryDirectory() as cache_directory:
                first, *later = (_time_predict(model, case.imgsz, cache_directory) for _ in range(1 + _WARM_RUNS))
            rows.append([f"{case}, {label}", f"{first:.2f}", f"{min(later):.2f}"])
    return format_table("A `fyolo predict` process, s", ["Model", "Empty cache", "Later"], rows)


def _time_predict(model: Path | str, imgsz: str, cache_directory: str) -> float:
    command = [sys.executable, "-m", "fyolo", "predict", str(IMAGE_FILES[0]), "--model", str(model), "--imgsz", imgsz]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"FYOLO_CACHE": cache_directory}, capture_output=True, check=True)
    return time.perf_counter() - start

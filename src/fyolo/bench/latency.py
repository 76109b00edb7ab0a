"""Latency by stage and by layer, and the name of the CPU that it was measured on."""

import platform
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fyolo.bench.timing import time_interleaved
from fyolo.model.model import Model, Pixels
from fyolo.runtime.detector import Detector
from fyolo.runtime.native import choose_precision
from fyolo.runtime.profiler import measure_peak_macs_per_second, profile_layers


def make_noise_frame() -> Pixels:
    """Return a 640x480 frame of seeded random pixels."""
    return np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)


def benchmark_stages(detectors: Sequence[Detector], bgr: Pixels, runs: int, warmup: int) -> dict[str, Any]:
    """Time one model on several `detectors`: each stage alone and, as "total", the complete call on `bgr`."""
    jobs: dict[tuple[Detector, str], Callable[[], object]] = {
        (detector, stage): job
        for detector in detectors
        for stage, job in (detector.get_stages(bgr) | {"total": partial(detector, bgr)}).items()
    }
    times = time_interleaved(jobs, runs, warmup)
    stages: dict[Detector, dict[str, dict[str, float]]] = {detector: {} for detector in detectors}
    for (detector, stage), timing in times.items():
        fastest = min(times[other, stage].median_ms for other in detectors)
        stages[detector][stage] = {**timing._asdict(), "ratio": timing.median_ms / fastest}
    first_detector = detectors[0]
    model = first_detector.get_model(bgr.shape[:2])
    return {
        "cpu": get_cpu_name(),
        "target": first_detector.target.name,
        "imgsz": model.imgsz,
        "macs": model.macs,
        "frame": {"width": bgr.shape[1], "height": bgr.shape[0], "boxes": len(first_detector(bgr))},
        "runs": runs,
        "warmup": warmup,
        "engines": [
            {"engine": detector.engine.name, "detail": detector.engine.detail, "stages": stages[detector]}
            for detector in detectors
        ],
    }


def benchmark_layers(model: Model, precision: str | None, target: str | None, runs: int) -> dict[str, Any]:
    """Time the native engine's fused layers on one thread, relative to the core's measured peak throughput."""
    precision = choose_precision(model, precision)
    peak = measure_peak_macs_per_second(precision, target)
    return {
        "peak_macs_per_second": peak,
        "layers": [
            {"layer": name, "macs": macs, "ms": seconds * 1e3, "share_of_peak": macs / seconds / peak if seconds else 0}
            for name, macs, seconds in profile_layers(model, precision, target, runs)
        ],
    }


def get_cpu_name() -> str:
    """Return the CPU's brand name. The `platform` module often reports only "x86_64" or "arm"."""
    with suppress(OSError):
        if sys.platform == "darwin":
            return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
        # A Raspberry Pi names its board under "Model".
        if name := re.search(r"^(?:model name|Model)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return name[1]
    return platform.processor() or platform.machine()

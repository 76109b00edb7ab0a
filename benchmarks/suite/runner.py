"""Benchmark one model: verify each variant's output, select candidates in a short trial, and time them interleaved."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from benchmarks.suite.baselines.original_files import OriginalFile
from benchmarks.suite.baselines.variant import Variant
from benchmarks.suite.cases import load_frame, resize_image
from benchmarks.suite.pipeline import Pipeline
from fyolo.bench.timing import time_interleaved
from fyolo.errors import FyoloError
from fyolo.model import reference
from fyolo.model.activations import LOGIT_LIMIT
from fyolo.model.heads import box_iou
from fyolo.model.model import Floats, Model
from fyolo.runtime.detector import Detector, load

Job = Callable[[], object]

TRIAL_RUNS = 5
# A baseline that is slower than the fastest by more than this factor is not timed again, and keeps its trial time.
MAX_CANDIDATE_SLOWDOWN = 1.5
FRAME_CANDIDATE_COUNT = 2
# The heads' RMS error over their standard deviation. Wrong weights or layouts give about 1; a poor quantizer, less.
FP32_TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 0.6
MIN_TOP_BOX_IOU = 0.8  # with the native engine's; a baseline resizes and pads slightly differently


@dataclass
class Result:
    """Median times in ms. Native detectors are keyed by name, and baselines by `Variant.label`."""

    macs: int
    native_ms: dict[str, float] = field(default_factory=dict)
    baseline_ms: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # of the fastest variant with each label
    errors: dict[str, float] = field(default_factory=dict)
    rejected: list[str] = field(default_factory=list)
    native_frame_ms: dict[str, float] = field(default_factory=dict)
    baseline_frame_ms: dict[str, float] = field(default_factory=dict)
    box_counts: dict[str, int] = field(default_factory=dict)


def run_benchmark(
    model: Model, detectors: Mapping[str, Detector], variants: Sequence[Variant], runs: int, time_frames: bool
) -> Result:
    result, rgb = Result(model.macs), load_frame()
    bgr = rgb[..., ::-1].copy()
    valid_variants = _verify_outputs(model, detectors, variants, result)
    trial_ms = _measure_medians({variant: variant.runner.run_network for variant in valid_variants}, TRIAL_RUNS, 1)
    fastest_variants = {
        variant.label: variant for variant in sorted(valid_variants, key=trial_ms.__getitem__, reverse=True)
    }
    result.settings = {label: variant.settings for label, variant in fastest_variants.items()}
    result.baseline_ms = {label: trial_ms[variant] for label, variant in fastest_variants.items()}

    timed_jobs: dict[tuple[str, str], Job] = {
        ("native_ms", name): detector.get_stages(bgr)["network"] for name, detector in detectors.items()
    }
    for label, variant in fastest_variants.items():
        comparable = [other for other in valid_variants if other.precision == "fp32" or variant.precision != "fp32"]
        if trial_ms[variant] <= MAX_CANDIDATE_SLOWDOWN * min(trial_ms[other] for other in comparable):
            timed_jobs["baseline_ms", label] = variant.runner.run_network
    if time_frames:
        timed_jobs |= {("native_frame_ms", name): partial(detector, bgr) for name, detector in detectors.items()}
        result.box_counts = {name: len(detector(bgr)) for name, detector in detectors.items()}
        candidates = [
            variant
            for variant in valid_variants
            if trial_ms[variant] <= MAX_CANDIDATE_SLOWDOWN * min(trial_ms.values())
        ]
        jobs = {str(variant): partial(Pipeline(model, variant.runner), rgb) for variant in candidates}
        frame_ms = _measure_medians(jobs, TRIAL_RUNS, 1)
        for name in sorted(frame_ms, key=frame_ms.__getitem__)[:FRAME_CANDIDATE_COUNT]:
            timed_jobs["baseline_frame_ms", name], result.box_counts[name] = jobs[name], len(jobs[name]()[0])
    for (field_name, name), ms in _measure_medians(timed_jobs, runs, 5).items():
        getattr(result, field_name)[name] = ms
    return result


def run_imported_benchmark(
    model: Model, detectors: Mapping[str, Detector], original: OriginalFile, baselines: Sequence[str], runs: int
) -> Result:
    """Time from frame to boxes only, because the `original` file's graph includes part of its decoder."""
    result, bgr = Result(model.macs), load_frame()[..., ::-1].copy()
    jobs: dict[str, Callable[[], Any]] = {name: partial(detector, bgr) for name, detector in detectors.items()}
    for label, network in original.load_networks(baselines):
        jobs[label] = partial(original.family.detect_boxes, network, original.size, bgr)
    for precision in ("fp32", "int8") if "litert" in baselines else ():
        try:  # LiteRT cannot open ONNX, so it runs our conversion, with our resize and NMS
            litert = load(model, imgsz=model.imgsz, engine="litert", precision=precision)
            litert(bgr)
            jobs[f"LiteRT {precision}"] = partial(litert, bgr)
        except FyoloError as error:
            result.rejected.append(f"LiteRT {precision}: {error}")

    boxes = {name: job().xyxy for name, job in jobs.items()}
    result.box_counts, top_box = {name: len(xyxy) for name, xyxy in boxes.items()}, next(iter(boxes.values()))[0]
    for name in (name for name in jobs if name in detectors or name.endswith("fp32")):
        if box_iou(top_box, boxes[name]).max(initial=0) < MIN_TOP_BOX_IOU:
            raise AssertionError(f"{name} does not detect the box {top_box} with {original.path}")
    for name, ms in _measure_medians(jobs, runs, 1).items():
        (result.native_frame_ms if name in detectors else result.baseline_frame_ms)[name] = ms
    return result


def _verify_outputs(
    model: Model, detectors: Mapping[str, Detector], variants: Sequence[Variant], result: Result
) -> list[Variant]:
    """Return the variants whose heads match the reference, and record errors and rejections in `result`."""
    pixels = resize_image(load_frame(), model.imgsz)
    expected, valid_variants = reference.forward(model, pixels), []
    for name, detector in detectors.items():
        error = result.errors[f"fyolo {name}"] = _compute_relative_error(detector.forward(pixels), expected)
        if not error <= (FP32_TOLERANCE if "fp32" in detector.engine.detail else LOW_PRECISION_TOLERANCE):
            raise AssertionError(f"{detector} does not match the reference: its relative error is {error:.2g}")
    for variant in variants:
        variant.runner.pixels[...] = pixels
        error = _compute_relative_error(variant.runner.forward(), expected)
        if error <= (FP32_TOLERANCE if variant.precision == "fp32" else LOW_PRECISION_TOLERANCE):
            valid_variants.append(variant)
            result.errors[variant.label] = max(error, result.errors.get(variant.label, 0))
        else:
            result.rejected.append(f"{variant}, with an error of {error:.2g}")
    return valid_variants


def _compute_relative_error(heads: Sequence[Floats], expected: Sequence[Floats]) -> float:
    # Larger logits change no box, so 8-bit heads clip them.
    heads, expected = ([head.clip(-LOGIT_LIMIT, LOGIT_LIMIT) for head in outputs] for outputs in (heads, expected))
    squared_error = sum(np.square(head - target).sum() for head, target in zip(heads, expected, strict=True))
    squared_deviation = sum(np.square(target - target.mean((0, 1))).sum() for target in expected)
    return float(np.sqrt(squared_error / squared_deviation))


def _measure_medians[Key: Hashable](jobs: Mapping[Key, Job], runs: int, warmup: int) -> dict[Key, float]:
    return {key: timing.median_ms for key, timing in time_interleaved(jobs, runs, warmup).items()}

"""python -m benchmarks.browser MODEL... [--data D]: time calibrated models or, with --data, evaluate them."""

import argparse
import io
import statistics
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright

import fyolo
from benchmarks.browser.chromium import launch_chromium, serve_files
from benchmarks.suite.baselines.original_files import OriginalFile
from benchmarks.suite.cases import CASES, Directories, load_frame
from benchmarks.suite.imported import ULTRALYTICS
from benchmarks.suite.tables import format_table
from fyolo.cli.console import log_message, print_table
from fyolo.compiler.layers import Precision
from fyolo.data import open_dataset
from fyolo.evaluation import evaluate
from fyolo.evaluation.evaluator import EVALUATION_SETTINGS
from fyolo.exporters.web import STATIC_DIRECTORY
from fyolo.exporters.web.wasm import compile_wasm
from fyolo.interchange.onnx import build_engine_onnx, build_portable_onnx
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.model.model import Model
from fyolo.model.opening import open_model
from fyolo.runtime.detections import Detections

BASELINE = "onnxruntime-web@1.31.1"
BASELINE_FILES = "ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"
PRECISIONS: tuple[Precision, ...] = "int8", "fp32"
EXPORTS = {  # the arguments of `load`
    "fyolo, INT8": ("int8.wasm", {}),
    "fyolo, INT8 without relaxed SIMD": ("int8.wasm", {"relaxedSimd": False}),
    "fyolo, fp32": ("fp32.wasm", {}),
}
SCRIPT_DIRECTORY = Path(__file__).parent


def build_baseline_files(model: Model) -> dict[str, bytes]:
    return {
        "INT8, uint8 input": build_engine_onnx(model, PerOpInt8Model(model, float_heads=False)),
        "INT8, uint8 input, float heads": build_engine_onnx(model, PerOpInt8Model(model, float_heads=True)),
        "fp32, uint8 input": build_engine_onnx(model),
        "fp32, float input": build_portable_onnx(model, "raw"),
    }


def read_original_files(original: OriginalFile) -> dict[str, bytes]:
    if original.family is not ULTRALYTICS:
        raise SystemExit("Of the imported detectors, the baseline supports only Ultralytics'.")
    return {"INT8": original.quantize_for_onnxruntime().read_bytes(), "fp32": original.fix_input_shape().read_bytes()}


def run_benchmark(model: Model, original: OriginalFile | None, rounds: int) -> dict[str, str]:
    """Return the report's column for `model`. The baseline runs its `original` file, or else our ONNX exports."""
    baselines = read_original_files(original) if original else build_baseline_files(model)
    description = {"height": model.imgsz[0], "width": model.imgsz[1]} | ({} if original else _describe_heads(model))
    Image.fromarray(load_frame()).save(png := io.BytesIO(), "PNG")
    modules = _compile_modules(model)
    files = _read_baseline_files() | {f"{index}.onnx": onnx for index, onnx in enumerate(baselines.values())}
    files |= {"frame.png": png.getvalue(), "benchmark.js": (SCRIPT_DIRECTORY / "benchmark.js").read_bytes()}
    plan = {"exports": EXPORTS, "baselines": list(baselines), "model": description, "rounds": rounds}
    with _open_page(modules | files) as page:
        results = page.evaluate("async (plan) => (await import('./benchmark.js')).runBenchmark(plan)", plan)
    log_message("Boxes: " + "; ".join(f"{name}: {len(result['boxes'])}" for name, result in results.items()))
    times = {name: statistics.median(result["times"]) for name, result in results.items()}
    baseline_ms = {
        f"onnxruntime-web, {precision}": min(times[name] for name in baselines if name.startswith(precision))
        for precision in ("fp32", "INT8")
    }
    return {
        **{name: f"{ms:.1f}" for name, ms in baseline_ms.items()},
        **{name: f"{times[name]:.1f} ({min(baseline_ms.values()) / times[name]:.1f}x)" for name in EXPORTS},
        "`model.wasm` in INT8 / fp32, MB": " / ".join(f"{len(module) / 1e6:.1f}" for module in modules.values()),
    }


def evaluate_export(model: Model, data: Path) -> None:
    """Print the mAP of the native engine and of the web export, for which Chromium also decodes the images."""
    dataset, rows = open_dataset(data), []
    samples = dataset.split(None)
    script = """async ([model, imageCount, options]) => {
        const detector = await (await import("./fyolo.js")).load(model), detections = [];
        for (let index = 0; index < imageCount; index++) {
            const bitmap = await createImageBitmap(await (await fetch(`${index}`)).blob());
            detections.push(detector.detect(bitmap, options).map((box) => [...box.xyxy, box.confidence, box.classId]));
        }
        return detections;
    }"""
    options = {
        "conf": EVALUATION_SETTINGS["conf"],
        "iou": EVALUATION_SETTINGS["iou"],
        "maxDet": EVALUATION_SETTINGS["max_det"],
    }
    images = {str(index): sample.path.read_bytes() for index, sample in enumerate(samples)}
    with _open_page(_compile_modules(model) | images) as page:
        for precision in PRECISIONS:
            detections = page.evaluate(script, [f"{precision}.wasm", len(samples), options])
            web_detector = _ReplayDetector(
                model.labels, {sample.path: boxes for sample, boxes in zip(samples, detections, strict=True)}
            )
            scores = (
                evaluate(detector, samples, dataset.names)
                for detector in (fyolo.load(model, imgsz=model.imgsz, precision=precision), web_detector)
            )
            rows.append((precision, *(f"{100 * score.map50_voc07:.2f}" for score in scores)))
    print_table((f"VOC07 mAP50 on {len(samples)} images", "native", "Chromium"), rows)


@dataclass
class _ReplayDetector:
    """A detector that returns the boxes recorded in the browser."""

    names: tuple[str, ...]
    detections: dict[Path, list[list[float]]]

    def __call__(self, image: Path, **_: float) -> Detections:
        rows = np.array(self.detections[image], np.float32).reshape(-1, 6)
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), self.names, (0, 0), load_frame)


def _compile_modules(model: Model) -> dict[str, bytes]:
    return {f"{precision}.wasm": compile_wasm(model, precision) for precision in PRECISIONS}


@contextmanager
def _open_page(files: Mapping[str, bytes]) -> Iterator[Page]:
    served_files = {
        "index.html": b"<!doctype html>",
        "fyolo.js": (STATIC_DIRECTORY / "fyolo.js").read_bytes(),
        **files,
    }
    with serve_files(served_files) as url, sync_playwright() as playwright, launch_chromium(playwright) as browser:
        log_message(f"Chromium {browser.version}")
        page = browser.new_page()
        page.goto(url)
        yield page


def _read_baseline_files() -> dict[str, bytes]:
    install_directory = SCRIPT_DIRECTORY.parents[1] / "build" / BASELINE
    dist_directory = install_directory / "node_modules" / "onnxruntime-web" / "dist"
    if not dist_directory.exists():
        subprocess.run(
            ["npm", "install", "--silent", "--ignore-scripts", "--prefix", install_directory, BASELINE], check=True
        )
    return {name: (dist_directory / name).read_bytes() for name in BASELINE_FILES}


def _describe_heads(model: Model) -> dict[str, Any]:
    """Return the model properties that the baseline's decoder needs."""
    if (
        model.preprocessing.resize != "stretch"
        or model.shapes[0].channels != 3
        or any(head.kind == "ssd" for head in model.heads)
    ):
        raise SystemExit("The baseline supports only 3-channel models with YOLO heads and resize='stretch'.")
    heads = []
    for head in model.heads:
        rows, columns = model.get_grid(head)
        priors = model.get_priors(head)
        heads.append({"kind": head.kind, "rows": rows, "columns": columns, "priors": priors, "scaleXy": head.scale_xy})
    return {"classes": model.class_count, "heads": heads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Bundled names, calibrated files, or cases such as YOLO26n@320.")
    parser.add_argument("--data", type=Path, help="Evaluate on this dataset's val split instead of timing.")
    parser.add_argument("--rounds", type=int, default=10, help="Timed rounds, each of four frames per candidate.")
    arguments, columns = parser.parse_args(), {}
    for name in arguments.models:
        case = CASES.get(name)
        model = case.load_model(Directories()) if case else open_model(name)
        if arguments.data:
            evaluate_export(model, arguments.data)
        else:
            original = OriginalFile.from_case(case, Directories()) if case and case.is_imported else None
            columns[name] = run_benchmark(model, original, arguments.rounds)
    if columns:
        rows = ([label, *(column[label] for column in columns.values())] for label in columns[arguments.models[0]])
        print(format_table("From a 640x480 frame to boxes, ms", ["", *columns], rows))


if __name__ == "__main__":
    main()

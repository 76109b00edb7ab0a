"""Compare the C export with the native engine on the same target, in mAP or in latency on a 640x480 frame."""

import argparse
import ctypes
import resource
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import fyolo
from benchmarks.suite.cases import CASES, PAPER_CASES, Directories, load_frame
from fyolo.bench.timing import time_interleaved
from fyolo.compiler.kernels.nms import RESULT_WORDS
from fyolo.compiler.kernels.resize import PIXEL_FORMATS
from fyolo.compiler.targets import TARGETS, list_runnable_targets
from fyolo.data import open_dataset
from fyolo.evaluation import evaluate
from fyolo.exporters.c.codegen import Sources, generate_sources
from fyolo.exporters.output_directory import write_export
from fyolo.imaging.image_io import read_image
from fyolo.model.model import Pixels
from fyolo.model.opening import open_model
from fyolo.runtime.detections import Detections
from fyolo.runtime.detector import DEFAULT_CONF, DEFAULT_IOU, DEFAULT_MAX_DET, Detector

FRAME_DTYPE = np.dtype("uintp, 2intc, intp, intc, uintp", align=True)
OPTIONS_DTYPE = np.dtype("f4, f4, uintp, intc", align=True)


class CompiledExport:
    """A C export, built as a shared library and called through ctypes."""

    def __init__(self, sources: Sources, compiler: str, names: Sequence[str]) -> None:
        self.names, self._workspace_bytes = names, sources.workspace_bytes
        with tempfile.TemporaryDirectory() as build_directory:
            write_export(Path(build_directory), sources.files)
            start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run(
                [compiler, "-O2", "-shared", "-fPIC", "fyolo.c", "-o", "fyolo.so"], cwd=build_directory, check=True
            )
            self.compile_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds
            self._detect = ctypes.CDLL(f"{build_directory}/fyolo.so").fyolo_detect

    def create_job(
        self, rgb: Pixels, boxes: np.ndarray, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Callable[[], int]:
        frame = np.array(
            (rgb.ctypes.data, rgb.shape[1::-1], 0, list(PIXEL_FORMATS).index("rgb"), 0), FRAME_DTYPE
        ).tobytes()
        options, size = np.array((conf, iou, 0, 0), OPTIONS_DTYPE).tobytes(), self._workspace_bytes
        workspace, results = ctypes.create_string_buffer(size), ctypes.c_void_p(boxes.ctypes.data)
        return partial(self._detect, workspace, ctypes.c_size_t(size), frame, options, results, len(boxes))

    def __call__(self, image: Path, /, *, conf: float, iou: float, max_det: int) -> Detections:
        rgb, boxes = np.ascontiguousarray(read_image(image)), np.empty((max_det, RESULT_WORDS), np.float32)
        boxes = boxes[: self.create_job(rgb, boxes, conf, iou)()]
        return Detections(boxes[:, :4], boxes[:, 4], boxes[:, 5].view(np.int32), self.names, rgb.shape[:2], lambda: rgb)


def compare_latency(detector: Detector, builds: Sequence[CompiledExport]) -> list[str]:
    """The native engine's time is that of its three compiled stages, without Python's validation and result object."""
    rgb, boxes = load_frame(), np.empty((DEFAULT_MAX_DET, RESULT_WORDS), np.float32)
    stages, jobs = detector.get_stages(rgb, "rgb").values(), [build.create_job(rgb, boxes) for build in builds]
    assert all(job() == len(detector(rgb, pixel_format="rgb")) for job in jobs)
    timings = time_interleaved(dict(enumerate([lambda: [stage() for stage in stages], *jobs])))
    native, *others = (timing.median_ms for timing in timings.values())
    return [f"{native:.3f} ms", *(f"{ms / native:.2f}x" for ms in others)]


def compare_accuracy(detector: Detector, builds: Sequence[CompiledExport], data: Path) -> list[str]:
    dataset = open_dataset(data)
    return [
        f"{evaluate(candidate, dataset.split('val'), dataset.names).map50_voc07:.2%}"
        for candidate in (detector, *builds)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=[str(case) for case in PAPER_CASES if case.imgsz == "224"],
        help="bundled names, calibrated files, or the suite's cases such as M1-1-1@224; default: the paper's five",
    )
    parser.add_argument("--target", nargs="+", default=list_runnable_targets()[:1], choices=list_runnable_targets())
    parser.add_argument("--compiler", nargs="+", default=["gcc", "clang"])
    parser.add_argument("--precision", nargs="+", default=["fp32", "int8"], choices=["fp32", "int8"])
    parser.add_argument("--published", type=Path, default=Directories.published, help="the published models")
    parser.add_argument("--cache", type=Path, default=Directories.cache, help="the suite's prepared files")
    parser.add_argument("--names")
    parser.add_argument("--data", type=Path, help="evaluate on this dataset's val split instead of timing")
    arguments = parser.parse_args()
    print("Model", "Target", "Precision", "Native", *arguments.compiler, "Compiling, s of CPU", sep=" | ")
    for name, target, precision in product(arguments.models, arguments.target, arguments.precision):
        model = CASES[name].load_model(Directories(arguments.published, arguments.cache)) if name in CASES else name
        imgsz = (model := open_model(model, names=arguments.names)).imgsz  # an export's input shape is fixed
        detector = fyolo.load(model, imgsz=imgsz, target=target, precision=precision)
        sources = generate_sources(detector.model, TARGETS[target], precision, "fyolo")
        builds = [CompiledExport(sources, compiler, detector.names) for compiler in arguments.compiler]
        cells = (
            compare_accuracy(detector, builds, arguments.data) if arguments.data else compare_latency(detector, builds)
        )
        print(
            name,
            target,
            precision,
            *cells,
            ", ".join(f"{build.compile_seconds:.1f}" for build in builds),
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    main()

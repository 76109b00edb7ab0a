"""The sections of the report: what each one times, and which tables it prints."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import cv2
from threadpoolctl import threadpool_limits

import fyolo
from benchmarks.suite import tables
from benchmarks.suite.baselines import BASELINES, build_variants
from benchmarks.suite.baselines.original_files import OriginalFile
from benchmarks.suite.baselines.variant import Variant
from benchmarks.suite.cases import (
    BUNDLED_CASES,
    IMPORTED_CASES,
    OTHER_CASES,
    PAPER_CASES,
    PUBLISHED_CASES,
    Case,
    Directories,
)
from benchmarks.suite.runner import Result, run_benchmark, run_imported_benchmark
from benchmarks.suite.tables import Results
from fyolo.cli.console import log_message
from fyolo.model.model import Model
from fyolo.runtime.detector import Detector

ALL_PRECISIONS = ("fp32", "bf16", "fp16", "int8", "nncf")
_ONEDNN_ISA_NAMES = {"avx2": "AVX2", "sse4": "SSE41"}


@dataclass(frozen=True)
class Section:
    title: str
    cases: Sequence[Case]
    detector_options: Mapping[str, Mapping[str, Any]]  # `fyolo.load` keywords, by detector name
    tables: Sequence[Callable[[Results], str]]
    baselines: Sequence[str] = ()
    precisions: tuple[str, ...] = ALL_PRECISIONS  # of the baselines
    time_frames: bool = False  # whether to also time from frame to boxes
    target: str | None = None  # an older one than the CPU's, to which OpenVINO is then limited too

    def prepare_cache(self, directories: Directories) -> None:
        """Fill the compile cache, and write the baselines' files that are slow to build."""
        for case in self.cases:
            log_message(f"{self.title}: preparing {case}")
            model = case.load_model(directories)
            self._load_detectors(model)
            if case.is_imported:
                OriginalFile.from_case(case, directories).prepare_cache(self.baselines)
            elif "nncf" in self.precisions:
                replace(self, precisions=("nncf",))._load_variants(case, model, directories)

    def run_and_report(self, directories: Directories, runs: int) -> str:
        if self.target is None:
            results = self._run_cases(directories, runs)
        else:  # OpenVINO reads the variable when it starts
            limit = patch.dict(os.environ, ONEDNN_MAX_CPU_ISA=_ONEDNN_ISA_NAMES[self.target])
            with limit, ProcessPoolExecutor(1, get_context("spawn")) as executor:
                results = executor.submit(self._run_cases, directories, runs).result()
        return "\n\n".join(filter(None, (table(results) for table in self.tables)))

    def _run_cases(self, directories: Directories, runs: int) -> Results:
        cv2.setNumThreads(1)
        with threadpool_limits(1, "blas"):  # idle BLAS threads would spin on the other cores after each verification
            return {str(case): self._run_case(case, directories, runs) for case in self.cases}

    def _run_case(self, case: Case, directories: Directories, runs: int) -> Result:
        model = case.load_model(directories)
        detectors = self._load_detectors(model)
        if case.is_imported:
            return run_imported_benchmark(
                model, detectors, OriginalFile.from_case(case, directories), self.baselines, runs
            )
        return run_benchmark(model, detectors, self._load_variants(case, model, directories), runs, self.time_frames)

    def _load_detectors(self, model: Model) -> dict[str, Detector]:
        """The input shape is fixed, as the baselines' is."""
        return {
            name: fyolo.load(model, imgsz=model.imgsz, target=self.target, **options)
            for name, options in self.detector_options.items()
        }

    def _load_variants(self, case: Case, model: Model, directories: Directories) -> list[Variant]:
        cache_directory = case.get_model_path(directories).parent
        return [
            variant
            for baseline in self.baselines
            for variant in build_variants(baseline, model, self.precisions, cache_directory)
        ]


def _make_target_section(target: str, cases: Sequence[Case], table: Callable[[Results], str]) -> Section:
    """Of the baselines, only OpenVINO can be limited to an instruction set."""
    title = f"The {target} target, against OpenVINO limited to it"
    return Section(title, cases, _INT8, [table], ["openvino"], time_frames=True, target=target)


_FP32, _INT8 = ({precision: {"precision": precision}} for precision in ("fp32", "int8"))
_TWO_THREADS = {f"{precision} x2": {"precision": precision, "threads": 2} for precision in ("fp32", "int8")}
_DETECTOR_CASES = [*IMPORTED_CASES, *BUNDLED_CASES]

SECTIONS = {
    "detectors": Section(
        "Imported and bundled detectors",
        _DETECTOR_CASES,
        _FP32 | _INT8,
        [tables.compare_imported, tables.compare_frames, tables.list_frame_baselines],
        list(BASELINES),
        time_frames=True,
    ),
    "papers": Section(
        "The papers' models",
        PAPER_CASES,
        _FP32 | _INT8,
        [tables.compare_int8, tables.compare_fp32, tables.list_baselines],
        list(BASELINES),
        time_frames=True,
    ),
    "others": Section(
        "Other models and shapes", OTHER_CASES, _INT8, [tables.compare_int8, tables.list_baselines], list(BASELINES)
    ),
    "published": Section(
        "Published models in fp32, against ONNX Runtime and OpenVINO",
        PUBLISHED_CASES,
        _FP32,
        [tables.compare_fp32, tables.report_overhead],
        ["onnxruntime", "openvino"],
        precisions=("fp32",),
        time_frames=True,
    ),
    "avx2": _make_target_section("avx2", PAPER_CASES, partial(tables.compare_int8, target="avx2")),
    "avx2-detectors": _make_target_section("avx2", _DETECTOR_CASES, tables.compare_frames),
    "sse4": _make_target_section("sse4", [*PAPER_CASES, *BUNDLED_CASES], partial(tables.compare_int8, target="sse4")),
    "threads": Section(
        "Two threads",
        [*PUBLISHED_CASES, *(case for case in PAPER_CASES if case.imgsz == "416")],
        _FP32 | _INT8 | _TWO_THREADS,
        [tables.compare_threads],
    ),
}

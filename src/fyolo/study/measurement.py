"""Load the runtimes of a study and measure their latency on this machine.

A runtime that fails is recorded as a result, and does not stop the study. A variant's runtimes are interleaved.
Variants are timed one after another, as an embedded device cannot keep them all in memory.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fyolo.bench.latency import benchmark_stages, get_cpu_name
from fyolo.bench.timing import Timing
from fyolo.compiler.targets import get_host_target
from fyolo.errors import FyoloError, ModelError
from fyolo.model.file import serialize_stable_description
from fyolo.model.model import Model, Pixels
from fyolo.parallel import get_core_count
from fyolo.quantization import calibrate
from fyolo.runtime import engines
from fyolo.runtime.detector import Detector, load
from fyolo.study.schema import Cost, Failure, Latency, Machine, Plan
from fyolo.study.search_space import Runtime

MAX_REASON_LENGTH = 300  # characters: some engines' errors include the whole graph
WARMUP_RUNS = 5


def format_failure(error: Exception) -> Failure:
    text = " ".join((str(error) if isinstance(error, FyoloError) else f"{type(error).__name__}: {error}").split())
    return text if len(text) <= MAX_REASON_LENGTH else f"{text[:MAX_REASON_LENGTH]}..."


def find_missing_engines(names: Iterable[str]) -> dict[str, Failure]:
    missing = {}
    for name in (name for name in names if name in engines.ENGINES):
        try:
            import_module(f"{engines.__name__}.{name}")
        except Exception as error:  # an incompatible wheel can raise any exception type
            missing[name] = format_failure(error)
    return missing


def load_runtime(model: Model, runtime: Runtime, bgr: Pixels, threads: int, target: str | None) -> Detector | Failure:
    """Return a detector that has run once on `bgr`, or the reason why loading or running it failed."""
    try:
        detector = load(model, engine=runtime.engine, precision=runtime.precision, threads=threads, target=target)
        detector(bgr)
    except Exception as error:  # the engines' exceptions have no common base class
        return format_failure(error)
    return detector


def get_model_cost(model: Model) -> Cost:
    return Cost(classes=model.class_count, parameters=model.parameter_count, macs=model.macs)


def try_calibrate(model: Model, image_paths: Sequence[Path]) -> Model:
    """Return `model` calibrated for INT8, regardless of the accuracy drop, or unchanged if calibration fails."""
    if model.calibration is None:
        with suppress(ModelError):
            return calibrate(model, image_paths)
    return model


def describe_host(plan: Plan, target: str | None, runs: int | None, saved_machines: Sequence[Machine]) -> Machine:
    """Return the record of this machine, with its existing timings if it is in `saved_machines`."""
    host = Machine(cpu=get_cpu_name(), target=get_host_target(target).name, threads=min(plan.threads, get_core_count()))
    machine = next((saved for saved in saved_machines if saved.slug == host.slug), host)
    machine.runs = runs or machine.runs
    machine.runtimes = plan.runtimes
    machine.absent = find_missing_engines(plan.engines)
    return machine


def compute_timing_digest(model: Model, bgr: Pixels, runs: int) -> str:
    """Hash the inputs of a timing. Saved studies contain this digest, so its definition must not change."""
    return hashlib.sha256(f"{serialize_stable_description(model)} {runs}".encode() + bgr.tobytes()).hexdigest()[:16]


def time_model(
    model: Model, runtimes: Sequence[Runtime], bgr: Pixels, machine: Machine
) -> dict[str, Latency | Failure]:
    outcomes = {
        str(runtime): load_runtime(model, runtime, bgr, machine.threads, machine.target) for runtime in runtimes
    }
    detectors = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Detector)}
    results: dict[str, Latency | Failure] = {
        name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Failure)
    }
    reports = benchmark_stages(list(detectors.values()), bgr, machine.runs, WARMUP_RUNS)["engines"] if detectors else []
    for name, report in zip(detectors, reports, strict=True):
        total, network = (Timing(*map(report["stages"][stage].get, Timing._fields)) for stage in ("total", "network"))
        results[name] = Latency(detail=report["detail"], total=total, network=network)
    return results

"""Join the saved records into a table, with one `Cell` for each machine, variant and runtime."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fyolo.evaluation.bootstrap import compute_confidence_interval
from fyolo.study.schema import Cost, Failure, Latency, Machine, Metric, Plan, Score, TimingResult, TrainingResult
from fyolo.study.search_space import Runtime, Variant, get_titles
from fyolo.study.storage import StudyDirectory


@dataclass(frozen=True, eq=False)
class Cell:
    variant: Variant
    architecture: str
    runtime: Runtime
    cost: Cost | None
    training_result: TrainingResult | None
    scores: dict[Metric, Score]  # empty if there are none
    latency: Latency | None
    note: str  # why a score or the latency is missing

    @property
    def model(self) -> str:
        return f"{self.architecture} at {self.variant.size}"

    @property
    def title(self) -> str:
        return f"{self.model} on {self.runtime}"

    @property
    def model_path(self) -> str:
        """The path of the trained model, relative to the study directory."""
        has_int8_copy = self.training_result is not None and self.training_result.has_int8_copy
        is_int8_copy = has_int8_copy and self.runtime.precision == "int8"
        return StudyDirectory(Path()).get_model_path(self.variant, is_int8_copy).as_posix()

    @cached_property
    def intervals(self) -> dict[Metric, tuple[float, float]]:
        return {metric: compute_confidence_interval(score.resampled) for metric, score in self.scores.items()}


@dataclass(frozen=True)
class Results:
    plan: Plan
    training_results: dict[str, TrainingResult | Failure]  # by variant slug
    machines: list[Machine]

    @property
    def failed(self) -> list[str]:
        """The slugs of the variants that failed to train, or to load on the first machine."""
        outcomes = *self.training_results.items(), *self.machines[0].timed.items()
        slugs = {slug for slug, outcome in outcomes if isinstance(outcome, Failure)}
        return [variant.slug for variant in self.plan.variants if variant.slug in slugs]

    def get_cells(self, machine: Machine) -> list[Cell]:
        titles = get_titles(self.plan.variants)
        return [
            self._build_cell(machine, variant, titles[variant.slug], runtime)
            for variant in self.plan.variants
            for runtime in machine.runtimes
        ]

    def _build_cell(self, machine: Machine, variant: Variant, architecture: str, runtime: Runtime) -> Cell:
        training_result = self.training_results.get(variant.slug, "Not trained yet." if self.plan.data else "")
        timing_result = machine.absent.get(runtime.engine) or machine.timed.get(variant.slug, "Not timed yet.")
        if (
            isinstance(training_result, TrainingResult)
            and isinstance(timing_result, TimingResult)
            and not timing_result.trained
        ):
            timing_result = "Not timed since it was trained."
        scores = (
            training_result.scores.get(str(runtime), "Not scored.")
            if isinstance(training_result, TrainingResult)
            else training_result
        )
        latency = (
            timing_result.latencies.get(str(runtime), "Not timed yet.")
            if isinstance(timing_result, TimingResult)
            else timing_result
        )
        records = (training_result, machine.timed.get(variant.slug))
        return Cell(
            variant,
            architecture,
            runtime,
            next((record.cost for record in records if isinstance(record, TrainingResult | TimingResult)), None),
            training_result if isinstance(training_result, TrainingResult) else None,
            {} if isinstance(scores, Failure) else scores,
            None if isinstance(latency, Failure) else latency,
            " ".join(dict.fromkeys(reason for reason in (latency, scores) if reason and isinstance(reason, Failure))),
        )

"""Run the steps that a study directory has no result for. Each result is saved at once, so a rerun resumes."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from fyolo.bench.latency import make_noise_frame
from fyolo.errors import ModelError
from fyolo.files import write_bytes
from fyolo.imaging.image_io import encode_image, read_image
from fyolo.model.file import load_model
from fyolo.model.model import Pixels
from fyolo.study import accuracy
from fyolo.study.csv_export import render_csv
from fyolo.study.measurement import (
    compute_timing_digest,
    describe_host,
    format_failure,
    get_model_cost,
    load_runtime,
    time_model,
    try_calibrate,
)
from fyolo.study.planner import Options, StudyDataset, load_study_dataset, make_plan
from fyolo.study.report import render_report
from fyolo.study.results import Results
from fyolo.study.schema import Failure, Machine, Plan, TimingResult, TrainingResult
from fyolo.study.search_space import Runtime, Variant, get_titles
from fyolo.study.storage import StudyDirectory


def run_study(options: Options, log: Callable[[str], None] = lambda line: None) -> Results:
    """Train, score and time each variant, and write the CSV and the report. This machine is first in the results."""
    directory = StudyDirectory(options.out)
    saved_plan, saved_machines = directory.read_plan(), directory.read_machines()
    dataset = load_study_dataset(options, saved_plan)
    plan = make_plan(options, saved_plan, dataset, directory.has_training_started)
    machine = describe_host(plan, options.target, options.runs, saved_machines)
    training_results = {
        variant.slug: result for variant in plan.variants if (result := directory.read_training_result(variant))
    }
    results = Results(plan, training_results, [machine, *(other for other in saved_machines if other is not machine)])

    directory.write_plan(plan)
    bgr = _prepare_frame(directory, dataset)
    machine.frame = f"{bgr.shape[1]}x{bgr.shape[0]}"
    if options.retime:
        machine.timed.clear()
    directory.write_machine(machine)
    for engine, reason in machine.absent.items():
        log(f"Skipping {engine}. {reason}")

    study = _Study(options, directory, plan, machine, results, bgr, log)
    study.write_reports()
    if dataset:
        for variant in plan.variants:
            study.train_variant(variant, dataset)
            study.score_variant(variant, dataset)
    # Time all variants last and consecutively, to minimize drift in the machine's speed between them.
    for variant in plan.variants:
        study.time_variant(variant)
    return results


@dataclass(frozen=True)
class _Study:
    options: Options
    directory: StudyDirectory
    plan: Plan
    machine: Machine
    results: Results
    bgr: Pixels
    log: Callable[[str], None]

    def train_variant(self, variant: Variant, dataset: StudyDataset) -> None:
        if isinstance(self.results.training_results.get(variant.slug), TrainingResult):
            return
        self._log_progress(variant, f"training for {self.plan.training_budget}")
        training_result = self.results.training_results[variant.slug] = accuracy.train_variant(
            variant, self.plan, dataset, self.directory, self.options
        )
        self.directory.write_training_result(variant, training_result)
        if isinstance(training_result, Failure):
            self._log_progress(variant, f"not trained. {training_result}")
        self.write_reports()

    def score_variant(self, variant: Variant, dataset: StudyDataset) -> None:
        training_result = self.results.training_results[variant.slug]
        if isinstance(training_result, Failure):
            return
        if not (
            pending_runtimes := [runtime for runtime in self._runtimes if str(runtime) not in training_result.scores]
        ):
            return
        self._log_progress(variant, f"scoring on {len(dataset.evaluation):,} images")
        model = load_model(self.directory.get_model_path(variant, training_result.has_int8_copy))
        for runtime in pending_runtimes:
            outcome = load_runtime(model, runtime, self.bgr, 1, self.machine.target)
            training_result.scores[str(runtime)] = (
                outcome if isinstance(outcome, Failure) else accuracy.score_detector(outcome, dataset)
            )
            self.directory.write_training_result(variant, training_result)
        self.write_reports()

    def time_variant(self, variant: Variant) -> None:
        is_trained = isinstance(self.results.training_results.get(variant.slug), TrainingResult)
        try:
            model = (
                load_model(self.directory.get_model_path(variant))
                if is_trained
                else variant.build_untrained(self.plan.classes)
            )
        except ModelError as error:  # for example, the model file was not copied with the directory
            self._log_progress(variant, f"not timed. {error}")
            self._save_timing(variant, format_failure(error))
            return
        digest = compute_timing_digest(model, self.bgr, self.machine.runs)
        timing_result = self.machine.timed.get(variant.slug)
        # A new runtime invalidates all of the variant's timings, as only interleaved timings are comparable.
        if (
            isinstance(timing_result, TimingResult)
            and timing_result.subject == digest
            and {*map(str, self._runtimes)} <= {*timing_result.latencies}
        ):
            return
        self._log_progress(variant, "timing")
        if "int8" in self.plan.precisions:
            # One frame suffices for an untrained model, as latency does not depend on the calibrated ranges.
            model = try_calibrate(model, [self.directory.frame_path])
        latencies = time_model(model, self._runtimes, self.bgr, self.machine)
        self._save_timing(
            variant, TimingResult(subject=digest, trained=is_trained, cost=get_model_cost(model), latencies=latencies)
        )

    def write_reports(self) -> None:
        write_bytes(self.directory.results_path, render_csv(self.results))
        write_bytes(self.directory.report_path, render_report(self.results))

    @property
    def _runtimes(self) -> list[Runtime]:
        return [runtime for runtime in self.plan.runtimes if runtime.engine not in self.machine.absent]

    def _save_timing(self, variant: Variant, timing_result: TimingResult | Failure) -> None:
        self.machine.timed[variant.slug] = timing_result
        self.directory.write_machine(self.machine)
        self.write_reports()

    def _log_progress(self, variant: Variant, message: str) -> None:
        variants = self.plan.variants
        title = f"{get_titles(variants)[variant.slug]} at {variant.size}"
        self.log(f"[{variants.index(variant) + 1}/{len(variants)}] {title}: {message}")


def _prepare_frame(directory: StudyDirectory, dataset: StudyDataset | None) -> Pixels:
    """Return the BGR frame to time on, creating it if needed.

    It is saved with the study, so that decoding and NMS have a realistic load on a device without the dataset.
    """
    if not directory.frame_path.exists() or (dataset and not directory.has_training_started):
        samples = dataset.evaluation if dataset else []
        labeled = sorted((sample for sample in samples if len(sample.xyxy)), key=lambda sample: len(sample.xyxy))
        rgb = read_image(labeled[len(labeled) // 2].path) if labeled else make_noise_frame()
        write_bytes(directory.frame_path, encode_image(Image.fromarray(rgb), directory.frame_path))
    return read_image(directory.frame_path)[..., ::-1].copy()

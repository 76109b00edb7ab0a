"""Read and write a study directory. Writes are atomic, and no file has another's absolute path, so it can be moved."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fyolo.errors import OutputError
from fyolo.files import read_text, write_bytes
from fyolo.study.schema import Failure, Machine, Plan, TrainingResult
from fyolo.study.search_space import Variant

MAX_RECORD_BYTES = 1 << 26
_PLAN_ADAPTER, _MACHINE_ADAPTER = TypeAdapter(Plan), TypeAdapter(Machine)
_TRAINING_RESULT_ADAPTER: TypeAdapter[TrainingResult | Failure] = TypeAdapter(TrainingResult | Failure)


class StudyDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.frame_path = path / "frame.png"
        self.results_path = path / "results.csv"
        self.report_path = path / "report.html"
        self._plan_path = path / "study.json"
        self._models_directory = path / "models"
        self._timings_directory = path / "timings"
        self._runs_directory = path / "runs"

    @property
    def has_training_started(self) -> bool:
        return any(self._runs_directory.glob("*/*.safetensors")) or any(self._models_directory.glob("*.safetensors"))

    def get_model_path(self, variant: Variant, is_int8_copy: bool = False) -> Path:
        return self._models_directory / f"{variant.slug}{'.int8' * is_int8_copy}.safetensors"

    def get_run_directory(self, variant: Variant) -> Path:
        return self._runs_directory / variant.slug

    def read_plan(self) -> Plan:
        """Return the saved plan, or the default plan if a new study would overwrite nothing."""
        if self._plan_path.exists():
            return _read_record(self._plan_path, _PLAN_ADAPTER)
        outputs = (
            self.frame_path,
            self.results_path,
            self.report_path,
            self._models_directory,
            self._timings_directory,
            self._runs_directory,
        )
        for path in filter(Path.exists, outputs):
            raise OutputError(f"{path} already exists, but {self._plan_path} does not. Pass a different --out.")
        return Plan()

    def write_plan(self, plan: Plan) -> None:
        write_bytes(self._plan_path, _PLAN_ADAPTER.dump_json(plan, indent=1))

    def read_training_result(self, variant: Variant) -> TrainingResult | Failure | None:
        path = self.get_model_path(variant).with_suffix(".json")
        return _read_record(path, _TRAINING_RESULT_ADAPTER) if path.exists() else None

    def write_training_result(self, variant: Variant, result: TrainingResult | Failure) -> None:
        write_bytes(self.get_model_path(variant).with_suffix(".json"), _TRAINING_RESULT_ADAPTER.dump_json(result))

    def read_machines(self) -> list[Machine]:
        # Skip hidden files: incomplete atomic writes, and metadata such as macOS's "._" files.
        return [_read_record(path, _MACHINE_ADAPTER) for path in sorted(self._timings_directory.glob("[!.]*.json"))]

    def write_machine(self, machine: Machine) -> None:
        write_bytes(self._timings_directory / f"{machine.slug}.json", _MACHINE_ADAPTER.dump_json(machine, indent=1))


def _read_record[T](path: Path, adapter: TypeAdapter[T]) -> T:
    try:
        return adapter.validate_json(read_text(path, OutputError, MAX_RECORD_BYTES))
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise OutputError(
            f"{path}: corrupt, or from another version of fyolo ({reason}). Copy it again, or pass a different --out."
        ) from None

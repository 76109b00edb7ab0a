"""The records in a study directory. Field names are JSON keys, so renaming one needs a new `Plan.version`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fyolo.bench.timing import Timing
from fyolo.runtime.engines import ENGINES
from fyolo.study.search_space import Runtime, Variant, sanitize_filename

PositiveCount = Annotated[int, Field(gt=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
Metric = Literal["map50_all_point", "map50_voc07"]
Failure = str  # the reason why there is no result

ALL_ENGINES = ("native", *ENGINES)
DEFAULT_EPOCHS = 100


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Data(Record):
    path: str
    split: str | None
    trained_on: int  # image count
    scored_on: int  # image count
    chose_epochs: bool  # whether the evaluation images also select each run's best epoch
    digest: str  # of the labels


class Plan(Record):
    version: Literal[1] = 1
    variants: list[Variant] = []
    sizes: list[str] = []  # the --imgsz values, kept for architectures that are added later
    engines: list[str] = list(ALL_ENGINES)
    precisions: list[Literal["fp32", "int8", "bf16"]] = ["fp32", "int8"]
    data: Data | None = None
    classes: PositiveCount | None = None
    epochs: PositiveCount | None = DEFAULT_EPOCHS
    hours: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    threads: PositiveCount = 1
    budget_ms: PositiveFloat = 50
    metric: Metric = "map50_all_point"

    @property
    def runtimes(self) -> list[Runtime]:
        return [Runtime(engine, precision) for engine in self.engines for precision in self.precisions]

    @property
    def training_budget(self) -> str:
        limits = {"epoch": self.epochs, "hour": self.hours}
        return " or ".join(f"{amount:g} {unit}{'s' * (amount != 1)}" for unit, amount in limits.items() if amount)


class Cost(Record):
    classes: int
    parameters: int
    macs: int


class Score(Record):
    value: float
    resampled: list[float]  # on the same bootstrap resamples for every model, for paired confidence intervals


class TrainingResult(Record):
    """The result of training and scoring one variant."""

    cost: Cost
    best_epoch: int
    fine_tuned: bool
    has_int8_copy: bool = False  # the model is uncalibrated, and INT8 results are from a calibrated copy
    scores: dict[str, dict[Metric, Score] | Failure] = {}  # by runtime


class Latency(Record):
    detail: str  # the engine's version, or the native engine's target
    total: Timing
    network: Timing


class TimingResult(Record):
    """The latencies of one variant on one machine."""

    subject: str  # a digest of the model, the frame and the run count; a change invalidates the timing
    trained: bool
    cost: Cost
    latencies: dict[str, Latency | Failure]  # by runtime


class Machine(Record):
    cpu: str
    target: str
    threads: int
    runs: PositiveCount = 100
    frame: str = ""
    runtimes: list[Runtime] = []
    absent: dict[str, Failure] = {}  # engines that are not installed
    timed: dict[str, TimingResult | Failure] = {}  # by variant slug

    @property
    def title(self) -> str:
        return f"{self.cpu}, {self.target}, {self.threads} thread{'s' * (self.threads > 1)}"

    @property
    def slug(self) -> str:
        return sanitize_filename(self.title)

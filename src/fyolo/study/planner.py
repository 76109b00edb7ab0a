"""Merge the options with the saved plan. All validation happens here, before any file is written."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from fyolo.data import Sample, open_dataset
from fyolo.errors import DataError, MissingExtraError, ModelError, OptionError
from fyolo.study.schema import ALL_ENGINES, Data, Plan
from fyolo.study.search_space import (
    DEFAULT_PRESET,
    PRESETS,
    Variant,
    deduplicate_variants,
    parse_variants,
    resize_variants,
)

TIME_ONLY_HINT = "To time the models without training or scoring them, add --time-only."
_FLAGS_BY_FIELD = {"budget_ms": "budget", "precisions": "precision"}


@dataclass(frozen=True)
class Options:
    """The options of `fyolo study`. An omitted option keeps its saved value."""

    out: Path
    data: Path | None = None
    preset: Sequence[str] = ()
    arch: Sequence[str] = ()
    imgsz: Sequence[str] = ()
    engine: Sequence[str] = ()
    precision: Sequence[str] = ()
    epochs: int | None = None
    hours: float | None = None
    seed: int | None = None
    split: str | None = None
    classes: int | None = None
    budget: float | None = None
    metric: str | None = None
    threads: int | None = None
    target: str | None = None
    runs: int | None = None
    time_only: bool = False
    retime: bool = False
    device: str | None = None
    train_threads: int | None = None


class StudyDataset(NamedTuple):
    data: Data
    names: tuple[str, ...]
    train: list[Sample]
    evaluation: list[Sample]


def load_study_dataset(options: Options, saved_plan: Plan) -> StudyDataset | None:
    """Return the training and evaluation samples, or None with --time-only."""
    if options.time_only:
        if options.data:
            raise OptionError(
                "--time-only reads no dataset. Omit --data; set untrained models' classes with --classes."
            )
        return None
    path = options.data or (Path(saved_plan.data.path) if saved_plan.data else None)
    if path is None:
        raise OptionError(f"A study requires a labeled dataset: pass --data. {TIME_ONLY_HINT}")
    if not options.data and not path.exists():
        raise DataError(f"{path}: the study's dataset does not exist. Pass its new path as --data. {TIME_ONLY_HINT}")
    try:
        from fyolo.training.splits import get_training_splits
    except MissingExtraError as error:
        raise MissingExtraError(f"{error}\n{TIME_ONLY_HINT}") from error

    dataset = open_dataset(path)
    train, validation = get_training_splits(dataset)
    val = validation.samples
    split = options.split or (saved_plan.data.split if saved_plan.data else None)
    evaluation = dataset.split(split) if split else val
    if split and {sample.path for sample in evaluation} >= {sample.path for sample in train}:
        raise OptionError(f"--split '{split}' contains the training images. Pass a different --split, or omit it.")
    data = Data(
        path=str(path.expanduser().absolute()),
        split=split,
        trained_on=len(train),
        scored_on=len(evaluation),
        chose_epochs=evaluation is val,
        digest=_compute_label_digest(dataset.names, train, val, evaluation),
    )
    return StudyDataset(data, dataset.names, train, evaluation)


def make_plan(options: Options, saved_plan: Plan, dataset: StudyDataset | None, has_training_started: bool) -> Plan:
    for engine in (engine for engine in options.engine if engine not in ALL_ENGINES):
        raise OptionError(f"Unknown --engine {engine!r}. Choose from: {', '.join(ALL_ENGINES)}.")
    if dataset and options.classes:
        raise OptionError("The dataset determines the classes. Omit --classes, which applies only to --time-only.")
    provided_options: dict[str, Any] = {
        "sizes": list(options.imgsz) or None,
        "engines": list(dict.fromkeys(options.engine)) or None,
        "precisions": list(dict.fromkeys(options.precision)) or None,
        "data": dataset.data if dataset else None,
        "classes": len(dataset.names) if dataset else options.classes,
        "seed": options.seed,
        "threads": options.threads,
        "budget_ms": options.budget,
        "metric": options.metric,
    }
    provided_options = {name: value for name, value in provided_options.items() if value is not None}
    if (options.epochs, options.hours) != (None, None):
        provided_options |= {"epochs": options.epochs, "hours": options.hours}
    try:
        plan = Plan(**dict(saved_plan) | provided_options)
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        raise OptionError(f"--{_FLAGS_BY_FIELD.get(name, name)}: {first_error['msg']}.") from None
    if has_training_started:
        _require_same_training_settings(saved_plan, plan)
    plan.variants = _resolve_variants(options, plan)
    saved_slugs = {variant.slug for variant in saved_plan.variants}
    for variant in (variant for variant in plan.variants if variant.slug not in saved_slugs):
        try:
            variant.build_untrained(plan.classes)
        except ModelError as error:
            raise ModelError(f"{variant.source} at {variant.size}: {error}") from None
    return plan


def _resolve_variants(options: Options, plan: Plan) -> list[Variant]:
    if plan.variants and not (options.preset or options.arch):
        return deduplicate_variants(resize_variants(plan.variants, options.imgsz)) if options.imgsz else plan.variants
    variants = []
    for preset in options.preset or ([] if options.arch else [DEFAULT_PRESET]):
        if preset not in PRESETS:
            raise OptionError(f"Unknown --preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
        for text, sizes in PRESETS[preset].items():
            variants += parse_variants(text, plan.sizes or sizes)
    for text in options.arch:
        variants += parse_variants(text, plan.sizes)
    return deduplicate_variants(variants)


def _require_same_training_settings(saved_plan: Plan, plan: Plan) -> None:
    """Reject a change of dataset, budget, seed or class count, which would make the models incomparable."""
    if saved_plan.data and plan.data and saved_plan.data.digest != plan.data.digest:
        raise DataError(
            f"{plan.data.path}: the labels or the split differ from those that this study started with. "
            "Pass the original dataset and split, or a different --out."
        )
    attributes = {"training budget": "training_budget", "seed": "seed", "class count": "classes"}
    for label, name in attributes.items():
        if (saved_value := getattr(saved_plan, name)) != getattr(plan, name):
            raise OptionError(
                f"The study started with {label} {saved_value}, not {getattr(plan, name)}. "
                "Keep the original value, or pass a different --out."
            )


def _compute_label_digest(names: Sequence[str], *splits: Sequence[Sample]) -> str:
    digest = hashlib.sha256(ascii([names, *map(len, splits)]).encode())
    for sample in (sample for split in splits for sample in split):
        columns = sample.xyxy, sample.class_id, sample.difficult, sample.crowd
        digest.update(ascii(sample.path.name).encode() + b"".join(column.tobytes() for column in columns))
    return digest.hexdigest()

"""The validated options of a run. None selects a default that depends on the dataset, the model or the device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fyolo.errors import OptionError
from fyolo.files import StrPath
from fyolo.model import bundled
from fyolo.model.class_names import read_names
from fyolo.model.graph import Size
from fyolo.model.opening import parse_imgsz
from fyolo.runtime.slicing import validate_slice

PositiveInt = Annotated[int, Field(gt=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
AbsolutePath = Annotated[Path, AfterValidator(Path.absolute)]

ARCHITECTURE_SETTINGS = {"grey", "cm", "dw", "tile", "stage5", "batch_norm", "activation"}
CHANGEABLE_ON_RESUME = {"data", "extra_data", "epochs", "hours", "patience", "device", "threads", "amp", "cache_gb"}


def _resolve_model_source(model: StrPath) -> str:
    return model if isinstance(model, str) and model in bundled.SIZES else str(Path(model).absolute())


def _wrap_single_path(paths: object) -> object:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    data: AbsolutePath
    extra_data: Annotated[tuple[AbsolutePath, ...], BeforeValidator(_wrap_single_path)] = ()

    arch: str | None = None
    model: Annotated[str, BeforeValidator(_resolve_model_source)] | None = None
    backbone: Annotated[str, BeforeValidator(str)] | None = None
    weights: AbsolutePath | None = None
    names: Annotated[tuple[str, ...], BeforeValidator(read_names)] | None = None
    imgsz: Annotated[Size, BeforeValidator(parse_imgsz)] | None = None
    slice: Annotated[int, BeforeValidator(validate_slice)] | None = None
    grey: bool | None = None
    cm: float | None = None
    dw: int | None = None
    tile: int | None = None
    stage5: bool | None = None
    batch_norm: bool | None = None
    activation: str | None = None

    epochs: PositiveInt | None = None
    hours: PositiveFloat | None = None
    patience: Annotated[int, Field(ge=0)] | None = None
    batch: Annotated[int, Field(ge=2, le=4096)] | None = None
    lr: PositiveFloat | None = None
    layer_decay: bool | None = None
    loss: str | None = None
    flip: bool | None = None
    mosaic: Fraction = 0.5
    low_light: Fraction = 0
    multi_scale: bool = False
    freeze: Annotated[int, Field(ge=0)] | None = None
    keep_zeros: bool = False
    seed: Annotated[int, Field(ge=0)] = 0

    device: str | None = None
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    amp: bool | None = None
    cache_gb: Annotated[float, Field(ge=0)] | None = None

    def merge_for_resume(self, provided: Mapping[str, Any]) -> Options:
        """Return these options updated with `provided`. Raise if it changes one that is fixed for the run."""
        merged = parse_options(dict(self) | dict(provided))
        for name, value in merged:
            if name not in CHANGEABLE_ON_RESUME and value != getattr(self, name):
                original = "its default" if getattr(self, name) is None else getattr(self, name)
                raise OptionError(
                    f"This run started with {format_flag(name)} at {original}. Omit it, or start a new run."
                )
        return merged


def parse_options(provided: Mapping[str, Any]) -> Options:
    try:
        return Options(**provided)
    except ValidationError as error:
        first = error.errors()[0]
        reason = "this option is required" if first["type"] == "missing" else first["msg"]
        raise OptionError(f"{format_flag(str(first['loc'][0]))}: {reason}.") from None


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

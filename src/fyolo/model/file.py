"""The model file: safetensors, with a JSON description of everything but the tensors in its metadata."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fyolo.errors import ModelError
from fyolo.files import StrPath, write_bytes
from fyolo.model.graph import Graph, Size
from fyolo.model.heads import Decoder
from fyolo.model.model import Model, Tensors, check_file_size
from fyolo.model.ops import Node
from fyolo.model.preprocessing import Preprocessing
from fyolo.model.version_1 import downgrade_description, fits_version_1, upgrade_description

VERSION = 2
METADATA_KEY = "fyolo"
CALIBRATION_PREFIX = "calibration."
MAX_DESCRIPTION_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class _Description:
    """The format version, the fields of a `Graph`, and the other fields of a `Model` that are not tensors."""

    # An unknown field may change what the model computes, so it cannot be ignored.
    __pydantic_config__ = ConfigDict(extra="forbid", strict=True)

    version: int
    nodes: tuple[Annotated[Node, Field(discriminator="op")], ...]
    outputs: dict[str, int]
    imgsz: Size
    preprocessing: Preprocessing
    decoder: Decoder | None
    names: tuple[str, ...] | None
    architecture: str | None
    backbone: str | None
    has_random_weights: bool
    holdout: str | None
    int8_report: str | None
    notes: dict[str, str]
    family: str | None = None
    aspect_ratio_range: tuple[float, float] | None = None
    slice_size: int | None = None


_ADAPTER = TypeAdapter(_Description)
_MODEL_FIELDS = [field.name for field in fields(_Description) if field.name not in ("version", "nodes", "outputs")]


def serialize_description(model: Model) -> str:
    """Return everything but the tensors as JSON, in the current format version."""
    values: dict[str, Any] = {name: getattr(model, name) for name in _MODEL_FIELDS}
    values |= {"nodes": model.graph.nodes, "outputs": dict(model.graph.outputs), "notes": dict(model.notes)}
    return _ADAPTER.dump_json(_Description(VERSION, **values)).decode()


def serialize_stable_description(model: Model) -> str:
    """Like `serialize_description`, in the oldest format version that can describe `model`.

    The result does not change between releases, so it suits stored hashes and the metadata of exports.
    """
    text = serialize_description(model)
    return to_json(downgrade_description(model, from_json(text))).decode() if fits_version_1(model) else text


def parse_description(text: str | None) -> Model:
    """Return the model, without tensors, that `text` describes in any supported format version."""
    if text is None:
        raise ModelError("it contains tensors but no fyolo graph, so another program wrote it")
    if len(text) > MAX_DESCRIPTION_CHARACTERS:
        raise ModelError(f"its description exceeds the limit of {MAX_DESCRIPTION_CHARACTERS:,} characters")
    try:
        description = _ADAPTER.validate_json(_migrate_json(text))
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(f"{'.'.join(map(str, (METADATA_KEY, *first['loc'])))}: {first['msg']}") from None
    graph = Graph(description.nodes, description.outputs)
    return Model(graph, **{name: getattr(description, name) for name in _MODEL_FIELDS})


def save_model(model: Model, path: StrPath, half: bool = False) -> None:
    """With `half`, convolution weights are stored as float16, which halves the file and is far finer than INT8."""
    metadata = {METADATA_KEY: serialize_description(model)}
    calibration = {CALIBRATION_PREFIX + name: tensor for name, tensor in (model.calibration or {}).items()}
    tensors: dict[str, NDArray[np.floating]] = {**(model.weights or {}), **calibration}
    if half:
        tensors |= {name: tensor.astype(np.float16) for name, tensor in tensors.items() if name.endswith("weight")}
    # safetensors writes an array's buffer and ignores its strides.
    write_bytes(Path(path), save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, metadata))


def load_model(path: StrPath) -> Model:
    try:
        Path(path).open("rb").close()  # safetensors misreports a directory or a permission error
        check_file_size(Path(path))
        with safe_open(path, framework="numpy") as file:
            model = parse_description((file.metadata() or {}).get(METADATA_KEY))
            names = file.keys()
            if invalid := [name for name in names if file.get_slice(name).get_dtype() not in ("F32", "F16", "U8")]:
                raise ModelError(f"tensor {invalid[0]} is not float32 or float16")
            tensors = {name: file.get_tensor(name) for name in names}
            widened = {name: tensor.astype(np.float32) for name, tensor in tensors.items() if tensor.dtype == "float16"}
            return _attach_tensors(model, tensors | widened)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}. Check the path.") from error
    except SafetensorError as error:
        raise ModelError(
            f"{path}: not a valid safetensors file ({error}). If it is truncated, copy it again. "
            "fyolo opens its own .safetensors models, .onnx detectors and Darknet .cfg files, and never a pickle."
        ) from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}. Use a model as this version of fyolo writes it.") from None


def _migrate_json(text: str) -> str | bytes:
    try:
        description = from_json(text)
    except ValueError as error:
        raise ModelError(f"its description is invalid JSON ({error})") from None
    match description:
        case {"version": 1}:
            return to_json(upgrade_description(description))
        case {"version": int(version)} if version != VERSION:
            raise ModelError(
                f"its format is version {version}; the newest supported is {VERSION}. Upgrade fyolo to open it"
            )
    return text


def _attach_tensors(model: Model, tensors: Tensors) -> Model:
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(CALIBRATION_PREFIX)}
    calibration = {name.removeprefix(CALIBRATION_PREFIX): tensors[name] for name in tensors if name not in weights}
    return replace(model, weights=weights or None, calibration=calibration or None)

"""Opens a model from the value of `--model`."""

import logging
import os
import re
import shlex
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from fyolo.errors import ModelError, OptionError
from fyolo.files import StrPath
from fyolo.model import bundled
from fyolo.model.class_names import NamesSource, read_names
from fyolo.model.darknet import read_darknet
from fyolo.model.graph import MAX_SIDE, Size
from fyolo.model.model import Model
from fyolo.model.preprocessing import FAMILY_PREPROCESSING, PHOTO_ASPECT_RATIO_RANGE, parse_preprocessing

ImageSize = int | str | Size

_log = logging.getLogger("fyolo")


def open_model(
    model: StrPath | Model | None,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    imgsz: ImageSize | None = None,
    preprocess: str | None = None,
) -> Model:
    """Open a bundled model, a model file, an ONNX detector or a Darknet cfg, and apply the options that are set."""
    model = bundled.DEFAULT if model is None else model
    loaded = _read_model(model, weights)
    if is_onnx_path(model):
        check_import(loaded, model, names, preprocess)
    if preprocess is not None:
        loaded = _override_preprocessing(loaded, preprocess)
    new_names = loaded.names if names is None else read_names(names)
    new_size = loaded.imgsz if imgsz is None else parse_imgsz(imgsz)
    if (new_names, new_size) == (loaded.names, loaded.imgsz):
        return loaded
    try:
        # The calibration is kept: activation ranges hardly depend on the input size.
        return replace(loaded, names=new_names, imgsz=new_size)
    except ModelError as error:
        prefix = "" if isinstance(model, Model) else f"{model}: "
        option = "names" if new_names is not None and len(new_names) != loaded.class_count else "imgsz"
        raise ModelError(f"{prefix}{error}. Change --{option}.") from None


def is_onnx_path(model: StrPath | Model | None) -> bool:
    return model is not None and not isinstance(model, Model) and Path(model).suffix.lower() == ".onnx"


def check_import(model: Model, path: object, names: NamesSource | None, preprocess: str | None) -> None:
    """Log what the import of the ONNX file `path` omits or assumes. Raise if `preprocess` is needed but not set."""
    if model.family is None and preprocess is None:
        raise ModelError(
            f"{path}: its preprocessing is not in the file, and does not follow from its structure. Pass --preprocess "
            f"with the family that it was trained like ({', '.join(FAMILY_PREPROCESSING)}), or with settings such as "
            f"{str(FAMILY_PREPROCESSING['yolox'])!r}."
        )
    for key, note in model.notes.items():
        if key != "names" or names is None:
            _warn_once(f"{path}: {note}")


def suggest_int8(path: object) -> None:
    """Log how to quantize the ONNX file `path`, once in each process."""
    command = f"fyolo quantize --model {shlex.quote(str(path))} --data IMAGE_DIRECTORY --out int8.safetensors"
    _warn_once(f"{path} runs in fp32. For a faster INT8 model, run: {command}")


@cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def parse_imgsz(imgsz: ImageSize) -> Size:
    """Return height and width from N, "N", "HxW" or a pair."""
    text = "x".join(map(str, imgsz)) if isinstance(imgsz, tuple | list | np.ndarray) else str(imgsz)
    if match := re.fullmatch(r"(\d{1,9})(?:\s*[xX\u00d7,]\s*(\d{1,9}))?", text.strip()):
        size = int(match[1]), int(match[2] or match[1])
        if min(size) >= 1 and max(size) <= MAX_SIDE:
            return size
    raise OptionError(f"imgsz is {imgsz!r}. Expected N or HxW in pixels, such as 224 or 160x288, from 1 to {MAX_SIDE}.")


def _override_preprocessing(model: Model, preprocess: str) -> Model:
    preprocessing = parse_preprocessing(preprocess, model.preprocessing, model.shapes[0].channels)
    resized_only = replace(model.preprocessing, resize=preprocessing.resize, fill=preprocessing.fill)
    if model.calibration is not None and preprocessing != resized_only:
        raise OptionError(
            f"preprocess is {preprocess!r}, but the model was calibrated for INT8 with another channel_order, mean or "
            "std. Pass --preprocess to `fyolo quantize` with the fp32 model."
        )
    return replace(model, preprocessing=preprocessing)


def _read_model(model: StrPath | Model, weights: StrPath | None) -> Model:
    if not isinstance(model, Model) and Path(model).suffix.lower() == ".cfg":
        return read_darknet(Path(model), None if weights is None else Path(weights))
    if weights is not None:
        raise OptionError(f"{weights}: separate weights apply only to a Darknet .cfg. Omit --weights.")
    if isinstance(model, Model):
        return model
    if Path(model).suffix.lower() == ".weights":
        raise ModelError(
            f"{model}: Darknet weights contain no graph. Pass the .cfg as --model, and these as --weights."
        )
    if Path(model).suffix.lower() in (".pt", ".pth"):
        raise ModelError(
            f"{model}: fyolo does not open PyTorch checkpoints, which can run arbitrary code. For an Ultralytics "
            f"model, run `yolo export model={shlex.quote(str(model))} format=onnx`, and pass the .onnx file."
        )
    if is_onnx_path(model):
        from fyolo.model.onnx import import_onnx

        return import_onnx(Path(model))
    from fyolo.model.file import load_model  # pydantic is slow to import, and a cfg does not need it

    if isinstance(model, str) and model in bundled.SIZES:
        return replace(
            load_model(bundled.WEIGHTS), imgsz=bundled.SIZES[model], aspect_ratio_range=PHOTO_ASPECT_RATIO_RANGE
        )
    if not Path(model).suffix and not os.path.lexists(model):
        raise ModelError(f"{model}: no such file, and no bundled model. Those are {' and '.join(bundled.SIZES)}.")
    return load_model(model)

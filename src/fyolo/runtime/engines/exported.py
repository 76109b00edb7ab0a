"""Load ONNX files, and TFLite files that fyolo exported, each on an engine that supports its format."""

from importlib import import_module
from pathlib import Path

import numpy as np

from fyolo.errors import FyoloError, ModelError, OptionError
from fyolo.files import StrPath
from fyolo.model.class_names import NamesSource
from fyolo.model.model import Model, check_file_size
from fyolo.model.onnx import is_fyolo_export, read_onnx_bytes
from fyolo.model.opening import ImageSize, is_onnx_path, open_model
from fyolo.runtime.engines import Engine
from fyolo.runtime.engines.passthrough import PassthroughEngine

_ENGINES = {".onnx": ("onnxruntime", "openvino"), ".tflite": ("litert",)}  # the default first


def is_export(model: StrPath | Model | None, engine: str | None = None) -> bool:
    """Whether `model` is a file that a third-party engine runs as it is, instead of one that `open_model` opens."""
    if model is None or isinstance(model, Model) or Path(model).suffix.lower() not in _ENGINES:
        return False
    if not is_onnx_path(model) or engine in _ENGINES[".onnx"]:
        return True
    return is_fyolo_export(read_onnx_bytes(Path(model)))


def load_export(
    file: StrPath,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    imgsz: ImageSize | None = None,
    engine: str | None = None,
    precision: str | None = None,
    threads: int = 1,
    preprocess: str | None = None,
) -> tuple[Model, Engine]:
    """Return the model that `file` describes, without weights, and the engine that runs the file's network."""
    path = Path(file)
    engines = _ENGINES[path.suffix.lower()]
    if engine not in (None, *engines):
        raise OptionError(f"{path}: the {engine} engine cannot run this format. Choose {' or '.join(engines)}.")
    if is_onnx_path(path) and weights is None and not is_fyolo_export(content := read_onnx_bytes(path)):
        passthrough = PassthroughEngine(
            path, content, engine or engines[0], names, imgsz, preprocess, precision, threads
        )
        return passthrough.model, passthrough
    hint = "Recreate it with `fyolo export`, or pass the model that it was exported from."
    try:
        stored_model, stored_precision, runner = _create_engine(path, engine or engines[0], threads)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}. Check the path.") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}. {hint}") from None
    except FyoloError:
        raise
    except Exception as error:  # the parsers and runtimes share no narrower base
        raise ModelError(f"{path}: truncated or corrupt ({type(error).__name__}). {hint}") from error
    model = open_model(stored_model, weights, names, imgsz)
    if preprocess is not None:
        raise OptionError(f"{path}: an export contains its preprocessing. Pass --preprocess to `fyolo export`.")
    if model.imgsz != stored_model.imgsz or precision not in (None, stored_precision):
        height, width = stored_model.imgsz
        raise OptionError(
            f"{path}: exported at {height}x{width} in {stored_precision}. To change imgsz or precision, export again."
        )
    return model, runner


def _create_engine(path: Path, name: str, threads: int) -> tuple[Model, str, Engine]:
    check_file_size(path)
    module = import_module(f"{__package__}.{name}")
    model, precision, network = module.read_export(path.read_bytes())
    engine: Engine = module.Runner(network, precision, threads)
    shapes = [head.shape for head in engine.forward(np.zeros(model.shapes[0], np.uint8))]
    if shapes != model.output_shapes:
        raise ModelError(f"its output shapes {shapes} do not match its metadata")
    return model, precision, engine

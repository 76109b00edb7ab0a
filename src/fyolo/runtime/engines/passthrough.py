"""Runs another program's ONNX detector as it is, on ONNX Runtime or OpenVINO."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np

from fyolo.errors import FyoloError, ModelError, OptionError
from fyolo.model.class_names import NamesSource, read_names
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels
from fyolo.model.opening import ImageSize, check_import, open_model, parse_imgsz


class PassthroughEngine:
    """Normalizes the pixels for the file's network, and arranges its outputs as the heads of `model`."""

    def __init__(
        self,
        path: Path,
        content: bytes,
        name: str,
        names: NamesSource | None,
        imgsz: ImageSize | None,
        preprocess: str | None,
        precision: str | None,
        threads: int,
    ) -> None:
        self.name, self._precision, self._threads = name, precision, threads
        self._module = import_module(f"{__package__}.{name}")  # first, as its extra includes `onnx`
        from fyolo.model.onnx.importer import explain_errors
        from fyolo.model.onnx.passthrough import prepare_passthrough

        names, size = None if names is None else read_names(names), None if imgsz is None else parse_imgsz(imgsz)
        with explain_errors(path, can_use_engine=False):
            model, self._run_network = prepare_passthrough(
                content, path, size, len(names or ()) or None, self._compile_network
            )
        if size not in (None, model.imgsz):
            height, width = model.imgsz
            raise OptionError(f"{path}: exported at {height}x{width}. On {name}, another imgsz needs another export.")
        check_import(model, path, names, preprocess)
        self.model: Model = open_model(model, names=names, preprocess=preprocess)
        weight, bias = self.model.fold_batch_norm(0)
        self._weight, self._bias = weight[:, :, 0, 0] / np.float32(255), bias[:, None]

    def forward(self, pixels: Pixels) -> list[Floats]:
        height, width, channel_count = pixels.shape
        image = self._weight @ pixels.reshape(-1, channel_count).astype(np.float32).T
        image += self._bias
        return self._run_network(image.reshape(-1, height, width))

    def _compile_network(self, network: bytes, is_quantized: bool) -> Callable[[Array], list[Array]]:
        precisions = ["int8"] if is_quantized else [each for each in self._module.PRECISIONS if each != "int8"]
        if self._precision not in (None, *precisions):
            raise OptionError(f"The {self.name} engine runs this file in {' or '.join(precisions)}. Omit --precision.")
        try:
            runner = self._module.Runner(network, self._precision or precisions[0], self._threads)
        except FyoloError:
            raise
        except Exception as error:  # the runtimes' exceptions share no narrower base
            raise ModelError(f"{self.name} cannot load it ({' '.join(str(error).split())[:300]})") from error
        self.detail: str = runner.detail
        run_network: Callable[[Array], list[Array]] = runner.run_network
        return run_network

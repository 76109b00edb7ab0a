"""Resize, network and decode at one input size, and the choice among such pipelines for a frame."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.targets import Target
from fyolo.model.graph import Size
from fyolo.model.model import Floats, Model, Pixels
from fyolo.runtime.engines import Engine
from fyolo.runtime.frames import Frame, PlanarFrame
from fyolo.runtime.input_size import choose_input_size, resize_input
from fyolo.runtime.native import NativeEngine
from fyolo.runtime.postprocess import Postprocessor
from fyolo.runtime.preprocess import Preprocessor

Boxes = tuple[Floats, Floats, NDArray[np.int64]]  # xyxy, confidence and class id, in descending confidence

_MAX_CACHED_FRAME_SIZES = 1024


class Settings(NamedTuple):
    """The validated settings of one call."""

    conf: float
    iou: float
    max_det: int
    class_ids: Sequence[int] | None


class Pipeline:
    """It is thread-safe: each calling thread has its own buffers."""

    def __init__(self, model: Model, engine: Engine, target: Target) -> None:
        self.model, self.engine = model, engine
        self._preprocessor = Preprocessor(model.shapes[0], model.preprocessing, target)
        layout = engine.heads_layout if isinstance(engine, NativeEngine) else None
        self._postprocessor = Postprocessor(model, target, layout)

    def __call__(self, frame: Frame | PlanarFrame, settings: Settings) -> Boxes:
        placement = self._preprocessor(frame)
        self._run_network(settings.conf)
        return self._postprocessor((frame.height, frame.width), placement, *settings)

    def preprocess_frame(self, frame: Frame) -> Pixels:
        self._preprocessor(frame)
        return self._preprocessor.buffers.pixels.copy()

    def get_stages(self, frame: Frame, settings: Settings) -> dict[str, Callable[[], object]]:
        placement = self._preprocessor(frame)
        self._run_network(settings.conf)
        return {
            "resize": lambda: self._preprocessor(frame),
            "network": lambda: self._run_network(settings.conf),
            "decode": lambda: self._postprocessor((frame.height, frame.width), placement, *settings),
        }

    def _run_network(self, conf: float) -> None:
        source, destination = self._preprocessor.buffers, self._postprocessor.buffers
        if isinstance(self.engine, NativeEngine):
            self.engine.run(source.output.address, destination.raw.address, conf)
        else:
            for head, values in zip(destination.heads, self.engine.forward(source.pixels), strict=True):
                head[...] = values


class PipelineCache:
    """The pipelines of one model. Each is compiled when it is first needed."""

    def __init__(
        self, model: Model, create_engine: Callable[[Model], Engine], target: Target, follows_frame: bool
    ) -> None:
        self._model, self._create_engine, self._target = model, create_engine, target
        self._follows_frame = follows_frame
        self._by_input_size: dict[Size, Pipeline] = {}
        self._by_frame_size: dict[Size, Pipeline] = {}
        self._lock = threading.RLock()

    def get_default(self) -> Pipeline:
        """Return the pipeline at the model's own input size."""
        return self._get_for_input(self._model.imgsz)

    def get_for_frame(self, frame_hw: Size) -> Pipeline:
        if (pipeline := self._by_frame_size.get(frame_hw)) is None:
            imgsz = choose_input_size(self._model, frame_hw) if self._follows_frame else self._model.imgsz
            pipeline = self._get_for_input(imgsz)
            if len(self._by_frame_size) < _MAX_CACHED_FRAME_SIZES:
                self._by_frame_size[frame_hw] = pipeline
        return pipeline

    def _get_for_input(self, imgsz: Size) -> Pipeline:
        if imgsz not in self._by_input_size:
            with self._lock:
                if imgsz not in self._by_input_size:
                    self._by_input_size[imgsz] = self._compile_pipeline(imgsz)
        return self._by_input_size[imgsz]

    def _compile_pipeline(self, imgsz: Size) -> Pipeline:
        model = self._model if imgsz == self._model.imgsz else resize_input(self._model, imgsz)
        return self.get_default() if model is None else Pipeline(model, self._create_engine(model), self._target)

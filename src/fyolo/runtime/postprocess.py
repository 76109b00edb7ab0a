"""The compiled decode and NMS."""

import math
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler import jit
from fyolo.compiler.heads_layout import HeadsLayout
from fyolo.compiler.kernels.nms import RESULT_WORDS
from fyolo.compiler.kernels.postprocess import COUNT_OFFSET, SETTINGS, PostprocessProgram
from fyolo.compiler.memory import AlignedBuffer
from fyolo.compiler.targets import Target
from fyolo.model.graph import Shape, Size
from fyolo.model.model import Floats, Model
from fyolo.model.preprocessing import Placement, get_image_transform


def split_heads(flat: Floats, shapes: Sequence[Shape]) -> list[Floats]:
    """Split `flat` into consecutive views with the given `shapes`."""
    heads, start = [], 0
    for shape in shapes:
        heads.append(flat[start : (start := start + math.prod(shape))].reshape(shape))
    return heads


def get_min_logit(conf: float) -> float:
    """Return the logit below which no score exceeds `conf`."""
    return -math.inf if conf <= 0 else math.log(conf / max(1 - conf, 1e-6))


class Postprocessor:
    """Turns the raw heads in this thread's `buffers.heads` into final boxes."""

    def __init__(self, model: Model, target: Target, layout: HeadsLayout | None = None) -> None:
        self._program = PostprocessProgram.from_model(model, target, layout)
        self._function = jit.load_function(self._program, "boxes", 5)
        self.buffers = _Buffers(self._program)

    def __call__(
        self, size_hw: Size, placement: Placement, conf: float, iou: float, max_det: int, classes: Sequence[int] | None
    ) -> tuple[Floats, Floats, NDArray[np.int64]]:
        buffers, (height, width) = self.buffers, size_hw
        if buffers.current_filter != (conf, classes):
            buffers.set_filter(conf, classes)
        transform = get_image_transform(size_hw, self._program.imgsz, placement)
        SETTINGS.pack_into(
            buffers.settings_bytes,
            0,
            *transform,
            width,
            height,
            buffers.min_logit,
            iou,
            min(max_det, len(buffers.rows)),
        )
        self._function(*buffers.arguments)
        count = buffers.count[0]
        return buffers.xyxy[:count].copy(), buffers.confidence[:count].copy(), buffers.class_id[:count].astype(np.int64)


class _Buffers(threading.local):
    def __init__(self, program: PostprocessProgram) -> None:
        self.raw = AlignedBuffer(program.layout.size)
        settings, thresholds = AlignedBuffer(COUNT_OFFSET + 4), AlignedBuffer(4 * program.class_count)
        self._scratch, results = (
            AlignedBuffer(program.scratch_bytes),
            AlignedBuffer(4 * RESULT_WORDS * program.anchors * program.class_count),
        )
        self.arguments = [buffer.address for buffer in (self.raw, settings, thresholds, self._scratch, results)]

        self.heads = split_heads(self.raw.bytes.view(np.float32), program.layout.shapes)
        self.settings_bytes, self.count = settings.bytes.data, settings.bytes[COUNT_OFFSET:].data.cast("i")
        self.thresholds = thresholds.bytes.view(np.float32)
        self.rows = results.bytes.view(np.float32).reshape(-1, RESULT_WORDS)
        self.xyxy, self.confidence, self.class_id = self.rows[:, :4], self.rows[:, 4], self.rows[:, 5].view(np.int32)
        self.set_filter(1, None)

    def set_filter(self, conf: float, classes: Sequence[int] | None) -> None:
        self.current_filter = conf, classes
        self.thresholds[:] = np.inf
        self.thresholds[slice(None) if classes is None else list(classes)] = conf
        self.min_logit = get_min_logit(conf)

"""The compiled resize."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from fyolo.compiler import jit
from fyolo.compiler.kernels.resize import PIXEL_FORMATS, PixelFormat, ResizeProgram, Samples
from fyolo.compiler.memory import AlignedBuffer
from fyolo.compiler.targets import Target
from fyolo.imaging.image_io import MAX_SIDE
from fyolo.model.graph import Shape
from fyolo.model.preprocessing import Placement, Preprocessing, compute_placement
from fyolo.runtime.frames import Frame, PlanarFrame

# Three planes need the most scratch memory.
_MAX_SCRATCH_FORMAT = PixelFormat(tuple(Samples(plane, 1, (0,)) for plane in range(3)))


class Preprocessor:
    """Resizes frames to a network's input. The code for a pixel format is compiled on its first frame."""

    def __init__(self, shape: Shape, preprocessing: Preprocessing, target: Target) -> None:
        self._imgsz, self._resize_mode = (shape.height, shape.width), preprocessing.resize
        self._program = partial(ResizeProgram, target, shape, max_width=MAX_SIDE, fill=preprocessing.fill)
        self._functions: dict[PixelFormat, Callable[..., None]] = {}
        self.buffers = _Buffers(shape, self._program(_MAX_SCRATCH_FORMAT).scratch_bytes)

    def __call__(self, frame: Frame | PlanarFrame) -> Placement:
        """Write `frame` to this thread's `buffers.pixels`, and return the region that it occupies."""
        buffers, size = self.buffers, (frame.height, frame.width)
        placement = compute_placement(size, self._imgsz, self._resize_mode)
        if isinstance(frame, Frame):
            format, start, stride = PIXEL_FORMATS[frame.format], frame.array.ctypes.data, frame.array.strides[0]
            arguments = [start, start + frame.height * stride, stride, *size, *placement]
        else:
            format, (y, u, v) = frame.format, frame.planes
            arguments = [y.ctypes.data, u.ctypes.data, y.strides[0], *size, *placement, v.ctypes.data, v.strides[0]]
        if (function := self._functions.get(format)) is None:
            function = self._functions[format] = jit.load_function(self._program(format), "resize", 2 + len(arguments))
        function(buffers.output.address, buffers.scratch.address, *arguments)
        return placement


class _Buffers(threading.local):
    def __init__(self, shape: Shape, scratch_bytes: int) -> None:
        self.output, self.scratch = AlignedBuffer(int(np.prod(shape))), AlignedBuffer(scratch_bytes)
        self.pixels = self.output.bytes.reshape(shape)

import math
from itertools import product

import cv2
import numpy as np
import pytest

from fyolo.compiler.kernels.resize import PIXEL_FORMATS, ResizeProgram
from fyolo.compiler.targets import get_host_target
from fyolo.model.graph import Shape
from fyolo.model.preprocessing import LETTERBOX_GRAY, Preprocessing, compute_placement
from fyolo.runtime.frames import to_frame
from fyolo.runtime.preprocess import Preprocessor
from tests.compiler.target_runner import HOST_RUNNER, TARGET_RUNNERS, ArrayPointer, OutputBuffer

COLOR_SHAPE, GRAY_SHAPE = Shape(21, 35, 3), Shape(21, 35, 1)
RESIZE_MODES = ["stretch", "letterbox"]
SIZES = [(2, 2), (2, 70), (50, 2), (6, 10), (22, 36), (48, 64), (34, 402)]
ODD_SIZES = [(1, 1), (1, 3), (7, 1), (21, 35), (33, 17)]
TO_RGB = {
    "bgr": cv2.COLOR_BGR2RGB,
    "bgra": cv2.COLOR_BGRA2RGB,
    "rgba": cv2.COLOR_RGBA2RGB,
    "grey": cv2.COLOR_GRAY2RGB,
    "yuyv": cv2.COLOR_YUV2RGB_YUYV,
    "uyvy": cv2.COLOR_YUV2RGB_UYVY,
    "nv12": cv2.COLOR_YUV2RGB_NV12,
}


def make_noise_frame(format, height, width):
    channels = {"grey": 1, "yuyv": 2, "uyvy": 2, "nv12": 1}.get(format, len(format))
    shape = height * 3 // 2 if format == "nv12" else height, width, channels
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def resize_bilinear(plane, height, width):
    for axis, count in enumerate((height, width)):
        last = plane.shape[axis] - 1
        centers = ((np.arange(count) + 0.5) * (last + 1) / count - 0.5).clip(0, last)
        first, weight = centers.astype(int), np.expand_dims(centers % 1, 1 - axis)
        plane = plane.take(first, axis) * (1 - weight) + plane.take(np.minimum(first + 1, last), axis) * weight
    return plane


def preprocess_reference(array, format, size_hw, shape, resize_mode):
    """Return the expected network input as floats, from the definitions of the pixel formats."""
    top, left, height, width = compute_placement(size_hw, shape[:2], resize_mode)
    if format == "yuyv":
        planes = array[..., 0], array[:, 0::2, 1], array[:, 1::2, 1]
    elif format == "uyvy":
        planes = array[..., 1], array[:, 0::2, 0], array[:, 1::2, 0]
    elif format == "nv12":
        planes = array[: size_hw[0], :, 0], array[size_hw[0] :, 0::2, 0], array[size_hw[0] :, 1::2, 0]
    else:
        planes = [array[..., 0 if format == "grey" else format.index(color)] for color in "rgb"]
    image = np.dstack([resize_bilinear(plane, height, width) for plane in planes])
    if format in ("yuyv", "uyvy", "nv12"):  # BT.601, with the limited range
        y, u, v = np.moveaxis((image - (16, 128, 128)) * 255 / (219, 224, 224), 2, 0)
        red, blue = y + 1.402 * v, y + 1.772 * u
        image = np.dstack([red, (y - 0.299 * red - 0.114 * blue) / 0.587, blue]).clip(0, 255)
    canvas = np.full(shape, float(LETTERBOX_GRAY))
    canvas[top : top + height, left : left + width] = image @ [[0.299], [0.587], [0.114]] if shape[2] == 1 else image
    return canvas


def assert_near(actual, expected, format):
    assert np.abs(actual - expected).max() <= (5 if PIXEL_FORMATS[format].yuv else 2)  # blue doubles the error in U


def preprocess_frame(array, format, shape, resize_mode):
    preprocessor = Preprocessor(shape, Preprocessing(resize_mode), get_host_target())
    preprocessor(to_frame(array, format))
    return preprocessor.buffers.pixels


def make_frame_arguments(array, height, layout):
    """Return the two plane pointers and the stride of `array`, in a buffer that ends where the frame ends."""
    rows = array.reshape(len(array), -1)
    stride = rows.shape[1] + 5 * (layout == "padded")
    padded = np.pad(rows[::-1] if layout == "upside down" else rows, ((0, 0), (0, stride - rows.shape[1])))
    buffer = padded.ravel()[: padded.size - stride + rows.shape[1]]
    start, stride = (buffer.size - stride, -stride) if layout == "upside down" else (0, stride)
    return ArrayPointer(buffer, start), ArrayPointer(buffer, start + height * stride), stride


@pytest.mark.parametrize("runner", [*TARGET_RUNNERS, HOST_RUNNER], ids=lambda runner: runner.name)
@pytest.mark.parametrize("format", PIXEL_FORMATS)
def test_every_format_is_sampled_bilinearly_from_inside_its_frame(runner, format):
    shape = GRAY_SHAPE if (len(runner.name) + list(PIXEL_FORMATS).index(format)) % 4 == 0 else COLOR_SHAPE
    sizes = SIZES if PIXEL_FORMATS[format].yuv else SIZES + ODD_SIZES
    program = ResizeProgram(runner.target, shape, PIXEL_FORMATS[format], max(width for _, width in sizes))
    cases, calls = list(product(sizes, RESIZE_MODES, ["tight", "padded", "upside down"])), []
    for size_hw, resize_mode, layout in cases:
        frame = make_frame_arguments(make_noise_frame(format, *size_hw), size_hw[0], layout)
        outputs = OutputBuffer(math.prod(shape)), OutputBuffer(program.scratch_bytes)
        calls.append([*outputs, *frame, *size_hw, *compute_placement(size_hw, shape[:2], resize_mode)])
    for (size_hw, resize_mode, _), runs in zip(cases, runner.run(program, "resize", calls), strict=True):
        for pixels, _ in runs:
            assert_near(
                pixels.reshape(shape),
                preprocess_reference(make_noise_frame(format, *size_hw), format, size_hw, shape, resize_mode),
                format,
            )


@pytest.mark.parametrize("resize_mode", RESIZE_MODES)
@pytest.mark.parametrize("size_hw", [(2, 32_768), (32_768, 2), (2160, 3840)])
@pytest.mark.parametrize("format", ["bgra", "nv12"])
def test_huge_frames(format, size_hw, resize_mode):
    array = make_noise_frame(format, *size_hw)
    assert_near(
        preprocess_frame(array, format, COLOR_SHAPE, resize_mode),
        preprocess_reference(array, format, size_hw, COLOR_SHAPE, resize_mode),
        format,
    )


@pytest.mark.parametrize("format", TO_RGB)
def test_camera_frames_match_opencv(format):
    smooth = cv2.resize(make_noise_frame("rgb", 6, 8), (640, 480))  # as OpenCV repeats chroma where we interpolate it
    if format == "nv12":
        planar = cv2.cvtColor(smooth, cv2.COLOR_RGB2YUV_I420)
        array = np.vstack([planar[:480], planar[480:].reshape(2, -1).T.reshape(240, 640)])
    elif format in ("yuyv", "uyvy"):
        array = cv2.cvtColor(smooth, cv2.COLOR_RGB2YUV_YUYV if format == "yuyv" else cv2.COLOR_RGB2YUV_UYVY)
    else:
        array = make_noise_frame(format, 480, 640)
    rgb = cv2.cvtColor(array, TO_RGB[format])
    error = preprocess_frame(array, format, Shape(224, 224, 3), "stretch") - cv2.resize(rgb, (224, 224)).astype(int)
    assert np.abs(error).max() <= (5 if PIXEL_FORMATS[format].yuv else 2) and abs(error.mean()) < 0.3
    assert np.abs(to_frame(array, format).to_rgb() - rgb.astype(int)).max() <= 1


def test_a_frame_of_the_input_size_is_copied_exactly():
    array = make_noise_frame("rgb", *COLOR_SHAPE[:2])
    assert np.array_equal(preprocess_frame(array, "rgb", COLOR_SHAPE, "letterbox"), array)

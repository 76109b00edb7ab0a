"""Every representation of an image produces the same detections as its contiguous BGR array."""

import io

import numpy as np
import pytest
import skimage.data
from PIL import Image

import fyolo
from fyolo.errors import FyoloError
from fyolo.model.builder import GraphBuilder
from tests.random_models import build_with_heads

RGB = np.ascontiguousarray(skimage.data.astronaut()[:300:3, :480:3])
BGR = np.ascontiguousarray(RGB[..., ::-1])
GRAY = np.ascontiguousarray(RGB[..., 1])


@pytest.fixture(scope="module")
def detector():
    g = GraphBuilder()
    return fyolo.load(build_with_heads(g, [g.conv(0, 8, 5, 8)], (32, 40)))


def encode_png(rgb):
    content = io.BytesIO()
    Image.fromarray(rgb).save(content, "PNG")
    return content.getvalue()


INPUT_VARIANTS = {
    "bytes": (encode_png(RGB), "bgr", BGR),
    "PIL": (Image.fromarray(RGB), "bgr", BGR),
    "PIL, with pixel_format rgb": (Image.fromarray(RGB), "rgb", BGR),
    "RGB": (RGB, "rgb", BGR),
    "(H, W)": (GRAY, "bgr", np.dstack([GRAY] * 3)),
    "(H, W, 1)": (GRAY[..., None], "bgr", np.dstack([GRAY] * 3)),
    "BGRA": (np.dstack([BGR, GRAY]), "bgr", BGR),
    "RGBA": (np.dstack([RGB, GRAY]), "rgb", BGR),
    "BGRA without alpha": (np.dstack([BGR, GRAY])[..., :3], "bgr", BGR),
    "crop": (BGR[10:90, 7:120], "bgr", None),
    "strided": (BGR[::2, ::3], "bgr", None),
    "upside down": (BGR[::-1], "bgr", None),
    "mirrored": (BGR[:, ::-1], "bgr", None),
    "channels reversed": (RGB[..., ::-1], "bgr", None),
    "rotated": (np.rot90(BGR), "bgr", None),
    "column-major": (np.asfortranarray(BGR), "bgr", None),
    "read-only": (np.frombuffer(BGR.tobytes(), np.uint8).reshape(BGR.shape), "bgr", None),
    "broadcast": (np.broadcast_to(BGR[:1], BGR.shape), "bgr", None),
    "1x1": (BGR[:1, :1], "bgr", None),
    "1x1 grey": (GRAY[:1, :1], "bgr", np.dstack([GRAY[:1, :1]] * 3)),
}


@pytest.mark.parametrize(("image", "pixel_format", "expected_bgr"), INPUT_VARIANTS.values(), ids=INPUT_VARIANTS)
def test_every_input_variant_matches_the_contiguous_bgr_array(detector, image, pixel_format, expected_bgr):
    expected_bgr = image.copy(order="C") if expected_bgr is None else expected_bgr
    detections, expected = detector(image, pixel_format=pixel_format), detector(expected_bgr)
    assert len(detections) and detections.to_dict() == expected.to_dict()
    assert np.array_equal(detections[:0].plot(), expected_bgr[..., ::-1])
    assert detections.plot(image, pixel_format) == expected.plot()


def test_channel_order_matters_to_this_model(detector):
    assert detector(RGB).to_dict() != detector(BGR).to_dict()


@pytest.mark.parametrize(
    ("image", "hint"),
    [
        (BGR / 255, "uint8"),
        (BGR.astype(np.float32), "uint8"),
        (BGR.transpose(2, 0, 1), "transpose"),
        (BGR[None], "shape"),
        (BGR[:0], "0"),
        (np.zeros((1, 32_769, 3), np.uint8), "32,768"),
        (None, "path"),
    ],
    ids=["float64", "float32", "channels first", "batch", "empty", "too wide", "None"],
)
def test_invalid_arrays_are_rejected_with_a_hint(detector, image, hint):
    with pytest.raises(FyoloError, match=hint):
        detector(image)

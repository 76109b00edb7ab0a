"""Convert frames that the detector cannot take as they are: PQ HDR, and color matrices that FFmpeg's scaler lacks.

Matrices and primaries are identified by their code points in ITU-T H.273, which FFmpeg uses too.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange
from numpy.typing import NDArray
from PIL import Image

from fyolo.video.frame import LUMA_COEFFICIENTS, convert_frame

Planes = NDArray[np.floating]  # of shape (3, height, width)

_BT709, _UNSPECIFIED, _BT601, _BT2020 = 1, 2, 6, 9
_SUPPORTED_MATRICES = frozenset({0, 1, 2, 4, 5, 6, 7, 9})
_YCGCO, _BT2020_CONSTANT, _YDZDX, _DERIVED, _DERIVED_CONSTANT, _ICTCP = 8, 10, 11, 12, 13, 14
#: IPT-C2 needs Dolby Vision's metadata, and the reversible YCgCo matrices change the bit depth.
UNSUPPORTED_MATRICES = {15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
#: The matrix whose luma coefficients are closest to those that each set of primaries implies. Default: BT.709.
_MATRICES_BY_PRIMARIES = {4: _BT601, 8: _BT601, 9: _BT2020}
_PQ, _HLG = 16, 18  # the transfer characteristics of HDR
# From ITU-R BT.2100 and BT.2408, in cd/m².
_PQ_PEAK, _REFERENCE_WHITE = 10_000, 203
_SDR_GAMMA = 2.4
_KNEE = 0.7  # the fraction of reference white above which highlights are compressed

_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
_YDZDX_TO_XYZ = np.array([[0.991902, 0, 2], [1, 0, 0], [1 / 0.986566, 2 / 0.986566, 0]])
_XYZ_TO_BT2020 = np.array([[1.7167, -0.3557, -0.2534], [-0.6667, 1.6165, 0.0158], [0.0176, -0.0428, 0.9421]])
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_BT2020_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_PQ_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_HLG_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073


def normalize_colors(frame: VideoFrame) -> VideoFrame:
    """Return `frame` without PQ, as RGB or with a supported color matrix. Most frames are returned unchanged."""
    frame = _normalize_matrix(frame)
    if frame.color_trc != _PQ:  # HLG is designed to be viewed as SDR
        return frame
    # FFmpeg's own tone mapping takes seconds to initialize, and clips PQ.
    image = Image.fromarray(convert_frame(frame, "rgb24").to_ndarray())
    image = image.point(_build_pq_tone_curve() * 3)
    if frame.color_primaries in (_BT2020, _UNSPECIFIED):
        # Applied to gamma-encoded values, which is exact to first order around gray, and much faster than a 3D table.
        image = image.convert("RGB", tuple(np.pad(_BT2020_TO_BT709, ((0, 0), (0, 1))).flat))
    return VideoFrame.from_numpy_buffer(np.asarray(image), "rgb24")


@cache
def _build_pq_tone_curve() -> list[int]:
    """Return the SDR value for each 8-bit value of a PQ channel."""
    linear = _decode_pq(np.linspace(0, 1, 256)) * _PQ_PEAK / _REFERENCE_WHITE
    excess = (linear - _KNEE).clip(0)
    compressed = linear - excess + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    return [round(255 * value) for value in compressed ** (1 / _SDR_GAMMA)]


def _normalize_matrix(frame: VideoFrame) -> VideoFrame:
    """Return `frame` with a supported color matrix, or converted to RGB."""
    matrix = frame.colorspace
    if matrix in _SUPPORTED_MATRICES:
        return frame
    derived_matrix = _MATRICES_BY_PRIMARIES.get(frame.color_primaries, _BT709)
    frame.colorspace = derived_matrix if matrix == _DERIVED else _UNSPECIFIED  # a reserved value counts as no tag
    if frame.format.is_rgb or matrix not in (_YCGCO, _BT2020_CONSTANT, _YDZDX, _DERIVED_CONSTANT, _ICTCP):
        return frame

    planes = _read_normalized_planes(frame)
    if matrix == _YCGCO:
        rgb = _multiply_channels(_YCGCO_TO_RGB, planes)
    elif matrix == _YDZDX:
        rgb = _encode_pq(_multiply_channels(_XYZ_TO_BT2020, _decode_pq(_multiply_channels(_YDZDX_TO_XYZ, planes))))
    elif matrix == _ICTCP:
        rgb = _convert_ictcp(planes, is_hlg=frame.color_trc == _HLG)
    else:
        coefficients = LUMA_COEFFICIENTS.get(_BT2020 if matrix == _BT2020_CONSTANT else derived_matrix, (0.299, 0.114))
        rgb = _convert_constant_luminance(planes, *coefficients)
    pixels = np.rint(255 * rgb.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)
    converted = VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
    converted.color_primaries, converted.color_trc = frame.color_primaries, frame.color_trc
    return converted


def _read_normalized_planes(frame: VideoFrame) -> Planes:
    """Return luma in [0, 1] and chroma in [-0.5, 0.5], at full resolution."""
    is_full_range = frame.color_range == ColorRange.JPEG
    planes = np.stack(
        [
            np.frombuffer(memoryview(plane), "<u2").reshape(frame.height, -1)[:, : frame.width]
            for plane in convert_frame(frame, "yuv444p16le").planes
        ]
    )
    offsets, scales = ((0, 128, 128), (255, 255, 255)) if is_full_range else ((16, 128, 128), (219, 224, 224))
    offset, scale = np.array([offsets, scales], np.float32)[..., None, None]
    normalized: Planes = (planes.astype(np.float32) / 256 - offset) / scale
    return normalized


def _multiply_channels(matrix: NDArray[np.generic], planes: Planes) -> Planes:
    return np.tensordot(matrix.astype(np.float32), planes, 1)


def _convert_ictcp(planes: Planes, is_hlg: bool) -> Planes:
    decode: Callable[[Planes], Planes] = _decode_hlg if is_hlg else _decode_pq
    lms = decode(_multiply_channels(np.linalg.inv(_HLG_LMS_TO_ICTCP if is_hlg else _PQ_LMS_TO_ICTCP), planes))
    return (_encode_hlg if is_hlg else _encode_pq)(_multiply_channels(np.linalg.inv(_BT2020_TO_LMS), lms))


def _convert_constant_luminance(planes: Planes, red_weight: float, blue_weight: float) -> Planes:
    """Each sign of a chroma component has its own scale, and green is recovered in linear light."""

    def add_chroma(chroma: Planes, weight: float) -> Planes:
        negative_scale, positive_scale = _encode_bt709(np.array([1 - weight, weight], np.float32))
        return np.asarray(luma + 2 * chroma * np.where(chroma < 0, negative_scale, 1 - positive_scale))

    luma = planes[0]
    red, blue = add_chroma(planes[2], red_weight), add_chroma(planes[1], blue_weight)
    green = _decode_bt709(luma) - red_weight * _decode_bt709(red) - blue_weight * _decode_bt709(blue)
    return np.stack([red, _encode_bt709(green / (1 - red_weight - blue_weight)), blue])


def _encode_bt709(linear: Planes) -> Planes:
    return np.where(linear < 0.018, 4.5 * linear, 1.099 * linear.clip(0) ** 0.45 - 0.099)


def _decode_bt709(signal: Planes) -> Planes:
    return np.where(signal < 0.081, signal / 4.5, ((signal.clip(0) + 0.099) / 1.099) ** (1 / 0.45))


def _encode_pq(linear: Planes) -> Planes:
    power = linear.clip(0, 1) ** _PQ_M1
    return np.asarray(((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2)


def _decode_pq(signal: Planes) -> Planes:
    power = signal.clip(0, 1) ** (1 / _PQ_M2)
    return np.asarray(((power - _PQ_C1).clip(0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1))


def _encode_hlg(linear: Planes) -> Planes:
    upper = _HLG_A * np.log(12 * linear.clip(1 / 12) - _HLG_B) + _HLG_C
    return np.asarray(np.where(linear < 1 / 12, np.sqrt(3 * linear.clip(0)), upper))


def _decode_hlg(signal: Planes) -> Planes:
    upper = (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12
    return np.asarray(np.where(signal < 0.5, signal.clip(0) ** 2 / 3, upper))

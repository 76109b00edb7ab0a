"""Each matrix is encoded here by the forward equations of ITU-T H.273."""

import av
import numpy as np
import pytest

from fyolo.errors import VideoError

RGB = np.array([0.7, 0.5, 0.3])
M1, M2, C1, C2, C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
PQ_LINEAR_RGB = ((RGB ** (1 / M2) - C1) / (C2 - C3 * RGB ** (1 / M2))) ** (1 / M1)


def encode_pq(linear):
    return ((C1 + C2 * linear**M1) / (1 + C3 * linear**M1)) ** M2


def encode_ycbcr(red_weight, blue_weight, rgb=RGB):
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    return luma, (rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)


def encode_constant_luminance():
    luma = 1.099 * (((RGB + 0.099) / 1.099) ** (1 / 0.45) @ [0.2627, 0.678, 0.0593]) ** 0.45 - 0.099
    return luma, (RGB[2] - luma) / 1.9404, (RGB[0] - luma) / 0.9936


def encode_ydzdx():
    x, y, z = encode_pq([[0.637, 0.1446, 0.1689], [0.2627, 0.678, 0.0593], [0, 0.0281, 1.061]] @ PQ_LINEAR_RGB)
    return y, (0.986566 * z - y) / 2, (x - 0.991902 * y) / 2


def encode_ictcp():
    lms = encode_pq([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]] @ PQ_LINEAR_RGB / 4096)
    return [[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]] @ lms / 4096


def write_tagged_video(path, matrix, components, transfer=1):
    """Write one 10-bit frame of a constant color, with BT.2020 primaries."""
    frame = av.VideoFrame(64, 48, "yuv420p10le")
    for plane, value in zip(frame.planes, np.multiply(components, [876, 896, 896]) + (64, 512, 512), strict=True):  # noqa: RUF005
        plane.update(np.full(plane.buffer_size // 2, round(value), "<u2"))
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 25)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 48, "yuv420p10le"
        for tagged in context, frame:
            tagged.colorspace, tagged.color_primaries, tagged.color_trc = matrix, 9, transfer
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("matrix", "components"),
    [
        (3, encode_ycbcr(0.299, 0.114)),  # reserved, so as if untagged
        (8, [[0.25, 0.5, 0.25], [-0.25, 0.5, -0.25], [0.5, 0, -0.5]] @ RGB),
        (10, encode_constant_luminance()),
        (11, encode_ydzdx()),
        (12, encode_ycbcr(0.2627, 0.0593)),
        (13, encode_constant_luminance()),
        (14, encode_ictcp()),
    ],
)
def test_an_uncommon_matrix_gives_the_encoded_color(detector, tmp_path, matrix, components):
    (detections,) = detector.stream(write_tagged_video(tmp_path / "a.mkv", matrix, components))
    assert np.abs(detections.image() - 255 * RGB).max() <= 4


def test_pq_gives_the_color_of_its_sdr_source(detector, tmp_path):
    """SDR is mapped into HDR as in ITU-R BT.2408, with white at 203 cd/m²."""
    luminance = 203 * ([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]] @ RGB**2.4)
    components = encode_ycbcr(0.2627, 0.0593, encode_pq(luminance / 10_000))
    (detections,) = detector.stream(write_tagged_video(tmp_path / "a.mkv", 9, components, transfer=16))
    assert np.abs(detections.image() - 255 * RGB).max() <= 4


def test_an_unsupported_matrix_is_named(detector, tmp_path):
    with pytest.raises(VideoError, match="YCgCo-Re is not supported"):
        next(detector.stream(write_tagged_video(tmp_path / "a.mkv", 16, (0.5, 0, 0))))

"""Small videos, and frames that encode their own index."""

from fractions import Fraction

import av
import numpy as np
import skimage.data

from fyolo.model.builder import GraphBuilder
from tests.random_models import build_with_heads

IMAGE = np.ascontiguousarray(skimage.data.astronaut()[:288:3, :480:3])  # 96x160
STAMP_BITS = 16


def make_tiny_model():
    g = GraphBuilder()
    return build_with_heads(g, [g.conv(0, 8, 5, 8)], (32, 40), classes=3)


def make_stamped_frame(frame_index, size_hw=(48, 64)):
    """Return black and white stripes that encode `frame_index` in binary."""
    bits = frame_index >> np.arange(size_hw[1]) * STAMP_BITS // size_hw[1] & 1
    return np.ascontiguousarray(np.broadcast_to((bits * 255).astype(np.uint8)[:, None], (*size_hw, 3)))


def read_stamp(rgb):
    stripe_centers = (np.arange(STAMP_BITS) * 2 + 1) * rgb.shape[1] // (2 * STAMP_BITS)
    return int((rgb[len(rgb) // 2, stripe_centers, 1] > 127) @ (1 << np.arange(STAMP_BITS)))


def write_video(path, images, times=None, codec="libx264", format="yuv420p", matrix=5, full=False, prepare=None):
    """Encode `images` losslessly, apart from the pixel format.

    `times` are in milliseconds, `matrix` is FFmpeg's color space id, and `full` selects the full range.
    """
    with av.open(f"file:{path}", "w", container_options={"movflags": "faststart"}) as container:
        stream = container.add_stream(codec, 25, {"qp": "0", "preset": "ultrafast"} if codec == "libx264" else {})
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt, context.time_base = format, Fraction(1, 1000)
        color_options = {"dst_colorspace": matrix, "dst_color_range": 1 + full} if "yuv" in format else {}
        if color_options:
            context.colorspace, context.color_range = matrix, 1 + full
        if prepare:
            prepare(stream)
        for frame_index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format=format, threads=1, **color_options)
            frame.pts, frame.time_base = times[frame_index] if times else 40 * frame_index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def read_video_frames(path):
    with av.open(f"file:{path}") as container:
        return list(container.decode(video=0))

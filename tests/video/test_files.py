import threading
import wave
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest

from fyolo.errors import VideoError
from fyolo.runtime.frames import PlanarFrame
from fyolo.video.decoder import decode_frames
from fyolo.video.source import parse_source
from tests.video.factories import IMAGE, make_stamped_frame, read_stamp, write_video

BARS = np.array([[220, 30, 30], [30, 220, 30], [30, 30, 220], [20, 20, 20], [235, 235, 235]], np.uint8)


def capture_network_input(detector, video, monkeypatch):
    """Return the detections and network input for the only frame of `video`, and whether it was resized as YUV."""
    captured = []

    def spy(self, image, **options):
        detections = original_call(self, image, **options)
        captured.append(
            (self._pipelines.get_default()._preprocessor.buffers.pixels.astype(int), isinstance(image, PlanarFrame))
        )
        return detections

    original_call = type(detector).__call__
    monkeypatch.setattr(type(detector), "__call__", spy)
    (detections,) = detector.stream(video)
    return detections, *captured[0]


@pytest.mark.parametrize(
    "encoding",
    [
        *({"matrix": matrix, "full": full} for matrix in (1, 5, 9) for full in (False, True)),
        {"format": "yuv444p", "matrix": 1},
        {"format": "yuv420p10le", "matrix": 9},
        {"format": "yuv422p10le", "matrix": 1, "full": True},
        {"format": "yuvj422p", "codec": "mjpeg", "full": True},
        {"format": "yuyv422", "codec": "rawvideo"},
        {"format": "uyvy422", "codec": "rawvideo"},
        {"format": "rgb24", "codec": "png"},
    ],
    ids=str,
)
def test_decoded_colors_match_the_encoded_colors(detector, tmp_path, monkeypatch, encoding):
    video = write_video(tmp_path / "a.mov", [np.tile(BARS.repeat(32, 0), (64, 1, 1))], **encoding)
    detections, pixels, planar = capture_network_input(detector, video, monkeypatch)
    assert planar == (encoding.get("format") != "rgb24")
    assert np.abs(pixels[16, 4::8] - BARS).max() <= 3  # a wrong matrix or range is off by 8 to 35
    assert np.abs(detections.image()[16, 16::32].astype(int) - BARS).max() <= 4


@pytest.mark.parametrize("size_hw", [(96, 160), (95, 157), (2, 2), (1, 1)])
def test_planes_of_any_size_match_the_rgb_input(detector, tmp_path, monkeypatch, size_hw):
    image = np.ascontiguousarray(IMAGE[-size_hw[0] :, -size_hw[1] :])
    detections, pixels, _ = capture_network_input(
        detector, write_video(tmp_path / "a.mkv", [image], codec="ffv1"), monkeypatch
    )
    assert detections.size_hw == size_hw
    assert np.abs(pixels - detector.preprocess_image(image, "rgb")).mean() < 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_a_rotation_tag_is_applied(detector, tmp_path, monkeypatch, quarter_turns, mirrored):
    def set_stream_tags(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)  # counterclockwise, and then mirrored

    rotated = np.rot90(IMAGE, quarter_turns)[:, :: -1 if mirrored else 1]
    video = write_video(tmp_path / "a.mp4", [IMAGE], matrix=1, prepare=set_stream_tags)
    detections, pixels, planar = capture_network_input(detector, video, monkeypatch)
    assert planar and detections.size_hw == rotated.shape[:2]
    assert np.abs(pixels - detector.preprocess_image(rotated, "rgb")).mean() < 3
    assert np.abs(detections.image().astype(int) - rotated).mean() < 4


@pytest.mark.parametrize(
    ("name", "times", "expected"),
    [
        ("12:30 é.mp4", [0, 10, 500, 533], [0, 0.01, 0.5, 0.533]),
        ("late.ts", [7000, 7040, 7200, 7240], [0, 0.04, 0.2, 0.24]),
        ("bare.h264", None, [0, 0.04, 0.08, 0.12]),
    ],
)
def test_timestamps_are_preserved(detector, tmp_path, name, times, expected):
    video = write_video(tmp_path / name, [IMAGE] * 4, times)
    assert [detections.time for detections in detector.stream(video)] == pytest.approx(expected)


def test_a_file_loses_no_frame_and_leaves_no_thread(detector, tmp_path):
    video, threads = (
        write_video(tmp_path / "a.mp4", [make_stamped_frame(n) for n in range(100)]),
        set(threading.enumerate()),
    )
    # So the decoder must not reuse the memory of a frame that is still referenced.
    results = list(detector.stream(video))
    assert [(detections.frame, read_stamp(detections.image()), detections.dropped) for detections in results] == [
        (n, n, 0) for n in range(100)
    ]
    for _ in detector.stream(video):
        break
    for thread in set(threading.enumerate()) - threads:
        thread.join(20)
        assert not thread.is_alive()


def test_a_truncated_file_yields_its_frames_and_then_raises(detector, tmp_path):
    video = write_video(tmp_path / "a.mp4", [np.roll(IMAGE, n * 7, 1) for n in range(20)])
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    frames = []
    with pytest.raises(VideoError, match=r"a\.mp4: the file is corrupt or truncated"):
        frames.extend(detections.frame for detections in detector.stream(video))
    with av.open(video) as container:
        complete_frame_count = sum(packet.size > 0 and not packet.is_corrupt for packet in container.demux())
    assert frames == list(range(complete_frame_count)) and complete_frame_count > 10


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "libx264", {}),
        ("live.mkv", "libx264", {"live": "1"}),  # the segment's size is unknown
        ("a.ts", "libx264", {}),
        ("a.m2ts", "libx264", {}),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.avi", "mpeg4", {}),
        ("a.flv", "libx264", {}),
        ("a.wmv", "wmv2", {}),
        ("a.ogv", "libvpx", {}),
        ("a.y4m", "wrapped_avframe", {}),
        ("a.mjpeg", "mjpeg", {}),
    ],
)
def test_truncation_is_reported_wherever_the_container_shows_it(tmp_path, name, codec, options):
    path = tmp_path / name
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "4"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 48, 64, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for noise in np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise)))
        container.mux(stream.encode(None))
    assert len(list(decode_frames(parse_source(path), 1))) == 20
    with av.open(path) as container:
        packet_offset = [packet.pos for packet in container.demux()][12]
    # These formats have no length, so a cut between frames leaves a valid file.
    sizes = [packet_offset + 9] if path.suffix in (".ts", ".m2ts", ".mjpeg") else [packet_offset + 9, packet_offset]
    content = path.read_bytes()
    for size in sizes:
        path.write_bytes(content[:size])
        frames = []
        with pytest.raises(VideoError, match="truncated"):
            frames.extend(decode_frames(parse_source(path), 1))
        assert len(frames) >= 8


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {}),
        ("libx264", {"coder": "cavlc"}),
        ("libx265", {"x265-params": "log-level=none"}),
        ("mpeg2video", {}),
    ],
)
def test_mpegts_that_is_cut_at_a_packet_boundary_is_truncated_if_it_ends_within_a_frame(tmp_path, codec, options):
    path = tmp_path / "a.ts"
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"g": "3"} | options)
        stream.codec_context.height, stream.codec_context.width = 64, 96
        for index in range(6):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(IMAGE, index**3 * 7, 1)[:64, :96].copy())))
        container.mux(stream.encode(None))
    content = path.read_bytes()
    headers = [content[offset : offset + 3] for offset in range(0, len(content), 188)]
    video_indices = [index for index, header in enumerate(headers) if header[1:] in (b"\x01\x00", b"\x41\x00")]
    cuts = {188 * (index + 1): headers[next_index][1] == 1 for index, next_index in pairwise(video_indices)}
    reported = {}
    for size in list(cuts)[-16:]:
        path.write_bytes(content[:size])
        try:
            reported[size] = not list(decode_frames(parse_source(path), 1))
        except VideoError:
            reported[size] = True
    assert reported == {size: cuts[size] for size in reported} and set(reported.values()) == {True, False}


def test_non_video_files_are_named_in_the_error(detector, tmp_path):
    (tmp_path / "empty.mp4").touch()
    with wave.open(str(tmp_path / "sound.mp4"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    for name, message in {
        "empty": "It contains no video",
        "sound": "contains no video stream",
        "gone": "No such file",
    }.items():
        with pytest.raises(VideoError, match=rf"{name}\.mp4: .*{message}"):
            next(detector.stream(tmp_path / f"{name}.mp4"))


def test_pixel_aspect_ratio_rotates_with_the_frame(detector, tmp_path):
    def set_stream_tags(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    (detections,) = detector.stream(write_video(tmp_path / "a.mp4", [IMAGE], prepare=set_stream_tags))
    assert detections.decoded_frame.pixel_aspect == Fraction(3, 4)

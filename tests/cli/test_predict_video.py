import json
import signal
import subprocess
import sys
from itertools import chain, islice
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

import fyolo
from fyolo.model.file import save_model
from tests.cli.runner import run_cli
from tests.video.camera_servers import find_free_port, iter_paced, make_jpeg, send_mjpeg, serve_http, stream_mjpeg
from tests.video.factories import IMAGE, make_stamped_frame, make_tiny_model, read_stamp, read_video_frames, write_video


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(make_tiny_model(), path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return path


@pytest.fixture
def run_predict(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: run_cli("predict", "--model", model, *arguments)


def read_files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_json_and_labels_match_the_api(run_predict, model):
    write_video("a.mkv", [IMAGE, IMAGE[::-1].copy()], [0, 250])
    expected = [json.loads(each.to_json()) for each in fyolo.load(model).stream("a.mkv", max_det=2, classes=1)]
    assert run_predict("a.mkv", "--json", "--max-det", 2, "--classes", 1, "--save-txt").records == expected
    assert [(line["source"], line["frame"], line["time"]) for line in expected] == [("a.mkv", 0, 0), ("a.mkv", 1, 0.25)]
    for line in expected:
        widths = np.loadtxt(f"runs/predict/labels/a/{line['frame']:06}.txt")[:, 3] * 160
        assert widths == pytest.approx([box["xyxy"][2] - box["xyxy"][0] for box in line["detections"]], abs=0.02)


def test_plain_output_has_a_line_for_each_change(run_predict):
    write_video("a.mp4", [IMAGE] * 3)
    result = run_predict("a.mp4", "--conf", 1)
    assert result.stdout == "a.mp4 at 0.00 s: nothing\n" and "3 frames" in result.stderr


@pytest.mark.parametrize("encoding", [{"matrix": 5, "full": True}, {"matrix": 1}])
def test_output_is_rotated_and_preserves_timing_and_colors(run_predict, encoding):
    image, times = np.full((96, 160, 3), (220, 30, 30), np.uint8), [0, 10, 500, 533]
    image[:, 80:] = 30, 220, 30
    write_video("a.mp4", [image] * 4, times, prepare=lambda stream: stream.set_display_rotation(90), **encoding)
    assert run_predict("a.mp4", "--out", "out", "--conf", 1).exit_code == 0
    frames = read_video_frames("out/a.mp4")
    assert [round(frame.time * 1000) for frame in frames] == times
    assert (frames[0].rotation, frames[0].format.name, frames[0].colorspace) == (0, "yuv420p", 1)
    assert np.abs(frames[-1].to_ndarray(format="rgb24")[[40, 120], 48] - image[0, [-1, 0]].astype(int)).max() <= 6


def test_boxes_are_drawn_and_odd_sizes_are_made_even(run_predict):
    write_video("a.mkv", [np.zeros((95, 157, 3), np.uint8)], codec="ffv1")
    left, top, right, bottom = run_predict("a.mkv", "--out", "out", "--json", "--max-det", 1).records[0]["detections"][
        0
    ]["xyxy"]
    frame = read_video_frames("out/a.mp4")[0].to_ndarray(format="rgb24")
    assert frame.shape == (96, 158, 3) and frame[round((top + bottom) / 2), [round(left), round(right) - 1]].max() > 60


def test_videos_in_directories_are_processed_without_overwriting(run_predict):
    Path("in/labels/b").mkdir(parents=True)
    Image.fromarray(IMAGE).save("in/a.png")
    for name in "in/a.mp4", "in/a.mkv", "in/b.mkv":
        write_video(name, [IMAGE])
    Path("in/a2.mov").write_text("no video")
    before = read_files()
    result = run_predict("in", "--out", "in", "--save-txt", "--json")
    assert [line["source"] for line in result.records] == ["in/a.png", "in/a.mkv", "in/a.mp4", "in/b.mkv"]
    assert result.exit_code == 1 and "Error: in/a2.mov" in result.stderr
    assert before.items() <= read_files().items()
    videos = {name for stem in ("a~2", "a~3", "b~2") for name in (f"in/{stem}.mp4", f"in/labels/{stem}/000000.txt")}
    assert read_files().keys() - before.keys() == {"in/a~2.png", "in/labels/a~2.txt", "in/labels/classes.txt", *videos}


def test_a_resized_stream_gives_one_video_and_its_password_is_redacted(run_predict):
    jpegs = chain(
        map(make_jpeg, iter_paced(100, range(40))), (make_jpeg(n, (96, 128)) for n in iter_paced(100, range(40, 50)))
    )
    with serve_http(lambda request: send_mjpeg(request, jpegs)) as stream_url:
        source = stream_url.replace("//", "//me:secret@") + "/cam?pwd=secret"
        result = run_predict(source, "--json", "--out", "out", "--retry", 0, "--conf", 1)
    (name,) = read_files()
    assert "secret" not in result.stdout + result.stderr + name and b"secret" not in read_files()[name]
    frames = read_video_frames(name)
    assert [read_stamp(each.to_ndarray(format="rgb24")) for each in frames] == [
        line["frame"] for line in result.records
    ]
    assert (result.exit_code, result.records[-1]["width"], frames[-1].width) == (1, 128, frames[0].width)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.mp4", "--out", "a.mp4"], "cannot be written"),
        (["a.mp4", "--conf", 2], "conf"),
        (["a.mp4", "--host", "127.0.0.1"], "Add --show"),
        (["a.png", "--show"], "--out"),
        (["rtsp:/me:secret@cam/1"], "no such file"),
        (["me:secret@cam/1?a"], "contains no images or videos"),
    ],
)
def test_invalid_arguments_are_reported(run_predict, arguments, message):
    write_video("a.mp4", [IMAGE])
    Image.fromarray(IMAGE).save("a.png")
    result = run_predict(*arguments)
    assert result.exit_code == 1 and message in result.stderr and "secret" not in result.stderr


def test_a_refused_connection(run_predict):
    result = run_predict(f"rtsp://me:secret@127.0.0.1:{(port := find_free_port())}/cam")
    assert result.exit_code == 1 and result.stderr.startswith(
        f"Error: rtsp://127.0.0.1:{port}/cam: Connection refused."
    )


def start_predict(model, *arguments, before="pass"):
    # A shell's background job, as a test run may be, starts with Ctrl-C ignored.
    code = f"import signal, sys; signal.signal(2, signal.default_int_handler); {before}; import fyolo.__main__"
    command = [sys.executable, "-c", code, "predict", "--model", model, "--json", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("live", "stop", "code"),
    [(False, signal.SIGINT, 130), (False, "pipe", 1), (True, signal.SIGTERM, 143), (True, signal.SIGKILL, -9)],
)
def test_interruption_leaves_a_playable_file(model, tmp_path, live, stop, code):
    video = write_video(tmp_path / "a.mp4", [make_stamped_frame(0)] * 1000)  # overflows the pipe
    with (
        serve_http(stream_mjpeg) as stream_url,
        start_predict(model, stream_url if live else video, "--out", tmp_path / "out") as process,
    ):
        assert len(list(islice(process.stdout, 100))) == 100
        process.stdout.close() if stop == "pipe" else process.send_signal(stop)
        _, errors = process.communicate()
    assert process.returncode == code and "Error" not in errors, errors
    (saved,) = (tmp_path / "out").iterdir()
    assert (60 if stop == signal.SIGKILL else 99) <= len(read_video_frames(saved)) < 1000


def test_ctrl_c_ends_a_stalled_stream_and_its_preview(model):
    def send_and_stall(request):
        send_mjpeg(request, map(make_jpeg, iter_paced(100, range(20))))
        request.rfile.read()

    with (
        serve_http(send_and_stall) as stream_url,
        start_predict(model, stream_url, "--show", "--port", "0", "--timeout", "600") as process,
    ):
        url = process.stderr.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:") and "ssh -L" in process.stderr.readline()
        process.stdout.readline()
        with urlopen(f"{url}frame") as response:
            assert Image.open(response).size == (64, 48)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 130


def test_a_full_disk_is_an_error(model, tmp_path):
    video = write_video(tmp_path / "a.mp4", [np.roll(IMAGE, n * 7, 1) for n in range(20)])
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    with start_predict(model, video, "--out", tmp_path / "out", before=limit) as process:
        errors = process.communicate()[1]
    assert process.returncode == 1 and "a.mp4: cannot be written" in errors and "Saved" not in errors


def test_the_missing_extra_is_named(model, tmp_path):
    with start_predict(model, write_video(tmp_path / "a.mp4", [IMAGE]), before="sys.modules['av'] = None") as process:
        assert "'video' extra" in process.communicate()[1]

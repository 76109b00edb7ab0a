import json
import threading
from contextlib import ExitStack, closing
from io import BytesIO
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fyolo
from fyolo.errors import VideoError
from tests.cli.runner import run_cli
from tests.tracking.factories import make_box_detector, make_frame
from tests.video.camera_servers import iter_paced, send_mjpeg, serve_http
from tests.video.factories import read_video_frames, write_video

WALK = [make_frame((left, 20, left + 24, 60)) for left in range(4, 100, 3)]
LINE, ZONE = "door=64,0,64,96", "table=30,10,55,10,55,90,30,90"


@pytest.fixture(scope="module")
def detector():
    return make_box_detector()


@pytest.fixture
def run_track(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fyolo, "load", lambda *_: detector, raising=False)
    write_video("a.mp4", WALK, range(0, 3200, 100))
    return lambda *arguments: run_cli("track", *arguments)


def encode_jpeg(frame):
    Image.fromarray(frame).save(content := BytesIO(), "JPEG")
    return content.getvalue()


def send_static_box(request, frame_indices=None):
    jpeg = encode_jpeg(WALK[10])
    send_mjpeg(request, (jpeg for _ in iter_paced(100, frame_indices or count())))


def test_json_and_labels_have_the_ids_of_the_api(run_track, detector):
    records = run_track("a.mp4", "--json", "--save-txt").records
    assert records == [json.loads(detections.to_json()) for detections in detector.track("a.mp4")]
    assert [[box["tracker_id"] for box in record["detections"]] for record in records] == [[]] + [[1]] * 31
    assert Path("runs/track/labels/a/000005.txt").read_text().split()[5:] == ["1"]


def test_events_are_json_lines_and_the_summary_goes_to_stderr(run_track):
    result = run_track("a.mp4", "--line", LINE, "--zone", ZONE, "--json", "--events")
    assert [list(record.values())[:6] for record in result.records] == [
        ["enter", "table", "in", 1, "person", "a.mp4"],
        ["cross", "door", "in", 1, "person", "a.mp4"],
        ["exit", "table", "out", 1, "person", "a.mp4"],
    ]
    assert " ".join(result.records[0]) == "event region direction tracker_id name source frame time"
    assert all(record["time"] == pytest.approx(record["frame"] / 10) for record in result.records)
    assert "a.mp4: door: 1 in (1 person), 0 out\n" in result.stderr


def test_plain_output_and_a_region_for_one_source(run_track):
    write_video("b.mp4", WALK[::-1], range(0, 3200, 100))
    assert run_track("a.mp4", "b.mp4", "--line", LINE.replace("=", "@2=")).stdout.splitlines() == [
        "a.mp4 at 0.10 s: person #1 appeared",
        "a.mp4: 1 track (1 person)",
        "b.mp4 at 1.70 s: person #2 crossed door (out)",
        "b.mp4: 1 track (1 person)",
        "b.mp4: door: 0 in, 1 out (1 person)",
    ]


def test_the_video_has_the_overlay_and_the_best_crop_has_none(run_track):
    frames = [make_frame((30 - growth, 30 - growth, 60, 60)) for growth in (0, 0, 4, 8, 8, 8, 8, 4, 0, 0)]
    write_video("b.mp4", frames)
    for _ in range(2):
        assert run_track("b.mp4", "--line", "door=100,0,100,96", "--save-crop", "--out", "out").exit_code == 0
    assert sorted(path.name for path in Path("out/crops/person").iterdir()) == ["b_1.jpg", "b_1~2.jpg"]
    crop = np.asarray(Image.open("out/crops/person/b_1.jpg"))
    assert 36 <= len(crop) <= 40 and np.ptp(crop, axis=2).max() < 10
    frame = read_video_frames("out/b.mp4")[-1].to_ndarray(format="rgb24")
    assert frame[85, 99:102].max() > 150 and np.ptp(frame[28:34, 45], axis=1).max() > 60


def test_images_are_the_frames_of_one_video(run_track, detector):
    Path("frames").mkdir()
    for index, frame in enumerate(WALK):
        Image.fromarray(frame).save(f"frames/{index}.png")
    (record,) = run_track("frames", "--fps", 10, "--line", LINE, "--events", "--out", "out").records
    (event,) = (
        event for each in detector.track(WALK, lines={"door": (64, 0, 64, 96)}, fps=10) for event in each.events
    )
    assert record == event._asdict() | {"source": "frames"} and len(read_video_frames("out/frames.mp4")) == len(WALK)


def test_tracks_and_regions_follow_a_change_of_resolution(detector):
    frames = WALK[:8] + [frame.repeat(2, 0).repeat(2, 1) for frame in WALK[8:]]
    *_, last = detector.track(frames, lines={"door": (64, 0, 64, 96)}, fps=10)
    assert last.tracker_id.tolist() == [1] and last.counts == {"door": {"in": 1, "out": 0}}
    assert last.xyxy[0] == pytest.approx([194, 40, 242, 120], abs=1) and last[:0].plot().size == (256, 192)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--events"], "Add --line or --zone"),
        (["--line", "0,0,9,9"], "needs a name"),
        (["--line", "a@2=0,0,9,9"], "must be in [1, 1]"),
        (["--line", "a=0,500,90,500"], "outside the 128x96 frame"),
        (["--anchor", "top"], "'center' or 'bottom'"),
        (["--conf", 2], "conf=2"),
    ],
)
def test_invalid_arguments_are_reported(run_track, arguments, message):
    result = run_track("a.mp4", *arguments)
    assert result.exit_code == 1 and message in result.stderr


def test_cameras_with_equal_masked_urls_get_separate_names_ids_and_files(run_track):
    with serve_http(lambda request: send_static_box(request, range(40))) as url:
        result = run_track(f"{url}/secret1", f"{url}/secret2", "--json", "--retry", 0, "--out", "out")
    pairs = {(record["source"], box["tracker_id"]) for record in result.records for box in record["detections"]}
    assert sorted(source for source, _ in pairs) == [f"{url}/***#1", f"{url}/***#2"]
    assert {tracker_id for _, tracker_id in pairs} == {1, 2} and len(list(Path("out").iterdir())) == 2


def test_a_stalled_camera_delays_no_other_and_resumes(detector, monkeypatch):
    monkeypatch.setattr(detector, "workers", 1)
    resume = threading.Event()

    def iter_with_stall():
        yield from range(30)
        resume.wait()
        yield from count()

    with ExitStack() as stack:
        stalled = stack.enter_context(serve_http(lambda request: send_static_box(request, iter_with_stall())))
        running = stack.enter_context(serve_http(send_static_box))
        stack.callback(resume.set)
        results = stack.enter_context(closing(detector.track([stalled, running], timeout=600)))
        first = next(each for each in results if each.source == stalled and len(each))
        assert any(each.source == running and each.frame > 100 for each in results)
        resume.set()
        resumed = next(each for each in results if each.source == stalled and each.frame > 40)
    assert resumed.tracker_id == first.tracker_id


def test_a_slow_consumer_gets_the_cameras_in_turn(detector):
    with serve_http(send_static_box) as url, closing(detector.stream([f"{url}/{n}" for n in range(3)])) as results:
        sources = set()
        while len(sources) < 3:
            sources.add(next(results).source)
        served = [each.source for each in islice(results, 30) if not threading.Event().wait(0.03)]
    assert min(map(served.count, sources)) >= 7


def test_a_camera_that_is_down_at_start_up_is_retried_if_another_works(detector):
    attempts = count()

    def respond(request):
        send_static_box(request) if request.path == "/1" or next(attempts) else request.send_error(503)

    with serve_http(respond) as url, closing(detector.stream([f"{url}/1", f"{url}/2"])) as results:
        assert any(each.source == f"{url}/2" for each in results)
    with serve_http(lambda request: request.send_error(404)) as url, pytest.raises(VideoError, match="404"):
        next(detector.stream([f"{url}/1", f"{url}/2"], timeout=0.5))


@pytest.mark.parametrize("model", [None, "m3-accurate"])
def test_the_six_people_are_counted_with_default_settings(shared, model):
    regions = "--line", "door=0,260,768,260", "--zone", "table=380,60,560,60,560,330,380,330"
    result = run_cli("track", shared / "data/video/people.mp4", *regions, "--events", *["-m", model] * bool(model))
    entries = [record for record in result.records if (record["name"], record["direction"]) == ("person", "in")]
    door_ids, table_ids = ([e["tracker_id"] for e in entries if e["region"] == name] for name in ("door", "table"))
    assert len(set(door_ids)) == 6 and len(door_ids) == 6 and table_ids == door_ids

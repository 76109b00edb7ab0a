import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.browser.chromium import CHROMIUM, launch_chromium, serve_files
from fyolo.errors import OptionError, VideoError
from fyolo.prediction.video_writer import VideoWriter
from fyolo.video.preview import PreviewServer
from tests.video.factories import IMAGE, write_video

METADATA = {"source": "a.mp4", "summary": "1 <b>é</b>\r\nX: y", "dropped": 1200}


@pytest.fixture
def preview():
    with PreviewServer(port=0) as preview:
        yield preview


@pytest.fixture(scope="module")
def page():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright, launch_chromium(playwright) as browser:
        yield browser.new_page()


def test_only_the_newest_frame_is_drawn(preview):
    drawn = []
    for width in 10, 20, 30:
        preview.publish_frame(lambda width=width: drawn.append(width) or Image.new("RGB", (width, 8)), METADATA)
    with urlopen(f"{preview.url}frame") as response:
        assert Image.open(response).width == 30 and drawn == [30]
        assert json.loads(response.headers["X-Metadata"]).items() > METADATA.items()


def test_server_listens_on_loopback_and_checks_the_host_header(preview):
    assert preview.socket.getsockname()[0] == "127.0.0.1" and preview.is_loopback
    urlopen(Request(preview.url, headers={"Host": "localhost:1234"})).close()  # the local end of a tunnel
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(preview.url, headers={"Host": "elsewhere.example"}))


def test_a_port_that_is_in_use(preview, monkeypatch):
    with pytest.raises(OptionError, match="--port"):
        PreviewServer(port=preview.port)
    monkeypatch.setattr("fyolo.video.preview.DEFAULT_PORT", preview.port)
    with PreviewServer() as second:
        assert second.port != preview.port


def test_the_page_shows_each_published_frame(preview, page):
    page.goto(preview.url)
    for width in 160, 320:
        preview.publish_frame(lambda width=width: Image.fromarray(IMAGE).resize((width, 96)), METADATA)
        expect(page.locator("canvas")).to_have_attribute("width", str(width), timeout=30_000)
    assert page.text_content("#summary") == METADATA["summary"] and page.text_content("#fps").endswith(" FPS")


def publish_image(preview, width):
    preview.publish_frame(lambda: Image.new("RGB", (width, 8)), METADATA)


@pytest.mark.parametrize(
    ("source_error", "exception", "expected"),
    [
        (None, None, "The video has ended."),
        (VideoError("a.mp4: truncated."), None, "a.mp4: truncated."),
        (None, KeyboardInterrupt(), "fyolo was stopped."),
        (None, RuntimeError("secret"), "fyolo crashed (RuntimeError). See its terminal."),
    ],
)
def test_the_page_shows_the_last_frame_and_the_outcome(page, source_error, exception, expected):
    preview = PreviewServer(port=0)
    publish_image(preview, 10)
    page.goto(preview.url)
    expect(page.locator("canvas")).to_have_attribute("width", "10", timeout=30_000)
    publish_image(preview, 20)
    publish_image(preview, 30)
    if source_error:
        preview.report_error(source_error)
    preview.__exit__(None, exception, None)
    expect(page.locator("#status")).to_have_text(expected, timeout=30_000)
    assert page.get_attribute("canvas", "width") == "30" and page.get_attribute("body", "class") != "stale"


def test_only_a_stall_or_a_lost_connection_dims_the_frame(preview, page, monkeypatch):
    monkeypatch.setattr("fyolo.video.preview._TIMEOUT_SECONDS", 0.02)
    publish_image(preview, 10)
    page.goto(preview.url)
    expect(page.locator("canvas")).to_have_attribute("width", "10", timeout=30_000)
    page.wait_for_timeout(200)  # so several polls return no frame
    assert page.get_attribute("body", "class") == ""
    monkeypatch.setattr("fyolo.video.preview._STALL_SECONDS", 0.1)
    expect(page.locator(".stale #status")).to_contain_text("sent no frame", timeout=30_000)
    with page.route("**/frame?*", lambda route: route.abort()):
        expect(page.locator(".stale #status")).to_contain_text("connection to fyolo was lost", timeout=30_000)


@pytest.mark.parametrize("live", [False, True])
def test_the_browser_plays_a_recording(detector, page, tmp_path, live):
    with VideoWriter(tmp_path / "out", "a.mp4", labels=False, confidences=False) as writer:
        for detections in detector.stream(write_video(tmp_path / "a.mp4", [IMAGE] * 10), max_det=1):
            detections.decoded_frame.live = live
            writer.write_frame(detections)
    with serve_files(
        {"index.html": b"<video src=a.mp4 muted autoplay></video>", "a.mp4": writer.saved_path.read_bytes()}
    ) as url:
        page.goto(url)
        video = page.locator("video")
        expect(video).to_have_js_property("ended", True, timeout=30_000)
        assert video.evaluate("video => [video.videoWidth, video.duration]") == pytest.approx([160, 0.4], abs=0.01)


def click_frame(page, x, y):
    """Click the pixel (`x`, `y`) of a 400x100 frame, which is as wide as the canvas."""
    box = page.locator("canvas").bounding_box()
    scale = box["width"] / 400
    page.mouse.click(box["x"] + x * scale, box["y"] + box["height"] / 2 + (y - 50) * scale)


def test_a_drawn_region_is_copied_as_an_option_in_frame_pixels(preview, page):
    page.context.grant_permissions(["clipboard-read"])
    region_space = {"width": 400, "height": 100, "suffix": "@2"}
    preview.publish_frame(lambda: Image.new("RGB", (200, 50)), METADATA | {"regionSpace": region_space})
    page.goto(preview.url)
    page.get_by_text("Draw a line").click()
    click_frame(page, 10, 60)
    expect(page.locator("#copy")).to_be_disabled()
    click_frame(page, 390, 130)
    expect(page.locator("#option")).to_have_value("--line line@2=10,60,390,100")
    page.get_by_text("Draw a zone").click()
    page.fill("#name", "front $(door)")
    for point in (10, 10), (200, 10), (300, 30), (200, 90):
        click_frame(page, *point)
    page.click("#undo")
    page.click("#copy")
    assert page.evaluate("navigator.clipboard.readText()") == "--zone front_door_@2=10,10,200,10,300,30"


def test_the_page_switches_between_cameras(preview, page):
    preview.set_sources(["<b>first</b>", "second"])
    for index, width in enumerate([10, 20]):
        preview.publish_frame(lambda width=width: Image.new("RGB", (width, 8)), METADATA, index)
    page.goto(preview.url)
    expect(page.locator("canvas")).to_have_attribute("width", "10", timeout=30_000)
    expect(page.locator("option")).to_have_text(["<b>first</b>", "second"])
    page.select_option("#sources", "second")
    expect(page.locator("canvas")).to_have_attribute("width", "20", timeout=30_000)
    expect(page.locator("#editor")).to_be_hidden()

"""The page and the module in Chromium, whose camera plays a real video."""

import io
import re
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import fyolo
from benchmarks.browser.chromium import CHROMIUM, launch_chromium, serve_files
from fyolo.exporters.web.wasm import compile_wasm
from tests.exporters.web.conftest import MARKUP_NAME
from tests.random_models import calibrate_on_noise, make_random_model
from tests.video.factories import IMAGE, write_video

FIRST_FRAME, FRAME_COUNT = 190, 4  # of people.mp4: a person, and something like a chair
NUMBER = re.compile(r"^[\d.]+$")
GET_DRAWN_BOUNDS = """() => {
    const { data, width } = overlay.getContext("2d").getImageData(0, 0, overlay.width, overlay.height);
    const box = [Infinity, Infinity, 0, 0];
    for (let n = 0; n < data.length / 4; n++) {
        if (!data[4 * n + 3]) continue;
        const [x, y] = [n % width, Math.floor(n / width)];
        [box[0], box[1], box[2], box[3]] = [Math.min(box[0], x), Math.min(box[1], y), Math.max(box[2], x), y];
    }
    return box;
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def media(shared, tmp_path_factory):
    """A directory with frames for the fake camera, and the first of them as image files."""
    directory, video = tmp_path_factory.mktemp("media"), cv2.VideoCapture(str(shared / "data/video/people.mp4"))
    video.set(cv2.CAP_PROP_POS_FRAMES, FIRST_FRAME)
    frames = [video.read()[1] for _ in range(FRAME_COUNT)]
    header = "YUV4MPEG2 W{1} H{0} F10:1 Ip A1:1 C420jpeg\n".format(*frames[0].shape).encode()
    planes = (b"FRAME\n" + cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420).tobytes() for frame in frames)
    (directory / "camera.y4m").write_bytes(header + b"".join(planes))
    image, exif = Image.fromarray(frames[0][..., ::-1]), Image.Exif()
    image.save(directory / "photo.png")
    exif[0x0112] = 6
    image.rotate(90, expand=True).resize((2592, 4608)).save(directory / "phone.jpg", exif=exif)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG")
    (directory / "truncated.jpg").write_bytes(jpeg.getvalue()[: jpeg.tell() // 2])
    for name in ("<b>broken.jpg", "broken.mp4"):
        (directory / name).write_text("not a picture")
    return directory


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def browser(playwright, media):
    camera = "--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={media / 'camera.y4m'}"
    with launch_chromium(playwright, *camera) as browser:
        yield browser


@pytest.fixture(scope="module")
def url(site, media):
    files = site | {"photo.png": (media / "photo.png").read_bytes()}
    with serve_files({f"project/{name}": content for name, content in files.items()}) as url:  # as on GitHub Pages
        yield f"{url}project/index.html"


@pytest.fixture
def page(browser, url):
    """Asserts on teardown that no script failed, and that only the site's own files were requested."""
    errors, requests = [], []
    with browser.new_context() as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: requests.append((request.method, request.url)))
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#camera")).to_be_enabled()
        yield page
    site_pattern = re.escape(url.removesuffix("index.html")) + r"[\w.]+|blob:.*"
    assert not errors
    assert all(method == "GET" and re.fullmatch(site_pattern, request_url) for method, request_url in requests)


def expect_a_person(page):
    expect(page.get_by_role("button", name="person")).to_have_class("detected")
    expect(page.locator("#latency")).to_have_text(NUMBER)
    expect(page.locator("#message")).to_be_hidden()


def test_every_source_type_and_both_builds_match_python(page, yolo_fastest, media):
    script = """async () => {
        const { load } = await import("./fyolo.js");
        const image = Object.assign(new Image(10, 10), { src: "photo.png" });
        await image.decode();
        const size = { width: image.naturalWidth, height: image.naturalHeight };
        const context = Object.assign(document.createElement("canvas"), size).getContext("2d");
        context.drawImage(image, 0, 0);
        const sources = [image, context.canvas, context.getImageData(0, 0, size.width, size.height)];
        sources.push(await createImageBitmap(image), new VideoFrame(image, { timestamp: 0 }));
        const detectors = [await load(), await load("model.wasm", { relaxedSimd: false })];
        const found = detectors.flatMap((each) => sources.map((source) => each.detect(source, { conf: 0.01 })));
        return [found, detectors.map((each) => each.relaxedSimd), crossOriginIsolated];
    }"""
    (actual, *others), relaxed, isolated = page.evaluate(script)
    expected = fyolo.load(yolo_fastest)(media / "photo.png", conf=0.01)
    assert (relaxed, isolated) == ([fyolo.load(yolo_fastest).target.arch == "x86_64", False], False)
    assert others == [actual] * 9
    assert [box["classId"] for box in actual] == expected.class_id.tolist() != []
    np.testing.assert_allclose([box["xyxy"] for box in actual], expected.xyxy, atol=1e-2)


def test_both_builds_of_any_model_agree(page):
    script = """async (hex) => {
        const { load } = await import("./fyolo.js"), wasm = Uint8Array.from(hex.match(/../g), (n) => parseInt(n, 16));
        const noise = { data: new Uint8Array(40000).map((_, n) => (n * n * n) % 257), width: 100, height: 100 };
        const both = [await load(wasm), await load(wasm, { relaxedSimd: false })];
        return both.map((each) => JSON.stringify(each.detect(noise, { conf: 0, iou: 1 })));
    }"""
    for seed in range(4, 10):
        relaxed, fixed = page.evaluate(script, compile_wasm(calibrate_on_noise(make_random_model(seed)), "int8").hex())
        assert relaxed == fixed != "[]", seed


def test_a_browser_whose_relaxed_dot_is_signed_gets_the_fixed_build(page):
    script = """async () => {
        const { load } = await import("./fyolo.js"), { instantiate } = WebAssembly;
        WebAssembly.instantiate = async (code, imports) => {
            const dot = (at, x, w) => (new Int32Array(imports.env.__linear_memory.buffer)[at] = 4 * (x - 256) * w);
            return code instanceof ArrayBuffer ? { instance: { exports: { dot } } } : instantiate(code, imports);
        };
        const detector = await load();
        return [detector.relaxedSimd, detector.detect(new ImageData(9, 9), { conf: 0, maxDet: 1 }).length];
    }"""
    assert page.evaluate(script) == [False, 1]


def test_a_video_without_a_frame_is_rejected(page):
    script = "async () => (await (await import('./fyolo.js')).load()).detect(document.createElement('video'))"
    with pytest.raises(Exception, match="no frame yet"):
        page.evaluate(script)


def test_the_camera(page):
    page.context.grant_permissions(["camera"])
    page.get_by_text("Start camera").click()
    expect_a_person(page)
    expect(page.locator("#fps")).to_have_text(NUMBER)
    page.get_by_text("Stop camera").click()
    expect(page.locator("#count")).not_to_have_text(NUMBER)
    assert page.evaluate("video.srcObject.getTracks().map((track) => track.readyState)") == ["ended"]


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 800}, {"width": 360, "height": 740}])
@pytest.mark.parametrize("name", ["photo.png", "phone.jpg"])
def test_a_box_is_drawn_over_its_object(page, yolo_fastest, media, viewport, name):
    page.set_viewport_size(viewport)
    page.locator("#conf").fill("70")
    page.set_input_files("#file", media / name)
    expect_a_person(page)
    expected, stage = fyolo.load(yolo_fastest)(media / name, conf=0.7), page.locator("#stage").bounding_box()
    size, stage_size = np.array(expected.size_hw[::-1] * 2), np.array([stage["width"], stage["height"]] * 2)
    [(left, _, _, bottom)] = (expected.xyxy - size / 2) * min(stage_size / size) + stage_size / 2
    assert page.evaluate(GET_DRAWN_BOUNDS)[::3] == pytest.approx([left, bottom], abs=8)  # the label moves the other two
    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]


def test_a_dropped_photo_follows_the_slider_and_the_filter(page, yolo_fastest, media):
    page.evaluate("""async () => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([await (await fetch("photo.png")).blob()], "photo.png"));
        stage.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }""")
    detector, counts = fyolo.load(yolo_fastest), []
    for action, options in [
        (lambda: None, {}),
        (lambda: page.locator("#conf").fill("5"), {"conf": 0.05}),
        (page.get_by_role("button", name="sheep").click, {"conf": 0.05, "classes": ["sheep"]}),
        (page.get_by_role("button", name="person").click, {"conf": 0.05, "classes": ["sheep", "person"]}),
        (page.get_by_text("Show all").click, {"conf": 0.05}),
    ]:
        action()
        counts.append(len(detector(media / "photo.png", **options)))
        expect(page.locator("#count")).to_have_text(str(counts[-1]))
    assert np.diff(counts).all(), "every step must change the count"


def test_a_video_file_and_then_the_camera(page, shared):
    page.set_input_files("#file", shared / "data/video/people.mp4")
    expect(page.locator("#fps")).to_have_text(NUMBER)
    page.evaluate(f"video.pause(), video.currentTime = {FIRST_FRAME / 10}")
    expect_a_person(page)
    page.context.grant_permissions(["camera"])
    page.get_by_text("Start camera").click()
    expect(page.get_by_text("Stop camera")).to_be_visible()
    expect(page.locator("#fps")).to_have_text(NUMBER)


def test_a_source_that_fails_is_reported_and_the_photo_stays(page, media):
    page.set_input_files("#file", media / "photo.png")
    expect_a_person(page)
    bounds = page.evaluate(GET_DRAWN_BOUNDS)
    for name in "<b>broken.jpg", "broken.mp4", "truncated.jpg":
        page.set_input_files("#file", media / name)
        expect(page.locator("#message")).to_contain_text(f"{name} is not a photo or video")
    page.context.grant_permissions([])
    page.get_by_text("Start camera").click()
    expect(page.locator("#message")).to_contain_text("Camera access was denied")
    assert page.is_visible("#photo") and page.evaluate(GET_DRAWN_BOUNDS) == bounds
    page.set_input_files("#file", media / "photo.png")
    expect_a_person(page)


def test_an_animation_stays_on_the_frame_of_its_boxes(page, tmp_path):
    first, second = (Image.new("RGB", (64, 48), color) for color in ("red", "blue"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second], duration=[20, 60_000])
    page.set_input_files("#file", tmp_path / "a.gif")
    expect(page.locator("#latency")).to_have_text(NUMBER)
    page.wait_for_timeout(100)
    screenshot = Image.open(io.BytesIO(page.locator("#stage").screenshot())).convert("RGB")
    assert screenshot.getpixel((screenshot.width // 2, screenshot.height // 2)) == (255, 0, 0)
    expect(page.locator("#message")).to_contain_text("first frame")


@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_corrupt_video_is_reported(page, tmp_path, is_truncated):
    video = write_video(tmp_path / "a.mp4", [np.roll(IMAGE, 7 * n, 1) for n in range(30)])
    content = video.read_bytes()
    kept = content[: len(content) * 3 // 4]
    video.write_bytes(kept if is_truncated else kept.ljust(len(content), b"\xff"))
    page.set_input_files("#file", video)
    expect(page.locator("#message")).to_contain_text("corrupt or truncated")


def test_progress_is_shown_until_a_photo_has_its_boxes(page, media):
    page.evaluate("""() => {
        const element = document.getElementById("progress"), texts = (window.progressTexts = []);
        new MutationObserver(() => texts.push(element.textContent)).observe(element, { childList: true });
    }""")
    page.set_input_files("#file", media / "photo.png")
    expect_a_person(page)
    assert page.evaluate("progressTexts") == ["Opening photo.png…", "Detecting…", ""]


def test_labels_do_not_overlap(page):
    script = """async () => {
        const { drawBoxes } = await import("./overlay.js"), rectangles = [];
        overlay.getContext("2d").fillRect = (...xywh) => rectangles.push(xywh);
        const boxes = Array.from({ length: 20 }, (_, n) => (
            { xyxy: [30 * n, 100 + n, 30 * n + 28, 300], name: "person", classId: 0, confidence: 1 - n / 40 }
        ));
        drawBoxes(overlay, { boxes, width: 640, height: 480 });
        return rectangles;
    }"""
    rectangles = np.array(page.evaluate(script))
    starts, ends = rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]
    is_overlapping = (np.minimum(ends, ends[:, None]) - np.maximum(starts, starts[:, None]) > 0.01).all(-1)
    assert len(rectangles) > 3 and np.array_equal(is_overlapping, np.eye(len(rectangles)))


def test_on_a_phone_the_filter_is_searchable_and_in_view(page, media):
    page.set_viewport_size({"width": 360, "height": 740})
    page.set_input_files("#file", media / "photo.png")
    expect_a_person(page)
    page.get_by_label("Search classes").fill("PERS")
    page.locator("#classes button:visible").click()
    expect(page.locator("#selection")).to_have_text("Showing only: person")
    for selector in "#stage", "#selection", "#search":
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)


def test_class_names_are_not_parsed_as_html(page):
    assert page.locator("#classes button").first.text_content() == MARKUP_NAME
    assert page.locator("#classes *").count() == 20


def test_a_missing_camera_is_reported(playwright, url):
    with launch_chromium(playwright, "--use-fake-device-for-media-stream=device-count=0") as browser:
        page = browser.new_page(permissions=["camera"])
        page.goto(url)
        page.get_by_text("Start camera").click()
        expect(page.locator("#message")).to_contain_text("No camera was found")


def test_without_https_there_are_photos_but_no_camera(browser, url, media):
    def fulfill_from_loopback(route):
        route.fulfill(response=context.request.get(url.replace("/index.html", urlsplit(route.request.url).path)))

    with browser.new_context() as context:
        context.route("**/*", fulfill_from_loopback)  # so no request leaves for the made-up name
        page = context.new_page()
        page.goto("http://plain.test/index.html")
        page.get_by_text("Start camera").click()
        expect(page.locator("#message")).to_contain_text("needs HTTPS")
        page.set_input_files("#file", media / "photo.png")
        expect_a_person(page)


def test_a_missing_model_is_reported(browser, site):
    with serve_files({name: site[name] for name in site if name != "model.wasm"}) as url, browser.new_page() as page:
        page.goto(url)
        expect(page.locator("#message")).to_contain_text("model.wasm could not be fetched")


def test_a_failed_download_is_reported(browser, url):
    with browser.new_context() as context:
        context.route("**/model.wasm", lambda route: route.abort())
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#message")).to_contain_text("model.wasm could not be downloaded. Check the connection")

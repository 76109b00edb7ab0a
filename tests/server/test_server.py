"""The server, over real loopback connections."""

import io
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
import skimage.data
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fyolo
from fyolo.errors import OptionError
from fyolo.model.class_names import COCO, VOC
from fyolo.server.access import AccessPolicy
from fyolo.server.app import BUFFERED_BODY_COUNT, Application, Limits
from fyolo.server.endpoints import Endpoints, get_deepstack_labels
from fyolo.server.listener import create_server, get_url, open_listener
from fyolo.server.upload import parse_upload
from tests.cli.runner import run_cli

DETECT, DEEPSTACK = "/v1/detect", "/v1/vision/detection"
LIMITS = Limits(worker_count=2, max_queue_length=4, max_body_bytes=100_000)


def encode_image(image, format="JPEG"):
    image.save(content := io.BytesIO(), format)
    return content.getvalue()


JPEG = encode_image(Image.fromarray(skimage.data.astronaut()).resize((320, 320)))


@pytest.fixture(scope="module", autouse=True)
def bypass_proxies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="module")
def detector():
    return fyolo.load()


@pytest.fixture(scope="module")
def endpoints(detector):
    return Endpoints(detector, {}, max_pixels=10**6)


@contextmanager
def run_server(endpoints, token=None, limits=LIMITS):
    server = create_server(Application(endpoints, AccessPolicy(token), limits))
    with open_listener("127.0.0.1", 0) as listener:
        url, thread = get_url(listener), threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url(endpoints):
    with run_server(endpoints) as url:
        yield url


class BlockingEndpoints:
    """Records each image, and blocks until `release` is set."""

    def __init__(self):
        self.images, self.release = [], threading.Event()

    def detect(self, upload, query):
        self.images.append(upload.fields["image"])
        assert self.release.wait(60)
        return "{}"

    detect_deepstack = detect


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def open_connection(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)


def start_request(url, body, content_length=None):
    connection = open_connection(url)
    header = f"POST {DETECT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length or len(body)}\r\n\r\n"
    connection.sendall(header.encode() + body)
    return connection


def read_status(connection):
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status


def assert_error(response, status, message):
    assert response.status_code == status
    assert response.json()["success"] is False and message in response.json()["error"]


def test_detect_returns_the_json_of_predict(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "café.jpg").write_bytes(JPEG)
    (expected,) = run_cli("predict", "café.jpg", "--json").records
    assert expected["detections"][0]["name"] == "person"
    assert requests.post(url + DETECT, files={"image": ("café.jpg", JPEG)}).json() == expected
    for body in (JPEG, iter([JPEG[:99], JPEG[99:]])):  # an iterator is sent in chunked encoding
        curl_headers = {"Content-Type": "application/x-www-form-urlencoded"}
        assert requests.post(url + DETECT, body, headers=curl_headers).json() == expected | {"source": None}


@pytest.mark.parametrize("location", ["params", "data"])
def test_a_request_overrides_the_options(url, detector, location):
    options = {"conf": 0.001, "iou": 0.9, "max_det": 7, "classes": "person,tv"}
    detections = requests.post(url + DETECT, files={"image": JPEG}, **{location: options}).json()["detections"]
    assert len(detections) == 7 and detections == detector(JPEG, **options).to_dict()["detections"]


def test_concurrent_requests_get_their_own_results(url, detector):
    images = [encode_image(Image.open(io.BytesIO(JPEG)).rotate(angle)) for angle in range(0, 24, 2)]
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda image: requests.post(url + DETECT, image).text, images))
    assert responses == [detector(image).to_json() for image in images]


def test_frigate_gets_at_most_20_sorted_predictions(detector):
    """Frigate's plugin posts these fields, and copies the predictions in order into an array of 20 rows."""
    expected = detector(JPEG, conf=0.001)
    assert len(expected) > 20
    with run_server(Endpoints(detector, {"conf": 0.001}, 10**6), token="secret") as url:
        response = requests.post(url + DEEPSTACK, data={"api_key": "secret"}, files={"image": JPEG}).json()
    assert response["success"] is True
    predictions = response["predictions"]
    assert [row["label"] for row in predictions] == expected.class_name[:20]
    confidences = [row["confidence"] for row in predictions]
    assert confidences == sorted(confidences, reverse=True) == pytest.approx(expected.confidence[:20], abs=1e-4)
    boxes = np.array([[row[key] for key in ("x_min", "y_min", "x_max", "y_max")] for row in predictions])
    assert boxes.dtype == int and np.abs(boxes - expected.xyxy[:20]).max() < 0.51


@pytest.mark.parametrize("min_confidence", [0.01, 0.999])
def test_home_assistant_sets_the_threshold(detector, min_confidence):
    with run_server(Endpoints(detector, {"max_det": 300}, 10**6)) as url:
        fields = {"api_key": "", "min_confidence": min_confidence}
        predictions = requests.post(url + DEEPSTACK, data=fields, files={"image": JPEG}).json()["predictions"]
    assert len(predictions) == len(detector(JPEG, conf=min_confidence)) != len(detector(JPEG))


def test_deepstack_labels_have_cocos_spelling():
    assert {"motorcycle", "dining table", "tv"} < set(get_deepstack_labels(VOC)) < set(COCO)
    assert get_deepstack_labels(["Person", "robot"]) == ["Person", "robot"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ({}, 400, "no image"),
        ({"data": b"/etc/hostname"}, 400, "not an image"),
        ({"data": JPEG[:3000]}, 400, "cannot be decoded"),
        ({"data": bytes(100_001)}, 413, "--max-body-mb 0.1"),
        ({"data": iter([bytes(60_000)] * 2)}, 413, "--max-body-mb 0.1"),
        ({"data": encode_image(Image.new("1", (1001, 1000)), "PNG")}, 413, "1001x1000"),
        ({"files": {"file": JPEG}}, 400, "Unknown parameter 'file'"),
        ({"files": [("image", JPEG)] * 2}, 400, "repeated"),
        ({"files": {str(index): b"" for index in range(33)}}, 400, "segment count"),
        ({"data": JPEG, "headers": {"Content-Type": "multipart/form-data"}}, 400, "malformed"),
        ({"data": JPEG, "params": {"confidence": 0.5}}, 400, "Unknown parameter 'confidence'"),
        ({"data": JPEG, "params": {"conf": "0,5"}}, 400, "must be a number"),
        ({"data": JPEG, "params": {"max_det": 10**9}}, 400, "at most 10,000"),
        ({"data": JPEG, "params": {"conf": "nan"}}, 400, "conf"),
        ({"data": JPEG, "params": {"classes": "unicorn"}}, 400, "no class 'unicorn'"),
        ({"data": JPEG, "params": {"classes": ["cat", "dog"]}}, 400, "repeated"),
        ({"data": JPEG, "params": {"classes": "cat," * 2000}}, 400, "longer than"),
        ({"data": JPEG, "headers": {"Origin": "https://site.example"}}, 403, "web pages"),
        ({"data": JPEG, "headers": {"Origin": "null"}}, 403, "web pages"),
        ({"data": JPEG, "headers": {"Host": "127.0.0.1.site.example:8091"}}, 403, "Host header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_requests_get_json_errors(url, arguments, status, message):
    assert_error(requests.post(url + DETECT, **arguments), status, message)


def test_routing_errors_and_crashes_are_json(url):
    assert_error(requests.post(url + DETECT + "/"), 404, DEEPSTACK)
    assert_error(requests.get(url + DETECT), 405, "Use POST")
    endpoints = BlockingEndpoints()
    endpoints.images = None
    with run_server(endpoints) as failing_url:
        assert_error(requests.post(failing_url + DETECT, JPEG), 500, "Internal error")


@given(st.lists(st.tuples(st.integers(0, 700) | st.integers(-60, -1), st.binary(max_size=4)), min_size=1, max_size=4))
def test_corrupt_forms_never_cause_a_server_error(url, edits):
    request = requests.Request("POST", url + DEEPSTACK, data={"min_confidence": 0.5}, files={"image": JPEG}).prepare()
    body = bytearray(request.body)
    for offset, replacement in edits:
        body[offset : offset + 2] = replacement
    response = requests.post(request.url, bytes(body), headers={"Content-Type": request.headers["Content-Type"]})
    assert response.status_code in (200, 400, 413) and response.json()["success"] == response.ok


@given(st.dictionaries(st.sampled_from(["image", "api_key", "é"]), st.text("\r\n-b\0").map(str.encode), min_size=1))
def test_forms_that_urllib3_encodes_are_parsed(fields):
    body, content_type = urllib3.encode_multipart_formdata(
        {name: ("a; b.jpg", value) for name, value in fields.items()}, "bc"
    )
    assert parse_upload(content_type, body) == (fields, "a; b.jpg" if "image" in fields else None)


def test_a_form_with_a_preamble_and_unquoted_names_is_parsed():
    """.NET quotes the boundary, but not the names."""
    headers = (
        "Content-Type: image/jpeg\r\ncontent-disposition: form-data; name=image; filename=a.jpg; filename*=utf-8''b"
    )
    body = f"preamble\r\n--x y\r\n{headers}\r\n\r\nbytes\r\n--x y--\r\nepilogue".encode()
    assert parse_upload('Multipart/Form-Data; boundary="x y"', body) == ({"image": b"bytes"}, "a.jpg")


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:8091", "[::1]:8091"])
def test_loopback_host_headers_are_accepted(url, host):
    assert requests.post(url + DETECT, JPEG, headers={"Host": host}).ok


def test_a_token_is_required_except_for_the_health_check(endpoints, caplog):
    with run_server(endpoints, token="secret") as url:
        assert requests.get(url + "/health").json() == {"status": "ok"}
        for path in (DETECT, DEEPSTACK):
            assert requests.post(url + path, JPEG, headers={"Authorization": "Bearer secret", "Host": "nvr.lan"}).ok
            assert requests.post(url + path, data={"api_key": "secret"}, files={"image": JPEG}).ok
            for arguments in (
                {"data": JPEG},
                {"data": JPEG, "headers": {"Authorization": "Bearer secreté"}},
                {"files": {"image": JPEG}},
                {"files": {"image": JPEG}, "data": {"api_key": "secre"}},
            ):
                assert_error(requests.post(url + path, **arguments), 401, "token")
    assert caplog.text.count("status 401") == 1 and "secre" not in caplog.text


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_addresses_need_a_token_or_the_opt_out(address):
    for token in (None, " "):
        with pytest.raises(OptionError, match="FYOLO_TOKEN"):
            AccessPolicy.from_options(address, token, no_token=False)
    assert AccessPolicy.from_options(address, "secret\n", no_token=False).token == "secret"
    assert AccessPolicy.from_options(address, None, no_token=True).check_headers({"host": "nvr.lan"})


def test_a_full_queue_answers_503_and_skips_disconnected_clients():
    endpoints = BlockingEndpoints()
    with run_server(endpoints, limits=Limits(1, 2, 100)) as url:
        running = start_request(url, b"running")
        wait_until(lambda: endpoints.images)
        abandoned, queued = start_request(url, b"abandoned"), start_request(url, b"queued")
        assert requests.get(url + "/health").ok  # so the event loop has read both
        assert_error(response := requests.post(url + DETECT, b"rejected"), 503, "queue of 2")
        assert response.headers["Retry-After"] == "1"
        with abandoned:
            abandoned.shutdown(socket.SHUT_WR)
            assert abandoned.recv(1) == b""
        assert requests.get(url + "/health").ok
        endpoints.release.set()
        assert read_status(running) == read_status(queued) == requests.post(url + DETECT, b"later").status_code == 200
    assert endpoints.images == [b"running", b"queued", b"later"]


def test_stalled_uploads_have_a_memory_limit_and_do_not_fill_the_queue():
    endpoints = BlockingEndpoints()
    endpoints.release.set()
    with run_server(endpoints, limits=Limits(1, 0, 100)) as url:
        with ExitStack() as stack:
            for _ in range(BUFFERED_BODY_COUNT):
                stack.enter_context(start_request(url, bytes(99), content_length=100))
            wait_until(lambda: requests.post(url + DETECT, bytes(100)).status_code == 503)
            assert requests.post(url + DETECT, b"small").ok
        wait_until(lambda: requests.post(url + DETECT, bytes(100)).ok)


def test_a_stalled_upload_times_out():
    with run_server(BlockingEndpoints(), limits=Limits(1, 0, 100, upload_timeout_seconds=0.01)) as url:
        assert read_status(start_request(url, b"a", content_length=2)) == 408


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--conf", "2"], "conf"), (["--classes", "unicorn"], "unicorn"), (["--token", "a", "--no-token"], "conflicts")],
)
def test_invalid_options_fail_at_startup(arguments, message):
    result = run_cli("serve", "--port", 0, *arguments)
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr


def test_a_busy_port_is_reported(url):
    assert "Pass another --host or --port" in run_cli("serve", "--port", urlsplit(url).port).stderr


@pytest.mark.usefixtures("detector")  # which fills the compile cache
def test_the_command_survives_more_idle_connections_than_it_has_descriptors():
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 256))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored

    with ExitStack() as stack:
        process = subprocess.Popen(
            [sys.executable, "-m", "fyolo", "serve", "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"FYOLO_TOKEN": ""},
            preexec_fn=limit_descriptors,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:")
        connections = [stack.enter_context(open_connection(url)) for _ in range(1000)]
        connections[-1].sendall(b"\x16\x03\x01 not HTTP")
        assert read_status(connections[-1]) == 400
        start_request(url, b"truncated", content_length=100).close()
        assert json.loads(requests.post(url + DETECT, JPEG).text)["detections"][0]["name"] == "person"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0 and len(process.stderr.readlines()) == 1

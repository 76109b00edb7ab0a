import logging
import shutil
import ssl
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, pairwise
from types import SimpleNamespace

import av
import pytest

from fyolo.errors import OptionError, VideoError
from fyolo.video import reader
from tests.video.camera_servers import MEDIAMTX, RtspCamera, iter_paced, make_jpeg, send_mjpeg, serve_http, stream_mjpeg
from tests.video.factories import make_stamped_frame, read_stamp, write_video


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def rtsp(tmp_path):
    if not MEDIAMTX:
        pytest.skip("mediamtx is not installed")
    return RtspCamera(tmp_path)


def test_stream_reconnects_to_a_restarted_rtsp_server_with_a_new_size(detector, rtsp, caplog):
    frames = detector.stream(rtsp.url)
    with rtsp.start_streaming():
        results = list(islice(frames, 5))
    first_new = len(rtsp.capture_times)
    wait_until(lambda: "Retrying in 0.5 s" in caplog.text)  # so one attempt to reconnect has failed
    with rtsp.start_streaming((96, 128)):
        while results[-1].size_hw != (96, 128):
            results.append(next(frames))
        results += islice(frames, 5)
        frames.close()
    stamps = [read_stamp(detections.image()) for detections in results]
    for series in stamps, [detections.time for detections in results], [detections.frame for detections in results]:
        assert all(earlier < later for earlier, later in pairwise(series))
    assert [stamp >= first_new for stamp in stamps] == [detections.size_hw == (96, 128) for detections in results]
    # The timestamps include the outage.
    assert max(later.time - earlier.time for earlier, later in pairwise(results)) > 0.7
    assert "reconnected" in caplog.text and "s3cr" not in caplog.text + results[0].to_json()


def test_a_wrong_password_fails_immediately_and_is_not_logged(detector, rtsp, caplog, capfd):
    with rtsp.start_streaming(), pytest.raises(VideoError, match="Check the user name and the password") as raised:
        caplog.set_level(logging.NOTSET + 1)
        av.logging.set_level(av.logging.TRACE)
        try:
            next(detector.stream(rtsp.url.replace("s3cr", "mistaken")))
        finally:
            av.logging.set_level(None)
    assert raised.value.__context__ is None
    outputs = [str(raised.value), *traceback.format_exception(raised.value, limit=0), caplog.text, *capfd.readouterr()]
    assert "mistaken" not in "".join(outputs)


def test_a_slow_consumer_gets_the_newest_frame_and_the_drops_are_counted(detector, caplog):
    burst_requested = threading.Event()

    def iter_jpegs():
        for frame_index in count():
            if burst_requested.is_set():
                yield from map(make_jpeg, range(frame_index, frame_index + 50))
                sent.append(frame_index + 49)
                return
            time.sleep(0.01)
            yield make_jpeg(frame_index)

    sent, requests = [], count()
    with serve_http(
        lambda request: request.send_error(503) if next(requests) else send_mjpeg(request, iter_jpegs())
    ) as url:
        frames = detector.stream(url)
        next(frames)
        burst_requested.set()
        wait_until(lambda: "Retrying" in caplog.text)
        detections = next(frames)
        frames.close()
    assert (read_stamp(detections.image()), detections.frame, detections.dropped) == (sent[0], sent[0], sent[0] - 1)


def test_a_stalled_stream_times_out_and_is_retried_with_backoff(detector, caplog, monkeypatch):
    monkeypatch.setattr(reader, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(reader, "MAX_BACKOFF_SECONDS", 0.04)
    requests, finished = count(), threading.Event()

    def respond(request):
        if (request_index := next(requests)) == 0:
            send_mjpeg(request, map(make_jpeg, iter_paced(100, range(20))))
            finished.wait(60)
        elif request_index < 4:
            request.send_error(503)
        else:
            send_mjpeg(request, map(make_jpeg, iter_paced(100, count(1000))))

    stamps = []
    with serve_http(respond) as url:
        for detections in detector.stream(f"{url}/video?pwd=secret", timeout=1):
            stamps.append(read_stamp(detections.image()))
            if stamps[-1] >= 1000:
                break
        finished.set()
    assert stamps == sorted(set(stamps)) and stamps[-2] < 20
    assert [record.args[1] for record in caplog.records if "Retrying in" in record.msg][:4] == [0.01, 0.02, 0.04, 0.04]
    assert "no response in 1 s" in caplog.text and "secret" not in caplog.text


def test_an_ended_stream_raises_if_retry_is_zero(detector):
    with serve_http(lambda request: send_mjpeg(request, map(make_jpeg, range(20)))) as url:
        stamps = []
        with pytest.raises(VideoError, match=url):
            stamps.extend(read_stamp(detections.image()) for detections in detector.stream(url, retry=0))
    assert stamps[-1] == 19


def make_file_handler(directory):
    def respond(request):
        content = (directory / request.path[1:]).read_bytes()
        request.send_response(200)
        request.send_header("Content-Length", str(len(content)))
        request.end_headers()
        request.wfile.write(content)

    return respond


@pytest.mark.parametrize("name", ["a.mp4", "a.h264"])
def test_a_file_on_a_web_server_loses_no_frame_and_ends(detector, tmp_path, name):
    write_video(tmp_path / name, [make_stamped_frame(n) for n in range(60)])
    with serve_http(make_file_handler(tmp_path)) as url:
        detections = islice(detector.stream(f"{url}/{name}"), 61)
        assert [read_stamp(result.image()) for result in detections] == list(range(60))


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_a_truncated_file_on_a_web_server_is_reported(detector, tmp_path, name):
    path = write_video(tmp_path / name, [make_stamped_frame(n) for n in range(60)])
    with av.open(path) as container:
        size = [packet.pos for packet in container.demux()][30] + 9
    with serve_http(make_file_handler(tmp_path)) as url:
        assert len(list(detector.stream(f"{url}/{name}"))) == 60
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(VideoError, match="truncated"):
            list(detector.stream(f"{url}/{name}"))


def test_a_live_playlist_is_not_treated_as_a_file(detector, tmp_path):
    write_video(tmp_path / "0.ts", [make_stamped_frame(n) for n in range(20)])
    (tmp_path / "a.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:0.8,\n0.ts\n")
    with serve_http(make_file_handler(tmp_path)) as url:
        detections = next(detector.stream(f"{url}/a.m3u8", timeout=3))
    assert detections.decoded_frame.live and read_stamp(detections.image()) == detections.frame


@pytest.fixture(params=["this system", "Windows"])
def certificate_and_key(request, tmp_path, monkeypatch):
    """The paths for a camera on 127.0.0.1. For Windows, FFmpeg ignores `ca_file`, as SChannel does."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    monkeypatch.delenv("http_proxy", raising=False)
    if request.param == "Windows":
        open_container = av.open

        def open_without_ca_file(*arguments, container_options=None, **options):
            container_options = {name: value for name, value in (container_options or {}).items() if name != "ca_file"}
            return open_container(*arguments, container_options=container_options, **options)

        monkeypatch.setattr(av, "open", open_without_ca_file)
        monkeypatch.setattr("fyolo.video.tls_relay.sys", SimpleNamespace(platform="win32"))
    command = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=camera -addext subjectAltName=IP:127.0.0.1"
    for name in ("camera", "other"):
        arguments = "-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"
        subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return tmp_path / "camera.pem", tmp_path / "camera.key"


def test_a_certificate_must_be_trusted(detector, certificate_and_key, monkeypatch):
    certificate, host_headers = certificate_and_key[0], []
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate_and_key)

    def respond(request):
        host_headers.append(request.headers["Host"])
        stream_mjpeg(request)

    with serve_http(respond, tls) as url:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate.with_stem("other")))
        with pytest.raises(VideoError, match="certificate"):
            next(detector.stream(url))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert next(detector.stream(url)).size_hw == (48, 64)
    assert set(host_headers) == {url.removeprefix("https://")}


@pytest.mark.skipif(not MEDIAMTX, reason="mediamtx is not installed")
def test_ssl_cert_file_applies_to_rtsps(detector, certificate_and_key, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_and_key[0]))
    camera = RtspCamera(tmp_path)
    with camera.start_streaming(certificate_and_key=certificate_and_key):
        assert next(detector.stream(camera.tls_url)).size_hw == (48, 64)


def test_one_detector_streams_several_cameras(detector):
    with serve_http(stream_mjpeg) as url, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: len(list(islice(detector.stream(url), 5))), range(3))) == [5] * 3


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": float("nan")}, {"retry": -1}])
def test_invalid_timeout_and_retry_are_rejected(detector, options):
    with pytest.raises(OptionError):
        next(detector.stream("a.mp4", **options))

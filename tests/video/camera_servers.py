"""Mock cameras on loopback: MJPEG over HTTP, and H.264 through a real RTSP server. Each frame encodes its index."""

import io
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import av
from PIL import Image

from tests.video.factories import make_stamped_frame

MEDIAMTX = shutil.which("mediamtx", path=f"{Path(__file__).parents[2]}/.tools/bin{os.pathsep}{os.environ['PATH']}")
PASSWORD, TYPED_PASSWORD = "s3cr@t#x", "s3cr@t%23x"


@contextmanager
def serve_http(respond, tls=None):
    """Yield the URL of a server that calls `respond` with each request's handler."""

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            with suppress(OSError):
                respond(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_jpeg(frame_index, size_hw=(48, 64)):
    content = io.BytesIO()
    Image.fromarray(make_stamped_frame(frame_index, size_hw)).save(content, "JPEG")
    return content.getvalue()


def send_mjpeg(request, jpegs):
    request.send_response(200)
    request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
    request.end_headers()
    for jpeg in jpegs:
        request.wfile.write(
            b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
        )


def iter_paced(frame_rate, frame_indices):
    start = time.perf_counter()
    for tick, frame_index in enumerate(frame_indices):
        time.sleep(max(0, start + tick / frame_rate - time.perf_counter()))
        yield frame_index


def stream_mjpeg(request):
    send_mjpeg(request, map(make_jpeg, iter_paced(100, count())))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RtspCamera:
    def __init__(self, directory, frame_rate=50, make_frame=make_stamped_frame):
        self._make_frame = make_frame
        self._directory, self._frame_rate, self._port = directory, frame_rate, find_free_port()
        self.url = f"rtsp://admin:{TYPED_PASSWORD}@127.0.0.1:{self._port}/cam"
        self._tls_port = find_free_port()
        self.tls_url = f"rtsps://admin:{TYPED_PASSWORD}@127.0.0.1:{self._tls_port}/cam"
        self.capture_times = []  # by frame index

    @contextmanager
    def start_streaming(self, size_hw=(48, 64), certificate_and_key=None):
        user = {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
        settings = {
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"], False),
            "rtspAddress": f"127.0.0.1:{self._port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [user],
            "paths": {"cam": {}},
        }
        if certificate_and_key:
            settings |= {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{self._tls_port}"}
            settings["rtspServerCert"], settings["rtspServerKey"] = map(str, certificate_and_key)
        (path := self._directory / "mediamtx.yml").write_text(json.dumps(settings))
        stop = threading.Event()
        publisher = threading.Thread(target=self._publish_frames, args=[size_hw, stop])
        with subprocess.Popen([MEDIAMTX, path], cwd=self._directory, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert any("[RTSP]" in line for line in server.stdout), "mediamtx did not start"
                publisher.start()
                assert any("is publishing" in line for line in server.stdout)
                yield self
            finally:
                server.kill()
                stop.set()
        publisher.join()

    def _publish_frames(self, size_hw, stop):
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(self.url, "w", "rtsp", container_options=options) as container:
            stream = container.add_stream(
                "libx264", self._frame_rate, {"preset": "ultrafast", "tune": "zerolatency", "g": "10"}
            )
            stream.codec_context.height, stream.codec_context.width = size_hw
            for tick in iter_paced(self._frame_rate, count()):
                if stop.is_set():
                    break
                self.capture_times.append(time.perf_counter())
                frame = av.VideoFrame.from_ndarray(self._make_frame(len(self.capture_times) - 1, size_hw), "rgb24")
                frame.pts, frame.time_base = tick, Fraction(1, self._frame_rate)
                container.mux(stream.encode(frame))

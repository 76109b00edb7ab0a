"""A live preview in the browser.

The page long-polls for one frame at a time, and a frame is rendered only when it is requested. So a slow connection
gets fewer frames rather than older ones, and a preview without clients costs nothing.
"""

import io
import ipaddress
import json
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from PIL import Image

from fyolo.errors import FyoloError, OptionError
from fyolo.imaging.draw import shrink_image
from fyolo.video.http_server import BoundedHttpServer, HttpHandler

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8090
MAX_SIDE = 1280
_TIMEOUT_SECONDS = 2  # after which a request gets a response without a frame
_VIEWER_TIMEOUT_SECONDS = 2.5  # after which a page that sends no request counts as closed
# A source is stalled once its last frame is older than both of these.
_STALL_SECONDS, _STALL_FRAME_INTERVALS = 10, 3
_STATIC_FILES = {"/": ("preview.html", "text/html"), "/region_editor.js": ("region_editor.js", "text/javascript")}

RenderFrame = Callable[[], Image.Image]


@dataclass
class _Feed:
    """The latest frame of one source. `frame_id` is 0 until there is one."""

    frame_id: int = 0
    render_frame: RenderFrame | None = None
    metadata: Mapping[str, object] = field(default_factory=dict)
    publish_times: deque[float] = field(default_factory=lambda: deque(maxlen=30))


class PreviewServer(BoundedHttpServer):
    """Serves on a background thread until the `with` block ends.

    `port` defaults to `DEFAULT_PORT` or, if that is in use, any free port.
    """

    def __init__(self, host: str | None = None, port: int | None = None) -> None:
        host = host or LOOPBACK
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        for candidate in [DEFAULT_PORT, 0] if port is None else [port]:
            try:
                super().__init__((host, candidate), _Handler)
                break
            except OSError as error:
                message = f"The preview cannot listen on {host} ({error.strerror}). Choose another --host or --port."
        else:
            raise OptionError(message)
        bound_host, self.port = self.socket.getsockname()[:2]
        address = ipaddress.ip_address(bound_host)
        self.host, self.is_loopback = host, address.is_loopback
        name = socket.gethostname() if address.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self.port}/"
        self._frame_published = threading.Condition()
        self._feeds, self._source_names = [_Feed()], list[str]()
        self._frame_count = 0
        self._errors: list[str] = []
        self._outcome: dict[str, str] | None = None
        self._last_request_times: dict[str, float] = {}  # by viewer id, of the pages that lack the outcome
        threading.Thread(target=self.serve_forever, args=[0.05], name="fyolo-preview", daemon=True).start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Tell the open pages how the run ended, and then stop serving."""
        with self._frame_published:
            self._outcome = _describe_outcome(error, self._errors)
            self._frame_published.notify_all()
            deadline = max(self._last_request_times.values(), default=0) + _VIEWER_TIMEOUT_SECONDS
            self._frame_published.wait_for(lambda: not self._last_request_times, deadline - time.perf_counter())
        self.shutdown()
        self.server_close()

    def set_sources(self, names: Sequence[str]) -> None:
        """Name the sources that now run at once. A single source keeps its predecessor's frame until it has one."""
        with self._frame_published:
            self._source_names = list(names)
            if len(names) > 1:
                self._feeds = [_Feed(metadata={"source": name}) for name in names]

    def publish_frame(self, render_frame: RenderFrame, metadata: Mapping[str, object], source_index: int = 0) -> None:
        with self._frame_published:
            self._frame_count += 1
            feed = self._feeds[source_index]
            feed.frame_id, feed.render_frame, feed.metadata = self._frame_count, render_frame, metadata
            feed.publish_times.append(time.perf_counter())
            self._frame_published.notify_all()

    def report_error(self, error: FyoloError) -> None:
        """Record the failure of one source, which the page shows when the run ends."""
        self._errors.append(str(error))

    def wait_for_frame(self, last_frame_id: str, source_index: int) -> tuple[bytes, dict[str, object]]:
        """Wait for a frame of the source `source_index` other than `last_frame_id`, or for the end of the run.

        Return the frame as JPEG, which is empty if there is no new one, and the metadata for the page.
        """

        def get_feed() -> _Feed:
            return self._feeds[source_index % len(self._feeds)]

        def get_new_frame() -> RenderFrame | None:
            return get_feed().render_frame if last_frame_id != str(get_feed().frame_id) else None

        with self._frame_published:
            self._frame_published.wait_for(lambda: get_new_frame() or self._outcome, _TIMEOUT_SECONDS)
            render_frame, feed = get_new_frame(), get_feed()
            times = feed.publish_times
            interval = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 0
            age = time.perf_counter() - times[-1] if times else 0
            metadata = {
                **feed.metadata,
                "frameId": feed.frame_id,
                "sourceNames": self._source_names,
                "fps": interval and 1 / interval,
                "stalledSeconds": age if age > max(_STALL_SECONDS, _STALL_FRAME_INTERVALS * interval) else 0,
                "outcome": self._outcome,
            }
        jpeg = io.BytesIO()
        if render_frame:
            shrink_image(render_frame(), MAX_SIDE).save(jpeg, "JPEG", quality=80)
        return jpeg.getvalue(), metadata

    def track_viewer(self, viewer_id: str, has_outcome: bool) -> None:
        """Record that the page `viewer_id` is open, and whether it has been sent the outcome of the run."""
        with self._frame_published:
            now = time.perf_counter()
            self._last_request_times = {
                other_id: request_time
                for other_id, request_time in self._last_request_times.items()
                if other_id != viewer_id and now - request_time < _VIEWER_TIMEOUT_SECONDS
            }
            if viewer_id and not has_outcome:
                self._last_request_times[viewer_id] = now
            self._frame_published.notify_all()


def _describe_outcome(error: BaseException | None, source_errors: list[str]) -> dict[str, str]:
    if isinstance(error, KeyboardInterrupt | SystemExit | BrokenPipeError):
        return {"kind": "stopped", "message": "fyolo was stopped."}
    if error and not isinstance(error, FyoloError):  # its text may contain a password
        return {"kind": "error", "message": f"fyolo crashed ({type(error).__name__}). See its terminal."}
    messages = [*source_errors, str(error)] if error else source_errors
    if messages:
        others = f" The terminal lists {len(messages) - 1:,} more." if len(messages) > 1 else ""
        return {"kind": "error", "message": messages[-1] + others}
    return {"kind": "finished", "message": "The video has ended."}


class _Handler(HttpHandler):
    server: PreviewServer
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self._has_allowed_host():
            self.send_error(HTTPStatus.FORBIDDEN, "Open the URL that fyolo printed")
        elif path in _STATIC_FILES:
            name, content_type = _STATIC_FILES[path]
            self._send_content(
                Path(__file__).with_name(name).read_bytes(), {"Content-Type": f"{content_type}; charset=utf-8"}
            )
        elif path != "/frame":
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            parameters = dict(parse_qsl(query))
            viewer_id = parameters.get("viewer", "")
            self.server.track_viewer(viewer_id, has_outcome=False)
            source_index = int(text) if re.fullmatch("[0-9]{1,3}", text := parameters.get("source", "")) else 0
            jpeg, metadata = self.server.wait_for_frame(parameters.get("after", ""), source_index)
            self._send_content(jpeg, {"Content-Type": "image/jpeg", "X-Metadata": json.dumps(metadata)})
            self.server.track_viewer(viewer_id, has_outcome=metadata["outcome"] is not None)

    def _has_allowed_host(self) -> bool:
        """Check the Host header against DNS rebinding, with which another site could watch the camera."""
        hostname = socket.gethostname().lower()
        try:
            name = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return name in ("localhost", self.server.host.lower(), hostname, f"{hostname}.local") or bool(
                ipaddress.ip_address(name)
            )
        except ValueError:
            return False

    def _send_content(self, content: bytes, headers: dict[str, str]) -> None:
        self.send_response(HTTPStatus.OK)
        common_headers = {
            "Cache-Control": "no-store",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Frame-Options": "DENY",
        }
        for name, value in {**headers, **common_headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

"""An HTTP server of in-memory files, on loopback."""

from collections.abc import Mapping
from http import HTTPStatus
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from fyolo.errors import OptionError
from fyolo.video.http_server import BoundedHttpServer, HttpHandler

# Not from `mimetypes`: Windows often registers .js as plain text, which a browser refuses to run as a module.
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".wasm": "application/wasm",
}


class FileServer(BoundedHttpServer):
    """Serves `files`, by name, on loopback. Port 0 selects a free port."""

    def __init__(self, files: Mapping[str, bytes], port: int = 0) -> None:
        self.files = files
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise OptionError(f"Port {port} cannot be used ({error.strerror}). Choose another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_port}/"


class _Handler(HttpHandler):
    server: FileServer

    def do_GET(self) -> None:
        name = urlsplit(self.path).path.removeprefix("/") or "index.html"
        # Prevent DNS rebinding, by which another site could read the model.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page as localhost")
        elif (content := self.server.files.get(name)) is None:
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", _CONTENT_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream"))
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Cache-Control", "no-store")  # the next run may serve another model here
            self.end_headers()
            self.wfile.write(content)

import os
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

from fyolo.exporters.web.server import FileServer
from fyolo.video import http_server
from fyolo.video.preview import PreviewServer


@pytest.mark.parametrize("is_demo", [False, True])
def test_idle_connections_are_bounded_and_do_not_lock_out_a_client(is_demo):
    with ExitStack() as stack:
        server = stack.enter_context(FileServer({"index.html": b"page"}) if is_demo else PreviewServer(port=0))
        if is_demo:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
        descriptor_count, client_count = len(os.listdir("/dev/fd")), 100  # noqa: PTH208
        for _ in range(client_count):
            stack.enter_context(socket.create_connection(server.server_address))
        with urlopen(server.url, timeout=30) as response:
            assert response.read()
        server_descriptor_count = len(os.listdir("/dev/fd")) - descriptor_count - client_count  # noqa: PTH208
        assert server_descriptor_count <= http_server.MAX_CONNECTIONS + 2


def test_windows_does_not_share_a_port(monkeypatch):
    monkeypatch.setattr(http_server, "sys", SimpleNamespace(platform="win32"))
    with PreviewServer(port=0) as preview, FileServer({}) as demo:
        assert not any(server.socket.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR) for server in (preview, demo))

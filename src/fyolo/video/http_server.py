"""The HTTP server under the preview and the demo, which limits its connections."""

import socket
import sys
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

MAX_CONNECTIONS = 32  # each takes a thread and a file descriptor, of which macOS allows a process 256
_ACCEPT_BACKOFF_SECONDS = 0.1


class BoundedHttpServer(ThreadingTCPServer):
    """Closes the least recently used connection to accept one beyond `MAX_CONNECTIONS`.

    So idle connections neither exhaust the file descriptors of the process nor lock out a new client.
    """

    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, address: tuple[str, int], handler: type[HttpHandler]) -> None:
        # On Windows, SO_REUSEADDR would bind a port on which another process listens.
        self.allow_reuse_address = sys.platform != "win32"
        self._connections: OrderedDict[socket.socket, None] = OrderedDict()  # least recently used first
        self._connection_closed = threading.Condition()
        super().__init__(address, handler)
        self.server_port: int = self.socket.getsockname()[1]

    def get_request(self) -> tuple[socket.socket, Any]:
        with self._connection_closed:
            for connection in list(self._connections):
                if len(self._connections) < MAX_CONNECTIONS:
                    break
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # its thread then closes it
                self._connection_closed.wait(_ACCEPT_BACKOFF_SECONDS)
            self._connection_closed.wait_for(lambda: len(self._connections) < MAX_CONNECTIONS)
        try:
            connection, address = super().get_request()
        except OSError:  # such as EMFILE, after which the caller retries at once
            time.sleep(_ACCEPT_BACKOFF_SECONDS)
            raise
        with self._connection_closed:
            self._connections[connection] = None
        return connection, address

    def close_request(self, request: Any) -> None:
        with self._connection_closed:
            super().close_request(request)
            self._connections.pop(request, None)
            self._connection_closed.notify()

    def mark_used(self, connection: socket.socket) -> None:
        with self._connection_closed:
            self._connections.move_to_end(connection)


class HttpHandler(BaseHTTPRequestHandler):
    server: BoundedHttpServer
    timeout = 60

    def handle(self) -> None:
        with suppress(ConnectionError):  # the tab was closed
            super().handle()

    def parse_request(self) -> bool:
        self.server.mark_used(self.connection)
        return super().parse_request()

    def log_message(self, format: str, *args: object) -> None:
        pass

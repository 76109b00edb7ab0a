"""The listening socket, and Uvicorn with a limit on its connections."""

import asyncio
import socket
import sys
from collections import OrderedDict

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fyolo.errors import OptionError
from fyolo.server.app import Application

MAX_CONNECTIONS = 2048
_RESERVED_DESCRIPTOR_COUNT = 64  # for everything but connections
_KEEP_ALIVE_SECONDS = 600  # a request that races with the close fails, so idle connections are closed rarely
_SHUTDOWN_TIMEOUT_SECONDS = 5


def open_listener(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: clients reach a server on localhost as 127.0.0.1 more often than as ::1.
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptionError(f"Cannot listen on {host} port {port}: {reason}. Pass another --host or --port.") from error
    # Connections inherit this. Without it, a response's body waits for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if listener.family == socket.AF_INET6 else f"http://{address}:{port}"


def create_server(app: Application) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_make_protocol_class(_reserve_descriptors()),
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _reserve_descriptors() -> int:
    """Raise the soft limit on file descriptors, often 256 or 1,024, and return the number of connections it allows."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = MAX_CONNECTIONS + _RESERVED_DESCRIPTOR_COUNT
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return max(limit - _RESERVED_DESCRIPTOR_COUNT, 1)


def _make_protocol_class(max_connections: int) -> type[asyncio.Protocol]:
    """Return a protocol that closes the least recently used connection to accept one beyond `max_connections`.

    Uvicorn never times out a connection that sends no request, and its own limit would let those lock out new clients.
    """
    connections: OrderedDict[HttpToolsProtocol, None] = OrderedDict()  # least recently used first

    class BoundedProtocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            connections[self] = None
            if len(connections) > max_connections:
                connections.popitem(last=False)[0].transport.abort()

        def data_received(self, data: bytes | memoryview) -> None:
            if self in connections:
                connections.move_to_end(self)
            super().data_received(data)

        def connection_lost(self, exc: Exception | None) -> None:
            connections.pop(self, None)
            super().connection_lost(exc)

    return BoundedProtocol

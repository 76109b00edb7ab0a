"""A loopback relay that makes FFmpeg's TLS connections with Python's `ssl` module.

FFmpeg's TLS backend on Windows, SChannel, cannot trust a certificate from a file.
"""

import asyncio
import os
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

DEFAULT_PORTS = {"https": 443, "rtsps": 322}
_CHUNK_BYTES = 1 << 16


def needs_relay(url: str) -> bool:
    """Return whether FFmpeg would ignore SSL_CERT_FILE for `url`. It would send a relayed URL to `http_proxy`."""
    is_tls = url.partition(":")[0] in DEFAULT_PORTS
    return (
        sys.platform == "win32" and is_tls and bool(os.environ.get("SSL_CERT_FILE")) and "http_proxy" not in os.environ
    )


@contextmanager
def relay_tls(url: str, on_error: Callable[[Exception], object]) -> Iterator[str]:
    """Yield a plain-text loopback URL that reaches the TLS `url`.

    If a connection fails, as it does for an untrusted certificate, `on_error` is called and the client is disconnected.
    """
    parts = urlsplit(url)
    credentials, separator, authority = parts.netloc.rpartition("@")
    context = ssl.create_default_context()  # trusts the system's store and SSL_CERT_FILE
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in FFmpeg: cameras' certificates often lack extensions

    async def relay_connection(client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        # FFmpeg sends a request's header in one write. Digest authentication covers the URL, but not the Host header.
        host_headers = f"\r\nHost: {relay_authority}\r\n".encode(), f"\r\nHost: {authority}\r\n".encode()
        with closing(client_writer), suppress(asyncio.CancelledError):
            try:
                port = parts.port or DEFAULT_PORTS[parts.scheme]
                reader, writer = await asyncio.open_connection(parts.hostname, port, ssl=context)
            except (OSError, ValueError) as error:
                on_error(error)
                return
            await asyncio.gather(_copy_stream(client_reader, writer, host_headers), _copy_stream(reader, client_writer))

    async def run_server() -> None:
        server = await asyncio.start_server(relay_connection, sock=listener)
        await stop_event.wait()
        server.close()

    def run_loop() -> None:
        asyncio.run(run_server(), loop_factory=lambda: loop)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay_authority = f"127.0.0.1:{listener.getsockname()[1]}"
        loop, stop_event = asyncio.new_event_loop(), asyncio.Event()
        (thread := threading.Thread(target=run_loop, daemon=True)).start()
        try:
            plain_scheme, suffix = parts.scheme.removesuffix("s"), url.partition(f"://{parts.netloc}")[2]
            yield f"{plain_scheme}://{credentials}{separator}{relay_authority}{suffix}"
        finally:
            loop.call_soon_threadsafe(stop_event.set)
            thread.join()


async def _copy_stream(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, replacement: tuple[bytes, bytes] | None = None
) -> None:
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk.replace(*replacement) if replacement else chunk)
            await writer.drain()

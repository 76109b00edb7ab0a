"""The ASGI application: routing, admission control and error responses.

The event loop only receives bodies and sends responses. Parsing, decoding and detection run on one thread per core.
"""

import asyncio
import json
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from fyolo.errors import FyoloError
from fyolo.server.access import AccessPolicy
from fyolo.server.endpoints import Endpoints
from fyolo.server.errors import HttpError
from fyolo.server.upload import is_multipart, parse_upload
from fyolo.server.workers import WorkerPool

BUFFERED_BODY_COUNT = 8  # all requests together may buffer this many bodies of the maximum size
HEALTH_PATH = "/health"

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]

_logger = logging.getLogger("fyolo")
_LOGGED_STATUSES = 401, 403, 413, 503  # those that the server's options cause
_LOG_INTERVAL_SECONDS = 60
_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.METHOD_NOT_ALLOWED: [(b"allow", b"POST")],
    HTTPStatus.REQUEST_TIMEOUT: [(b"connection", b"close")],
    HTTPStatus.SERVICE_UNAVAILABLE: [(b"retry-after", b"1")],
}


@dataclass(frozen=True)
class Limits:
    worker_count: int
    max_queue_length: int  # requests that wait for a worker
    max_body_bytes: int
    upload_timeout_seconds: float = 60


class Application:
    """A request joins the queue once its body is complete, so slow uploads do not delay others."""

    def __init__(self, endpoints: Endpoints, access: AccessPolicy, limits: Limits) -> None:
        self._endpoints_by_path = {"/v1/detect": endpoints.detect, "/v1/vision/detection": endpoints.detect_deepstack}
        self._access, self._limits = access, limits
        self._workers: WorkerPool[str] = WorkerPool(limits.worker_count)
        self._job_count = self._buffered_bytes = 0  # only the event loop updates these
        self._log_times: dict[HTTPStatus, float] = {}

    async def __call__(self, scope: Message, receive: Receive, send: Callable[[Message], Awaitable[None]]) -> None:
        try:
            status, text = HTTPStatus.OK, await self._handle_request(scope, receive)
        except Exception as error:
            status, message = _describe_error(error)
            self._log_rejection(status, message)
            text = json.dumps({"success": False, "error": message})  # Frigate parses every response as JSON
        body = text.encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += _HEADERS_BY_STATUS.get(status, ())
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _handle_request(self, scope: Message, receive: Receive) -> str:
        if scope["path"] == HEALTH_PATH:
            return '{"status": "ok"}'
        if not (endpoint := self._endpoints_by_path.get(scope["path"])):
            raise HttpError(HTTPStatus.NOT_FOUND, f"POST an image to {' or '.join(self._endpoints_by_path)}.")
        if scope["method"] != "POST":
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"The method is {scope['method']}. Use POST.")
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        is_authorized, content_type = self._access.check_headers(headers), headers.get("content-type", "")
        if not (is_authorized or is_multipart(content_type)):
            self._access.check_token(b"")
        self._check_body_size(int(headers.get("content-length", 0)))
        self._check_queue_length()
        body = bytearray()

        def run_endpoint() -> str:
            upload = parse_upload(content_type, bytes(body))
            if not is_authorized:
                self._access.check_token(upload.fields.get("api_key", b""))
            return endpoint(upload, parse_qsl(scope["query_string"].decode(errors="replace"), keep_blank_values=True))

        try:
            await self._receive_body(receive, body)
            return await self._run_job(receive, run_endpoint)
        finally:
            self._buffered_bytes -= len(body)
            body.clear()

    async def _receive_body(self, receive: Receive, body: bytearray) -> None:
        """Append the request's body to `body`, and add its size to the buffered bytes."""
        timeout_seconds, has_more = self._limits.upload_timeout_seconds, True
        try:
            async with asyncio.timeout(timeout_seconds):
                while has_more:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise HttpError(HTTPStatus.BAD_REQUEST, "The body is incomplete.")
                    chunk, has_more = message["body"], message["more_body"]
                    self._check_body_size(len(body) + len(chunk))
                    if self._buffered_bytes + len(chunk) > BUFFERED_BODY_COUNT * self._limits.max_body_bytes:
                        raise _make_overload_error("its upload buffers are full")
                    body += chunk
                    self._buffered_bytes += len(chunk)
        except TimeoutError:
            reason = f"The body did not arrive within {timeout_seconds:g} seconds."
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, reason) from None

    async def _run_job(self, receive: Receive, job: Callable[[], str]) -> str:
        """Run `job` on a worker, unless its client disconnects in the queue, as one with a short timeout does."""
        self._check_queue_length()
        is_queued = self._job_count >= self._limits.worker_count
        disconnect = asyncio.ensure_future(receive()) if is_queued else None  # no other message follows the body
        self._job_count += 1
        try:
            return await self._workers.submit_job(lambda: "" if disconnect and disconnect.done() else job())
        finally:
            self._job_count -= 1
            if disconnect:
                disconnect.cancel()

    def _log_rejection(self, status: HTTPStatus, message: str) -> None:
        """Log each status at most once per interval. Frigate takes any error as an image without objects."""
        now = time.monotonic()
        if status in _LOGGED_STATUSES and now >= self._log_times.get(status, -math.inf) + _LOG_INTERVAL_SECONDS:
            self._log_times[status] = now
            _logger.warning("Rejected a request with status %d: %s", status, message)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_body_bytes:
            reason = f"The body exceeds --max-body-mb {self._limits.max_body_bytes / 1e6:g}."
            raise HttpError(HTTPStatus.CONTENT_TOO_LARGE, reason)

    def _check_queue_length(self) -> None:
        if self._job_count >= self._limits.worker_count + self._limits.max_queue_length:
            raise _make_overload_error(f"its queue of {self._limits.max_queue_length} requests is full")


def _make_overload_error(reason: str) -> HttpError:
    return HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"The server is overloaded: {reason}.")


def _describe_error(error: Exception) -> tuple[HTTPStatus, str]:
    """Return the status and the message of the response for `error`, and release its traceback's variables."""
    if isinstance(error, HttpError | FyoloError):
        status, message = getattr(error, "status", HTTPStatus.BAD_REQUEST), str(error)
    else:
        _logger.error("A request failed.", exc_info=error)
        status, message = HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error. The server's log has the traceback."
    # The frames refer to the error through its future, so they would retain the image until a garbage collection.
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return status, message

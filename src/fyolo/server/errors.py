"""The error that becomes an HTTP response."""

from http import HTTPStatus


class HttpError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

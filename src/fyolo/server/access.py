"""Access control: the token, and protection from web pages where there is none."""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from fyolo.errors import OptionError
from fyolo.server.errors import HttpError


@dataclass(frozen=True)
class AccessPolicy:
    token: str | None = field(default=None, repr=False)
    requires_loopback_host: bool = True  # applies only without a token

    @classmethod
    def from_options(cls, bind_address: str, token: str | None, no_token: bool) -> AccessPolicy:
        """Return the policy for a server on `bind_address`. Unless that is loopback, it needs `token` or `no_token`."""
        token = (token or "").strip() or None
        if token and no_token:
            raise OptionError("--no-token conflicts with --token and FYOLO_TOKEN. Remove one of them.")
        if token and not (token.isascii() and token.isprintable()):
            raise OptionError("The token must be printable ASCII, because clients send it in an HTTP header.")
        if not (token or no_token or is_loopback(bind_address)):
            raise OptionError(
                f"Other machines can reach {bind_address}, so the server needs a token. Set FYOLO_TOKEN to a secret, "
                "such as the output of `openssl rand -hex 16`. To serve anyone without one, pass --no-token."
            )
        return cls(token, requires_loopback_host=not no_token)

    def check_headers(self, headers: Mapping[str, str]) -> bool:
        """Return whether `headers` authorize a request; if not, its form must. Raise if they forbid it."""
        if self.token:
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            if is_bearer := scheme.lower() == "bearer":
                self.check_token(credentials.strip().encode("latin-1"))
            return is_bearer
        # Any web page can post a form to loopback, and DNS rebinding lets it read the response.
        # Browsers send Origin with every POST, and under rebinding Host is the page's domain.
        if "origin" in headers:
            raise HttpError(HTTPStatus.FORBIDDEN, "Requests from web pages need a token. Set FYOLO_TOKEN.")
        if self.requires_loopback_host and not is_loopback(_remove_port(headers.get("host", "localhost"))):
            raise HttpError(
                HTTPStatus.FORBIDDEN,
                "The Host header must be localhost or a loopback address. Behind a proxy, set FYOLO_TOKEN.",
            )
        return True

    def check_token(self, candidate: bytes) -> None:
        if self.token and not hmac.compare_digest(candidate, self.token.encode()):
            raise HttpError(
                HTTPStatus.UNAUTHORIZED,
                "The token is missing or incorrect. Send it as 'Authorization: Bearer TOKEN' or the field api_key.",
            )


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _remove_port(authority: str) -> str:
    return authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]

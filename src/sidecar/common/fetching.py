"""Small HTTP requests to our own processes. They follow neither proxy variables nor redirects."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from sidecar.common import SidecarError, printable

MAX_BYTES = 4 << 20


class FetchFailed(SidecarError):
    def __init__(self, reason: object, status: int | None = None) -> None:
        super().__init__(printable(reason))
        self.status = status


def fetch(url: str, body: dict[str, Any] | None = None, timeout: float = 2) -> bytes:
    """The reply to a GET or, with a body, to a POST."""
    parts = urlsplit(url)
    target = parts._replace(scheme="", netloc="").geturl() or "/"
    connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(connect(parts.netloc, timeout=timeout)) as connection:
            if body is None:
                connection.request("GET", target)
            else:
                headers = {"content-type": "application/json"}
                connection.request("POST", target, json.dumps(body), headers)
            reply = connection.getresponse()
            content = reply.read(MAX_BYTES + 1)
    except (OSError, HTTPException, ValueError) as error:
        raise FetchFailed(error) from None
    if reply.status != 200:
        message = reply.reason
        with suppress(FetchFailed):
            message = _object_in(content).get("message", message)
        raise FetchFailed(f"HTTP {reply.status}: {message}", reply.status)
    if len(content) > MAX_BYTES:
        raise FetchFailed(f"more than {MAX_BYTES} bytes")
    return content


def fetch_json(url: str, body: dict[str, Any] | None = None, timeout: float = 2) -> dict[str, Any]:
    return _object_in(fetch(url, body, timeout))


def _object_in(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (TypeError, ValueError, RecursionError):
        raise FetchFailed("the reply is not a JSON object") from None

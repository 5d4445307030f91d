"""JSON over HTTP to the stack's own processes, past any proxy."""

import json
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from sidecar.errors import SidecarError
from sidecar.text import printable

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_UNUSABLE = (OSError, HTTPException, TypeError, ValueError)


class FetchFailed(SidecarError):
    def __init__(self, reason: object, status: int | None = None) -> None:
        super().__init__(printable(reason))
        self.status = status


def _message_of(error: HTTPError) -> object:
    try:
        with error:
            return dict(json.load(error)).get("message", error.reason)
    except _UNUSABLE:
        return error.reason


def fetch(url: str, body: dict[str, Any] | None = None, timeout: float = 2) -> dict[str, Any]:
    """The reply to a GET or, with a body, to a POST."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=timeout) as reply:
            return dict(json.load(reply))
    except HTTPError as error:
        raise FetchFailed(f"HTTP {error.code}: {_message_of(error)}", error.code) from None
    except _UNUSABLE as error:
        raise FetchFailed(error) from None

"""Notices that the engine keeps failing requests, and keeps one of them for a trial."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec

# A trial is due when this many of the latest requests have failed.
SUSPICIOUS_FAILURES = 5
_LATEST_REQUESTS = 100
MAX_COPY_BYTES = 8 << 20
MAX_BYTES_IN_COPIES = 64 << 20


@dataclass(frozen=True)
class FailedRequest:
    # As Dynamo sent it.
    request: dict[str, Any]
    # How far its answer had come.
    tokens: int


class Failures:
    """It runs on the event loop. While no request fails, none is copied."""

    def __init__(self, *, keeps_copies: bool = False) -> None:
        self._keeps_copies = keeps_copies
        self._failed: deque[bool] = deque(maxlen=_LATEST_REQUESTS)
        self._count = 0
        self._copies: dict[object, bytes] = {}
        self._copied_bytes = 0
        self._latest: FailedRequest | None = None
        self._due = asyncio.Event()

    def copy(self, holder: object, raw: dict[str, Any]) -> None:
        """Call `note` or `forget` at the request's end."""
        if self._count and self._keeps_copies and self._copied_bytes < MAX_BYTES_IN_COPIES:
            self.forget(holder)
            if len(packed := msgspec.msgpack.encode(raw)) <= MAX_COPY_BYTES:
                self._copies[holder] = packed
                self._copied_bytes += len(packed)

    def forget(self, holder: object) -> None:
        self._copied_bytes -= len(self._copies.pop(holder, b""))

    def note(self, holder: object, *, failed: bool, tokens: int = 0) -> None:
        if len(self._failed) == _LATEST_REQUESTS:
            self._count -= self._failed[0]
        self._failed.append(failed)
        self._count += failed
        if failed and (packed := self._copies.get(holder)):
            self._latest = FailedRequest(msgspec.msgpack.decode(packed), tokens)
        if failed and self._count >= SUSPICIOUS_FAILURES and self._latest:
            self._due.set()
        if not self._count and not self._due.is_set():
            self._latest = None

    def suspect(self, failed: FailedRequest) -> None:
        """For a failure that only the other leg has seen."""
        self._latest = failed
        self._due.set()

    async def until_suspicious(self) -> FailedRequest:
        await self._due.wait()
        assert self._latest
        return self._latest

    def clear(self) -> None:
        self._failed.clear()
        self._count = 0
        self._latest = None
        self._due.clear()

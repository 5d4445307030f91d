"""Notices that the engine keeps failing requests, and keeps one of them for a trial."""

import asyncio
from collections import deque
from typing import Any

import msgspec

from sidecar.worker.membership.report import FailedRequest

# A trial is due when this many of the latest requests have failed.
SUSPICIOUS_FAILURES = 5
_LATEST_REQUESTS = 100
MAX_COPY_BYTES = 8 << 20
MAX_BYTES_IN_COPIES = 64 << 20


class Failures:
    """It runs on the event loop. While no request fails, none is copied."""

    def __init__(self, *, keeps_copies: bool = False) -> None:
        self._keeps_copies = keeps_copies
        self._failed: deque[bool] = deque(maxlen=_LATEST_REQUESTS)
        # While both are empty, a request that succeeds need not be noted.
        self.count = 0
        self.copies: dict[object, bytes] = {}
        self._copied_bytes = 0
        self._latest: FailedRequest | None = None
        self._due = asyncio.Event()

    def copy(self, holder: object, raw: dict[str, Any]) -> None:
        """Call `forget` at the request's end."""
        if self.count and self._keeps_copies and self._copied_bytes < MAX_BYTES_IN_COPIES:
            packed = msgspec.msgpack.encode(raw)
            if len(packed) <= MAX_COPY_BYTES:
                self.copies[holder] = packed
                self._copied_bytes += len(packed)

    def forget(self, holder: object) -> None:
        self._copied_bytes -= len(self.copies.pop(holder, b""))

    def note(self, holder: object, *, failed: bool, tokens: int = 0) -> None:
        if len(self._failed) == _LATEST_REQUESTS:
            self.count -= self._failed[0]
        self._failed.append(failed)
        self.count += failed
        if failed and (packed := self.copies.get(holder)):
            self._latest = FailedRequest(msgspec.msgpack.decode(packed), tokens)
        self.forget(holder)
        if failed and self.count >= SUSPICIOUS_FAILURES and self._latest:
            self._due.set()
        if not self.count and not self._due.is_set():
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
        self.count = 0
        self._latest = None
        self._due.clear()

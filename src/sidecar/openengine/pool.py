"""Spreads Generate calls over separate connections to one engine."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Iterable
from operator import attrgetter

from sidecar.common.network import Address
from sidecar.openengine import (
    PING_TIMEOUT_SECS,
    REFUSED,
    UNPROCESSED,
    Call,
    Listener,
    Metadata,
)
from sidecar.openengine.grpcio_transport import GrpcioConnection
from sidecar.openengine.http2 import Http2Connection
from sidecar.openengine.http2.link import Pacer

logger = logging.getLogger(__name__)

# Few connections are cheap to read. But an engine with several frontends shares out its work by
# connection, and one of those carries this many streams with ease.
CALLS_PER_CONNECTION = 128
# With over 1,000 calls that the engine has yet to pick up, its gRPC library sheds some like
# this. The engine never sees those, and its own cancellations give a reason.
_SHED = ("CANCELLED", "CANCELLED")
RESEND_AFTER_SECS = (0.05, 0.1, 0.2, 0.4, 0.8, 1, 1, 1, 1)
# A server that stops gracefully can turn one call away twice. And one with a limit on streams
# counts each for a moment after its end, and refuses the next.
_RESENDS_AT_ONCE = 2

Connection = GrpcioConnection | Http2Connection
_load = attrgetter("open_calls")


class Pool:
    def __init__(self, connections: Iterable[Connection]) -> None:
        self._connections = list(connections)
        self.closed = False

    @classmethod
    def to(
        cls,
        address: Address,
        transport: str,
        size: int,
        connect_timeout_secs: float,
        ping_timeout_secs: float = PING_TIMEOUT_SECS,
        *,
        pace_reads: bool = True,
    ) -> "Pool":
        timeouts = connect_timeout_secs, ping_timeout_secs
        if transport == "grpcio":
            return cls(GrpcioConnection(address, *timeouts) for _ in range(size))
        pacer = Pacer() if pace_reads else None
        return cls(Http2Connection(address, *timeouts, pacer) for _ in range(size))

    @property
    def loads(self) -> list[int]:
        return [connection.open_calls for connection in self._connections]

    def generate(
        self, request: bytes, metadata: Metadata, listener: Listener, send_by: float = math.inf
    ) -> Call:
        """After the time `send_by`, the call is not sent again."""
        return _PersistentCall(self, request, metadata, listener, send_by)

    def choose(self) -> Connection:
        for connection in self._connections:
            if connection.open_calls < CALLS_PER_CONNECTION and not connection.is_full:
                return connection
        return min(self._connections, key=_load)

    async def connect(self) -> None:
        await asyncio.gather(*(connection.connect() for connection in self._connections))

    async def close(self) -> None:
        self.closed = True
        await asyncio.gather(*(connection.close() for connection in self._connections))


class _PersistentCall:
    """A call that is sent again when the engine has not seen it: it was behind, or stopping."""

    def __init__(
        self, pool: Pool, request: bytes, metadata: Metadata, listener: Listener, send_by: float
    ) -> None:
        self._pool = pool
        self._send_by = send_by
        self._metadata = metadata
        self._listener = listener
        self._unanswered: bytes | None = request
        self._delays = iter(RESEND_AFTER_SECS)
        self._resends_left = _RESENDS_AT_ONCE
        self._timer: asyncio.TimerHandle | None = None
        self._attempt: Call | None = None
        self._send(request)

    def on_messages(self, payloads: list[bytes]) -> None:
        self._unanswered = None
        # From here on we are out of the tokens' way.
        self.on_messages = self._listener.on_messages  # type: ignore[method-assign]
        self.on_messages(payloads)

    def on_status(self, code: str, details: str) -> None:
        self._attempt = None
        request = self._unanswered
        unseen = code in (UNPROCESSED, REFUSED)
        is_behind = code == REFUSED or (code, details) == _SHED
        if time.monotonic() > self._send_by:
            request = None
        if request is not None and unseen and self._resends_left:
            self._resends_left -= 1
            self._send(request)
        elif request is not None and is_behind and (delay := next(self._delays, 0)):
            logger.warning("the engine is behind, and shed a call; sending it again")
            spread = delay * random.uniform(0.5, 1.5)
            self._timer = asyncio.get_running_loop().call_later(spread, self._send, request)
        else:
            self._listener.on_status("UNAVAILABLE" if unseen else code, details)

    def pause(self) -> None:
        if self._attempt:
            self._attempt.pause()

    def resume(self) -> None:
        if self._attempt:
            self._attempt.resume()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if attempt := self._attempt:
            self._attempt = None
            attempt.cancel()

    def _send(self, request: bytes) -> None:
        if self._pool.closed:
            self._listener.on_status("UNAVAILABLE", "the connection was closed")
        else:
            self._attempt = self._pool.choose().generate(request, self._metadata, self)

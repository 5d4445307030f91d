"""Generate calls on our own HTTP/2 client."""

import asyncio
from weakref import WeakSet

from sidecar.common.address import Address
from sidecar.openengine.call import GENERATE_PATH, Listener, Metadata
from sidecar.openengine.http2.link import Link, Pacer
from sidecar.openengine.http2.messages import MessageReader, final_status, foreign_reply, prefix_of
from sidecar.openengine.http2.multiplexer import RECEIVE_WINDOW, Stream

_RECONNECT_SECS = 0.1
_MAX_COPIED_BYTES = 64 << 10
_CREDIT_BELOW = RECEIVE_WINDOW // 2


class _Http2Call:
    def __init__(
        self, connection: "Http2Connection", request: bytes, metadata: Metadata, listener: Listener
    ) -> None:
        self._connection = connection
        self._listener = listener
        self._answered = False
        self._reader = MessageReader()
        self._paused = self._closed = False
        self._link = connection.link()
        headers = (*connection.headers, *metadata)
        if len(request) > _MAX_COPIED_BYTES:
            self._stream = Stream(headers, prefix_of(request), self._on_event, request)
        else:
            self._stream = Stream(headers, prefix_of(request) + request, self._on_event)
        self._link.multiplexer.open(self._stream)
        self._link.flush()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._catch_up)

    def cancel(self) -> None:
        if not self._closed:
            self._closed = True
            self._connection.open_calls -= 1
            # Without the cycle, a call is freed at once and leaves no work for the collector.
            self._stream.on_event = _ignore
            self._link.multiplexer.cancel(self._stream)
            self._link.flush()

    def _catch_up(self) -> None:
        self._stream.on_event()
        self._link.flush()

    def _on_event(self) -> None:
        if self._paused:
            return
        stream = self._stream
        if inbox := stream.inbox:
            if not self._answered and (status := foreign_reply(stream)):
                self._finish(*status)
                return
            self._answered = True
            messages = self._reader.feed(b"".join(inbox))
            inbox.clear()
            if stream.receive_window < _CREDIT_BELOW:
                self._link.multiplexer.credit(stream)
            if messages:
                self._listener.on_messages(messages)
            if self._reader.refusal:
                self._finish(*self._reader.refusal)
        if stream.ending is not None:
            self._finish(*final_status(stream, mid_message=bool(self._reader.partial)))

    def _finish(self, code: str, details: str) -> None:
        if not self._closed:
            self.cancel()
            self._listener.on_status(code, details)


def _ignore() -> None:
    pass


class Http2Connection:
    """Connects when a call needs it. A link that the server is closing finishes its own calls."""

    def __init__(
        self,
        address: Address,
        connect_timeout_secs: float,
        ping_timeout_secs: float,
        pacer: Pacer | None = None,
    ) -> None:
        self.open_calls = 0
        self._pacer = pacer
        self.headers = (
            (":method", "POST"),
            (":scheme", "http"),
            (":path", GENERATE_PATH),
            (":authority", "localhost" if address.socket_path else str(address)),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            ("grpc-accept-encoding", "identity"),
            ("user-agent", "trtllm-sidecar"),
        )
        self._address = address
        self._connect_timeout_secs = connect_timeout_secs
        self._ping_timeout_secs = ping_timeout_secs
        self._newest: Link | None = None
        self._links: WeakSet[Link] = WeakSet()

    @property
    def is_full(self) -> bool:
        """Whether a further call is known to wait for the server's limit on streams."""
        return bool(self._newest and 0 < self._newest.multiplexer.max_streams <= self.open_calls)

    def link(self) -> Link:
        if self._newest is None or self._newest.multiplexer.closing_reason:
            failed = self._newest and not self._newest.multiplexer.settings_received
            delay = _RECONNECT_SECS if failed else 0
            self._newest = Link(
                self._address,
                self._connect_timeout_secs,
                self._ping_timeout_secs,
                delay,
                self._pacer,
            )
            self._links.add(self._newest)
        return self._newest

    def generate(self, request: bytes, metadata: Metadata, listener: Listener) -> _Http2Call:
        self.open_calls += 1
        return _Http2Call(self, request, metadata, listener)

    async def connect(self) -> None:
        while True:
            await (link := self.link()).settled.wait()
            if not link.multiplexer.closing_reason:
                return
            await asyncio.sleep(_RECONNECT_SECS if link.multiplexer.settings_received else 0)

    async def close(self) -> None:
        for link in list(self._links):
            link.close("the connection was closed")

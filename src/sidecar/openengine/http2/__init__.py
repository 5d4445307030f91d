"""A gRPC client for one call, Generate: length-prefixed messages on a stream, and then a status.

We have our own because grpcio takes 2.7 times the Rust sidecar's CPU, and libcurl 1.8 times. It has
no TLS and no compression.
"""

import asyncio
from struct import Struct
from urllib.parse import unquote_to_bytes
from weakref import WeakSet

from sidecar.common.network import Address
from sidecar.openengine import (
    GENERATE_PATH,
    MAX_MESSAGE_BYTES,
    REFUSED,
    UNPROCESSED,
    Listener,
    Metadata,
)
from sidecar.openengine.http2.link import Link, Pacer
from sidecar.openengine.http2.multiplexer import RECEIVE_WINDOW, Code, Ending, Stream

# A status's name and details.
Status = tuple[str, str]

_PREFIX = Struct(">BI")
_PREFIX_BYTES = _PREFIX.size
_SHORT_PREFIXES = {_PREFIX_BYTES + length: _PREFIX.pack(0, length) for length in range(256)}
_STATUSES = """OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED
    INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"""
_STATUS_NAMES = {b"%d" % number: name for number, name in enumerate(_STATUSES.split())}
# gRPC's own tables, for a stream that ends without a status.
_FOR_RESET: dict[int, str] = {
    Code.REFUSED_STREAM: "UNAVAILABLE",
    Code.CANCEL: "CANCELLED",
    Code.ENHANCE_YOUR_CALM: "RESOURCE_EXHAUSTED",
    Code.INADEQUATE_SECURITY: "PERMISSION_DENIED",
}
_FOR_HTTP = {
    b"400": "INTERNAL",
    b"401": "UNAUTHENTICATED",
    b"403": "PERMISSION_DENIED",
    b"404": "UNIMPLEMENTED",
    **dict.fromkeys((b"429", b"502", b"503", b"504"), "UNAVAILABLE"),
}
_RECONNECT_SECS = 0.1
_MAX_COPIED_BYTES = 64 << 10
_CREDIT_BELOW = RECEIVE_WINDOW // 2


def prefix_of(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message))


class MessageReader:
    __slots__ = ("_awaited_bytes", "partial", "refusal")

    def __init__(self) -> None:
        # Set at the first message that cannot be taken. The messages before it are still good.
        self.refusal: Status | None = None
        self.partial = bytearray()
        self._awaited_bytes = 0

    def feed(self, data: bytes) -> list[bytes]:
        # Nearly always: one whole message, of less than 256 bytes.
        if data[:_PREFIX_BYTES] == _SHORT_PREFIXES.get(len(data)) and not self.partial:
            return [data[_PREFIX_BYTES:]]
        if self.partial:
            self.partial += data
            if len(self.partial) < self._awaited_bytes:
                return []
            data = bytes(self.partial)
            self.partial = bytearray()
            self._awaited_bytes = 0
        messages: list[bytes] = []
        start = 0
        size = len(data)
        while (body := start + _PREFIX_BYTES) <= size:
            compressed, length = _PREFIX.unpack_from(data, start)
            if compressed or length > MAX_MESSAGE_BYTES:
                self.refusal = _refusal(compressed, length)
                return messages
            if (end := body + length) > size:
                self._awaited_bytes = end - start
                break
            messages.append(data[body:end])
            start = end
        if start < size:
            self.partial += data[start:]
        return messages


def _refusal(compressed: int, length: int) -> Status:
    if compressed:
        return "INTERNAL", "a message is compressed, unasked; use --grpc-transport grpcio"
    # The error table knows this case by grpcio's words.
    return "RESOURCE_EXHAUSTED", f"message larger than max ({length} vs. {MAX_MESSAGE_BYTES})"


def foreign_reply(stream: Stream) -> Status | None:
    """The status for a reply that is not gRPC, such as a proxy's error page."""
    headers = stream.headers or {}
    http_status = headers.get(b":status", b"")
    kind = headers.get(b"content-type", b"")
    if http_status == b"200" and kind.startswith(b"application/grpc"):
        return None
    details = f"the reply is not gRPC: HTTP status {http_status!r}, content type {kind!r}"
    return _FOR_HTTP.get(http_status, "UNKNOWN"), details


def final_status(stream: Stream, *, mid_message: bool) -> Status:
    if stream.ending is Ending.RESET:
        return _FOR_RESET.get(stream.reset_code, "INTERNAL"), stream.reason
    if stream.ending is Ending.UNPROCESSED:
        return REFUSED if stream.reset_code == Code.REFUSED_STREAM else UNPROCESSED, stream.reason
    if stream.ending is not Ending.COMPLETE:
        return "UNAVAILABLE", stream.reason
    trailers = stream.trailers or {}
    if b"grpc-status" not in trailers:
        return foreign_reply(stream) or ("UNKNOWN", "the stream ended without a status")
    name = _STATUS_NAMES.get(trailers[b"grpc-status"], "UNKNOWN")
    if name != "OK":
        return name, unquote_to_bytes(trailers.get(b"grpc-message", b"")).decode(errors="replace")
    return ("INTERNAL", "the stream ended inside a message") if mid_message else ("OK", "")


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
        self._link.flush_soon()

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
            if self._stream.ending is None:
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

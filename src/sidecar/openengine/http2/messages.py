"""gRPC on a stream: length-prefixed messages, and the status at the end."""

from struct import Struct
from urllib.parse import unquote_to_bytes

from sidecar.openengine.call import MAX_MESSAGE_BYTES, REFUSED, UNPROCESSED
from sidecar.openengine.http2.frames import Code
from sidecar.openengine.http2.multiplexer import Ending, Stream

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

"""The client's side of one HTTP/2 connection (RFC 9113), without I/O: bytes in, streams out.

Each method that can change other streams returns those that have changed. The caller tells their
owners afterwards, so that an owner may open and close streams while it listens.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import lru_cache
from struct import Struct

import hpack

from sidecar.common import SidecarError
from sidecar.openengine import MAX_METADATA_BYTES

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The protocol's default, which we never raise.
MAX_FRAME_BYTES = 16384

# Plain numbers, since an enum lookup would be paid for each token.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM = ACK = 0x1
END_HEADERS = 0x4
PADDED = 0x8
HAS_PRIORITY = 0x20
MAX_31_BITS = 2**31 - 1

# Kind, flags, stream id, payload.
Frame = tuple[int, int, int, bytes]
Headers = dict[bytes, bytes]

# The first field holds the length and the kind.
_HEAD = Struct(">IBI")
_HEAD_BYTES = _HEAD.size
_PRIORITY_BYTES = 5
_MAX_KNOWN_BLOCKS = 8
_MAX_KNOWN_BYTES = 256
# What a stream that is not read may hold. The engine feels backpressure beyond it.
RECEIVE_WINDOW = 256 << 10
FIRST_WINDOW = 65535
# Bodies take turns in pieces of this size, so that a long prompt does not hold up a short one.
_TURN_BYTES = 64 << 10
_ENABLE_PUSH, _MAX_STREAMS, _STREAM_WINDOW, _MAX_FRAME, _MAX_HEADERS = range(2, 7)
_OUR_SETTINGS = {_ENABLE_PUSH: 0, _STREAM_WINDOW: RECEIVE_WINDOW, _MAX_HEADERS: MAX_METADATA_BYTES}
_SETTING = Struct(">HI")
_NUMBER = Struct(">I")
_TWO_NUMBERS = Struct(">II")
_CREDIT_AFTER_BYTES = 1 << 24


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11
    INADEQUATE_SECURITY = 12


class Violation(SidecarError):
    """The peer broke HTTP/2, and the connection cannot go on."""

    def __init__(self, what: str, code: Code = Code.PROTOCOL_ERROR) -> None:
        super().__init__(what)
        self.code = code


def frame_head(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return _HEAD.pack(length << 8 | kind, flags, stream_id)


def encode_frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return frame_head(kind, flags, stream_id, len(payload)) + payload


def encode_header_block(stream_id: int, block: bytes) -> bytes:
    frames = []
    for start in range(0, len(block), MAX_FRAME_BYTES):
        end = start + MAX_FRAME_BYTES
        flags = END_HEADERS if end >= len(block) else 0
        frames.append(
            encode_frame(CONTINUATION if start else HEADERS, flags, stream_id, block[start:end])
        )
    return b"".join(frames)


def unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise Violation("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]


def _fields(layout: Struct, payload: bytes) -> tuple[int, ...]:
    if len(payload) != layout.size:
        raise Violation("a frame has the wrong length for its kind", Code.FRAME_SIZE_ERROR)
    return layout.unpack(payload)


class FrameReader:
    def __init__(self) -> None:
        # Set at the first frame that is too long. The frames before it are still good.
        self.overrun = False
        self._partial = b""

    def feed(self, data: bytes) -> list[Frame]:
        data = self._partial + data
        frames = []
        start = 0
        size = len(data)
        while (body := start + _HEAD_BYTES) <= size:
            length_and_kind, flags, stream_id = _HEAD.unpack_from(data, start)
            if (length := length_and_kind >> 8) > MAX_FRAME_BYTES:
                self.overrun = True
                break
            if (end := body + length) > size:
                break
            frames.append((length_and_kind & 0xFF, flags, stream_id & MAX_31_BITS, data[body:end]))
            start = end
        self._partial = data[start:]
        return frames


class HeaderBlocks:
    """Joins HEADERS and CONTINUATION frames, and decodes them."""

    def __init__(self) -> None:
        # The stream whose block is not yet whole. No other frame may come meanwhile.
        self.unfinished = 0
        self.ends_stream = False
        self._block = bytearray()
        self._decoder = hpack.Decoder(MAX_METADATA_BYTES)
        # Nearly every call gets the same two blocks. Each means the same until the table changes.
        self._known: dict[bytes, Headers] = {}

    def feed(self, kind: int, flags: int, stream_id: int, payload: bytes) -> Headers | None:
        """Feed the blocks of closed streams too: each may change the shared table."""
        if self.unfinished:
            if (kind, stream_id) != (CONTINUATION, self.unfinished):
                raise Violation("a header block was interrupted")
        elif kind != HEADERS or not stream_id:
            raise Violation("a header frame is out of place")
        else:
            self.ends_stream = bool(flags & END_STREAM)
            payload = unpadded(flags, payload)
            payload = payload[_PRIORITY_BYTES if flags & HAS_PRIORITY else 0 :]
        if len(self._block) + len(payload) > MAX_METADATA_BYTES:
            raise Violation(f"headers are over {MAX_METADATA_BYTES} bytes", Code.ENHANCE_YOUR_CALM)
        self._block += payload
        self.unfinished = 0 if flags & END_HEADERS else stream_id
        return None if self.unfinished else self._decode()

    def _decode(self) -> Headers:
        block = bytes(self._block)
        self._block.clear()
        if known := self._known.get(block):
            return known
        table = self._decoder.header_table
        before = table.maxsize, tuple(table.dynamic_entries)
        try:
            headers: Headers = dict(self._decoder.decode(block, raw=True))
        except hpack.HPACKError:
            raise Violation("headers cannot be decoded", Code.COMPRESSION_ERROR) from None
        if before != (table.maxsize, tuple(table.dynamic_entries)):
            self._known.clear()
        elif len(self._known) < _MAX_KNOWN_BLOCKS and len(block) <= _MAX_KNOWN_BYTES:
            self._known[block] = headers
        return headers


class Ending(Enum):
    COMPLETE = auto()
    RESET = auto()
    # The server says that it has not acted on the request, so it is safe to send again.
    UNPROCESSED = auto()
    CONNECTION_LOST = auto()


@dataclass(eq=False, slots=True)
class Stream:
    request_headers: Sequence[tuple[str, str]]
    unsent: bytes | memoryview
    # For the multiplexer's owner to call, when it is told that this stream has news.
    on_event: Callable[[], None]
    # What follows `unsent`. Joining a large body to its prefix would take its memory twice.
    rest: bytes = b""
    # 0 until the server's stream limit lets it open.
    id: int = 0
    send_window: int = 0
    receive_window: int = RECEIVE_WINDOW

    headers: Headers | None = None
    inbox: list[bytes] = field(default_factory=list)
    trailers: Headers | None = None
    ending: Ending | None = None
    reset_code: int = 0
    reason: str = ""


# An ordered set.
Streams = dict[Stream, None]


@lru_cache(maxsize=64)
def _header_block(headers: tuple[tuple[str, str], ...]) -> bytes:
    """Without a table, a block suits any server at any time, and can be used again."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(headers, huffman=False)


class Outbox:
    """What is to be sent, within the server's settings and windows."""

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.max_frame_bytes = MAX_FRAME_BYTES
        self.stream_window = FIRST_WINDOW
        self._window = FIRST_WINDOW
        self.uploading: deque[Stream] = deque()

    def put(self, kind: int, flags: int, stream_id: int, payload: bytes = b"") -> None:
        self.pieces.append(encode_frame(kind, flags, stream_id, payload))

    def put_number(self, kind: int, stream_id: int, number: int) -> None:
        self.put(kind, 0, stream_id, _NUMBER.pack(number))

    def start(self, stream: Stream) -> None:
        block = _header_block(tuple(stream.request_headers))
        self.pieces.append(encode_header_block(stream.id, block))
        stream.send_window = self.stream_window
        self.uploading.append(stream)

    def stop(self, stream: Stream) -> None:
        if stream.unsent:
            stream.unsent = b""
            self.uploading.remove(stream)

    def increment_window(self, stream: Stream | None, amount: int) -> None:
        """A stream's window, or else the connection's. A change of settings can narrow one."""
        if stream:
            window = stream.send_window = stream.send_window + amount
        else:
            window = self._window = self._window + amount
        if window > MAX_31_BITS:
            raise Violation("a window has overflowed", Code.FLOW_CONTROL_ERROR)

    def take(self, *, with_bodies: bool = True) -> bytes:
        """The waiting frames, and one turn for each body. Call again until it gives nothing."""
        for _ in range(len(self.uploading) if with_bodies and self._window else 0):
            stream = self.uploading.popleft()
            self._put_piece_of_body(stream)
            if stream.unsent:
                self.uploading.append(stream)
        data = b"".join(self.pieces)
        self.pieces.clear()
        return data

    def _put_piece_of_body(self, stream: Stream) -> None:
        body = memoryview(stream.unsent)
        size = min(len(body), self._window, stream.send_window, self.max_frame_bytes, _TURN_BYTES)
        if size > 0:
            self._window -= size
            stream.send_window -= size
            stream.unsent = body[size:]
            if not stream.unsent:
                stream.unsent = stream.rest
                stream.rest = b""
            flags = 0 if stream.unsent else END_STREAM
            self.pieces += frame_head(DATA, flags, stream.id, size), body[:size]


class Multiplexer:
    def __init__(self, first_id: int = 1) -> None:
        self.outbox = Outbox()
        self.settings_received = False
        # Once set, no stream can be opened here.
        self.closing_reason = ""
        self._reader = FrameReader()
        self._header_blocks = HeaderBlocks()
        self._open: dict[int, Stream] = {}
        self._queued: Streams = {}
        self._changed: Streams = {}
        self._next_id = first_id
        self.max_streams = 0
        self._data_bytes = 0
        self._data_bytes_at_ack: float = 0
        self._credit_at = _CREDIT_AFTER_BYTES
        self._handlers: dict[int, Callable[[int, int, bytes], None]] = {
            RST_STREAM: self._on_reset,
            SETTINGS: self._on_settings,
            PUSH_PROMISE: self._on_push,
            PING: self._on_ping,
            GOAWAY: self._on_goaway,
            WINDOW_UPDATE: self._on_window_update,
        }
        settings = b"".join(_SETTING.pack(*setting) for setting in _OUR_SETTINGS.items())
        self.outbox.pieces.append(PREFACE)
        self.outbox.put(SETTINGS, 0, 0, settings)
        # Only the streams' own windows push back, so that one never delays another.
        self.outbox.put_number(WINDOW_UPDATE, 0, MAX_31_BITS - FIRST_WINDOW)

    @property
    def has_streams(self) -> bool:
        return bool(self._open or self._queued)

    @property
    def open_streams(self) -> int:
        return len(self._open)

    @property
    def closed(self) -> bool:
        return bool(self.closing_reason) and not self.has_streams

    @property
    def has_data_since_ping(self) -> bool:
        """What comes before the ping's reply may have been sent before the server had the ping."""
        return self._data_bytes > self._data_bytes_at_ack

    def ping(self) -> None:
        self._data_bytes_at_ack = math.inf
        self.outbox.put(PING, 0, 0, bytes(8))

    def open(self, stream: Stream) -> None:
        """Only while there is no `closing_reason`. The body must not be empty."""
        self._queued[stream] = None
        if self._next_id + 2 * len(self._queued) > MAX_31_BITS:
            self.closing_reason = "the connection has used up its stream ids"
        self._admit()

    def credit(self, stream: Stream) -> None:
        """Its inbox has been emptied, so the server may fill it again."""
        if (used := RECEIVE_WINDOW - stream.receive_window) and stream.id in self._open:
            self.outbox.put_number(WINDOW_UPDATE, stream.id, used)
            stream.receive_window = RECEIVE_WINDOW

    def cancel(self, stream: Stream) -> None:
        self._queued.pop(stream, None)
        if self._open.pop(stream.id, None):
            self.outbox.stop(stream)
            self.outbox.put_number(RST_STREAM, stream.id, Code.CANCEL)
            self._admit()

    def receive(self, data: bytes) -> Streams:
        header_blocks = self._header_blocks
        try:
            for kind, flags, stream_id, payload in self._reader.feed(data):
                if kind == DATA and not header_blocks.unfinished:
                    self._on_data(flags, stream_id, payload)
                else:
                    self._on_other(kind, flags, stream_id, payload)
            if self._reader.overrun:
                raise Violation("a frame is too long", Code.FRAME_SIZE_ERROR)
        except Violation as violation:
            self.outbox.put(GOAWAY, 0, 0, _TWO_NUMBERS.pack(0, violation.code))
            broke = f"the engine broke HTTP/2: {violation}"
            return self.lose(
                broke if self.settings_received else "the peer does not speak plaintext HTTP/2"
            )
        if self._queued:
            self._admit()
        changed = self._changed
        self._changed = {}
        return changed

    def lose(self, reason: str) -> Streams:
        self.closing_reason = reason
        for stream in (*self._open.values(), *self._queued):
            self._end(stream, Ending.CONNECTION_LOST, reason)
        changed = self._changed
        self._changed = {}
        return changed

    def _admit(self) -> None:
        while self._queued and len(self._open) < self.max_streams:
            del self._queued[stream := next(iter(self._queued))]
            stream.id = self._next_id
            self._next_id = self._next_id + 2
            self._open[stream.id] = stream
            self.outbox.start(stream)

    def _end(self, stream: Stream, ending: Ending, reason: str = "") -> None:
        self._queued.pop(stream, None)
        if self._open.pop(stream.id, None):
            if stream.unsent and ending is Ending.COMPLETE:
                self.outbox.put_number(RST_STREAM, stream.id, Code.NO_ERROR)
            self.outbox.stop(stream)
        stream.ending = ending
        stream.reason = reason
        self._changed[stream] = None

    def _stream(self, stream_id: int) -> Stream | None:
        """None for one that has closed: frames for it may still be on their way."""
        if not stream_id % 2 or stream_id >= self._next_id:
            raise Violation(f"stream {stream_id} was never opened")
        return self._open.get(stream_id)

    def _on_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        self._data_bytes += (size := len(payload))
        if self._data_bytes > self._credit_at:
            self.outbox.put_number(WINDOW_UPDATE, 0, _CREDIT_AFTER_BYTES)
            self._credit_at += _CREDIT_AFTER_BYTES
        if not (stream := self._open.get(stream_id) or self._stream(stream_id)):
            return
        stream.receive_window -= size
        if stream.receive_window < 0:
            raise Violation("a stream has overrun its window", Code.FLOW_CONTROL_ERROR)
        if stream.headers is None:
            raise Violation("data came before the headers")
        if size:
            stream.inbox.append(unpadded(flags, payload) if flags else payload)
            self._changed[stream] = None
        if flags & END_STREAM:
            self._end(stream, Ending.COMPLETE)

    def _on_other(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if not self.settings_received and (kind != SETTINGS or flags & ACK):
            raise Violation("the first frame is not SETTINGS")
        if self._header_blocks.unfinished or kind in (HEADERS, CONTINUATION):
            self._on_headers(kind, flags, stream_id, payload)
        elif stream_id and kind in (SETTINGS, PING, GOAWAY):
            raise Violation("a frame for the connection names a stream")
        elif handler := self._handlers.get(kind):  # PRIORITY and unknown kinds mean nothing to us
            handler(flags, stream_id, payload)

    def _on_headers(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        headers = self._header_blocks.feed(kind, flags, stream_id, payload)
        if headers is None or not (stream := self._stream(stream_id)):
            return
        if self._header_blocks.ends_stream:
            stream.headers = stream.headers or headers
            stream.trailers = headers
            self._end(stream, Ending.COMPLETE)
        elif stream.headers is not None:
            raise Violation("trailers do not end their stream")
        elif not headers.get(b":status", b"").startswith(b"1"):
            stream.headers = headers

    def _on_reset(self, flags: int, stream_id: int, payload: bytes) -> None:
        (code,) = _fields(_NUMBER, payload)
        if stream := self._stream(stream_id):
            stream.reset_code = code
            refused = code == Code.REFUSED_STREAM and stream.headers is None
            ending = Ending.UNPROCESSED if refused else Ending.RESET
            self._end(stream, ending, f"the engine reset the stream with code {code}")

    def _on_settings(self, flags: int, stream_id: int, payload: bytes) -> None:
        if len(payload) % _SETTING.size or (flags & ACK and payload):
            raise Violation("SETTINGS has the wrong length", Code.FRAME_SIZE_ERROR)
        if flags & ACK:
            return
        if not self.settings_received:
            self.settings_received = True
            self.max_streams = MAX_31_BITS
        for name, value in _SETTING.iter_unpack(payload):
            self._apply(name, value)
        self.outbox.put(SETTINGS, ACK, 0)

    def _apply(self, name: int, value: int) -> None:
        outbox = self.outbox
        if name == _MAX_STREAMS:
            self.max_streams = value
        elif name == _STREAM_WINDOW:
            if value > MAX_31_BITS:
                raise Violation("the initial window is too large", Code.FLOW_CONTROL_ERROR)
            for stream in self._open.values():
                outbox.increment_window(stream, value - outbox.stream_window)
            outbox.stream_window = value
        elif name == _MAX_FRAME:
            if not MAX_FRAME_BYTES <= value < 1 << 24:
                raise Violation("the frame size is out of range")
            outbox.max_frame_bytes = value

    def _on_push(self, flags: int, stream_id: int, payload: bytes) -> None:
        raise Violation("a push, although we have turned them off")

    def _on_ping(self, flags: int, stream_id: int, payload: bytes) -> None:
        _fields(_TWO_NUMBERS, payload)
        if flags & ACK:
            self._data_bytes_at_ack = self._data_bytes
        else:
            self.outbox.put(PING, ACK, 0, payload)

    def _on_goaway(self, flags: int, stream_id: int, payload: bytes) -> None:
        last_id, code = _fields(_TWO_NUMBERS, payload[: _TWO_NUMBERS.size])
        note = payload[_TWO_NUMBERS.size :][:200].decode(errors="replace")
        self.closing_reason = f"the engine sent GOAWAY with code {code}: {note}"
        late = [stream for stream in self._open.values() if stream.id > last_id & MAX_31_BITS]
        for stream in (*late, *self._queued):
            ending = Ending.UNPROCESSED if stream.headers is None else Ending.CONNECTION_LOST
            self._end(stream, ending, self.closing_reason)

    def _on_window_update(self, flags: int, stream_id: int, payload: bytes) -> None:
        if not (amount := _fields(_NUMBER, payload)[0] & MAX_31_BITS):
            raise Violation("a window grew by nothing")
        if not stream_id:
            self.outbox.increment_window(None, amount)
        elif stream := self._stream(stream_id):
            self.outbox.increment_window(stream, amount)

"""What is to be sent on one connection, within the server's settings and windows."""

from collections import deque
from functools import lru_cache
from struct import Struct

import hpack

from sidecar.openengine.http2 import frames
from sidecar.openengine.http2.frames import MAX_31_BITS, Code, Violation
from sidecar.openengine.http2.stream import Stream

FIRST_WINDOW = 65535
# Bodies take turns in pieces of this size, so that a long prompt does not hold up a short one.
_TURN_BYTES = 64 << 10
_NUMBER = Struct(">I")


@lru_cache(maxsize=64)
def _header_block(headers: tuple[tuple[str, str], ...]) -> bytes:
    """Without a table, a block suits any server at any time, and can be used again."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(headers, huffman=False)


class Outbox:
    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.max_frame_bytes = frames.MAX_FRAME_BYTES
        self.stream_window = FIRST_WINDOW
        self._window = FIRST_WINDOW
        self.uploading: deque[Stream] = deque()

    def put(self, kind: int, flags: int, stream_id: int, payload: bytes = b"") -> None:
        self.pieces.append(frames.encode(kind, flags, stream_id, payload))

    def put_number(self, kind: int, stream_id: int, number: int) -> None:
        self.put(kind, 0, stream_id, _NUMBER.pack(number))

    def start(self, stream: Stream) -> None:
        block = _header_block(tuple(stream.request_headers))
        self.pieces.append(frames.encode_header_block(stream.id, block))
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
            stream.unsent = body[size:] or b""
            flags = 0 if stream.unsent else frames.END_STREAM
            self.pieces += frames.head(frames.DATA, flags, stream.id, size), body[:size]

"""HTTP/2 frames (RFC 9113): bytes in, whole frames and header blocks out, and back."""

from enum import IntEnum
from struct import Struct

import hpack

from sidecar.common import SidecarError
from sidecar.openengine.call import MAX_METADATA_BYTES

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


def head(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return _HEAD.pack(length << 8 | kind, flags, stream_id)


def encode(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return head(kind, flags, stream_id, len(payload)) + payload


def encode_header_block(stream_id: int, block: bytes) -> bytes:
    frames = []
    for start in range(0, len(block), MAX_FRAME_BYTES):
        end = start + MAX_FRAME_BYTES
        flags = END_HEADERS if end >= len(block) else 0
        frames.append(
            encode(CONTINUATION if start else HEADERS, flags, stream_id, block[start:end])
        )
    return b"".join(frames)


def unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise Violation("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]


def fields(layout: Struct, payload: bytes) -> tuple[int, ...]:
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

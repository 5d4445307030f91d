"""Joins HEADERS and CONTINUATION frames, and decodes them."""

import hpack

from sidecar.openengine.call import MAX_METADATA_BYTES
from sidecar.openengine.http2 import frames
from sidecar.openengine.http2.frames import Code, Violation
from sidecar.openengine.http2.stream import Headers

_PRIORITY_BYTES = 5
_MAX_KNOWN_BLOCKS = 8
_MAX_KNOWN_BYTES = 256


class HeaderBlocks:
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
            if (kind, stream_id) != (frames.CONTINUATION, self.unfinished):
                raise Violation("a header block was interrupted")
        elif kind != frames.HEADERS or not stream_id:
            raise Violation("a header frame is out of place")
        else:
            self.ends_stream = bool(flags & frames.END_STREAM)
            payload = frames.unpadded(flags, payload)
            payload = payload[_PRIORITY_BYTES if flags & frames.HAS_PRIORITY else 0 :]
        if len(self._block) + len(payload) > MAX_METADATA_BYTES:
            raise Violation(f"headers are over {MAX_METADATA_BYTES} bytes", Code.ENHANCE_YOUR_CALM)
        self._block += payload
        self.unfinished = 0 if flags & frames.END_HEADERS else stream_id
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

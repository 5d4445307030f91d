"""Token ids to and from protobuf's wire form, in bulk, with no Python step for each.

Both directions leave the varints to protobuf itself, by way of the message TokenIds, whose one
field is a packed list of them.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from google.protobuf.wrappers_pb2 import UInt32Value

from sidecar.openengine.v1 import generation_pb2 as pb

_IDS_KEY = b"\x0a"
_TOKEN_EVENT_KEY = b"\x1a"
_CHOICE_0 = b"\x08\x00"
# Each token is a key, a length, a key and its id, which has up to four bytes.
_ONLY_TOKENS = re.compile(
    rb"(?:\x12(?:\x03\x08[\x80-\xff]|\x04\x08[\x80-\xff]{2}|\x02\x08|\x05\x08[\x80-\xff]{3})"
    rb"[\x00-\x7f])+"
).fullmatch
_parse_ids = pb.TokenIds.FromString

# A prompt is converted this many ids at a time, each in its own 32 bits of one large number.
_LANES = 8192


def _in_each_lane(bits: int) -> int:
    return int.from_bytes(bits.to_bytes(4, "little") * _LANES, "little")


_TOO_LARGE = _in_each_lane(0xF000_0000)
_ABOVE_EACH_BYTE = [_in_each_lane(0xFFFF_FFFF << bit & 0xFFFF_FFFF) for bit in (7, 15, 23)]
_CONTINUATION_BITS = _in_each_lane(0x0080_8080)


def _varint(number: int) -> bytes:
    return UInt32Value(value=number).SerializeToString()[1:] or b"\0"


@lru_cache(4096)
def _ids_head(size: int) -> bytes:
    return _IDS_KEY + _varint(size)


@lru_cache(4096)
def _event_head(size: int) -> bytes:
    """How a token event for choice 0 begins, if it has `size` bytes with its key and length."""
    for length in range(size - 2, max(size - 7, 0), -1):
        if len(head := _TOKEN_EVENT_KEY + _varint(length)) + length == size:
            return head + _CHOICE_0
    # No event has that size.
    return bytes(size + 1)


class PlainTokenReader:
    """Reads the commonest messages: tokens for choice 0, each with an id and nothing else."""

    def __init__(self, request_id: str) -> None:
        self._start = pb.GenerateResponse(request_id=request_id).SerializeToString()

    def read(self, payloads: Sequence[bytes]) -> tuple[list[int], int]:
        """The ids of the messages up to the first of another kind, and how many those are."""
        start = self._start
        skipped = len(start)
        bodies = []
        for payload in payloads:
            if (size := len(payload) - skipped) < 0:
                break
            head = start + _event_head(size)
            if not (payload.startswith(head) and _ONLY_TOKENS(body := payload[len(head) :])):
                break
            bodies.append(body)
        body = b"".join(bodies)
        # Keys and lengths are varints too, so every fourth is an id.
        return _parse_ids(_ids_head(len(body)) + body).ids[3::4], len(bodies)


def add_packed(target: pb.TokenIds, packed: bytes) -> bool:
    """`packed` has four little-endian bytes for each id. False if one is 2**28 or more."""
    for at in range(0, len(packed), 4 * _LANES):
        part = packed[at : at + 4 * _LANES]
        lanes = int.from_bytes(part, "little")
        if lanes & _TOO_LARGE:
            return False
        # Adding the upper bits to themselves moves them up by one, to free each byte's eighth.
        for upper_bits in _ABOVE_EACH_BYTE:
            lanes += lanes & upper_bits
        lanes |= _CONTINUATION_BITS >> 8 * (4 * _LANES - len(part))
        target.MergeFromString(_ids_head(len(part)) + lanes.to_bytes(len(part), "little"))
    return True

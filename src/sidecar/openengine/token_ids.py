"""Token ids to and from protobuf's wire form, in bulk, with no Python step for each."""

import sys
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages
from google.protobuf.wrappers_pb2 import UInt32Value

from sidecar.openengine.v1 import generation_pb2 as pb

_PROMPT_KEY = pb.GenerateRequest(token_ids={}).SerializeToString()[:1]
_IDS_KEY = b"\x0a"
_TOKEN_EVENT_KEY = b"\x1a"
_CHOICE_0 = b"\x08\x00"
_CONTINUING_BYTES = bytes(range(0x80, 0x100))

# Up to so many, protobuf writes a prompt faster than we do in bulk.
_FEW_IDS = 256
# A prompt is converted this many ids at a time, each in its own 32 bits of one large number.
_LANES = 8192


def _in_each_lane(bits: int) -> int:
    return int.from_bytes(bits.to_bytes(4, "little") * _LANES, "little")


_TOO_LARGE = _in_each_lane(0xFFE0_0000)
_ABOVE_EACH_BYTE = [_in_each_lane(0xFFFF_FFFF << bit & 0xFFFF_FFFF) for bit in (7, 15)]
_CONTINUATION_BITS = _in_each_lane(0x0080_8080)


def _merging_response() -> Any:
    """GenerateResponse, but with one `tokens`, whose `token_id` is a list. Protobuf merges a
    message that comes several times, so the ids of joined responses all land in that list."""
    file = FileDescriptorProto(name="merging.proto", syntax="proto3")
    response = file.message_type.add(name="Response").field
    response.add(name="token", number=3, type="TYPE_MESSAGE", type_name="Output")
    output = file.message_type.add(name="Output").field
    output.add(name="output_index", number=1, type="TYPE_UINT32")
    output.add(name="tokens", number=2, type="TYPE_MESSAGE", type_name="Tokens")
    tokens = file.message_type.add(name="Tokens").field
    tokens.add(name="token_id", number=1, type="TYPE_UINT32", label="LABEL_REPEATED")
    return GetMessages([file])["Response"]


_parse_merging = _merging_response().FromString


def _varint(number: int) -> bytes:
    return UInt32Value(value=number).SerializeToString()[1:] or b"\0"


@lru_cache(4096)
def _event_head(size: int) -> bytes:
    """How a token event for choice 0 begins, if it has `size` bytes with its key and length."""
    for length in range(size - 2, max(size - 7, len(_CHOICE_0)), -1):
        if len(head := _TOKEN_EVENT_KEY + _varint(length)) + length == size:
            return head + _CHOICE_0
    # No event has that size, and no message has room for this.
    return bytes(size + 1)


def _lone_token_head(id_bytes: int) -> bytes:
    """How an event with one token begins, if the token's id takes so many bytes."""
    token = pb.TokenInfo(token_id=1 << 7 * (id_bytes - 1))
    event = pb.TokenOutput(output_index=0, tokens=[token])
    return pb.GenerateResponse(token=event).SerializeToString()[:-id_bytes]


_LONE_HEAD_BYTES = len(_lone_token_head(1))
# By such an event's size: its head, and the continuation bits of the id behind that.
_LONE_TOKENS = {
    _LONE_HEAD_BYTES + id_bytes: (_lone_token_head(id_bytes), bits)
    for id_bytes, bits in enumerate((0, 0x80, 0x8080), start=1)
}


class PlainTokenReader:
    """Reads the commonest messages: tokens for choice 0, each with an id and nothing else."""

    __slots__ = ("_start",)

    def __init__(self, request_id: str) -> None:
        self._start = pb.GenerateResponse(request_id=request_id).SerializeToString()

    def read(self, payloads: Sequence[bytes]) -> tuple[list[int], int]:
        """The ids of the leading token events and their number, or nothing if one is not plain."""
        # A call into protobuf for one token would be a sixteenth of all that the token costs.
        if len(payloads) == 1:
            event = payloads[0].removeprefix(self._start)
            if lone := _LONE_TOKENS.get(len(event)):
                head, continuation_bits = lone
                varint = int.from_bytes(event[_LONE_HEAD_BYTES:], "little")
                if event.startswith(head) and varint & 0x80_8080 == continuation_bits:
                    return [varint & 0x7F | varint >> 1 & 0x3F80 | varint >> 2 & 0x1F_C000], 1
        events = []
        for payload in payloads:
            event = payload.removeprefix(self._start)
            if not event.startswith(_event_head(len(event))):
                break
            events.append(event)
        joined = b"".join(events)
        try:
            ids = _parse_merging(joined).token.tokens.token_id[:]
        except DecodeError:
            return [], 0
        # An event's head is four varints, and so is a token: a key, a length, a key and its id. Any
        # other field adds to that count, and so does a token without an id, which is how protobuf
        # writes the id 0. Only a token with two ids could offset that, and protobuf writes none.
        varints = len(joined.translate(None, _CONTINUING_BYTES))
        return (ids, len(events)) if varints == 4 * (len(events) + len(ids)) else ([], 0)


def encode_prompt(ids: Sequence[int]) -> bytes:
    """A GenerateRequest with only its prompt. Raises for what is no 32-bit whole number."""
    if len(ids) > _FEW_IDS and sys.byteorder == "little":
        packed = (ids if isinstance(ids, array) else array("I", ids)).tobytes()
        starts = range(0, len(packed), 4 * _LANES)
        parts = [padded_varints(packed[at : at + 4 * _LANES]) for at in starts]
        if all(parts):
            head = _IDS_KEY + _varint(len(packed))
            return b"".join([_PROMPT_KEY, _varint(len(head) + len(packed)), head, *parts])
    message = pb.GenerateRequest()
    message.token_ids.ids[:] = ids
    return message.SerializeToString()


def padded_varints(packed: bytes) -> bytes:
    """Protobuf lets a varint be longer than it needs, so each id keeps its four bytes. Gives
    nothing if an id is 2**21 or more."""
    lanes = int.from_bytes(packed, "little")
    if lanes & _TOO_LARGE:
        return b""
    # Adding the upper bits to themselves moves them up by one, to free each byte's eighth.
    for upper_bits in _ABOVE_EACH_BYTE:
        lanes += lanes & upper_bits
    lanes |= _CONTINUATION_BITS >> 8 * (4 * _LANES - len(packed))
    return lanes.to_bytes(len(packed), "little")

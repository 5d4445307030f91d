"""Reads the commonest message without parsing it: one token for choice 0, and nothing else.

Two such messages of a request differ only in their last bytes, the id as a varint. Any other
message takes the ordinary way.
"""

from sidecar.openengine.v1 import generation_pb2 as pb

_CONTINUATION_BITS = 0x808080


def _shape(id_bytes: int) -> tuple[bytes, int, int]:
    token = pb.TokenInfo(token_id=1 << 7 * (id_bytes - 1))
    message = pb.GenerateResponse(token=pb.TokenOutput(output_index=0, tokens=[token]))
    event = message.SerializeToString()
    return event[:-id_bytes], len(event), _CONTINUATION_BITS >> 8 * (4 - id_bytes)


# Three bytes cover a vocabulary of two million.
_SHAPES = [_shape(id_bytes) for id_bytes in (1, 2, 3)]


class LoneTokenReader:
    def __init__(self, request_id: str) -> None:
        start = pb.GenerateResponse(request_id=request_id).SerializeToString()
        self._by_length = {len(start) + size: (start + head, bits) for head, size, bits in _SHAPES}

    def read(self, payload: bytes) -> int | None:
        if shape := self._by_length.get(len(payload)):
            head, continuation_bits = shape
            if payload.startswith(head):
                varint = int.from_bytes(payload[len(head) :], "little")
                if varint & _CONTINUATION_BITS == continuation_bits:
                    return varint & 0x7F | varint >> 1 & 0x3F80 | varint >> 2 & 0x1FC000
        return None

"""TensorRT-LLM's block hashes. They form a chain, so anyone with the tokens can compute them.

The events show which of two layouts an engine has. With any other, nothing is healed. Until the
layout is known, salted blocks pass for unsalted ones. That can send a request to the wrong worker,
but never shares a cache between tenants.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from enum import Enum

HASH_BYTES = 8


class Layout(Enum):
    """The cache managers differ in how wide a token is. The value is its `struct` code."""

    PYTHON = "Q"
    CPP = "I"


def root_key(salt: str | None) -> bytes:
    """A byte says which fields the scope has. Bit 1 is the salt, whose number is made as in
    TensorRT-LLM's `_derive_reuse_salt`."""
    scope = b"\x02" + hashlib.sha256(salt.encode()).digest()[:8] if salt else b"\x00"
    return hashlib.sha256(scope).digest()


def block_hashes(
    tokens: Sequence[int], block_size: int, salt: str | None, layout: Layout
) -> Iterator[bytes]:
    """For each full block, the bytes of the hash that events give it."""
    pack = struct.Struct(f"<{block_size}{layout.value}").pack
    key = root_key(salt)
    for end in range(block_size, len(tokens) + 1, block_size):
        key = hashlib.sha256(key + pack(*tokens[end - block_size : end])).digest()
        yield key[:HASH_BYTES]


def hash_bytes(block_hash: int) -> bytes:
    return block_hash.to_bytes(HASH_BYTES, "big", signed=True)


def hash_numbers(packed: bytes | bytearray) -> list[int]:
    return list(struct.unpack(f">{len(packed) // HASH_BYTES}q", packed))


def layout_of_first_block(
    block_hash: int, tokens: Sequence[int], salt: str | None
) -> Layout | None:
    """The layout in which a prompt that starts with the block `tokens` gets that hash."""
    for layout in Layout:
        if next(block_hashes(tokens, len(tokens), salt, layout)) == hash_bytes(block_hash):
            return layout
    return None

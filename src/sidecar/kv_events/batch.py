"""Checks a batch of KV events. Dynamo skips one that it cannot decode, removals and all."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Any

import msgspec

from sidecar.errors import SidecarError

Token = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]


class _Event(msgspec.Struct, tag=True, gc=False):
    pass


class BlockStored(_Event):
    block_hashes: list[int]
    # A string is the digest of an image, in place of its tokens.
    token_ids: list[Token | str]
    block_size: int
    parent_block_hash: int | None = None
    medium: str | None = None
    lora_name: str | None = None


class BlockRemoved(_Event):
    block_hashes: list[int]
    medium: str | None = None


class AllBlocksCleared(_Event):
    pass


class _TextStored(BlockStored, tag="BlockStored"):
    token_ids: list[Token]  # type: ignore[assignment]


class _TextBatch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[_TextStored | BlockRemoved | AllBlocksCleared]
    rank: int | None = None


class _MixedBatch(_TextBatch):
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]  # type: ignore[assignment]


_decode_text = msgspec.msgpack.Decoder(_TextBatch).decode
_decode_mixed = msgspec.msgpack.Decoder(_MixedBatch).decode


class Unreadable(SidecarError):
    pass


@dataclass(frozen=True)
class Checked:
    payload: bytes
    stored_blocks: int
    # The block size of stores that were left out because it is not the registered one.
    other_block_size: int | None = None


def clearing_batch(rank: int) -> bytes:
    return msgspec.msgpack.encode([0.0, [AllBlocksCleared()], rank])


def check_batch(payload: bytes, rank: int, block_size: int) -> Checked:
    """The payload as it came, unless something in it has to be left out."""
    try:
        try:
            batch = _decode_text(payload)
        except msgspec.ValidationError:
            batch = _decode_mixed(payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Unreadable(error) from None
    if batch.rank not in (rank, None):
        raise Unreadable(f"it is from rank {batch.rank}")
    stores = [event for event in batch.events if isinstance(event, BlockStored)]
    if any(len(s.token_ids) != len(s.block_hashes) * s.block_size for s in stores):
        raise Unreadable("a store's tokens do not fill its blocks")
    other_size = next((s.block_size for s in stores if s.block_size != block_size), None)
    if other_size is not None or batch.rank is None or isinstance(batch, _MixedBatch):
        for store in stores:
            _keep_routable_blocks(store, block_size)
        kept: list[Any] = [e for e in batch.events if getattr(e, "block_hashes", True)]
        payload = msgspec.msgpack.encode([batch.time, kept, rank])
    return Checked(payload, sum(len(store.block_hashes) for store in stores), other_size)


def _keep_routable_blocks(store: BlockStored, block_size: int) -> None:
    text_tokens = len(list(takewhile(lambda token: isinstance(token, int), store.token_ids)))
    blocks = text_tokens // block_size if store.block_size == block_size else 0
    del store.block_hashes[blocks:], store.token_ids[blocks * block_size :]

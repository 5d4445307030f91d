"""Reads and orders one rank's batches of KV events. It has no I/O.

The router may know too little, but must never keep a block that the engine has dropped. Any batch
may hold a removal, so one that is missing for good means a clear.
"""

from dataclasses import dataclass
from enum import Enum
from itertools import takewhile
from typing import Annotated

import msgspec

from sidecar.common import Recent, SidecarError

# Reading takes about ten times as much memory.
MAX_BATCH_BYTES = 64 << 20
Token = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
Hash = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
# An older repeat is taken for a restart, which is safe.
_REMEMBERED_BATCHES = 16384


class _Event(msgspec.Struct, tag=True, gc=False):
    pass


class BlockStored(_Event):
    block_hashes: list[Hash]
    token_ids: list[Token]
    block_size: int
    parent_block_hash: Hash | None = None


class BlockRemoved(_Event):
    block_hashes: list[Hash]


class AllBlocksCleared(_Event):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class _MediaStored(BlockStored, tag="BlockStored"):
    # A string is the digest of an image, in place of its tokens.
    token_ids: list[Token | str]  # type: ignore[assignment]


class _TextBatch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[Event]
    rank: int | None = None


class _MediaBatch(_TextBatch):
    events: list[_MediaStored | BlockRemoved | AllBlocksCleared]  # type: ignore[assignment]


_decode_text = msgspec.msgpack.Decoder(_TextBatch).decode
_decode_media = msgspec.msgpack.Decoder(_MediaBatch).decode


class Unreadable(SidecarError):
    pass


@dataclass(frozen=True)
class Events:
    usable: list[Event]
    # The block size of stores that were left out because it is not the registered one.
    other_block_size: int | None = None


def read_batch(payload: bytes, rank: int, block_size: int) -> Events:
    if len(payload) > MAX_BATCH_BYTES:
        raise Unreadable(f"it has more than {MAX_BATCH_BYTES} bytes")
    try:
        try:
            batch = _decode_text(payload)
        except msgspec.ValidationError:
            batch = _decode_media(payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Unreadable(error) from None
    if batch.rank not in (rank, None):
        raise Unreadable(f"it is from rank {batch.rank}")
    other_size = None
    usable = []
    for event in batch.events:
        if isinstance(event, BlockStored):
            if len(event.token_ids) != len(event.block_hashes) * event.block_size:
                raise Unreadable("a store's tokens do not fill its blocks")
            if event.block_size != block_size:
                other_size = event.block_size
                continue
            if isinstance(event, _MediaStored):
                _keep_text_blocks(event)
            # Even with no block left, a store shows that its parent is there.
            if not event.block_hashes and event.parent_block_hash is None:
                continue
        usable.append(event)
    return Events(usable, other_size)


def _keep_text_blocks(store: _MediaStored) -> None:
    text = list(takewhile(lambda token: isinstance(token, int), store.token_ids))
    blocks = len(text) // store.block_size
    del store.block_hashes[blocks:]
    del store.token_ids[blocks * store.block_size :]


class Clear(Enum):
    GAP = "gap"
    LATE_START = "late_start"
    RESTART = "restart"
    UNREACHABLE = "unreachable"
    UNREADABLE = "unreadable"
    DESCRIPTORS = "descriptors"


@dataclass(frozen=True)
class Batch:
    number: int
    payload: bytes


class BatchOrder:
    def __init__(self) -> None:
        self.expected = 0
        self._engine_id: str | None = None
        # A payload holds its time, so a new engine never repeats an old one's.
        self._fingerprints: Recent[int, int] = Recent(_REMEMBERED_BATCHES)

    def set_engine(self, engine_id: str) -> list[Clear]:
        """Call on each new connection. Numbers alone can hide a restart whose start was lost."""
        before = self._engine_id
        self._engine_id = engine_id
        return [] if before in (None, engine_id) else self.start_over(Clear.RESTART)

    def notice_rewind(self, batch: Batch) -> list[Clear]:
        """Call first for each live batch. Afterwards, `is_ahead` says whether to ask for more."""
        is_repeat = self._fingerprints.get(batch.number) == hash(batch.payload)
        return [] if batch.number >= self.expected or is_repeat else self.start_over(Clear.RESTART)

    def is_ahead(self, batch: Batch) -> bool:
        return batch.number > self.expected

    def accept(self, batch: Batch) -> list[Clear | Batch]:
        """What to send. Whatever is still missing before `batch` is given up."""
        if batch.number < self.expected:
            return []
        loss = Clear.GAP if self.expected else Clear.LATE_START
        steps: list[Clear | Batch] = [loss, batch] if self.is_ahead(batch) else [batch]
        self.expected = batch.number + 1
        self._fingerprints[batch.number] = hash(batch.payload)
        return steps

    def start_over(self, cause: Clear) -> list[Clear]:
        """The replay may then rebuild what the clear removes."""
        self.expected = 0
        self._fingerprints.clear()
        return [cause]

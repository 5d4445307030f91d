"""The latest prompts, kept as proof of what the engine has cached.

TensorRT-LLM's block hashes form a chain, so anyone with the tokens can compute them. If the chain
of a prompt arrives at a block that the engine has, then the engine has every earlier block of that
prompt too, and under that prompt's salt.

The events show which of two layouts an engine's hashes have. With any other, nothing is healed.
Until the layout is known, salted blocks pass for unsalted ones. That can send a request to the
wrong worker, but never shares a cache between tenants.
"""

import asyncio
import hashlib
import logging
import struct
import time
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice, takewhile

from sidecar.common import Recent
from sidecar.openengine.token_ids import encode_prompt, padded_varints
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.kv_events.batch import BlockStored

logger = logging.getLogger(__name__)

HASH_BYTES = 8
MAX_BYTES = 32 << 20
# While nothing is missing, enough for the requests that are under way when a loss comes to light.
STANDBY_BYTES = 1 << 20
MAX_PROMPTS = 4096
# A prompt's blocks are stored when it has been computed, which a long queue can delay.
KEEP_SECS = 120
# About half a millisecond of work.
_BLOCKS_PER_TURN = 256
_PROMPTS_PER_TURN = 128
_MISMATCHES_FOR_WARNING = 8
_REMEMBERED_ORPHANS = 16384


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


@dataclass(frozen=True)
class Proof:
    """The start of a prompt, up to and including the block that was sought."""

    hashes: list[int]
    tokens: Sequence[int]
    salt: str | None


@dataclass(slots=True)
class _Chain:
    # Its iterator holds the parsed prompt, so it goes as soon as it has run out.
    rest: Iterator[bytes] | None
    hashes: bytearray = field(default_factory=bytearray)


@dataclass(slots=True, eq=False)
class _Prompt:
    # The Generate call as it was sent, so that keeping it costs no copy.
    payload: bytes
    salt: str | None
    expires_at: float
    serial: int
    chains: dict[Layout, _Chain] | None = None

    def tokens(self) -> Sequence[int]:
        return pb.GenerateRequest.FromString(self.payload).token_ids.ids


class Prompts:
    """Shared by an engine's ranks, on the event loop. Nothing is hashed until it is sought."""

    def __init__(self, block_size: int) -> None:
        # None until an event has matched one.
        self.layout: Layout | None = None
        # The ranks of which the router may lack blocks.
        self.partial_ranks: set[int] = set()
        # Of the latest checks of answers, whose prompts need not be kept.
        self.own_salts: deque[str] = deque(maxlen=2)
        self.size = 0
        self._block_size = block_size
        self._kept: deque[_Prompt] = deque()
        self._salted = 0
        self._mismatches = 0
        self._serial = 0
        # For the last block of each store without proof, the newest prompt that was tried. No
        # older one can lead to its children either.
        self._unproven: Recent[int, int] = Recent(_REMEMBERED_ORPHANS)

    def add(self, payload: bytes, salt: str | None) -> None:
        if len(payload) <= MAX_BYTES:
            self._serial += 1
            self._kept.append(_Prompt(payload, salt, time.monotonic() + KEEP_SECS, self._serial))
            self.size += len(payload)
            self._salted += salt is not None
            self.trim()

    def trim(self) -> None:
        kept = self._kept
        needed = (self.partial_ranks or self._salted) and not self._has_given_up
        limit = MAX_BYTES if needed else STANDBY_BYTES
        now = time.monotonic()
        while kept and (self.size > limit or len(kept) > MAX_PROMPTS or kept[0].expires_at < now):
            oldest = kept.popleft()
            self.size -= len(oldest.payload)
            self._salted -= oldest.salt is not None

    def forget_layout(self) -> None:
        self.layout = None
        self._mismatches = 0

    def has_salt(self, root: BlockStored, salt: str | None) -> bool:
        """For a store that has no parent."""
        tokens = root.token_ids[: self._block_size]
        layout = layout_of_first_block(root.block_hashes[0], tokens, salt)
        self._learn(layout)
        return layout is not None

    async def prove(self, store: BlockStored, *, salted_only: bool) -> Proof | None:
        """A prompt that leads to the store's parent or, if it has none, to its first block."""
        if (salted_only and not self._salted) or self._has_given_up:
            return None
        parent = store.parent_block_hash
        sought = hash_bytes(store.block_hashes[0] if parent is None else parent)
        tried = 0 if parent is None else self._unproven.pop(parent, 0)
        newest = self._serial
        untried = takewhile(lambda prompt: prompt.serial > tried, reversed(self._kept))
        candidates = [prompt for prompt in untried if prompt.salt or not salted_only]
        for count, prompt in enumerate(candidates):
            if not count % _PROMPTS_PER_TURN:
                await asyncio.sleep(0)
            for layout in [self.layout] if self.layout else Layout:
                hashes = await self._hashes_of(prompt, layout)
                # Eight given bytes do not turn up across two hashes by chance.
                if (place := hashes.find(sought)) >= 0 and not place % HASH_BYTES:
                    self._learn(layout)
                    return Proof(
                        hash_numbers(hashes[: place + HASH_BYTES]), prompt.tokens(), prompt.salt
                    )
        if store.block_hashes and not salted_only:
            self._unproven[store.block_hashes[-1]] = newest
            if not self.layout:
                await self._note_mismatch(store, candidates)
        return None

    @property
    def _has_given_up(self) -> bool:
        """A store without a parent can still show a layout, since that needs no prompt."""
        return not self.layout and self._mismatches >= _MISMATCHES_FOR_WARNING

    async def _hashes_of(self, prompt: _Prompt, layout: Layout) -> bytearray:
        prompt.chains = prompt.chains or {}
        if not (chain := prompt.chains.get(layout)):
            rest = block_hashes(prompt.tokens(), self._block_size, prompt.salt, layout)
            chain = prompt.chains[layout] = _Chain(rest)
        # Another rank may continue the same chain between two turns.
        while chain.rest:
            further = b"".join(islice(chain.rest, _BLOCKS_PER_TURN))
            chain.hashes += further
            if len(further) < _BLOCKS_PER_TURN * HASH_BYTES:
                chain.rest = None
            await asyncio.sleep(0)
        return chain.hashes

    def _learn(self, layout: Layout | None) -> None:
        if layout and not self.layout:
            logger.info("the engine's block hashes have the %s layout", layout.name.lower())
        self.layout = layout or self.layout

    async def _note_mismatch(self, store: BlockStored, prompts: list[_Prompt]) -> None:
        """Counts only a store whose tokens are in a prompt of ours. Others prove nothing."""
        block = store.token_ids[: self._block_size]
        # A token takes at least a byte, so this much of the end is tokens alone.
        in_short = encode_prompt(block)[-self._block_size :]
        in_long = padded_varints(array("I", block).tobytes()) or in_short
        for count, prompt in enumerate(prompts, start=1):
            if in_short in prompt.payload or in_long in prompt.payload:
                break
            if not count % _PROMPTS_PER_TURN:
                await asyncio.sleep(0)
        else:
            return
        self._mismatches += 1
        if self._mismatches == _MISMATCHES_FOR_WARNING:
            logger.warning(
                "the engine's block hashes have a layout that this version does not know, so "
                "blocks that the router has missed stay unknown to it until the engine stores "
                "them again; keep the replay socket on, with ample buffer_steps"
            )

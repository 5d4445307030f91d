"""What the router knows of one rank's cache, and every change that we publish to it.

The router drops a block whose parent it does not know, an orphan. And Dynamo counts a block that
is published twice as two, so that its removal would go unheard. So this keeps the list of all
published blocks, holds orphans back, and gives the router their ancestors where a prompt proves
them.

A known gap: if one step stores more than 50,000 blocks, the engine announces neither the rest nor
their removal. If such a block is healed, the router keeps it until the next clear.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from sidecar.worker.kv_events.batch import BlockRemoved, BlockStored, Event
from sidecar.worker.kv_events.prompts import Prompts
from sidecar.worker.metrics import RelayMetrics

Publish = Callable[[list[Any]], None]

# Dynamo keeps a rank's last 1,024 events, whatever their size. These bound that to about 4 MB.
BLOCKS_PER_STORE = 64
BLOCKS_PER_REMOVAL = 256
_HEARTBEAT_SECS = 4
# The router sees a lost event only by the number of the next. This one changes nothing.
_HEARTBEAT = {"type": "stored", "token_ids": [], "num_block_tokens": [], "block_hashes": []}


class View:
    """A view runs on the event loop, and yields after each event. A call that was cancelled
    half-way can be made again."""

    def __init__(
        self, rank: int, block_size: int, publish: Publish, prompts: Prompts, metrics: RelayMetrics
    ) -> None:
        self._rank = rank
        self._block_size = block_size
        self._publish = publish
        self._prompts = prompts
        self._metrics = metrics
        # Each published block's salt, with parents before their children.
        self._blocks: dict[int, str | None] = {}
        # Whether blocks were published as unsalted only because we could not compute any hash.
        self._has_guesses = False
        self._heartbeat_at: float | None = None
        prompts.partial_ranks.add(rank)

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def mark_whole(self) -> None:
        """The engine's cache is empty, as the router's view is."""
        self._prompts.partial_ranks.discard(self._rank)

    async def clear(self) -> None:
        self._prompts.partial_ranks.add(self._rank)
        await self._remove_all()

    async def apply(self, event: Event) -> None:
        if isinstance(event, BlockStored):
            await self._store(event)
        elif isinstance(event, BlockRemoved):
            await self._remove(event.block_hashes)
        else:
            await self.clear()
            self.mark_whole()

    async def withdraw_guesses(self) -> None:
        """Once the hashes' layout is known, a first block that did not fit it must have a salt."""
        if self._has_guesses and self._prompts.layout:
            await self._remove_all()

    def send_heartbeat_if_due(self) -> None:
        if self._heartbeat_at and time.monotonic() > self._heartbeat_at:
            self._send(_HEARTBEAT)

    async def _store(self, store: BlockStored) -> None:
        parent = store.parent_block_hash
        if self._has_guesses:
            await self._check_guesses(store)
        if parent is None:
            is_placed, salt = await self._salt_of_root(store)
        else:
            is_placed = parent in self._blocks or await self._heal(store)
            salt = self._blocks.get(parent)
        if is_placed:
            count = await self._add(parent, store.block_hashes, store.token_ids, salt)
            self._metrics.stored_blocks.inc(count)
        else:
            self._metrics.orphaned_blocks.inc(len(store.block_hashes))

    async def _salt_of_root(self, store: BlockStored) -> tuple[bool, str | None]:
        """Events do not carry the salt. Also says whether the router may have the block."""
        prompts = self._prompts
        for salt in (None, *prompts.own_salts):
            if prompts.has_salt(store, salt):
                await self.withdraw_guesses()
                return True, salt
        proof = await prompts.prove(store, salted_only=True)
        # The guesses must go before a block that we are sure of is published beside them.
        await self.withdraw_guesses()
        if proof:
            return True, proof.salt
        # Once the layout is known, an unmatched block has a salt, so no plain prompt can use it.
        self._has_guesses |= prompts.layout is None
        return prompts.layout is None, None

    async def _check_guesses(self, store: BlockStored) -> None:
        prompts = self._prompts
        if not (store.parent_block_hash is None and prompts.has_salt(store, None)):
            await prompts.prove(store, salted_only=self._is_whole)
        await self.withdraw_guesses()

    @property
    def _is_whole(self) -> bool:
        return self._rank not in self._prompts.partial_ranks

    async def _heal(self, orphan: BlockStored) -> bool:
        # If we missed no event, the engine left the parent out, and will not announce its removal.
        proof = await self._prompts.prove(orphan, salted_only=self._is_whole)
        if proof:
            await self.withdraw_guesses()
            count = await self._add(None, proof.hashes, proof.tokens, proof.salt)
            self._metrics.healed_blocks.inc(count)
        return proof is not None

    async def _add(
        self, parent: int | None, hashes: list[int], tokens: Sequence[Any], salt: str | None
    ) -> int:
        """Publishes those blocks of a chain that the router lacks, and counts them."""
        known = self._blocks
        size = self._block_size
        count = start = 0
        while start < len(hashes):
            if hashes[start] in known:
                start += 1
                continue
            new = hashes[start : start + BLOCKS_PER_STORE]
            if not known.keys().isdisjoint(new):
                del new[1:]
            self._send(
                {
                    "type": "stored",
                    "parent_hash": hashes[start - 1] if start else parent,
                    "block_hashes": new,
                    "token_ids": tokens[start * size : (start + len(new)) * size],
                    "num_block_tokens": [size] * len(new),
                    "cache_salt": salt,
                }
            )
            known.update(dict.fromkeys(new, salt))
            start += len(new)
            count += len(new)
            await asyncio.sleep(0)
        return count

    async def _remove(self, hashes: list[int]) -> None:
        known = self._blocks
        for start in range(0, len(hashes), BLOCKS_PER_REMOVAL):
            part = hashes[start : start + BLOCKS_PER_REMOVAL]
            if gone := [block for block in part if known.pop(block, False) is not False]:
                self._send({"type": "removed", "block_hashes": gone})
                await asyncio.sleep(0)

    async def _remove_all(self) -> None:
        while hashes := list(islice(reversed(self._blocks), BLOCKS_PER_REMOVAL)):
            self._send({"type": "removed", "block_hashes": hashes})
            for _ in hashes:
                self._blocks.popitem()
            await asyncio.sleep(0)
        # A dict never gives its room back.
        self._blocks = {}
        self._has_guesses = False

    def _send(self, event: dict[str, Any]) -> None:
        self._publish([event])
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECS

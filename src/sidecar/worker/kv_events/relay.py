"""Relays one rank: reads its stream, repairs it from the replay, and passes it to the router.

- A missing batch, or a start after the engine's, is made up from the replay socket. That is also
  asked after a silence, in case the latest batch was lost. Without one, a loss shows only when the
  next batch comes.
- When the connection drops and the engine is still the same, the router keeps what it knows for a
  while. Then the rank is cleared, and later rebuilt from the replay.
- A frontend that restarts fetches the blocks from Dynamo's index of the rank, in this process. An
  empty event after a silence shows it a loss between us and it, which it repairs from there too.
"""

import logging
from collections import deque
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from sidecar.common import printable
from sidecar.worker.kv_events.batch import Batch, BatchOrder, Clear, Unreadable, read_batch
from sidecar.worker.kv_events.sockets import SourceSockets
from sidecar.worker.kv_events.view import View
from sidecar.worker.metrics import RelayMetrics

logger = logging.getLogger(__name__)

# The engine sends no heartbeat, so only the replay can tell of a lost last batch.
_QUIET_SECS = 2
# Each brings at least the 1,000 batches that fit the engine's queue.
_REPLAY_ROUNDS = 128
_CLEAR_CAUSES = {
    Clear.GAP: "a batch is lost and cannot be replayed; set or raise replay_endpoint and "
    "buffer_steps in the engine's kv_events_config",
    Clear.LATE_START: "the engine's first batches cannot be replayed",
    Clear.RESTART: "the engine has restarted",
    Clear.UNREACHABLE: "the rank's events cannot be reached; check that the engine publishes them",
    Clear.UNREADABLE: "a batch cannot be read",
    Clear.DESCRIPTORS: "the sidecar has no file descriptor left to reach the events",
}


@dataclass(eq=False)
class Relay:
    rank: int
    block_size: int
    view: View
    metrics: RelayMetrics
    _sequence: BatchOrder = field(default_factory=BatchOrder)
    # A step leaves only once it is sent, so that a cancelled task loses none.
    _unsent: deque[Clear | Batch] = field(default_factory=deque)

    async def set_engine(self, engine_id: str) -> None:
        await self._carry_out(self._sequence.set_engine(engine_id))

    async def start_over(self, cause: Clear) -> None:
        self._unsent.clear()
        await self._carry_out(self._sequence.start_over(cause))

    async def follow(self, link: SourceSockets) -> None:
        """Runs until `link` raises."""
        await self._catch_up(link)
        while True:
            await self.view.withdraw_guesses()
            if batch := await link.next_batch(_QUIET_SECS):
                await self._take(batch, link)
            else:
                await self._catch_up(link)

    async def _take(self, batch: Batch, link: SourceSockets) -> None:
        sequence = self._sequence
        await self._carry_out(sequence.notice_rewind(batch))
        if sequence.is_ahead(batch):
            if sequence.expected:
                self.metrics.gaps.inc()
            await self._catch_up(link, until=batch)
        await self._carry_out(sequence.accept(batch))

    async def _catch_up(self, link: SourceSockets, until: Batch | None = None) -> None:
        """A reply can lose its middle or its end, so ask again while that brings anything."""
        sequence = self._sequence
        first_missing = self._sequence.expected
        for _ in range(_REPLAY_ROUNDS):
            asked = sequence.expected
            async with aclosing(link.replay(asked, unless_live=until is None)) as batches:
                async for batch in batches:
                    if sequence.is_ahead(batch) and sequence.expected > asked:
                        break
                    # The live batches up to that one are still to be read.
                    if until and batch.number > until.number:
                        break
                    if sequence.expected == first_missing > 0 and until is None:
                        self.metrics.gaps.inc()
                    await self._carry_out(sequence.accept(batch))
                    if until and not sequence.is_ahead(until):
                        break
            if sequence.expected == asked or (until and not sequence.is_ahead(until)):
                break
        if sequence.expected > first_missing:
            self.metrics.replays.inc()

    async def _carry_out(self, steps: Iterable[Clear | Batch]) -> None:
        self._unsent.extend(steps)
        while self._unsent:
            step = self._unsent[0]
            await (self._clear(step) if isinstance(step, Clear) else self._forward(step))
            self._unsent.popleft()

    async def _clear(self, cause: Clear, detail: str = "") -> None:
        await self.view.clear()
        self.metrics.clears[cause.value].inc()
        level = logging.INFO if cause in (Clear.LATE_START, Clear.RESTART) else logging.WARNING
        text = _CLEAR_CAUSES[cause] + detail
        logger.log(level, "rank %d is cleared at the router: %s", self.rank, text)

    async def _forward(self, batch: Batch) -> None:
        if batch.number == 0:
            self.view.mark_whole()
        try:
            events = read_batch(batch.payload, self.rank, self.block_size)
        except Unreadable as error:
            self.metrics.malformed.inc()
            await self._clear(Clear.UNREADABLE, f" ({printable(error, 200)})")
            return
        for event in events.usable:
            await self.view.apply(event)
        self.metrics.batches.inc()
        if (size := events.other_block_size) is not None:
            self.metrics.mismatches.inc()
            logger.error(
                "rank %d stores blocks of %d tokens, but %d is registered, so KV routing cannot "
                "use them; restart the sidecar with --kv-block-size %d",
                *(self.rank, size, self.block_size, size),
            )

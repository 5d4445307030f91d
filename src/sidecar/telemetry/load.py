"""Polls the engine's KV load, and publishes it for the frontend's busy threshold."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator

from sidecar.dynamo_io.publishers import LoadPublisher
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.settings import EngineSettings
from sidecar.openengine.v1 import server_pb2
from sidecar.telemetry.metrics import Metrics
from sidecar.telemetry.progress import Progress

logger = logging.getLogger(__name__)

# A poll costs the sidecar about as much as 25 tokens.
_POLL_SECS = 0.25
_SLOWEST_POLL_SECS = 2
STALE_SECS = 5


def _used_blocks(load: server_pb2.LoadInfo, ranks: int) -> Iterator[tuple[int, int, int]]:
    """Rank, used and total. A sum over several ranks says nothing of any one."""
    for entry in load.ranks:
        if entry.HasField("used_kv_blocks") and entry.data_parallel_rank < ranks:
            yield entry.data_parallel_rank, entry.used_kv_blocks, entry.total_kv_blocks
    if not load.ranks and ranks == 1 and load.HasField("used_kv_blocks"):
        yield 0, load.used_kv_blocks, load.total_kv_blocks


class LoadReporter:
    def __init__(
        self,
        endpoint: Endpoint,
        control: Control,
        metrics: Metrics,
        open_calls: Callable[[], Iterable[Progress]],
    ) -> None:
        self._control = control
        self._metrics = metrics
        self._open_calls = open_calls
        self._publisher = LoadPublisher(endpoint)
        self._sampled_at: dict[int, float] = {}

    async def report(self, settings: EngineSettings) -> None:
        """Runs until cancelled."""
        for rank in range(settings.ranks):
            self._metrics.set_blocks(rank, None, settings.blocks_per_rank)
        pause = _POLL_SECS
        try:
            while True:
                fresh = await self._poll(settings)
                await self._expire(settings)
                pause = _POLL_SECS if fresh else min(pause * 2, _SLOWEST_POLL_SECS)
                await asyncio.sleep(pause)
        finally:
            for rank in range(settings.ranks):
                self._metrics.set_blocks(rank, None, None)
            self._metrics.load_age.clear()

    async def _poll(self, settings: EngineSettings) -> bool:
        try:
            load = await self._control.load(_SLOWEST_POLL_SECS)
        except ControlError as error:
            logger.debug("no load sample: %s", error)
            return False
        samples = list(_used_blocks(load, settings.ranks))
        for rank, used, total in samples:
            self._sampled_at[rank] = time.monotonic()
            self._metrics.set_blocks(rank, used, total or settings.blocks_per_rank)
            await self._publisher.publish(rank, settings.in_card_blocks(used))
        return bool(samples)

    async def _expire(self, settings: EngineSettings) -> None:
        for rank, sampled_at in self._sampled_at.items():
            if rank >= settings.ranks:
                continue
            self._metrics.load_age.labels(rank).set(age := time.monotonic() - sampled_at)
            if age > STALE_SECS:
                self._metrics.set_blocks(rank, None, settings.blocks_per_rank)
                # Dynamo cannot take a value back, and a stale "busy" would keep requests away.
                await self._publisher.publish(rank, self._estimate(rank, settings))

    def _estimate(self, rank: int, settings: EngineSettings) -> int:
        calls = (call for call in self._open_calls() if call.rank(settings.ranks) == rank)
        block_size = settings.card_block_size or settings.block_size or 1
        return sum(math.ceil((call.prompt_tokens + call.tokens) / block_size) for call in calls)

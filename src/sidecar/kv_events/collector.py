"""Keeps a connected relay on each source of the current engine."""

import asyncio
import itertools
import logging
import math
import time
from contextlib import closing

import zmq
import zmq.asyncio
from dynamo.runtime import Endpoint

from sidecar.kv_events.relay import Relay
from sidecar.kv_events.router_sink import RouterSink
from sidecar.kv_events.sequence import Clear
from sidecar.kv_events.sockets import Disconnected, Link
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.settings import Feed, Source
from sidecar.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_RETRY_SECS = 0.25
_IDENTITY_TIMEOUT_SECS = 30
_PATIENCE_SECS = 10


class Collector:
    def __init__(self, endpoint: Endpoint, control: Control, metrics: Metrics) -> None:
        self._endpoint = endpoint
        self._control = control
        self._metrics = metrics
        self._context = zmq.asyncio.Context()
        self._shape: object = None
        self._sinks: list[RouterSink] = []
        self._relays: dict[int, Relay] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def collect(self, feed: Feed | None, engine_id: str, leader: int | None = None) -> None:
        """Replaces whatever was collected before. `leader` is the worker to publish for."""
        await self._stop_reading()
        # Done here and not on connecting, since the new engine may never be reached.
        for relay in self._relays.values():
            await relay.meet(engine_id)
        shape = feed and ([source.rank for source in feed.sources], feed.block_size, leader)
        if shape != self._shape:
            self._close_sinks()
            self._shape = shape
        if feed is None:
            return
        for source in feed.sources:
            if source.rank not in self._relays:
                self._add_relay(source.rank, feed.block_size, leader)
            self._tasks.append(asyncio.create_task(self._stay_connected(source)))
            replay = f"replay at {source.replay}" if source.replay else "no replay"
            logger.info(
                "relaying KV events of rank %d from %s (%s; named by %s), %d tokens a block",
                *(source.rank, source.live, replay, feed.origin, feed.block_size),
            )

    async def close(self) -> None:
        await self._stop_reading()
        self._close_sinks()
        self._context.term()

    def _add_relay(self, rank: int, block_size: int, leader: int | None) -> None:
        sink = RouterSink(
            zmq.Context.shadow(self._context.underlying),
            self._endpoint,
            rank,
            block_size,
            worker_id=leader,
        )
        self._sinks.append(sink)
        self._relays[rank] = Relay(rank, block_size, sink.send, self._metrics.relay(rank))

    async def _stop_reading(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._tasks.clear()

    def _close_sinks(self) -> None:
        for sink in self._sinks:
            sink.close()
        for rank in self._relays:
            self._metrics.forget_relay(rank)
        self._sinks.clear()
        self._relays.clear()

    async def _stay_connected(self, source: Source) -> None:
        relay = self._relays[source.rank]
        metrics = self._metrics.relay(source.rank)
        give_up_at = time.monotonic() + _PATIENCE_SECS
        # ZMQ tries only a name's first address, and the engine may listen on either family.
        for ipv6 in itertools.cycle((False, True)):
            try:
                with closing(Link(self._context, source, metrics.malformed.inc, ipv6=ipv6)) as link:
                    await link.connect()
                    await relay.meet(await self._engine_id())
                    metrics.connected.set(1)
                    try:
                        await relay.follow(link)
                    finally:
                        metrics.connected.set(0)
                        give_up_at = time.monotonic() + _PATIENCE_SECS
            except Disconnected:
                if time.monotonic() > give_up_at:
                    give_up_at = math.inf
                    logger.warning(
                        "nothing answers at %s, rank %d's source", source.live, source.rank
                    )
                    await relay.start_over(Clear.UNREACHABLE)
            except Exception:
                logger.exception("rank %d's relay failed, and starts again", source.rank)
                await relay.start_over(Clear.UNREADABLE)
                await asyncio.sleep(_PATIENCE_SECS)
            await asyncio.sleep(_RETRY_SECS)

    async def _engine_id(self) -> str:
        """An engine publishes before its gRPC port opens. Batches queue meanwhile."""
        while True:
            try:
                return (await self._control.server_info(_IDENTITY_TIMEOUT_SECS)).instance_id
            except ControlError:
                await asyncio.sleep(_RETRY_SECS)

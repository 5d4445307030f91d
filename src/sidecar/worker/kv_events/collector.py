"""Keeps a connected relay on each source of the current engine."""

import asyncio
import errno
import itertools
import logging
import math
import time
from contextlib import closing, suppress

import zmq
import zmq.asyncio

from sidecar.common import POLL_SECS, REPLY_SECS, descriptors, printable
from sidecar.common.tasks import cancel_all, every, spawn
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint, KvPublisher
from sidecar.openengine.control import Control, ControlError
from sidecar.worker.kv_events.batch import Clear
from sidecar.worker.kv_events.prompts import Prompts
from sidecar.worker.kv_events.relay import Relay
from sidecar.worker.kv_events.sockets import Backlog, Disconnected, SourceSockets
from sidecar.worker.kv_events.sources import Feed, Source
from sidecar.worker.kv_events.view import View
from sidecar.worker.memory import MemoryBudget
from sidecar.worker.metrics import Metrics

logger = logging.getLogger(__name__)

# A rank takes up to seven, and the default is 1,023.
_MAX_SOCKETS = 16384
# Ours and those of Dynamo's publisher.
_RANK_BYTES = 10 << 20
_BLOCK_BYTES = 210


class Collector:
    """Owns each rank's relay, view and publisher, on the event loop."""

    def __init__(
        self, endpoint: Endpoint, control: Control, metrics: Metrics, limit_mib: int
    ) -> None:
        # Here, since a relay-only sidecar has no other owner for it.
        self.budget = MemoryBudget(limit_mib)
        self._endpoint = endpoint
        self._control = control
        self._metrics = metrics
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._backlog = Backlog(self.budget)
        self._shape: object = None
        self._last_engine_id: str | None = None
        # While there are any, each Generate call is to be added before it is sent.
        self.prompts: Prompts | None = None
        self._views: dict[View, KvPublisher] = {}
        self._relays: dict[int, Relay] = {}
        self._tasks: list[asyncio.Future[None]] = []

    async def collect(self, feed: Feed | None, engine_id: str, leader: int | None = None) -> None:
        """Replaces whatever was collected before. `leader` is the worker to publish for."""
        await self._stop_reading()
        # Done here and not on connecting, since the new engine may never be reached.
        for relay in self._relays.values():
            await relay.set_engine(engine_id)
        shape = feed and ([source.rank for source in feed.sources], feed.block_size, leader)
        if shape != self._shape:
            self._close_publishers()
            self._shape = shape
        if feed is None:
            return
        self.prompts = self.prompts or Prompts(feed.block_size)
        if engine_id != self._last_engine_id:
            self._last_engine_id = engine_id
            self.prompts.forget_layout()
        self._tasks.append(
            spawn(every(POLL_SECS, self.prompts.trim, self._count, self._send_heartbeats))
        )
        for source in feed.sources:
            if source.rank not in self._relays:
                self._add_relay(source.rank, feed.block_size, leader, self.prompts)
            self._tasks.append(spawn(self._stay_connected(source)))
            replay = f"replay at {source.replay}" if source.replay else "no replay"
            logger.info(
                "relaying KV events of rank %d from %s (%s; named by %s), %d tokens a block",
                *(source.rank, source.live, replay, feed.origin, feed.block_size),
            )

    async def close(self) -> None:
        await self._stop_reading()
        self._close_publishers()
        self._context.term()

    def _add_relay(self, rank: int, block_size: int, leader: int | None, prompts: Prompts) -> None:
        publisher = KvPublisher(self._endpoint, rank, block_size, leader)
        metrics = self._metrics.relay(rank)
        view = View(rank, block_size, publisher.publish, prompts, metrics)
        self._views[view] = publisher
        self._relays[rank] = Relay(rank, block_size, view, metrics)

    def _count(self) -> None:
        # Prompts take twice their size while they are hashed.
        self.budget.shares["prompts for healing"] = 2 * self.prompts.size if self.prompts else 0
        blocks = sum(view.block_count for view in self._views)
        self.budget.set_aside(_RANK_BYTES * len(self._views) + _BLOCK_BYTES * blocks)

    def _send_heartbeats(self) -> None:
        # A publisher ends with Dynamo's runtime, which others report.
        with suppress(DynamoError):
            for view in self._views:
                view.send_heartbeat_if_due()

    async def _stop_reading(self) -> None:
        await cancel_all(self._tasks)
        self._tasks.clear()

    def _close_publishers(self) -> None:
        for publisher in self._views.values():
            publisher.close()
        for rank in self._relays:
            self._metrics.kv_connected.remove(rank)
        self._views.clear()
        self.prompts = None
        self._relays.clear()
        self._count()

    async def _stay_connected(self, source: Source) -> None:
        relay = self._relays[source.rank]
        metrics = self._metrics.relay(source.rank)
        give_up_at = time.monotonic() + REPLY_SECS
        # ZMQ tries only a name's first address, and the engine may listen on either family.
        for ipv6 in itertools.cycle((False, True)):
            try:
                link = SourceSockets(
                    self._context, self._backlog, source, metrics.malformed.inc, ipv6=ipv6
                )
                with closing(link):
                    await link.connect()
                    await relay.set_engine(await self._engine_id())
                    metrics.connected.set(1)
                    try:
                        await relay.follow(link)
                    finally:
                        metrics.connected.set(0)
                        give_up_at = time.monotonic() + REPLY_SECS
            except DynamoError as error:
                logger.warning("rank %d's events cannot be published: %s", source.rank, error)
                with suppress(DynamoError):  # the clear stays queued
                    await relay.start_over(Clear.UNREADABLE)
                await asyncio.sleep(REPLY_SECS)
            except (Disconnected, zmq.ZMQError, OSError) as error:
                if time.monotonic() > give_up_at:
                    give_up_at = math.inf
                    with suppress(DynamoError):
                        await self._give_up(source, error)
            await asyncio.sleep(POLL_SECS)

    async def _give_up(self, source: Source, error: Exception) -> None:
        lacks_descriptor = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
        cause = Clear.DESCRIPTORS
        if not lacks_descriptor and descriptors.are_free(2):
            cause = Clear.UNREACHABLE
            detail = f": {printable(error)}" if error.args else ""
            logger.warning(
                "nothing answers at %s, rank %d's source%s", source.live, source.rank, detail
            )
        await self._relays[source.rank].start_over(cause)

    async def _engine_id(self) -> str:
        """An engine publishes before its gRPC port opens. Batches queue meanwhile."""
        while True:
            try:
                return (await self._control.server_info(REPLY_SECS)).instance_id
            except ControlError:
                await asyncio.sleep(POLL_SECS)

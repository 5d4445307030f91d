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
from dynamo.llm import KvEventPublisher
from dynamo.runtime import Endpoint

from sidecar.common import descriptors
from sidecar.kv_events.prompts import Prompts
from sidecar.kv_events.relay import Relay
from sidecar.kv_events.sequence import Clear
from sidecar.kv_events.sockets import Disconnected, Link
from sidecar.kv_events.view import View
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.settings import Feed, Source
from sidecar.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_RETRY_SECS = 0.25
_IDENTITY_TIMEOUT_SECS = 30
_UNREACHABLE_SECS = 10
_TICK_SECS = 1
# A rank takes up to seven, and the default is 1,023.
_MAX_SOCKETS = 16384


class Collector:
    """Owns each rank's relay, view and publisher, on the event loop."""

    def __init__(self, endpoint: Endpoint, control: Control, metrics: Metrics) -> None:
        self._endpoint = endpoint
        self._control = control
        self._metrics = metrics
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._shape: object = None
        self._last_engine_id: str | None = None
        self._prompts: Prompts | None = None
        self._publishers: list[KvEventPublisher] = []
        self._views: list[View] = []
        self._relays: dict[int, Relay] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def note_prompt(self, payload: bytes, salt: str | None) -> None:
        """`payload` is a Generate call that is about to be sent."""
        if self._prompts:
            self._prompts.add(payload, salt)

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
        self._prompts = self._prompts or Prompts(feed.block_size)
        if engine_id != self._last_engine_id:
            self._last_engine_id = engine_id
            self._prompts.forget_layout()
        self._tasks.append(asyncio.create_task(self._tick(self._prompts)))
        for source in feed.sources:
            if source.rank not in self._relays:
                self._add_relay(source.rank, feed.block_size, leader, self._prompts)
            self._tasks.append(asyncio.create_task(self._stay_connected(source)))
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
        publisher = KvEventPublisher(
            self._endpoint,
            worker_id=leader,
            kv_block_size=block_size,
            dp_rank=rank,
            # It gives the cache's contents to a new frontend, or to one that has missed an event.
            enable_local_indexer=True,
        )
        metrics = self._metrics.relay(rank)
        view = View(rank, block_size, publisher.publish_batch, prompts, metrics)
        self._publishers.append(publisher)
        self._views.append(view)
        self._relays[rank] = Relay(rank, block_size, view, metrics)

    async def _tick(self, prompts: Prompts) -> None:
        while True:
            await asyncio.sleep(_TICK_SECS)
            prompts.trim()
            # A publisher ends with Dynamo's runtime, which others report.
            with suppress(Exception):
                for view in self._views:
                    view.send_heartbeat_if_due()

    async def _stop_reading(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._tasks.clear()

    def _close_publishers(self) -> None:
        for publisher in self._publishers:
            publisher.shutdown()
        for rank in self._relays:
            self._metrics.forget_relay(rank)
        self._publishers.clear()
        self._views.clear()
        self._prompts = None
        self._relays.clear()

    async def _stay_connected(self, source: Source) -> None:
        relay = self._relays[source.rank]
        metrics = self._metrics.relay(source.rank)
        give_up_at = time.monotonic() + _UNREACHABLE_SECS
        # ZMQ tries only a name's first address, and the engine may listen on either family.
        for ipv6 in itertools.cycle((False, True)):
            try:
                with closing(Link(self._context, source, metrics.malformed.inc, ipv6=ipv6)) as link:
                    await link.connect()
                    await relay.set_engine(await self._engine_id())
                    metrics.connected.set(1)
                    try:
                        await relay.follow(link)
                    finally:
                        metrics.connected.set(0)
                        give_up_at = time.monotonic() + _UNREACHABLE_SECS
            except Exception as error:
                lacks_descriptor = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
                if not (lacks_descriptor or isinstance(error, Disconnected)):
                    logger.exception("rank %d's relay failed, and starts again", source.rank)
                    await relay.start_over(Clear.UNREADABLE)
                    await asyncio.sleep(_UNREACHABLE_SECS)
                elif time.monotonic() > give_up_at:
                    give_up_at = math.inf
                    await self._give_up(source, lacks_descriptor or not descriptors.are_free(2))
            await asyncio.sleep(_RETRY_SECS)

    async def _give_up(self, source: Source, lacks_descriptor: bool) -> None:
        if not lacks_descriptor:
            logger.warning("nothing answers at %s, rank %d's source", source.live, source.rank)
        cause = Clear.DESCRIPTORS if lacks_descriptor else Clear.UNREACHABLE
        await self._relays[source.rank].start_over(cause)

    async def _engine_id(self) -> str:
        """An engine publishes before its gRPC port opens. Batches queue meanwhile."""
        while True:
            try:
                return (await self._control.server_info(_IDENTITY_TIMEOUT_SECS)).instance_id
            except ControlError:
                await asyncio.sleep(_RETRY_SECS)

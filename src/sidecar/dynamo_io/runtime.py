"""Dynamo's runtime, and an endpoint on it: its instances, its calls, and what it publishes."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Protocol

from dynamo._core import FirstTokenSource
from dynamo.llm import FpmDirectPublisher, KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Client, Context, DistributedRuntime

from sidecar.common import POLL_SECS, REPLY_SECS
from sidecar.dynamo_io.errors import NoAnswer, NotRegistered, bounded, typed_errors
from sidecar.dynamo_io.servers import Planes

__all__ = ["Context", "FirstTokenSource"]

# Workaround, to 1.7: a send blocks once 128 chunks wait for its client. This many never do.
UNBLOCKED_SENDS = 32
# Dynamo's own limit on open requests.
REQUEST_LIMIT = 10_000


class Sender(Protocol):
    """Dynamo passes one to a handler that has a parameter named `response_sender`."""

    def send(self, chunk: dict[str, Any]) -> None:
        """Raises RuntimeError when the client has gone, and ValueError for a bad chunk."""

    def close(self) -> None:
        """It does nothing after `close_with_error`."""

    def close_with_error(self, message: str) -> None: ...


def client_has_gone(error: Exception) -> bool:
    """Workaround, to 1.7: only the text tells this from another failure to send."""
    return "response stream is closed" in str(error)


def limit_requests(count: int) -> None:
    """Workaround, to 1.7: Dynamo opens an answer's connection before we see its request, so only
    its own limit is quick enough for a burst. tests/e2e/test_limits.py holds it to that."""
    os.environ.setdefault("DYN_TCP_WORKER_POOL_SIZE", str(count))
    os.environ.setdefault("DYN_TCP_WORK_QUEUE_SIZE", "16")


def round_trip() -> "asyncio.Future[bool]":
    """Done as soon as one of the runtime's threads has run a task."""
    context = Context()
    context.stop_generating()
    return context.async_killed_or_stopped()


class Runtime:
    def __init__(self, planes: Planes) -> None:
        """Waits for etcd and NATS, and lets no other thread run meanwhile."""
        self.planes = planes
        with typed_errors(ValueError):
            self.native = DistributedRuntime(asyncio.get_running_loop(), **planes._asdict())
        self.set_live = self.native.set_health_status
        # At /engine/NAME on DYN_SYSTEM_PORT.
        self.add_route = self.native.register_engine_route
        self.shutdown = self.native.shutdown


class Endpoint:
    def __init__(self, runtime: Runtime, path: str) -> None:
        self.runtime = runtime
        self.path = path
        self.native = runtime.native.endpoint(path)
        self.worker_id = self.native.connection_id()
        self.add_metrics = self.native.metrics.register_prometheus_expfmt_callback
        self._client: Client | None = None
        self._siblings: dict[str, Endpoint] = {}

    def sibling(self, name: str) -> "Endpoint":
        """Made once, since Dynamo never frees an endpoint."""
        if name not in self._siblings:
            self._siblings[name] = Endpoint(self.runtime, f"{self.path.rpartition('.')[0]}.{name}")
        return self._siblings[name]

    @property
    def instances(self) -> list[int]:
        """The workers that discovery lists, once `watch` has been called."""
        return self._client.instance_ids() if self._client else []

    @property
    def lists_us(self) -> bool:
        return self.worker_id in self.instances

    async def watch(self) -> Client:
        self._client = self._client or await bounded(self.native.client())
        return self._client

    async def add_instance(self) -> None:
        await bounded(self.native.register_endpoint_instance())

    async def remove_instance(self) -> None:
        await bounded(self.native.unregister_endpoint_instance())

    async def find(self, key: str, value: str, timeout_secs: float) -> int | None:
        """The worker whose card has this in its runtime data."""
        client = await self.watch()
        with typed_errors():
            try:
                return await client.wait_for_instance_by_runtime_data(key, value, timeout_secs)
            except TimeoutError:
                return None

    async def ask(
        self, worker_id: int, timeout_secs: float, request: object = None, name: str | None = None
    ) -> list[Any]:
        """The worker sees `name` as the request's id."""
        context = Context(name)

        async def replies() -> list[Any]:
            client = await self.watch()
            await client.wait_for_instances()
            stream = await client.direct(request or {}, worker_id, False, context)
            return [reply async for reply in stream]

        try:
            with typed_errors(ValueError):
                return await asyncio.wait_for(replies(), timeout_secs)
        except (NoAnswer, asyncio.CancelledError):
            context.stop_generating()
            raise

    async def stream(
        self, worker_id: int, request: object, context: Context
    ) -> AsyncGenerator[Any, None]:
        """Returns once the worker has the request."""
        client = await self.watch()
        with typed_errors(ValueError):
            call = client.direct(request, worker_id, False, context)
            stream = await asyncio.wait_for(call, REPLY_SECS)

        async def replies() -> AsyncGenerator[Any, None]:
            with typed_errors(ValueError):
                async for reply in stream:
                    yield reply

        return replies()

    async def serve(self, handler: Callable[..., AsyncIterator[Any]], **options: Any) -> None:
        """Adds our instance as soon as discovery takes it. Returns when the runtime has ended."""
        while True:
            with suppress(NotRegistered), typed_errors():
                await self.native.serve_endpoint(handler, **options)
                return
            await asyncio.sleep(2 * POLL_SECS)


class KvPublisher:
    def __init__(self, endpoint: Endpoint, rank: int, block_size: int, leader: int | None) -> None:
        """`leader` is another worker to publish for."""
        with typed_errors():
            self._native = KvEventPublisher(
                endpoint.native,
                worker_id=leader,
                kv_block_size=block_size,
                dp_rank=rank,
                # The indexer gives the cache's contents to a frontend that is new, or has a gap.
                enable_local_indexer=True,
            )
        self.close = self._native.shutdown

    def publish(self, events: list[Any]) -> None:
        with typed_errors():
            self._native.publish_batch(events)


class LoadPublisher:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._native: WorkerMetricsPublisher | None = None

    async def publish(self, rank: int, used_blocks: int) -> None:
        if self._native is None:
            native = WorkerMetricsPublisher()
            await bounded(native.create_endpoint(self._endpoint.native))
            self._native = native
        with typed_errors():
            self._native.publish(rank, kv_used_blocks=used_blocks)


class StepPublisher:
    def __init__(self, endpoint: Endpoint, ranks: int) -> None:
        with typed_errors():
            self._native = FpmDirectPublisher(endpoint.native, str(endpoint.worker_id), ranks)
        self.close = self._native.shutdown

    def publish(self, rank: int, fields: dict[str, Any]) -> None:
        with typed_errors():
            self._native.publish(dp_rank=rank, **fields)

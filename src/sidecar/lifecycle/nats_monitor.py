"""Watches a request plane on NATS. Dynamo's client would wait minutes before it noticed a fault."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from dynamo.runtime import Client

from sidecar.config import Config
from sidecar.lifecycle.health import Check, Health
from sidecar.lifecycle.runtime import Dynamo
from sidecar.lifecycle.servers import NatsCheck
from sidecar.serving.handler import Handler

_POLL_SECS = 2
# Dynamo's client may wait this long before it connects again.
_RECONNECT_SECS = 4
# Dynamo logs three lines for each, so they are rare.
_PING_AFTER_SECS = 12
_PING_TIMEOUT_SECS = 3
# After a failed call, Dynamo's own client avoids the instance for 5 s.
_SECOND_PING_AFTER_SECS = 6


async def _answer_ping(request: object) -> AsyncIterator[bool]:
    yield True


class NatsMonitor:
    """Owns the request plane's part of the health, on the event loop.

    A request that arrives proves the plane, so a busy worker never has to ask.
    """

    def __init__(
        self,
        config: Config,
        dynamo: Dynamo,
        health: Health,
        handler: Handler,
        restart: Callable[[str], None],
    ) -> None:
        component = config.endpoint_path.rpartition(".")[0]
        self._endpoint = dynamo.runtime.endpoint(f"{component}.sidecar_ping")
        self._health = health
        self._handler = handler
        self._restart = restart
        self._servers = NatsCheck()
        self._client: Client | None = None
        self._ping_due = 0.0
        self._lost_pings = 0

    async def run(self) -> None:
        """Runs until cancelled."""
        self._serving = asyncio.ensure_future(self._endpoint.serve_endpoint(_answer_ping))
        # Learns how the server greets, and who else is in its cluster.
        await self._servers.problem()
        self._note_success()
        while True:
            received = self._handler.received_requests
            await asyncio.sleep(_POLL_SECS)
            if received != self._handler.received_requests:
                self._note_success()
            elif await self._servers.problem() and (problem := await self._servers.problem()):
                if received == self._handler.received_requests:
                    await self._wait_out(problem)
            elif time.monotonic() >= self._ping_due:
                await self._check_own_connection()

    def _note_success(self) -> None:
        self._lost_pings = 0
        self._ping_due = time.monotonic() + _PING_AFTER_SECS

    async def _wait_out(self, problem: str) -> None:
        self._health.report(Check.REQUEST_PLANE, problem)
        while await self._servers.problem():
            await asyncio.sleep(_POLL_SECS / 4)
        await asyncio.sleep(_RECONNECT_SECS)
        self._health.report(Check.REQUEST_PLANE, None)
        self._note_success()

    async def _check_own_connection(self) -> None:
        try:
            await asyncio.wait_for(self._ping(), _PING_TIMEOUT_SECS)
        except Exception:  # Dynamo raises plain ones
            self._lost_pings += self._listed()
            self._ping_due = time.monotonic() + _SECOND_PING_AFTER_SECS
        else:
            self._note_success()
        if self._lost_pings >= 2:
            self._restart("no request gets through NATS, although a server is there")

    def _listed(self) -> bool:
        """Dynamo calls only what discovery lists, which on Kubernetes an unready pod is not."""
        return bool(self._client and self._endpoint.connection_id() in self._client.instance_ids())

    async def _ping(self) -> None:
        self._client = self._client or await self._endpoint.client()
        await self._client.wait_for_instances()
        async for _ in await self._client.direct({}, self._endpoint.connection_id()):
            pass

"""Watches a request plane on NATS. Dynamo's client would wait minutes before it noticed a fault."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from sidecar.common import REPLY_SECS
from sidecar.common.tasks import spawn
from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.dynamo_io.servers import NatsCheck
from sidecar.worker.health.states import Check, Health
from sidecar.worker.requests.handler import Handler

_POLL_SECS = 2
# Dynamo's client may wait this long before it connects again.
_RECONNECT_SECS = 4
# Dynamo logs three lines for each, so they are rare.
_PING_AFTER_SECS = 12
# After a failed call, Dynamo's own client avoids the instance for 5 s.
_SECOND_PING_AFTER_SECS = 6


async def _answer_ping(request: object) -> AsyncIterator[bool]:
    yield True


@dataclass
class NatsMonitor:
    """Owns the request plane's part of the health, on the event loop.

    A request that arrives proves the plane, so a busy worker never has to ask.
    """

    endpoint: Endpoint
    health: Health
    handler: Handler
    restart: Callable[[str], None]
    _servers: NatsCheck = field(default_factory=NatsCheck)
    _ping_due: float = 0
    _lost_pings: int = 0

    async def run(self) -> None:
        """Runs until cancelled."""
        # It outlasts us, and ends with the runtime.
        self._serving = spawn(self._serve_pings())
        # Learns how the server greets, and who else is in its cluster.
        await self._servers.problem()
        self._note_success()
        while True:
            received = self.handler.received_requests
            await asyncio.sleep(_POLL_SECS)
            if received != self.handler.received_requests:
                self._note_success()
            elif await self._servers.problem() and (problem := await self._servers.problem()):
                if received == self.handler.received_requests:
                    await self._wait_out(problem)
            elif time.monotonic() >= self._ping_due:
                await self._check_own_connection()

    async def _serve_pings(self) -> None:
        while True:
            with suppress(DynamoError):  # the discovery monitor reports it
                return await self.endpoint.serve(_answer_ping)
            await asyncio.sleep(_POLL_SECS)

    def _note_success(self) -> None:
        self._lost_pings = 0
        self._ping_due = time.monotonic() + _PING_AFTER_SECS

    async def _wait_out(self, problem: str) -> None:
        self.health.report(Check.REQUEST_PLANE, problem)
        while await self._servers.problem():
            await asyncio.sleep(_POLL_SECS / 4)
        await asyncio.sleep(_RECONNECT_SECS)
        self.health.report(Check.REQUEST_PLANE, None)
        self._note_success()

    async def _check_own_connection(self) -> None:
        try:
            await self.endpoint.ask(self.endpoint.worker_id, REPLY_SECS)
        except DynamoError:
            # Dynamo calls only what discovery lists, which on Kubernetes an unready pod is not.
            self._lost_pings += self.endpoint.lists_us
            self._ping_due = time.monotonic() + _SECOND_PING_AFTER_SECS
        else:
            self._note_success()
        if self._lost_pings >= 2:
            self.restart("no request gets through NATS, although a server is there")

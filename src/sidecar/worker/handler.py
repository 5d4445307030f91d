"""The request handler that Dynamo calls."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from dynamo._core import Context

from sidecar.telemetry.metrics import Metrics
from sidecar.text import printable
from sidecar.translate.errors import Failure, Verdict
from sidecar.translate.request import Target
from sidecar.translate.stream import Chunk
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.egress import Egress, Outlet, Sender
from sidecar.worker.exchange import Exchange
from sidecar.worker.roles import Arrival, Starter
from sidecar.worker.yielding import YieldingOutlet

logger = logging.getLogger(__name__)


class Handler:
    # Set before the endpoint is served, and again for each new engine.
    target: Target

    def __init__(self, dispatcher: Dispatcher, role: Starter, metrics: Metrics) -> None:
        self.open_requests = 0
        self.received_requests = 0
        self._dispatcher, self._role = dispatcher, role
        self._outcomes, self._egress = metrics.requests, Egress()

    async def generate(
        self, request: Any, context: Context, response_sender: Sender | None = None
    ) -> AsyncIterator[Chunk]:
        """Dynamo passes a sender because of the parameter's name. Its canary passes none."""
        if response_sender is not None:
            self.received_requests += 1
            await self._answer(request, context, self._egress.outlet(response_sender))
            response_sender.close()
            return
        outlet = YieldingOutlet()
        async with aclosing(outlet.chunks_of(self._answer(request, context, outlet))) as chunks:
            async for chunk in chunks:
                yield chunk

    def close(self) -> None:
        self._egress.close()

    async def _answer(self, request: Any, context: Context, outlet: Outlet) -> None:
        self.open_requests += 1
        outcome = "cancelled"
        try:
            ending = await self._run(request, context, outlet)
            outcome = (
                await self._report(ending, context, outlet)
                if isinstance(ending, Failure)
                else ending
            )
            delivered = asyncio.Event()
            outlet.after_backlog(delivered.set)
            await delivered.wait()
        finally:
            self.open_requests -= 1
            self._outcomes[outcome].inc()

    async def _run(self, raw: Any, context: Context, outlet: Outlet) -> Failure | str:
        """What went wrong, or else the outcome."""
        try:
            exchange = self._start(raw, context, outlet)
        except Failure as failure:
            return failure
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: exchange.cancel(killed=context.is_killed()))
        try:
            await exchange.answered.wait()
        finally:
            stopped.cancel()
            exchange.cancel()
        return "cancelled" if exchange.cancelled else exchange.failure or "completed"

    def _start(self, raw: Any, context: Context, outlet: Outlet) -> Exchange:
        request_id, trace = self._dispatcher.unused_id(context.id()), context.trace_headers() or {}
        arrival = Arrival(raw, request_id, self.target, trace, outlet, context.is_stopped())
        exchange = self._role.start(arrival)
        # Our callers hold the request until its end, and its prompt takes 40 bytes a token.
        raw.clear()
        return exchange

    async def _report(self, failure: Failure, context: Context, outlet: Outlet) -> str:
        if failure.may_be_fatal and await self._dispatcher.engine_is_down():
            failure = Failure(Verdict.ENGINE_DOWN, f"the engine is down: {failure}")
        refused = failure.verdict is Verdict.REJECTED
        level = logging.DEBUG if refused else logging.WARNING
        logger.log(level, "request %s: %s", printable(context.id(), 256), failure)
        outlet.put(failure.as_chunk())
        return "refused" if refused else "interrupted" if failure.verdict.migrates else "failed"

"""The request handler that Dynamo calls."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from dynamo.runtime import Context

from sidecar.openengine.settings import EngineSettings
from sidecar.serving.egress import Egress, ResponseSink, Sender
from sidecar.serving.inflight import InFlight
from sidecar.serving.request import Request
from sidecar.serving.roles import IncomingRequest, RoleHandler
from sidecar.serving.yielding import YieldingOutlet
from sidecar.telemetry.metrics import Metrics
from sidecar.text import printable
from sidecar.translate.errors import ErrorKind, RequestError
from sidecar.translate.stream import Chunk

logger = logging.getLogger(__name__)


class Handler:
    # Set before the endpoint is served, and again for each new engine.
    settings: EngineSettings

    def __init__(self, inflight: InFlight, role: RoleHandler, metrics: Metrics) -> None:
        self.open_requests = 0
        self.received_requests = 0
        self._inflight = inflight
        self._role = role
        self._outcomes = metrics.requests
        self._egress = Egress()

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

    async def _answer(self, request: Any, context: Context, outlet: ResponseSink) -> None:
        self.open_requests += 1
        outcome = "cancelled"
        try:
            ending = await self._run(request, context, outlet)
            outcome = (
                await self._report(ending, context, outlet)
                if isinstance(ending, RequestError)
                else ending
            )
            delivered = asyncio.Event()
            outlet.after_backlog(delivered.set)
            await delivered.wait()
        finally:
            self.open_requests -= 1
            self._outcomes[outcome].inc()

    async def _run(self, raw: Any, context: Context, outlet: ResponseSink) -> RequestError | str:
        """What went wrong, or else the outcome."""
        try:
            exchange = self._start(raw, context, outlet)
        except RequestError as failure:
            return failure
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: exchange.cancel(killed=context.is_killed()))
        try:
            await exchange.answered.wait()
        finally:
            stopped.cancel()
            exchange.cancel()
        return "cancelled" if exchange.cancelled else exchange.failure or "completed"

    def _start(self, raw: Any, context: Context, outlet: ResponseSink) -> Request:
        request_id = self._inflight.unused_id(context.id())
        trace = context.trace_headers() or {}
        arrival = IncomingRequest(
            raw, request_id, self.settings, trace, outlet, context.is_stopped()
        )
        exchange = self._role.start(arrival)
        # Our callers hold the request until its end, and its prompt takes 40 bytes a token.
        raw.clear()
        return exchange

    async def _report(self, failure: RequestError, context: Context, outlet: ResponseSink) -> str:
        if failure.may_be_fatal and await self._inflight.engine_is_down():
            failure = RequestError(ErrorKind.ENGINE_DOWN, f"the engine is down: {failure}")
        refused = failure.kind is ErrorKind.REJECTED
        level = logging.DEBUG if refused else logging.WARNING
        logger.log(level, "request %s: %s", printable(context.id(), 256), failure)
        outlet.put(failure.as_chunk())
        return "refused" if refused else "interrupted" if failure.kind.migrates else "failed"

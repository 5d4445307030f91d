"""The request handler that Dynamo calls."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from dynamo._core import Context

from sidecar.translate.errors import Failure, Verdict
from sidecar.translate.request import Target
from sidecar.translate.stream import Chunk
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.egress import Egress, Outlet, Sender
from sidecar.worker.roles import Arrival, Starter
from sidecar.worker.yielding import YieldingOutlet

logger = logging.getLogger(__name__)


class Handler:
    def __init__(self, target: Target, dispatcher: Dispatcher, role: Starter) -> None:
        self.target = target
        self._dispatcher, self._role = dispatcher, role
        self._egress = Egress()

    async def generate(
        self, request: Any, context: Context, response_sender: Sender | None = None
    ) -> AsyncIterator[Chunk]:
        """Dynamo passes a sender because of the parameter's name. Its canary passes none."""
        if response_sender is not None:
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
        if failure := await self._run(request, context, outlet):
            level = logging.DEBUG if failure.verdict is Verdict.REJECTED else logging.WARNING
            logger.log(level, "request %r: %s", context.id()[:256], failure)
            outlet.put(failure.as_chunk())
        delivered = asyncio.Event()
        outlet.after_backlog(delivered.set)
        await delivered.wait()

    async def _run(self, raw: Any, context: Context, outlet: Outlet) -> Failure | None:
        try:
            arrival = Arrival(
                raw,
                self._dispatcher.unused_id(context.id()),
                self.target,
                context.trace_headers() or {},
                outlet,
                context.is_stopped(),
            )
            exchange = self._role.start(arrival)
        except Failure as failure:
            return failure
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: exchange.cancel(killed=context.is_killed()))
        try:
            await exchange.answered.wait()
        finally:
            stopped.cancel()
            exchange.cancel()
        return None if exchange.cancelled else exchange.failure

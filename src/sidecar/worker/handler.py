"""The request handler that Dynamo calls."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from dynamo._core import Context

from sidecar.openengine.pool import Pool
from sidecar.translate.dynamo_request import read_request
from sidecar.translate.errors import Failure, Verdict
from sidecar.translate.request import Target, plan_request
from sidecar.translate.stream import AnswerStream, Chunk
from sidecar.worker.egress import Egress, Outlet, Sender
from sidecar.worker.engine_requests import EngineRequests
from sidecar.worker.exchange import Exchange
from sidecar.worker.yielding import YieldingOutlet

logger = logging.getLogger(__name__)


class Handler:
    def __init__(self, target: Target, pool: Pool, requests: EngineRequests) -> None:
        self.target = target
        self._pool, self._requests = pool, requests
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
        request_id = self._requests.reserve(context.id())
        exchange = stopped = None
        try:
            trace_headers = context.trace_headers() or {}
            plan = plan_request(read_request(raw), request_id, self.target, trace_headers)
            exchange = Exchange(AnswerStream(plan.expectation), outlet)
            if context.is_stopped():
                exchange.cancel(killed=context.is_killed())
            elif plan.expectation.max_tokens == 0:
                # A request that migrates after its last token has nothing left to make.
                for chunk in exchange.stream.end("length"):
                    outlet.put(chunk)
            else:
                exchange.dispatch(self._pool, plan)
                stopped = context.async_killed_or_stopped()
                stopped.add_done_callback(lambda _: exchange.cancel(killed=context.is_killed()))
                await asyncio.shield(exchange.over)
            return exchange.failure
        except Failure as failure:
            return failure
        finally:
            if stopped:
                stopped.cancel()
            if exchange:
                exchange.cancel()
            self._requests.free(request_id, abort=bool(exchange and exchange.needs_abort))

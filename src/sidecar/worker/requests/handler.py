"""The handler that Dynamo calls, and an aggregated worker's part of a request."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec

from sidecar.common.background import in_background
from sidecar.dynamo_io.runtime import Context, FirstTokenSource, Sender
from sidecar.worker.constraints.guided import QUICK_BYTES, constrain
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.requests.egress import Egress, KeepingSink, ResponseSink
from sidecar.worker.requests.engine_checks import EngineChecks
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.recovery import Recovery
from sidecar.worker.requests.request import Phase, Request
from sidecar.worker.requests.tracing import Tracer
from sidecar.worker.translate.dynamo_request import (
    LINK_KEY,
    NO_NOTE,
    Note,
    UnknownFields,
    read_request,
)
from sidecar.worker.translate.errors import ErrorKind, RequestError, rejection
from sidecar.worker.translate.plan import Plan, translate
from sidecar.worker.translate.stream import Chunk


class AggregatedRole:
    """Serves a request whole. `legs.py` has the other roles, which do so too for some requests."""

    def __init__(self, requests: OpenRequests) -> None:
        self.requests = requests
        self.checks = EngineChecks(requests)

    def read(self, request: Request, raw: object) -> None:
        request.fields = read_request(raw)
        if request.fields.prefill_result:
            raise rejection("prefill_result reached a worker that is not in decode mode")

    def translate(self, request: Request, *, is_prefill: bool = False) -> Plan:
        given = request.fields, request.call_id, request.settings, request.trace_headers
        return translate(*given, is_prefill=is_prefill)

    async def prepare(self, request: Request, plan: Plan) -> None:
        parser = request.settings.config.dyn_reasoning_parser
        if parser or request.fields.sampling_options.guided_decoding:
            await self.constrain(request, plan, request.settings, parser)

    async def constrain(
        self,
        request: Request,
        plan: Plan,
        settings: EngineSettings,
        thinks_first: str | None,
        *,
        rewrites: bool = True,
    ) -> None:
        """The request may end meanwhile."""
        work = partial(constrain, plan, request.fields, settings, thinks_first, rewrites=rewrites)
        if guided := request.fields.sampling_options.guided_decoding:
            plan.constraint_bytes = len(msgspec.json.encode(guided))
        if plan.constraint_bytes <= QUICK_BYTES:
            work()
            return
        rewriting = in_background(work)
        try:
            if await self.requests.hold(request, plan, rewriting):
                rewriting.result()
        finally:
            rewriting.cancel()

    def settle(self, request: Request) -> None:
        """At a request's end. Only a handoff leaves something to do."""


class Handler:
    """Sees each request to its end, and counts its outcome once. It runs on the event loop."""

    def __init__(
        self,
        role: AggregatedRole,
        recovery: Recovery,
        first_tokens: FirstTokenSource | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        """`first_tokens` tells the routers when a prompt has been computed."""
        self.requests = role.requests
        self._recovery = recovery
        self._counts = recovery.counts
        self._suspects = recovery.quarantine.suspects
        self.egress = Egress()
        self.received_requests = 0
        # Whether the KV router sent the latest request.
        self.is_kv_routed = True
        self._role = role
        self._first_tokens = first_tokens
        self._tracer = tracer
        self._unknown_fields = UnknownFields()

    async def generate(
        self, request: Any, context: Context, response_sender: Sender | None = None
    ) -> AsyncIterator[Chunk]:
        """Dynamo passes a sender because of the parameter's name. Its canary passes none."""
        if response_sender is not None:
            self.received_requests += 1
            await self._answer(request, context, self.egress.sink(response_sender))
            response_sender.close()
            return
        sink = KeepingSink()
        answering = asyncio.create_task(self._answer(request, context, sink))  # noqa: TID251
        answering.add_done_callback(lambda _: sink.put({}))
        try:
            while chunk := await sink.chunks.get():
                yield chunk
            await answering
        finally:
            answering.cancel()

    async def _answer(self, raw: Any, context: Context, sink: ResponseSink) -> None:
        """An error becomes the request's answer, unless a peer has a better one."""
        headers = context.trace_headers() or {}
        span = self._tracer.start(headers) if self._tracer else None
        request = self.requests.add(context.id(), sink, context, span.headers if span else headers)
        try:
            try:
                self._read(request, raw)
                await self._run(request)
                if request.error and request.drops_constraint_for(request.error):
                    self.requests.reopen(request)
                    await self._run(request, drops_constraint=True)
            except Exception as raised:  # noqa: BLE001 - a bug fails this request alone
                request.fail(request.as_error(raised))
            if request.error and not request.cancelled:
                await self._recovery.recover(request)
            await self._deliver_ending(request)
        finally:
            self.requests.close(request)
            if request.note.fingerprint:
                self._recovery.quarantine.leave(request)
            if request.ended.done():
                self._settle(request)
            else:
                request.ended.add_done_callback(lambda _: self._settle(request))
            self.requests.metrics.requests[request.outcome].inc()
            if span:
                span.end(request)

    async def _run(self, request: Request, *, drops_constraint: bool = False) -> None:
        plan = self._role.translate(request)
        plan.constraint_is_dropped = drops_constraint
        if self._recovery.most_calls < math.inf or request.note.failed_on:
            request.expect(plan)
            await self._recovery.divert(request)
        if self._suspects.keys and request.phase is Phase.PREPARING:
            await self._recovery.quarantine.admit(request, plan)
        if request.phase is Phase.PREPARING:
            await self._role.prepare(request, plan)
        await self.requests.run(request, plan)

    def _settle(self, request: Request) -> None:
        self._role.settle(request)
        # Telemetry keeps the request for a while.
        request.forget_original()

    def _read(self, request: Request, raw: Any) -> None:
        self._unknown_fields.report(raw)
        self._role.read(request, raw)
        fields = request.fields
        request.note = (fields.migration_link and Note.of_link(fields.migration_link)) or NO_NOTE
        self._counts.arrived += request.note is NO_NOTE
        # Only the KV router names a rank, and only it keeps count of prompts in progress.
        rank = fields.routing.dp_rank
        if not (fields.is_health_check or request.note.was_passed):
            self.is_kv_routed = rank is not None
        if self._first_tokens and request.context and rank is not None:
            self._first_tokens.bind(request.context, rank)
            request.tells_router_of_first_token = True
        # Our callers hold `raw` until the request's end, and its prompt takes 40 bytes a token.
        request.raw = dict(raw)
        raw.clear()

    async def _deliver_ending(self, request: Request) -> None:
        outcome = "cancelled" if request.cancelled else "completed"
        if (error := request.error) and not request.cancelled:
            outcome = _outcome_of(error)
            request.log(logging.DEBUG if outcome == "refused" else logging.WARNING, error)
            takes_note = error.kind.migrates and not request.stream.plan.is_prefill
            if takes_note and request.note is not NO_NOTE:
                request.sink.put({"token_ids": [], "index": 0, LINK_KEY: request.note.as_link()})
            request.sink.put(error.as_chunk())
        elif request.is_passed and not request.cancelled:
            outcome = "passed_on"
        # The rest of a migrated answer is less work than a whole one, so it would flatter us.
        self._counts.served += outcome == "completed" and not request.note.has_begun
        if outcome != "completed":
            # Its client may have stopped reading for good.
            request.logprob_bytes = 0
        request.outcome = outcome
        await request.sink.delivered()
        if request.sink.error:
            request.log(logging.WARNING, request.sink.error)
            request.outcome = "failed"


def _outcome_of(error: RequestError) -> str:
    if error.kind is ErrorKind.REJECTED:
        return "refused"
    return "interrupted" if error.kind.migrates else "failed"

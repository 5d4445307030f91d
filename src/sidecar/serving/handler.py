"""The request handler that Dynamo calls, and how each role turns a request into an engine call."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from dynamo.runtime import Context

from sidecar.config import Config
from sidecar.openengine.settings import EngineSettings
from sidecar.role import Role
from sidecar.serving.admission import Admission
from sidecar.serving.egress import Egress, ResponseSink, Sender, YieldingSink
from sidecar.serving.handoffs import Claim, Handoffs
from sidecar.serving.inflight import InFlight
from sidecar.serving.request import Request
from sidecar.telemetry.metrics import Metrics
from sidecar.text import printable
from sidecar.translate.dynamo_request import DynamoRequest, PrefillResult, read_request
from sidecar.translate.errors import ErrorKind, RequestError, internal_error, rejection
from sidecar.translate.legs import PrefillStream, plan_decode, plan_prefill, read_handoff
from sidecar.translate.request import Draft, Plan, draft_request
from sidecar.translate.stream import AnswerStream, Chunk
from sidecar.translate.unread_fields import UnknownFields

if TYPE_CHECKING:
    from dynamo._core import FirstTokenSource

logger = logging.getLogger(__name__)

# Asking each request's context this often is much cheaper than a future for each.
_CANCELLATION_POLL_SECS = 0.1


@dataclass(frozen=True)
class IncomingRequest:
    raw: Any
    request_id: str
    settings: EngineSettings
    trace_headers: Mapping[str, str]
    sink: ResponseSink
    already_stopped: bool
    admission: Admission
    # A first attempt has shown that its optional constraint does not compile.
    drop_optional: bool = False

    @cached_property
    def parsed(self) -> DynamoRequest:
        return read_request(self.raw)

    def has(self, key: str) -> bool:
        """Works on a malformed request too."""
        return isinstance(self.raw, dict) and self.raw.get(key) not in (None, False)

    def draft(self, parser: str | None = None, **leg: bool) -> Draft:
        """`parser` is a reasoning parser that the other leg of a handoff has named."""
        settings = replace(self.settings, reasoning_parser=parser) if parser else self.settings
        leg = {"drop_optional": self.drop_optional, **leg}
        draft = draft_request(self.parsed, self.request_id, settings, self.trace_headers, **leg)
        self.admission.admit(self.sink, draft.expectation)
        return draft

    def refuse_handoff(self) -> None:
        if self.has("prefill_result"):
            raise rejection("prefill_result reached a worker that is not in decode mode")


class RoleHandler(Protocol):
    def start(self, incoming: IncomingRequest) -> Request:
        """Raises RequestError to refuse the request."""


def _start(
    inflight: InFlight, incoming: IncomingRequest, plan: Plan, stream: AnswerStream
) -> Request:
    request = Request(stream, incoming.sink)
    if plan.expectation.max_tokens == 0:
        # A request that migrates after its last token has nothing left to make.
        request.finish()
    elif not incoming.already_stopped:
        inflight.start(request, plan)
    return request


class Aggregated:
    def __init__(self, inflight: InFlight) -> None:
        self._inflight = inflight

    def start(self, incoming: IncomingRequest) -> Request:
        incoming.refuse_handoff()
        plan = incoming.draft().plan()
        return _start(self._inflight, incoming, plan, AnswerStream(plan.expectation))


class Prefill:
    def __init__(
        self, inflight: InFlight, metrics: Metrics, decode_thinks_first: Callable[[], str | None]
    ) -> None:
        self._inflight = inflight
        self._decode_thinks_first = decode_thinks_first
        self._counters = metrics.handoffs

    def start(self, incoming: IncomingRequest) -> Request:
        if incoming.has("_HEALTH_CHECK"):
            return Aggregated(self._inflight).start(incoming)
        incoming.refuse_handoff()
        # A decode worker that knows only the bare constraint would fail on a token of thinking.
        is_guided = incoming.parsed.sampling_options.guided_decoding is not None
        parser = self._decode_thinks_first() if is_guided else None
        plan = plan_prefill(incoming.draft(parser, prefill=True, may_think=bool(parser)))
        stream = PrefillStream(plan.expectation)
        request = _start(self._inflight, incoming, plan, stream)
        sink = incoming.sink

        def count(_: asyncio.Future[None]) -> None:
            if stream.handoff_received and (request.error or sink.broken):
                self._counters["abandoned"].inc()
                reason = request.error or sink.error or "the frontend has gone"
                logger.warning("request %s: its handoff is lost: %s", incoming.request_id, reason)
            elif stream.handoff_received:
                self._counters["issued"].inc()
                self._inflight.last_handoff_at = time.monotonic()

        request.done.add_done_callback(count)
        return request


class Decode:
    def __init__(self, inflight: InFlight, handoffs: Handoffs) -> None:
        self._inflight = inflight
        self._handoffs = handoffs

    def start(self, incoming: IncomingRequest) -> Request:
        if not incoming.has("prefill_result"):
            return Aggregated(self._inflight).start(incoming)
        try:
            handoff = read_handoff(incoming.parsed.prefill_result or PrefillResult())
        except RequestError as error:
            self._handoffs.abandon(incoming.request_id, str(error))
            raise
        claim = Claim(incoming.parsed, incoming.request_id, incoming.settings, handoff)
        try:
            parser = handoff.thinks_first
            leg = {"may_think": bool(parser), "drop_optional": handoff.unconstrained}
            plan = plan_decode(incoming.draft(parser, **leg), handoff)
        except Exception:
            self._handoffs.release(claim)
            raise
        if plan.expectation.max_tokens:
            return self._handoffs.claim(claim, plan, incoming.sink)
        self._handoffs.release(claim)
        return _start(self._inflight, incoming, plan, AnswerStream(plan.expectation))


def role_handler(
    config: Config,
    inflight: InFlight,
    metrics: Metrics,
    decode_thinks_first: Callable[[], str | None] = lambda: None,
) -> RoleHandler:
    if config.disaggregation_mode is Role.PREFILL:
        return Prefill(inflight, metrics, decode_thinks_first)
    if config.disaggregation_mode is Role.DECODE:
        handoffs = Handoffs(
            inflight, metrics, config.kv_transfer_timeout_secs, releasing=config.release_handoffs
        )
        return Decode(inflight, handoffs)
    return Aggregated(inflight)


class Handler:
    """Sees each request to its end, and counts its outcome once. It runs on the event loop."""

    # Set before the endpoint is served, and again for each new engine.
    settings: EngineSettings
    # Tells the routers when a prompt has been computed. A prefill worker has none.
    first_tokens: "FirstTokenSource | None" = None

    def __init__(self, inflight: InFlight, role: RoleHandler, metrics: Metrics) -> None:
        self.open_requests = 0
        self.received_requests = 0
        self._inflight = inflight
        self._role = role
        self._outcomes = metrics.requests
        self.admission = Admission()
        self._egress = Egress()
        self._contexts: dict[Request, Context] = {}
        self._is_polling = False
        self._unknown_fields = UnknownFields()

    async def generate(
        self, request: Any, context: Context, response_sender: Sender | None = None
    ) -> AsyncIterator[Chunk]:
        """Dynamo passes a sender because of the parameter's name. Its canary passes none."""
        if response_sender is not None:
            self.received_requests += 1
            pushing = self._egress.sink(response_sender)
            await self._answer(request, context, pushing)
            pushing.close()
            return
        yielding = YieldingSink()
        async with aclosing(yielding.chunks_of(self._answer(request, context, yielding))) as chunks:
            async for chunk in chunks:
                yield chunk

    @property
    def stalled_clients(self) -> int:
        return self._egress.parked_threads

    def close(self) -> None:
        self._egress.close()

    async def _answer(self, raw: Any, context: Context, sink: ResponseSink) -> None:
        self.open_requests += 1
        # It stays so only if Dynamo cancels this task.
        outcome = "cancelled"
        try:
            try:
                ending = await self._run(raw, context, sink)
            except RequestError as error:
                ending = error.with_traceback(None)
            except Exception as error:
                logger.exception("request %s: cannot serve it", printable(context.id(), 256))
                ending = internal_error(error)
            if isinstance(ending, RequestError):
                ending = await self._report(ending, context, sink)
            outcome = ending
            if outcome != "completed":
                # Its client may have stopped reading for good.
                self.admission.release(sink)
            await sink.delivered()
            if sink.error:
                logger.warning("request %s: %s", printable(context.id(), 256), sink.error)
                outcome = "failed"
        finally:
            self.open_requests -= 1
            self.admission.release(sink)
            self._outcomes[outcome].inc()

    async def _run(
        self, raw: Any, context: Context, sink: ResponseSink, *, drop_optional: bool = False
    ) -> RequestError | str:
        """What went wrong, or else the outcome."""
        request_id = self._inflight.unused_id(context.id())
        trace = context.trace_headers() or {}
        self._unknown_fields.report(raw)
        incoming = IncomingRequest(
            raw,
            request_id,
            self.settings,
            trace,
            sink,
            context.is_stopped(),
            self.admission,
            drop_optional,
        )
        request = self._role.start(incoming)
        # Only the KV router names a rank, and only it keeps count of prompts in progress.
        if self.first_tokens and (rank := incoming.parsed.routing.dp_rank) is not None:
            self.first_tokens.bind(context, rank)
            request.on_first_token = context.notify_first_token
        # Our callers hold the request until its end, and its prompt takes 40 bytes a token.
        del incoming
        expected = request.stream.expected
        if expected.guidance.is_optional and not expected.prefill:
            request.for_retry = dict(raw)
        raw.clear()
        self._contexts[request] = context
        if not self._is_polling:
            self._poll_soon()
        try:
            await request.answered.wait()
        finally:
            del self._contexts[request]
            request.cancel()
        error = request.error
        if request.for_retry and error and error.known and error.known.is_bad_constraint:
            # Agents pass on tools whose schemas they cannot correct.
            logger.info("request %s: its tool calls are not constrained: %s", request_id, error)
            return await self._run(request.for_retry, context, sink, drop_optional=True)
        return "cancelled" if request.cancelled else request.error or "completed"

    def _poll_soon(self) -> None:
        self._is_polling = bool(self._contexts)
        if self._is_polling:
            asyncio.get_running_loop().call_later(_CANCELLATION_POLL_SECS, self._poll)

    def _poll(self) -> None:
        for request, context in self._contexts.items():
            if context.is_stopped():
                request.cancel(killed=context.is_killed())
        self._poll_soon()

    async def _report(self, error: RequestError, context: Context, sink: ResponseSink) -> str:
        if error.may_be_fatal and await self._inflight.engine_is_down():
            error = RequestError(ErrorKind.ENGINE_DOWN, f"the engine is down: {error}")
        refused = error.kind is ErrorKind.REJECTED
        level = logging.DEBUG if refused else logging.WARNING
        logger.log(level, "request %s: %s", printable(context.id(), 256), error)
        sink.put(error.as_chunk())
        return "refused" if refused else "interrupted" if error.kind.migrates else "failed"

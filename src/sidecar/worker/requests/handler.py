"""The request handler that Dynamo calls."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from sidecar.dynamo_io.logs import log_request
from sidecar.dynamo_io.runtime import Context, FirstTokenSource, Sender
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.metrics import Metrics
from sidecar.worker.requests.egress import Egress, KeepingSink, ResponseSink, YieldingSink
from sidecar.worker.requests.failures import Failures
from sidecar.worker.requests.inflight import InFlight
from sidecar.worker.requests.request import Request
from sidecar.worker.requests.roles import IncomingRequest, Roles
from sidecar.worker.requests.tracing import Tracer
from sidecar.worker.requests.tracker import Tracked, Tracker
from sidecar.worker.translate.dynamo_request import UnknownFields
from sidecar.worker.translate.errors import ErrorKind, RequestError, internal_error
from sidecar.worker.translate.stream import Chunk

logger = logging.getLogger(__name__)

# Asking each request's context this often is much cheaper than a future for each.
_CANCELLATION_POLL_SECS = 0.1
# Starts the id of a request that a peer sends for a trial. No client waits for it, so it has no
# outcome, and its failure starts no trial here.
TRIAL_PREFIX = "trial-"


class Handler:
    """Sees each request to its end, and counts its outcome once. It runs on the event loop."""

    # Set before the endpoint is served, and again for each new engine.
    settings: EngineSettings
    # Tells the routers when a prompt has been computed. A prefill worker has none.
    first_tokens: FirstTokenSource | None = None
    # Only while spans are exported.
    tracer: Tracer | None = None

    def __init__(
        self, inflight: InFlight, role: Roles, metrics: Metrics, *, keeps_copies: bool = False
    ) -> None:
        self.tracker = Tracker()
        self.failures = Failures(keeps_copies=keeps_copies)
        self.received_requests = 0
        # Told for each request whether the KV router has sent it.
        self.on_routed: Callable[[bool], None] = lambda _: None
        self._inflight = inflight
        self._role = role
        self._outcomes = metrics.requests
        self.admission = inflight.admission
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

    async def run_trial(self, raw: dict[str, Any], request_id: str) -> list[Chunk]:
        """For a request of this worker's own. Raises RequestError."""
        sink = KeepingSink()
        tracked = Tracked(request_id, {})
        try:
            ending = await self._run(dict(raw), Context(request_id), sink, tracked)
        finally:
            self.admission.release(sink)
        if isinstance(ending, RequestError):
            raise RequestError(ending.kind, str(ending))
        return sink.chunks

    @property
    def open_requests(self) -> int:
        return len(self.tracker.open)

    @property
    def stalled_clients(self) -> int:
        return self._egress.parked_threads

    def close(self) -> None:
        self._egress.close()

    async def _answer(self, raw: Any, context: Context, sink: ResponseSink) -> None:
        headers = context.trace_headers() or {}
        span = self.tracer.start(headers) if self.tracer else None
        tracked = self.tracker.add(context.id(), span.headers if span else headers)
        # It stays so only if Dynamo cancels this task.
        outcome = "cancelled"
        failure = None
        try:
            try:
                ending = await self._run(raw, context, sink, tracked)
            except RequestError as error:
                ending = error.detached()
            except Exception as error:  # noqa: BLE001 - a bug fails this request alone
                log_request(logger, logging.ERROR, *tracked.ids, "cannot serve it", bug=error)
                ending = internal_error(error)
            if isinstance(ending, RequestError):
                failure = await self._report(ending, tracked, sink)
                ending = _outcome_of(failure)
            outcome = ending
            self._note(tracked, outcome, failure)
            if outcome != "completed":
                # Its client may have stopped reading for good.
                self.admission.release(sink)
            await sink.delivered()
            if sink.error:
                log_request(logger, logging.WARNING, *tracked.ids, sink.error)
                outcome = "failed"
        finally:
            self.tracker.remove(tracked, outcome)
            self.admission.release(sink)
            self.failures.forget(tracked)
            if not _is_trial(tracked):
                self._outcomes[outcome].inc()
            if span:
                # A refusal may quote the request.
                span.end(tracked.progress, outcome, None if outcome == "refused" else failure)

    def _note(self, tracked: Tracked, outcome: str, failure: RequestError | None) -> None:
        failed = bool(failure and failure.may_be_engines_fault)
        if (failed or outcome == "completed") and not _is_trial(tracked):
            progress = tracked.progress
            self.failures.note(tracked, failed=failed, tokens=progress.tokens // progress.choices)
        self.failures.forget(tracked)

    async def _run(
        self,
        raw: Any,
        context: Context,
        sink: ResponseSink,
        tracked: Tracked,
        *,
        drop_optional: bool = False,
    ) -> RequestError | str:
        """What went wrong, or else the outcome."""
        self._unknown_fields.report(raw)
        incoming = IncomingRequest(
            raw,
            self._inflight.unused_id(tracked.request_id),
            self.settings,
            tracked.trace_headers,
            sink,
            context.is_stopped(),
            self.admission,
            drop_optional,
        )
        request = await self._role.start(incoming)
        if not _is_trial(tracked):
            self.failures.copy(tracked, raw)
            # Only the KV router names a rank, and only it keeps count of prompts in progress.
            rank = incoming.parsed.routing.dp_rank
            if not incoming.parsed.is_probe:
                self.on_routed(rank is not None)
            if self.first_tokens and rank is not None:
                self.first_tokens.bind(context, rank)
                request.on_first_token.append(context.notify_first_token)
        # Our callers hold the request until its end, and its prompt takes 40 bytes a token.
        del incoming
        expected = request.stream.expected
        if expected.guidance.is_optional and not expected.prefill:
            request.for_retry = dict(raw)
        raw.clear()
        self._contexts[request] = context
        tracked.request = request
        tracked.progress = request.progress
        if not self._is_polling:
            self._poll_soon()
        try:
            await request.answered.wait()
        finally:
            del self._contexts[request]
            tracked.request = None
            request.progress.ended_at = time.monotonic()
            request.cancel()
        error = request.error
        if request.for_retry and error and error.is_bad_constraint:
            # Agents pass on tools whose schemas they cannot correct.
            note = f"its tool calls are not constrained: {error}"
            log_request(logger, logging.INFO, *tracked.ids, note)
            return await self._run(request.for_retry, context, sink, tracked, drop_optional=True)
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

    async def _report(
        self, error: RequestError, tracked: Tracked, sink: ResponseSink
    ) -> RequestError:
        if error.may_be_fatal and await self._inflight.engine_is_down():
            error = RequestError(ErrorKind.ENGINE_DOWN, f"the engine is down: {error}")
        refused = error.kind is ErrorKind.REJECTED
        log_request(logger, logging.DEBUG if refused else logging.WARNING, *tracked.ids, error)
        sink.put(error.as_chunk())
        return error


def _is_trial(tracked: Tracked) -> bool:
    return tracked.request_id.startswith(TRIAL_PREFIX)


def _outcome_of(error: RequestError) -> str:
    if error.kind is ErrorKind.REJECTED:
        return "refused"
    return "interrupted" if error.kind.migrates else "failed"

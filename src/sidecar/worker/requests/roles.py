"""How each role, aggregated, prefill or decode, turns a request into an engine call."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sidecar.common import Role
from sidecar.dynamo_io.logs import log_request
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.metrics import Metrics
from sidecar.worker.requests.admission import Admission
from sidecar.worker.requests.constraint_trials import ConstraintTrials
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.handoffs import Claim, Handoffs
from sidecar.worker.requests.inflight import InFlight
from sidecar.worker.requests.request import Request
from sidecar.worker.translate.dynamo_request import DynamoRequest, PrefillResult, read_request
from sidecar.worker.translate.errors import RequestError, rejection
from sidecar.worker.translate.guided import Liberties
from sidecar.worker.translate.legs import PrefillStream, plan_decode, plan_prefill, read_handoff
from sidecar.worker.translate.plan import Draft, Plan
from sidecar.worker.translate.request import draft_request
from sidecar.worker.translate.stream import AnswerStream

logger = logging.getLogger(__name__)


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

    def draft(self, may: Liberties | None = None, *, prefill: bool = False) -> Draft:
        may = may or Liberties()
        draft = draft_request(
            self.parsed,
            self.request_id,
            self.settings,
            self.trace_headers,
            prefill=prefill,
            liberties=replace(may, must_drop=True) if self.drop_optional else may,
        )
        self.admission.admit(self.sink, draft.expectation)
        return draft

    def with_settings(self, **changes: Any) -> "IncomingRequest":
        return replace(self, settings=replace(self.settings, **changes))


@dataclass(frozen=True)
class DecodeWorkers:
    """What every decode worker can do with a constraint, and so what a prefill may do to it."""

    # The reasoning parser for which they can continue a thought.
    thinks_first: str | None = None
    # Others send their engine the constraint as it came, so the prefill must compile just that.
    try_constraints: bool = False
    # They do without a constraint if the handoff says so.
    follow_drops: bool = False
    holds_all_tools: bool = False


class Roles:
    """A decode worker serves a request without a handoff whole, as a prefill does a probe."""

    def __init__(
        self,
        config: Config,
        inflight: InFlight,
        metrics: Metrics,
        decode_workers: Callable[[], Awaitable[DecodeWorkers]] | None = None,
    ) -> None:
        self._role = config.disaggregation_mode
        self._inflight = inflight
        self._counters = metrics.handoffs
        self._decode_workers = decode_workers
        self._trials = ConstraintTrials(inflight)
        self._handoffs = Handoffs(
            inflight, metrics, config.kv_transfer_timeout_secs, releasing=config.release_handoffs
        )

    async def start(self, incoming: IncomingRequest) -> Request:
        """Raises RequestError to refuse the request. Only one with a constraint can wait here."""
        if incoming.has("prefill_result"):
            if self._role is not Role.DECODE:
                raise rejection("prefill_result reached a worker that is not in decode mode")
            return await self._decode(incoming)
        if self._role is Role.PREFILL and not incoming.has("_HEALTH_CHECK"):
            return await self._prefill(incoming)
        plan = incoming.draft().plan()
        return self._start(incoming, plan, AnswerStream(plan.expectation))

    def _after_wait(self, incoming: IncomingRequest) -> IncomingRequest:
        """Another request may have taken its id meanwhile."""
        return replace(incoming, request_id=self._inflight.unused_id(incoming.request_id))

    def _start(self, incoming: IncomingRequest, plan: Plan, stream: AnswerStream) -> Request:
        incoming.admission.admit_prompt(plan)
        request = Request(stream, incoming.sink)
        if plan.expectation.max_tokens == 0:
            # A request that migrates after its last token has nothing left to make.
            request.finish()
        elif not incoming.already_stopped:
            self._inflight.start(request, plan)
        return request

    async def _prefill(self, incoming: IncomingRequest) -> Request:
        decoders = DecodeWorkers()
        if self._decode_workers and incoming.parsed.sampling_options.guided_decoding:
            decoders = await self._decode_workers()
            incoming = self._after_wait(incoming).with_settings(
                reasoning_parser=decoders.thinks_first or incoming.settings.reasoning_parser,
                holds_all_tools=decoders.holds_all_tools or incoming.settings.holds_all_tools,
            )
        may = Liberties(
            bool(decoders.thinks_first), decoders.try_constraints, decoders.follow_drops
        )
        plan = plan_prefill(incoming.draft(may, prefill=True))
        stream = PrefillStream(plan.expectation)
        request = self._start(incoming, plan, stream)
        sink = incoming.sink
        ids = incoming.request_id, incoming.trace_headers

        def count(_: asyncio.Future[None]) -> None:
            if stream.handoff_received and (request.error or sink.broken):
                request.progress.handoff = "abandoned"
                self._counters["abandoned"].inc()
                reason = request.error or sink.error or "the frontend has gone"
                log_request(logger, logging.WARNING, *ids, f"its handoff is lost: {reason}")
            elif stream.handoff_received:
                request.progress.handoff = "issued"
                self._counters["issued"].inc()
                self._inflight.last_handoff_at = time.monotonic()

        request.done.add_done_callback(count)
        return request

    async def _decode(self, incoming: IncomingRequest) -> Request:
        try:
            handoff = read_handoff(incoming.parsed.prefill_result or PrefillResult())
        except RequestError as error:
            self._handoffs.abandon(incoming.request_id, incoming.trace_headers, str(error))
            raise
        claim = Claim(
            incoming.parsed, incoming.request_id, incoming.settings, handoff, incoming.trace_headers
        )
        with ExitStack() as unless_claimed:
            unless_claimed.callback(self._handoffs.release, claim)
            if handoff.thinks_first:
                incoming = incoming.with_settings(reasoning_parser=handoff.thinks_first)
            may = Liberties(bool(handoff.thinks_first), must_drop=handoff.unconstrained)
            draft = incoming.draft(may)
            plan = plan_decode(draft, handoff)
            incoming.admission.admit_prompt(plan)
            if trial := self._trials.needed_for(draft.message, incoming.settings):
                incoming.admission.hold_prompt(claim, plan)
                try:
                    failure = await asyncio.shield(trial)
                finally:
                    incoming.admission.drop_prompt(claim)
                is_optional = draft.expectation.guidance.is_optional
                if failure and not (is_optional and failure.is_bad_constraint):
                    # A copy, since the other requests of this trial raise it too.
                    raise RequestError(
                        failure.kind, str(failure), may_be_fatal=failure.may_be_fatal
                    )
                incoming = replace(self._after_wait(incoming), drop_optional=bool(failure))
                plan = plan_decode(incoming.draft(may), handoff)
            if plan.expectation.max_tokens:
                unless_claimed.pop_all()
                return self._handoffs.claim(claim, plan, incoming.sink)
        return self._start(incoming, plan, AnswerStream(plan.expectation))

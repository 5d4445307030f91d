"""How each role, aggregated, prefill or decode, turns a request into an engine call."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sidecar.common import Role
from sidecar.config import Config
from sidecar.dynamo_io.logs import log_request
from sidecar.openengine.settings import EngineSettings
from sidecar.serving.egress import ResponseSink
from sidecar.serving.handoffs import Claim, Handoffs
from sidecar.serving.inflight import Admission, InFlight
from sidecar.serving.request import Request
from sidecar.telemetry.metrics import Metrics
from sidecar.translate.dynamo_request import DynamoRequest, PrefillResult, read_request
from sidecar.translate.errors import RequestError, rejection
from sidecar.translate.legs import PrefillStream, plan_decode, plan_prefill, read_handoff
from sidecar.translate.request import Draft, Plan, draft_request
from sidecar.translate.stream import AnswerStream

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

    def draft(self, parser: str | None = None, **leg: bool) -> Draft:
        """`parser` is a reasoning parser that the other leg of a handoff has named."""
        settings = replace(self.settings, reasoning_parser=parser) if parser else self.settings
        leg = {"drop_optional": self.drop_optional, **leg}
        draft = draft_request(self.parsed, self.request_id, settings, self.trace_headers, **leg)
        self.admission.admit(self.sink, draft.expectation)
        return draft


class Roles:
    """A decode worker serves a request without a handoff whole, as a prefill does a probe."""

    def __init__(
        self,
        config: Config,
        inflight: InFlight,
        metrics: Metrics,
        decode_thinks_first: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._role = config.disaggregation_mode
        self._inflight = inflight
        self._counters = metrics.handoffs
        self._decode_thinks_first = decode_thinks_first
        self._handoffs = Handoffs(
            inflight, metrics, config.kv_transfer_timeout_secs, releasing=config.release_handoffs
        )

    def start(self, incoming: IncomingRequest) -> Request:
        """Raises RequestError to refuse the request."""
        if incoming.has("prefill_result"):
            if self._role is not Role.DECODE:
                raise rejection("prefill_result reached a worker that is not in decode mode")
            return self._decode(incoming)
        if self._role is Role.PREFILL and not incoming.has("_HEALTH_CHECK"):
            return self._prefill(incoming)
        plan = incoming.draft().plan()
        return self._start(incoming, plan, AnswerStream(plan.expectation))

    def _start(self, incoming: IncomingRequest, plan: Plan, stream: AnswerStream) -> Request:
        request = Request(stream, incoming.sink)
        if plan.expectation.max_tokens == 0:
            # A request that migrates after its last token has nothing left to make.
            request.finish()
        elif not incoming.already_stopped:
            self._inflight.start(request, plan)
        return request

    def _prefill(self, incoming: IncomingRequest) -> Request:
        # A decode worker that knows only the bare constraint would fail on a token of thinking.
        is_guided = incoming.parsed.sampling_options.guided_decoding is not None
        parser = self._decode_thinks_first() if is_guided else None
        plan = plan_prefill(incoming.draft(parser, prefill=True, may_think=bool(parser)))
        stream = PrefillStream(plan.expectation)
        request = self._start(incoming, plan, stream)
        sink = incoming.sink
        ids = incoming.request_id, incoming.trace_headers

        def count(_: asyncio.Future[None]) -> None:
            if stream.handoff_received and (request.error or sink.broken):
                self._counters["abandoned"].inc()
                reason = request.error or sink.error or "the frontend has gone"
                log_request(logger, logging.WARNING, *ids, f"its handoff is lost: {reason}")
            elif stream.handoff_received:
                self._counters["issued"].inc()
                self._inflight.last_handoff_at = time.monotonic()

        request.done.add_done_callback(count)
        return request

    def _decode(self, incoming: IncomingRequest) -> Request:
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
            parser = handoff.thinks_first
            leg = {"may_think": bool(parser), "drop_optional": handoff.unconstrained}
            plan = plan_decode(incoming.draft(parser, **leg), handoff)
            if plan.expectation.max_tokens:
                unless_claimed.pop_all()
                return self._handoffs.claim(claim, plan, incoming.sink)
        return self._start(incoming, plan, AnswerStream(plan.expectation))

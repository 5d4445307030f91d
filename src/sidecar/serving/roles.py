"""How each role turns a request into an engine call."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from sidecar.config import Config
from sidecar.openengine.settings import EngineSettings
from sidecar.role import Role
from sidecar.serving.egress import ResponseSink
from sidecar.serving.handoffs import Claim, Handoffs
from sidecar.serving.inflight import InFlight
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
    outlet: ResponseSink
    already_stopped: bool

    @cached_property
    def request(self) -> DynamoRequest:
        return read_request(self.raw)

    def has(self, key: str) -> bool:
        """Works on a malformed request too."""
        return isinstance(self.raw, dict) and self.raw.get(key) not in (None, False)

    def draft(self, *, prefill: bool = False) -> Draft:
        return draft_request(
            self.request, self.request_id, self.settings, self.trace_headers, prefill=prefill
        )

    def refuse_handoff(self) -> None:
        if self.has("prefill_result"):
            raise rejection("prefill_result reached a worker that is not in decode mode")


class RoleHandler(Protocol):
    def start(self, arrival: IncomingRequest) -> Request:
        """The request's exchange. Raises RequestError to refuse it."""


def _start(
    inflight: InFlight, arrival: IncomingRequest, plan: Plan, stream: AnswerStream
) -> Request:
    exchange = Request(stream, arrival.outlet)
    if plan.expectation.max_tokens == 0:
        # A request that migrates after its last token has nothing left to make.
        exchange.finish_unstarted()
    elif not arrival.already_stopped:
        inflight.dispatch(exchange, plan)
    return exchange


class Aggregated:
    def __init__(self, inflight: InFlight) -> None:
        self._inflight = inflight

    def start(self, arrival: IncomingRequest) -> Request:
        arrival.refuse_handoff()
        plan = arrival.draft().plan()
        return _start(self._inflight, arrival, plan, AnswerStream(plan.expectation))


class Prefill:
    def __init__(self, inflight: InFlight, metrics: Metrics) -> None:
        self._inflight = inflight
        self._counters = metrics.handoffs

    def start(self, arrival: IncomingRequest) -> Request:
        if arrival.has("_HEALTH_CHECK"):
            return Aggregated(self._inflight).start(arrival)
        arrival.refuse_handoff()
        plan = plan_prefill(arrival.draft(prefill=True))
        stream = PrefillStream(plan.expectation)
        exchange = _start(self._inflight, arrival, plan, stream)

        def count(_: asyncio.Future[None]) -> None:
            if stream.handoff_received and (exchange.failure or exchange.undelivered):
                self._counters["abandoned"].inc()
                reason = exchange.failure or "the frontend has gone"
                logger.warning("request %s: its handoff is lost: %s", arrival.request_id, reason)
            elif stream.handoff_received:
                self._counters["issued"].inc()
                self._inflight.last_handoff_at = time.monotonic()

        exchange.over.add_done_callback(count)
        return exchange


class Decode:
    def __init__(self, inflight: InFlight, claims: Handoffs) -> None:
        self._whole = Aggregated(inflight)
        self._claims = claims

    def start(self, arrival: IncomingRequest) -> Request:
        if not arrival.has("prefill_result"):
            return self._whole.start(arrival)
        try:
            handoff = read_handoff(arrival.request.prefill_result or PrefillResult())
        except RequestError as failure:
            self._claims.abandon(arrival.request_id, str(failure))
            raise
        claim = Claim(arrival.request, arrival.request_id, arrival.settings, handoff)
        try:
            plan = plan_decode(arrival.draft(), handoff)
        except RequestError:
            self._claims.release(claim)
            raise
        if plan.expectation.max_tokens:
            return self._claims.run(claim, plan, arrival.outlet)
        self._claims.release(claim)
        exchange = Request(AnswerStream(plan.expectation), arrival.outlet)
        exchange.finish_unstarted()
        return exchange


def role_handler(config: Config, inflight: InFlight, metrics: Metrics) -> RoleHandler:
    if config.disaggregation_mode is Role.PREFILL:
        return Prefill(inflight, metrics)
    if config.disaggregation_mode is Role.DECODE:
        limit_secs = config.kv_transfer_timeout_secs
        releasing = config.release_handoffs
        return Decode(inflight, Handoffs(inflight, metrics, limit_secs, releasing=releasing))
    return Aggregated(inflight)

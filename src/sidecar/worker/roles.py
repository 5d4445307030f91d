"""How each role turns a request into an engine call."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from sidecar.config import Config
from sidecar.role import Role
from sidecar.telemetry.metrics import Metrics
from sidecar.translate.dynamo_request import DynamoRequest, PrefillResult, read_request
from sidecar.translate.errors import Failure, rejection
from sidecar.translate.legs import PrefillStream, plan_decode, plan_prefill, read_handoff
from sidecar.translate.request import Draft, Plan, Target, draft_request
from sidecar.translate.stream import AnswerStream
from sidecar.worker.claims import Claim, Claims
from sidecar.worker.dispatcher import Dispatcher
from sidecar.worker.egress import Outlet
from sidecar.worker.exchange import Exchange

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arrival:
    raw: Any
    request_id: str
    target: Target
    trace_headers: Mapping[str, str]
    outlet: Outlet
    already_stopped: bool

    @cached_property
    def request(self) -> DynamoRequest:
        return read_request(self.raw)

    def has(self, key: str) -> bool:
        """Works on a malformed request too."""
        return isinstance(self.raw, dict) and self.raw.get(key) not in (None, False)

    def draft(self, *, prefill: bool = False) -> Draft:
        return draft_request(
            self.request, self.request_id, self.target, self.trace_headers, prefill=prefill
        )

    def refuse_handoff(self) -> None:
        if self.has("prefill_result"):
            raise rejection("prefill_result reached a worker that is not in decode mode")


class Starter(Protocol):
    def start(self, arrival: Arrival) -> Exchange:
        """The request's exchange. Raises Failure to refuse it."""


def _start(dispatcher: Dispatcher, arrival: Arrival, plan: Plan, stream: AnswerStream) -> Exchange:
    exchange = Exchange(stream, arrival.outlet)
    if plan.expectation.max_tokens == 0:
        # A request that migrates after its last token has nothing left to make.
        exchange.finish_unstarted()
    elif not arrival.already_stopped:
        dispatcher.dispatch(exchange, plan)
    return exchange


class Aggregated:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def start(self, arrival: Arrival) -> Exchange:
        arrival.refuse_handoff()
        plan = arrival.draft().plan()
        return _start(self._dispatcher, arrival, plan, AnswerStream(plan.expectation))


class Prefill:
    def __init__(self, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._dispatcher, self._counters = dispatcher, metrics.handoffs

    def start(self, arrival: Arrival) -> Exchange:
        if arrival.has("_HEALTH_CHECK"):
            return Aggregated(self._dispatcher).start(arrival)
        arrival.refuse_handoff()
        plan = plan_prefill(arrival.draft(prefill=True))
        stream = PrefillStream(plan.expectation)
        exchange = _start(self._dispatcher, arrival, plan, stream)

        def count(_: asyncio.Future[None]) -> None:
            if stream.handoff_received and (exchange.failure or exchange.undelivered):
                self._counters["abandoned"].inc()
                reason = exchange.failure or "the frontend has gone"
                logger.warning("request %s: its handoff is lost: %s", arrival.request_id, reason)
            elif stream.handoff_received:
                self._counters["issued"].inc()
                self._dispatcher.last_handoff_at = time.monotonic()

        exchange.over.add_done_callback(count)
        return exchange


class Decode:
    def __init__(self, dispatcher: Dispatcher, claims: Claims) -> None:
        self._whole, self._claims = Aggregated(dispatcher), claims

    def start(self, arrival: Arrival) -> Exchange:
        if not arrival.has("prefill_result"):
            return self._whole.start(arrival)
        try:
            handoff = read_handoff(arrival.request.prefill_result or PrefillResult())
        except Failure as failure:
            self._claims.abandon(arrival.request_id, str(failure))
            raise
        claim = Claim(arrival.request, arrival.request_id, arrival.target, handoff)
        try:
            plan = plan_decode(arrival.draft(), handoff)
        except Failure:
            self._claims.release(claim)
            raise
        if plan.expectation.max_tokens:
            return self._claims.run(claim, plan, arrival.outlet)
        self._claims.release(claim)
        exchange = Exchange(AnswerStream(plan.expectation), arrival.outlet)
        exchange.finish_unstarted()
        return exchange


def starter_for(config: Config, dispatcher: Dispatcher, metrics: Metrics) -> Starter:
    if config.disaggregation_mode is Role.PREFILL:
        return Prefill(dispatcher, metrics)
    if config.disaggregation_mode is Role.DECODE:
        limit_secs, releasing = config.kv_transfer_timeout_secs, config.release_handoffs
        return Decode(dispatcher, Claims(dispatcher, metrics, limit_secs, releasing=releasing))
    return Aggregated(dispatcher)

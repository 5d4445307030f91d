"""On a decode worker: sees to it that each handoff is claimed, released, or counted as lost."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from sidecar.openengine.settings import EngineSettings
from sidecar.serving.egress import ResponseSink
from sidecar.serving.inflight import InFlight
from sidecar.serving.request import Request
from sidecar.telemetry.metrics import Metrics
from sidecar.translate.dynamo_request import DynamoRequest
from sidecar.translate.errors import RequestError
from sidecar.translate.legs import DecodeStream, Handoff, plan_release
from sidecar.translate.request import Plan
from sidecar.translate.stream import Chunk

logger = logging.getLogger(__name__)

# A stale session can block the whole decode engine, so a release must come soon or never.
RELEASE_WITHIN_SECS = 5
MAX_OPEN_RELEASES = 256
# These statuses come from validation, before the engine has touched the session.
_UNTOUCHED = ("INVALID_ARGUMENT", "UNIMPLEMENTED")
_REMEMBERED_SESSIONS = 4096


class ClaimingExchange(Request):
    """A cancellation waits for the first event. Before it, the transfer would be cut or never
    start, and the prefill's blocks would stay held until its timeout."""

    stream: DecodeStream

    def __init__(self, stream: DecodeStream, outlet: ResponseSink, limit_secs: float) -> None:
        super().__init__(stream, outlet)
        self.progress.is_decode = True
        self._limit_secs = limit_secs
        self._heard = False

    def on_messages(self, payloads: list[bytes]) -> None:
        self._heard = True
        super().on_messages(payloads)
        if self.cancelled:
            self._exit()

    def _stop_engine(self) -> None:
        if self._heard:
            self._exit()
        else:
            self._outlet = _Nowhere()
            self._set_timer(self._exit, self._limit_secs)

    @property
    def refused_untouched(self) -> bool:
        return not self._heard and self.status in _UNTOUCHED


class _Nowhere:
    def __init__(self) -> None:
        self.on_broken: Callable[[Exception], None] = lambda _: None

    def put(self, chunk: Chunk) -> int:
        return 0

    def after_backlog(self, callback: Callable[[], None]) -> None:
        callback()


@dataclass(frozen=True)
class Claim:
    request: DynamoRequest
    request_id: str
    settings: EngineSettings
    handoff: Handoff
    received_at: float = field(default_factory=lambda: time.monotonic())


class Handoffs:
    def __init__(
        self, inflight: InFlight, metrics: Metrics, limit_secs: float, *, releasing: bool
    ) -> None:
        self._inflight = inflight
        self._counters = metrics.handoffs
        self._limit_secs = limit_secs
        self._releasing = releasing
        self._open_releases = 0
        self._spent: OrderedDict[bytes, None] = OrderedDict()

    def run(self, claim: Claim, plan: Plan, outlet: ResponseSink) -> Request:
        exchange = self._start(claim, plan, outlet)

        def settle(_: asyncio.Future[None]) -> None:
            if exchange.refused_untouched:
                self.release(claim)
                return
            self._spend(claim)
            self._count(claim, exchange, "claimed")

        exchange.over.add_done_callback(settle)
        return exchange

    def release(self, claim: Claim) -> None:
        """For a request that will not run, and whose session the engine has not touched."""
        if reason := self._reason_not_to_release(claim):
            self.abandon(claim.request_id, reason)
            return
        release_id = f"release-{secrets.token_hex(16)}"
        try:
            plan = plan_release(claim.request, release_id, claim.settings, claim.handoff)
        except RequestError as failure:
            self.abandon(claim.request_id, f"no request can claim it: {failure}")
            return
        exchange = self._start(claim, plan, _Nowhere())
        exchange.cancel()
        self._open_releases += 1

        def settle(_: asyncio.Future[None]) -> None:
            self._open_releases -= 1
            self._count(claim, exchange, "released")

        exchange.over.add_done_callback(settle)

    def abandon(self, request_id: str, reason: str) -> None:
        self._counters["abandoned"].inc()
        logger.warning(
            "request %s: its KV blocks may stay held until the prefill engine's timeout: %s",
            request_id,
            reason,
        )

    def _start(self, claim: Claim, plan: Plan, outlet: ResponseSink) -> ClaimingExchange:
        stream = DecodeStream(plan.expectation, claim.handoff)
        exchange = ClaimingExchange(stream, outlet, self._limit_secs)
        self._inflight.dispatch(exchange, plan)
        return exchange

    def _count(self, claim: Claim, exchange: ClaimingExchange, success: str) -> None:
        if exchange.stream.transferred:
            self._counters[success].inc()
        else:
            self.abandon(claim.request_id, str(exchange.failure or "the transfer took too long"))

    def _reason_not_to_release(self, claim: Claim) -> str | None:
        if not self._releasing:
            return "--release-handoffs is off"
        if not self._spend(claim):
            return "its session was used before"
        if time.monotonic() - claim.received_at > RELEASE_WITHIN_SECS:
            return f"the refusal came after more than {RELEASE_WITHIN_SECS} s"
        if self._open_releases >= MAX_OPEN_RELEASES:
            return f"{MAX_OPEN_RELEASES} releases are open already"
        return None

    def _spend(self, claim: Claim) -> bool:
        """Note that a session has had its one use. Returns whether it was still unused."""
        key = hashlib.sha256(claim.handoff.session.SerializeToString(deterministic=True)).digest()
        unused = key not in self._spent
        self._spent[key] = None
        if len(self._spent) > _REMEMBERED_SESSIONS:
            self._spent.popitem(last=False)
        return unused

"""On a decode worker: sees to it that each handoff is claimed, released, or counted as lost.

Claiming a handoff that has expired or was used before can block the whole decode engine. So a
release is sent only while the engine has not touched the session.
"""

import asyncio
import hashlib
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from sidecar.common import POLL_SECS
from sidecar.dynamo_io.logs import log_request
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.metrics import Metrics
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.inflight import InFlight
from sidecar.worker.requests.request import Request
from sidecar.worker.translate.dynamo_request import DynamoRequest
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.legs import Handoff, plan_release
from sidecar.worker.translate.plan import Plan
from sidecar.worker.translate.stream import AnswerStream

logger = logging.getLogger(__name__)

# A stale session can block the whole decode engine. A release may queue as long as the refused
# request did, so it is sent only in this share of the time for which the blocks are held.
RELEASE_WITHIN = 1 / 3
MAX_OPEN_RELEASES = 256
_REMEMBERED_SESSIONS = 4096


@dataclass(eq=False)
class Claim:
    # Until the first token, which shows that no release is needed.
    request: DynamoRequest | None
    request_id: str
    settings: EngineSettings
    handoff: Handoff
    trace_headers: Mapping[str, str]
    received_at: float = field(default_factory=lambda: time.monotonic())

    def drop_request(self) -> None:
        self.request = None


class Handoffs:
    """Owns the releases, and the memory of used sessions. It runs on the event loop."""

    def __init__(
        self, inflight: InFlight, metrics: Metrics, limit_secs: float, *, releasing: bool
    ) -> None:
        self._inflight = inflight
        self._counters = metrics.handoffs
        self._limit_secs = limit_secs
        self._releasing = releasing
        self._open_releases = 0
        self._used_sessions: OrderedDict[bytes, None] = OrderedDict()

    def claim(self, claim: Claim, plan: Plan, sink: ResponseSink) -> Request:
        request = self._start(plan, sink)
        request.on_first_token.append(claim.drop_request)

        def settle(_: asyncio.Future[None]) -> None:
            if claim.request and request.error and request.error.before_transfer:
                self.release(claim)
                return
            self._mark_used(claim)
            self._count(claim, request, "claimed")

        request.done.add_done_callback(settle)
        return request

    def release(self, claim: Claim) -> None:
        """For a request that will not run, and whose session the engine has not touched."""
        if not self._releasing:
            self.abandon(claim.request_id, claim.trace_headers, "--release-handoffs is off")
        elif not self._mark_used(claim):
            self.abandon(claim.request_id, claim.trace_headers, "its session was used before")
        else:
            self._send_release(claim)

    def _send_release(self, claim: Claim) -> None:
        if reason := self._reason_not_to_release(claim):
            self.abandon(claim.request_id, claim.trace_headers, reason)
            return
        assert claim.request
        release_id = f"release-{secrets.token_hex(16)}"
        try:
            plan = plan_release(claim.request, release_id, claim.settings, claim.handoff)
        except RequestError as error:
            self.abandon(claim.request_id, claim.trace_headers, f"no request can claim it: {error}")
            return
        request = self._start(plan, ResponseSink())
        request.cancel()
        self._open_releases += 1

        def settle(_: asyncio.Future[None]) -> None:
            error = request.error
            if error and error.before_transfer and error.kind is ErrorKind.OVERLOADED:
                self._inflight.admission.hold_prompt(claim, plan)
                asyncio.get_running_loop().call_later(POLL_SECS, self._release_again, claim)
            else:
                self._open_releases -= 1
                self._count(claim, request, "released")

        request.done.add_done_callback(settle)

    def _release_again(self, claim: Claim) -> None:
        self._open_releases -= 1
        self._inflight.admission.drop_prompt(claim)
        self._send_release(claim)

    def abandon(self, request_id: str, trace_headers: Mapping[str, str], reason: str) -> None:
        self._counters["abandoned"].inc()
        line = f"its KV blocks may stay held until the prefill engine's timeout: {reason}"
        log_request(logger, logging.WARNING, request_id, trace_headers, line)

    def _start(self, plan: Plan, sink: ResponseSink) -> Request:
        request = Request(AnswerStream(plan.expectation), sink, self._limit_secs)
        self._inflight.start(request, plan)
        return request

    def _count(self, claim: Claim, request: Request, success: str) -> None:
        # The first token follows the completed transfer.
        if request.stream.tokens_seen:
            request.progress.handoff = success
            self._counters[success].inc()
        else:
            request.progress.handoff = "abandoned"
            self.abandon(
                claim.request_id,
                claim.trace_headers,
                str(request.error or "the transfer took too long"),
            )

    def _reason_not_to_release(self, claim: Claim) -> str | None:
        if time.monotonic() - claim.received_at > (secs := self._limit_secs * RELEASE_WITHIN):
            return f"it could not be released within {secs:.0f} s"
        if self._open_releases >= MAX_OPEN_RELEASES:
            return f"{MAX_OPEN_RELEASES} releases are open already"
        if not self._inflight.admission.has_room_for_release:
            return "the prompts of open requests and releases fill the sidecar's memory"
        return None

    def _mark_used(self, claim: Claim) -> bool:
        """Note that a session has had its one use. Returns whether it was still unused."""
        key = hashlib.sha256(claim.handoff.session.SerializeToString(deterministic=True)).digest()
        unused = key not in self._used_sessions
        self._used_sessions[key] = None
        if len(self._used_sessions) > _REMEMBERED_SESSIONS:
            self._used_sessions.popitem(last=False)
        return unused

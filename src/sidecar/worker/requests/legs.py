"""The prefill and decode roles. Each handoff is issued and then claimed, released, or abandoned.

Claiming a handoff that has expired or was used before can block the whole decode engine. So a
release is sent only while the engine has not touched the session.
"""

import asyncio
import hashlib
import logging
import secrets
import time
from dataclasses import replace

from sidecar.common import POLL_SECS, Recent, worker_name
from sidecar.common.tasks import spawn
from sidecar.worker.membership.peers import OtherLeg
from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.handler import AggregatedRole
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.request import Phase, Request
from sidecar.worker.translate.dynamo_request import NO_NOTE, read_request
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.handoff import (
    PrefillStream,
    plan_decode,
    plan_prefill,
    plan_release,
    read_handoff,
)
from sidecar.worker.translate.plan import Plan, remove_mark

# A call may queue in the engine for as long as its request has waited already. So a handoff is
# sent only in this share of the time for which its blocks are held.
CLAIM_WITHIN = 1 / 2
# No client waits for a release, so it keeps a wider margin.
RELEASE_WITHIN = 1 / 3
MAX_OPEN_RELEASES = 256


def _count(requests: OpenRequests, request: Request, outcome: str) -> None:
    request.handoff_outcome = outcome
    requests.metrics.handoffs[outcome].inc()


class PrefillRole(AggregatedRole):
    """Computes prompts for decode workers. A health check is served whole."""

    def __init__(self, requests: OpenRequests, decodes: OtherLeg) -> None:
        super().__init__(requests)
        self._decodes = decodes

    def translate(self, request: Request, *, is_prefill: bool = True) -> Plan:
        return super().translate(request, is_prefill=not request.fields.is_health_check)

    async def prepare(self, request: Request, plan: Plan) -> None:
        if not plan.is_prefill and self.checks.only_prefills(request.settings):
            if not await asyncio.shield(self.checks.test_token()):
                raise RequestError(ErrorKind.FAILED, "the engine has failed a test")
            plan.max_tokens = 0
            return
        if not plan.is_prefill:
            await super().prepare(request, plan)
            return
        plan_prefill(plan, request.settings)
        if request.note is not NO_NOTE:
            plan.link = request.note.as_link()
        if request.fields.sampling_options.guided_decoding:
            await self._constrain_as_decode_will(request, plan)

    async def _constrain_as_decode_will(self, request: Request, plan: Plan) -> None:
        """Decode must come to the very same constraint, whichever worker that is."""
        decodes = self._decodes
        is_known = decodes.listed.knows_all
        if not (is_known or await self.requests.hold(request, plan, spawn(decodes.read()))):
            return
        cards = decodes.cards if decodes.listed.knows_all else []
        parsers = {card.thinks_first for card in cards}
        settings = request.settings
        if cards and all(card.marks_tools for card in cards):
            plan.may_lose_mark = True
            remove_mark(plan, settings.vocabulary.tools_mark)
        if any(card.holds_all_tools for card in cards):
            settings = replace(settings, holds_all_tools=True)
        # The thinking mode shows whether a request is a chat, and only decode has found it.
        if cards and (mode := cards[0].frontend_flags["--dyn-default-thinking-mode"]):
            config = replace(settings.config, dyn_default_thinking_mode=str(mode))
            settings = replace(settings, config=config)
        rewrites = bool(cards) and all(card.is_ours for card in cards)
        thinks_first = parsers.pop() if len(parsers) == 1 else None
        notations = {card.notation for card in cards}
        if notation := notations.pop() if len(notations) == 1 else None:
            settings = replace(settings, notation=notation)
        elif request.fields.stop_conditions.stop:
            thinks_first = None
        await self.constrain(request, plan, settings, thinks_first, rewrites=rewrites)

    def settle(self, request: Request) -> None:
        if not (isinstance(request.stream, PrefillStream) and request.stream.handoff_received):
            return
        if request.error or request.sink.broken:
            _count(self.requests, request, "abandoned")
            reason = request.error or request.sink.error or "the frontend has gone"
            request.log(logging.WARNING, f"the handoff is lost: {reason}")
        else:
            _count(self.requests, request, "issued")
            self.requests.last_handoff_at = time.monotonic()


class DecodeRole(AggregatedRole):
    """Goes on from a handoff. A request without one is served whole."""

    def __init__(self, requests: OpenRequests) -> None:
        super().__init__(requests)
        self._releases: set[Request] = set()
        self._used_sessions = Recent[bytes, bool](4096)

    def read(self, request: Request, raw: object) -> None:
        try:
            request.fields = read_request(raw)
            if not (result := request.fields.prefill_result):
                return
            held_secs = request.settings.config.kv_transfer_timeout_secs
            request.handoff = handoff = read_handoff(result, held_secs)
        except RequestError as error:
            if isinstance(raw, dict) and raw.get("prefill_result") is not None:
                self._abandon(request, error)
            raise
        request.claim_by = request.arrived_at + handoff.held_secs * CLAIM_WITHIN
        handoff.release_by = request.arrived_at + handoff.held_secs * RELEASE_WITHIN
        if not handoff.prefill and (prefill := request.fields.routing.prefill_worker_id):
            handoff.prefill = worker_name(prefill % 2**64)

    async def prepare(self, request: Request, plan: Plan) -> None:
        if not (handoff := request.handoff):
            await super().prepare(request, plan)
            return
        plan_decode(plan, handoff)
        plan.constraint_is_dropped |= handoff.constraint_is_dropped
        await self.constrain(request, plan, request.settings, handoff.thinks_first)
        # A constraint that does not compile would end the engine on this leg. And the prefill
        # proves nothing: it may have another xgrammar, or speculation that hides the failure.
        if request.phase is Phase.PREPARING and plan.message.HasField("guided"):
            await self.checks.check_constraint(request, plan)

    def settle(self, request: Request) -> None:
        """At the end of each request, be it a client's or a release."""
        if request.handoff and request.is_passed and request.error and not request.reached_peer:
            # A release would be unsafe, since the peer may have it all the same.
            self._abandon(request, request.error)
        if not request.handoff or request.is_passed:
            return
        is_release = request in self._releases
        self._releases.discard(request)
        session = request.handoff.session.SerializeToString(deterministic=True)
        key = hashlib.sha256(session).digest()
        was_used = key in self._used_sessions and not is_release
        self._used_sessions[key] = True
        error = request.error
        is_untouched = not request.sent_at or (error and error.before_transfer)
        # The first token follows the completed transfer.
        if request.tokens:
            _count(self.requests, request, "released" if is_release else "claimed")
            if prefill := request.handoff.prefill:
                self.requests.transfers.append((request.first_token_at, prefill))
        elif not is_untouched or (is_release and error and error.kind is not ErrorKind.OVERLOADED):
            self._abandon(request, error or "the transfer took too long")
        elif was_used:
            self._abandon(request, "the handoff was used before")
        elif reason := self._obstacle(request):
            self._abandon(request, reason)
        else:
            self._release(request, POLL_SECS if is_release else 0)

    def _obstacle(self, request: Request) -> str | None:
        """What stands against releasing the request's handoff."""
        if request.is_suspect:
            return "the request may hurt the engine"
        if not request.settings.config.release_handoffs:
            return "--release-handoffs is off"
        if request.handoff and time.monotonic() >= request.handoff.release_by:
            return "the handoff is too old to be released safely"
        if len(self._releases) >= MAX_OPEN_RELEASES:
            return f"{MAX_OPEN_RELEASES} releases are open already"
        # A request that was refused for want of room must still free its blocks.
        self.requests.count_memory()
        if (budget := self.requests.budget).used > budget.total:
            return f"the sidecar's memory is full: {budget.largest_share()}"
        return None

    def _release(self, failed: Request, pause_secs: float) -> None:
        assert failed.handoff
        call_id = f"release-{secrets.token_hex(16)}"
        release = self.requests.add(failed.id, ResponseSink(), None, failed.trace_headers, call_id)
        release.raw = failed.original()
        release.fields = read_request(release.raw)
        release.handoff = failed.handoff
        release.claim_by = failed.handoff.release_by
        release.ended.add_done_callback(lambda _: self.settle(release))
        self._releases.add(release)
        spawn(self._send_release(release, pause_secs))

    async def _send_release(self, release: Request, pause_secs: float) -> None:
        assert release.handoff
        try:
            plan = plan_release(release.fields, release.call_id, release.settings, release.handoff)
            if await self.requests.hold(release, plan, spawn(asyncio.sleep(pause_secs))):
                self.requests.send(release, plan)
                release.cancel()
        except RequestError as error:
            release.fail(error.detached())

    def _abandon(self, request: Request, reason: object) -> None:
        _count(self.requests, request, "abandoned")
        line = f"the KV blocks may stay held until the prefill engine's timeout: {reason}"
        request.log(logging.WARNING, line)

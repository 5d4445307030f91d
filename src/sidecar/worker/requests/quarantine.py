"""Lets suspects reach the engine so that a further failure points at one of them.

A suspect is a request that was in an engine when that died, stalled or failed a batch. One that had
no token then, or was there twice, runs with no other suspect beside it. Other requests never wait.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from sidecar.common import FAST_POLL_SECS
from sidecar.common.tasks import spawn
from sidecar.worker.membership.report import Suspect
from sidecar.worker.membership.suspects import MAX_BLOCKS, SUSPECT_SECS, Suspects
from sidecar.worker.requests.engine_checks import EngineChecks
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.request import Request
from sidecar.worker.translate.errors import ErrorKind, RequestError, rejection
from sidecar.worker.translate.plan import Plan

logger = logging.getLogger(__name__)

# After this, a suspect runs beside others. One with too many strikes for that gets a 529.
MAX_WAIT_SECS = 5
_MOST_STRIKES_IN_COMPANY = 2
# Copies of a suspect that clients send leave one another this much time, in the whole fleet.
_TURN_SECS = 2
# A suspect is cleared once its answer is twice as long as at the failure, and this much more.
_FURTHER_TOKENS = 8
# An engine with room starts a request within this time.
_START_SECS = 0.5
_COMMON_FAILURES = 3


@dataclass
class _Waiting:
    admitted: "asyncio.Future[None]"
    deadline: float
    tokens_seen: int
    # A copy that a client has sent claims its turn under this name. A retry has it already.
    name: str | None
    claim: "asyncio.Future[None] | None" = None


def _runs_alone(suspect: Suspect) -> bool:
    return not suspect.tokens or suspect.strikes > 1


class Quarantine:
    """Admits, strikes, clears and blocks suspects, on the event loop."""

    def __init__(
        self, suspects: Suspects, requests: OpenRequests, checks: EngineChecks, block_secs: float
    ) -> None:
        self.suspects = suspects
        self._requests = requests
        self._checks = checks
        self._block_secs = block_secs
        self._waiting: dict[Request, _Waiting] = {}
        # Admitted and not yet cleared.
        self._running: set[Request] = set()
        self._watching: asyncio.Future[None] | None = None

    def find(self, request: Request) -> Suspect | None:
        suspect = self.suspects.get(request.note.fingerprint)
        return suspect or (self.suspects.match(request.digest) if self.suspects.keys else None)

    def refusal_of(self, request: Request) -> RequestError | None:
        if not ((suspect := self.find(request)) and suspect.is_blocked):
            return None
        minutes = math.ceil((suspect.until - time.monotonic()) / 60)
        return rejection(
            f"this request is blocked for {minutes} more minutes, because engines have failed "
            "repeatedly while they ran it",
            f"change it, or ask the operator to lift the block {suspect.block_id}",
        )

    async def admit(self, request: Request, plan: Plan) -> None:
        """Returns when the request may run, or has ended. Raises if it is blocked."""
        if request.fields.is_health_check or not (suspect := self.find(request)):
            return
        # What is suspected on decode passes through prefill unwatched.
        if not suspect.is_blocked and suspect.on_prefill == plan.is_prefill:
            is_retry = request.note.fingerprint == suspect.fingerprint
            request.note = replace(request.note, fingerprint=suspect.fingerprint)
            self._waiting[request] = waiting = _Waiting(
                asyncio.get_running_loop().create_future(),
                time.monotonic() + MAX_WAIT_SECS,
                self._requests.tokens_seen,
                None if is_retry else secrets.token_hex(8),
            )
            if self._watching is None or self._watching.done():
                self._watching = spawn(self._watch())
            try:
                await self._requests.hold(request, plan, waiting.admitted)
            finally:
                self._waiting.pop(request, None)
        if refusal := self.refusal_of(request):
            request.is_suspect = True
            raise refusal

    def leave(self, request: Request) -> None:
        """At the end of a request that has a fingerprint."""
        suspect = self.suspects.get(request.note.fingerprint)
        is_served = request in self._running and request.outcome == "completed"
        # The rest of a migrated answer can be too short to meet the fault again.
        if suspect and is_served and not suspect.is_blocked and self.suspects.match(request.digest):
            self.suspects.clear([suspect.fingerprint])
        self._running.discard(request)

    async def strike(
        self, present: Collection[Request], others: Collection[set[bytes]] = ()
    ) -> list[str]:
        """Makes suspects of the requests that were in the engine, or blocks the one to blame.
        Gives their fingerprints. `others` has the digests of the requests in each of the engine's
        failures since its last whole answer."""
        self._clear_the_proven(present)
        known = {request: self.find(request) for request in present}
        repeats = {suspect.fingerprint for suspect in known.values() if suspect}
        struck = {request: self._struck(request, suspect) for request, suspect in known.items()}
        for request, suspect in struck.items():
            if not (request.ran_alone and repeats == {suspect.fingerprint}):
                continue
            # The engine fails just as well without it.
            if sum(request.digest not in digests for digests in others) >= _COMMON_FAILURES:
                continue
            # One that has been there for a while meets a second failure by chance often enough.
            was_starting = not suspect.tokens and self._was_starting(request, present)
            if suspect.strikes >= (2 if was_starting else 3) and self._may_block(suspect):
                until = time.monotonic() + self._block_secs
                blocked = replace(suspect, is_blocked=True, until=until)
                struck = {r: blocked for r in present if known[r]}
                line = f"it is blocked, since it was in {suspect.strikes} failures of engines"
                request.log(logging.WARNING, f"{line}; the block's id is {suspect.block_id}")
                break
        for request, suspect in struck.items():
            request.is_suspect = True
            request.note = replace(request.note, fingerprint=suspect.fingerprint)
        self.suspects.note(struck.values())
        await self.suspects.tell()
        return [suspect.fingerprint for suspect in struck.values()]

    def _was_starting(self, request: Request, present: Collection[Request]) -> bool:
        """Whether the engine failed as it came to this request, and not while that queued."""
        settings = request.settings
        is_full = 0 < settings.engine.batch_size <= sum(bool(other.tokens) for other in present)
        work_secs = request.stream.plan.slowest_start_secs(settings.config.engine_min_prefill_rate)
        started_by = (request.sent_at or time.monotonic()) + work_secs + _START_SECS
        return not is_full and self._requests.last_token_at < started_by

    def _may_block(self, suspect: Suspect) -> bool:
        return suspect.is_blocked or len(self.suspects.blocks) < MAX_BLOCKS

    def _struck(self, request: Request, known: Suspect | None) -> Suspect:
        suspect = known or self.suspects.new(request.digest, request.note.fingerprint)
        now = time.monotonic()
        return replace(
            suspect,
            strikes=suspect.strikes + 1,
            tokens=max(known.tokens if known else 0, request.computed_tokens),
            on_prefill=request.stream.plan.is_prefill,
            until=max(suspect.until, now + SUSPECT_SECS),
            taken_until=now + _TURN_SECS / 2,
        )

    async def _watch(self) -> None:
        """Looking this often costs the tokens of other requests nothing."""
        while self._waiting or self._running:
            self._clear_the_proven(list(self._running))
            self._admit_waiting()
            await asyncio.sleep(FAST_POLL_SECS)

    def _clear_the_proven(self, requests: Collection[Request]) -> None:
        proven = []
        for request in requests:
            suspect = self.suspects.get(request.note.fingerprint)
            goal = 2 * suspect.tokens + _FURTHER_TOKENS if suspect and suspect.tokens else 0
            if not suspect or (request.computed_tokens > goal and not suspect.is_blocked):
                self._running.discard(request)
                proven += [suspect.fingerprint] if suspect else []
        if proven:
            self.suspects.clear(proven)

    def _admit_waiting(self) -> None:
        now = time.monotonic()
        is_taken = any(request.ran_alone for request in self._running)
        for request, waiting in list(self._waiting.items()):
            suspect = self.suspects.get(request.note.fingerprint)
            if suspect and not suspect.is_blocked and not self._requests.refusal:
                alone = _runs_alone(suspect)
                has_turn = self._has_turn(waiting, suspect)
                may_run = has_turn and not is_taken and (not alone or self._is_free_for(waiting))
                # Later suspects must not keep one from running alone.
                is_taken |= alone and has_turn
                if not may_run and now < waiting.deadline:
                    continue
                self._start(request, suspect, in_time=may_run)
            del self._waiting[request]
            waiting.admitted.set_result(None)

    def _has_turn(self, waiting: _Waiting, suspect: Suspect) -> bool:
        """Of two workers that claim a turn together, both learn whose claim holds."""
        if waiting.name is None:
            return True
        if (now := time.monotonic()) >= suspect.taken_until:
            self.suspects.note(
                [replace(suspect, taken_by=waiting.name, taken_until=now + _TURN_SECS)]
            )
            waiting.claim = spawn(self.suspects.tell())
        return bool(waiting.claim and waiting.claim.done()) and suspect.taken_by == waiting.name

    def _is_free_for(self, waiting: _Waiting) -> bool:
        """An engine that has failed along with the first must not be held against the suspect."""
        if self._running:
            return False
        has_made_tokens = self._requests.tokens_seen != waiting.tokens_seen
        return has_made_tokens or self._checks.works_since(waiting.deadline - MAX_WAIT_SECS)

    def _start(self, request: Request, suspect: Suspect, *, in_time: bool) -> None:
        if not in_time and suspect.strikes > _MOST_STRIKES_IN_COMPANY:
            cause = "engines have failed while they ran this request, so it must wait for its turn"
            request.fail(RequestError(ErrorKind.OVERLOADED, cause, "send it again later"))
            return
        self._running.add(request)
        request.ran_alone = in_time and _runs_alone(suspect)

"""Decides what becomes of a request that fails for its engine's sake.

It is passed on to a peer, left to the frontend to migrate, or blocked. Requests that fail together
are one incident, which is also what ejection counts.
"""

import asyncio
import math
import re
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sidecar.common import REPLY_SECS, worker_name
from sidecar.common.tasks import spawn, wait_until
from sidecar.worker.requests.engine_checks import EngineChecks
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.passing import Passing
from sidecar.worker.requests.quarantine import Quarantine
from sidecar.worker.requests.request import Request
from sidecar.worker.translate.errors import ErrorKind, RequestError

# The errors of one step arrive within this time.
_GATHER_SECS = 0.03
# For an engine to show that it has outlived a failure.
_SIGN_OF_LIFE_SECS = 1
# Suspects without a token must reach their peers first, or they would not run alone there.
_HEAD_START_SECS = 0.25
# Each retry that fails takes 1 of this budget, and each new request adds a share of one.
_MOST_FAILED_RETRIES = 10
_RETRIES_PER_REQUEST = 0.2
_KEPT_FAULTS = 32
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|\bOOM\b", re.IGNORECASE)


@dataclass
class Counts:
    """The handler adds to these itself, so that a request that succeeds makes no call here."""

    arrived: int = 0
    served: int = 0
    incidents: int = 0
    nans: int = 0
    # Of the latest request that the engine has failed, if the router has chosen one.
    failed_rank: int | None = None


class Fault(NamedTuple):
    """An incident that speaks against this worker."""

    at: float
    served_before: int
    text: str
    # Set where no peer has served the request, which may then be at fault itself.
    digest: bytes | None
    # For a failed transfer, the worker at its other end.
    prefill: str | None


@dataclass
class _Incident:
    victims: list[Request] = field(default_factory=list)
    judged: asyncio.Event = field(default_factory=asyncio.Event)
    engine_is_down: bool = False
    # Whether it has yet to be counted against this worker.
    is_evidence: bool = False
    has_early_suspects: bool = False
    has_cut_a_retry: bool = False

    def costs_budget(self, retry: Request, error: RequestError) -> bool:
        """Retries that have long waited on a lost connection cost one. Quick ones could loop."""
        has_waited = time.monotonic() > retry.sent_at + _SIGN_OF_LIFE_SECS
        if not (error.kind is ErrorKind.UNREACHABLE and has_waited):
            return True
        is_first = not self.has_cut_a_retry
        self.has_cut_a_retry = True
        return is_first


class Recovery:
    """Owns incidents and the budget of retries, on the event loop."""

    def __init__(
        self,
        worker_id: int,
        requests: OpenRequests,
        checks: EngineChecks,
        passing: Passing,
        quarantine: Quarantine,
    ) -> None:
        self.counts = Counts()
        self.faults: deque[Fault] = deque(maxlen=_KEPT_FAULTS)
        # So many requests may be in the engine. Peers get the rest, as far as they can.
        self.most_calls: float = math.inf
        self.passing = passing
        self.quarantine = quarantine
        self._name = worker_name(worker_id)
        self._requests = requests
        self._checks = checks
        self._incident: _Incident | None = None
        # The engine's id and its tokens for clients, and the time, at the latest incident.
        self._progress: tuple[str, int] | None = None
        self._judged_at = 0.0
        # The id of the latest engine that has gone down, and the latest suspects with their time.
        self._dead_engine: str | None = None
        self._struck: list[str] = []
        self._struck_at = 0.0
        # The digests in each incident since the last whole answer, and the count of answers then.
        self._in_a_row: deque[set[bytes]] = deque(maxlen=_KEPT_FAULTS)
        self._served_before = 0
        self._judging = asyncio.Lock()
        self._budget: float = _MOST_FAILED_RETRIES
        self._arrived_before = 0

    async def divert(self, request: Request) -> None:
        """For a new request while this worker is ejected or on probation, and for a retry."""
        if request.note.failed_on == self._name:
            await self.give_up(request, "this worker has failed it before")
        elif len(self._requests.calls) >= self.most_calls:
            await self.give_up(request, "this worker takes few requests or none for now")

    async def give_up(self, request: Request, reason: str) -> None:
        """Ends a request's wait for our engine, if a peer can have it."""
        if self._has_budget() and await self.passing.choose(request) is not None:
            request.fail(RequestError(ErrorKind.OVERLOADED, reason))

    async def recover(self, request: Request) -> None:
        """For a request that has an error. Afterwards it has the one for the frontend, or none."""
        error = request.error
        assert error
        is_engines = error.may_be_engines_fault or error.kind is ErrorKind.ENGINE_DOWN
        if not (is_engines or error.kind is ErrorKind.OVERLOADED):
            return
        incident = None
        if is_engines and request.reached_engine:
            self.counts.nans += error.is_nan
            self.counts.failed_rank = request.stream.plan.rank
            incident = await self._incident_of(request)
            if incident.engine_is_down and error.may_be_fatal:
                request.error = RequestError(ErrorKind.ENGINE_DOWN, f"the engine is down: {error}")
            failed_on = None if incident.engine_is_down else request.note.failed_on
            if failed_on and incident.costs_budget(request, error):
                self.spend()
                # Round robin can send every new request to one worker, and its retry to the next.
                if failed_on != self._name and not request.note.was_passed:
                    self.passing.tell_of_failed_retry(failed_on)
            if request.is_suspect and (refusal := self.quarantine.refusal_of(request)):
                request.error = refusal
                return
            has_begun = request.note.has_begun or request.tokens > 0
            request.note = replace(request.note, failed_on=self._name, has_begun=has_begun)
        may_pass = error.kind is ErrorKind.OVERLOADED or self._has_budget()
        if may_pass and (peer := await self.passing.choose(request)) is not None:
            own = request.error
            cause = "failure" if is_engines else "overload"
            self._requests.metrics.passed_on[cause].inc()
            await self.passing.pass_on(request, peer)
            if not (request.error or request.cancelled):
                self._count(incident, request, error, is_served=True)
            elif request.error and request.error.kind is ErrorKind.FAILED:
                self.spend()
            elif (
                request.error
                and request.error.kind.migrates
                and own
                and own.kind is ErrorKind.ENGINE_DOWN
            ):
                # The frontend then sends the retry elsewhere.
                request.error.kind = own.kind
        elif request.tokens or request.handoff:
            self._count(incident, request, error, is_served=False)
            if incident and incident.has_early_suspects and request.computed_tokens:
                await asyncio.sleep(_HEAD_START_SECS)
        self._set_migration(request)

    def _set_migration(self, request: Request) -> None:
        if not ((error := request.error) and error.may_be_engines_fault):
            return
        # The first token of a decode leg is the prefill's. A passed request has had its retry.
        has_begun = request.tokens or request.handoff
        if not self._has_budget():
            request.error = RequestError(ErrorKind.FAILED, error.cause, error.remedy)
        elif has_begun and not error.kind.migrates and not error.is_operators:
            request.error = RequestError(ErrorKind.INCOMPLETE, error.cause, error.remedy)
        request.error.before_transfer = error.before_transfer

    def _has_budget(self) -> bool:
        gained = (self.counts.arrived - self._arrived_before) * _RETRIES_PER_REQUEST
        self._arrived_before = self.counts.arrived
        self._budget = min(self._budget + gained, _MOST_FAILED_RETRIES)
        return self._budget > 0

    def spend(self) -> None:
        """For a retry that has failed too."""
        self._has_budget()
        self._budget = max(self._budget - 1, -_MOST_FAILED_RETRIES)

    def _count(
        self, incident: _Incident | None, request: Request, error: RequestError, *, is_served: bool
    ) -> None:
        if not (incident and incident.is_evidence):
            return
        digest = None if is_served else request.digest
        if digest is None or all(digest != fault.digest for fault in self.faults):
            incident.is_evidence = False
            prefill = request.handoff.prefill if request.handoff and error.is_transfer else None
            fault = Fault(time.monotonic(), self.counts.served, str(error), digest, prefill)
            self.faults.append(fault)

    async def _incident_of(self, request: Request) -> _Incident:
        if not (incident := self._incident):
            incident = self._incident = _Incident()
            spawn(self._gather(incident))
        incident.victims.append(request)
        await incident.judged.wait()
        return incident

    async def _gather(self, incident: _Incident) -> None:
        began = time.monotonic()
        await asyncio.sleep(_GATHER_SECS)
        self._incident = None
        # In order, since late errors of one death must wait until its suspects are known.
        async with self._judging:
            await self._judge(incident, began)
        incident.judged.set()

    async def _judge(self, incident: _Incident, began: float) -> None:
        victims = incident.victims
        errors = [victim.error for victim in victims if victim.error]
        others = [call for call in self._requests.calls if call.sent_at < began]
        progress = victims[0].settings.engine.server.instance_id, self._requests.tokens_seen
        has_worked = progress != self._progress
        is_new = all(victim.sent_at > self._judged_at for victim in victims)
        self._progress = progress
        self._judged_at = time.monotonic()

        survivors = [call for call in others if call.tokens and call.waits_for == "engine"]
        is_batch = sum(e.kind is ErrorKind.FAILED for e in errors) > max(1, len(survivors))
        is_down = any(error.kind is ErrorKind.ENGINE_DOWN for error in errors)
        is_dying = has_worked and not is_down and await self._makes_no_token()
        if not is_down and any(error.may_be_fatal for error in errors):
            is_down = await self._checks.engine_is_down()
        incident.engine_is_down = is_down
        # An engine that runs out of memory with several requests in it has too much to do.
        is_crowded = len(victims) + len(others) > 1
        is_load = is_crowded and all(_OUT_OF_MEMORY.search(error.cause) for error in errors)
        incident.is_evidence = not (is_down or is_load)
        self.counts.incidents += incident.is_evidence

        if is_down or self._served_before != self.counts.served:
            self._served_before = self.counts.served
            self._in_a_row.clear()
        if not is_down and (digests := {v.digest for v in victims if v.has_digest}):
            self._in_a_row.append(digests)

        # Errors that hurt nobody else still add up to an engine's end.
        is_death = is_down and self._dead_engine != progress[0]
        self._dead_engine = progress[0] if is_down else None
        if is_death or (has_worked and (is_down or is_dying or is_batch)):
            present = self._requests.may_have_run([*victims, *(others if is_down else ())])
            if present := [request for request in present if not request.is_suspect]:
                incident.has_early_suspects = not all(r.computed_tokens for r in present)
                self._struck = await self.quarantine.strike(present, self._in_a_row)
                self._struck_at = began
        elif is_new and not (has_worked or is_down) and began < self._struck_at + REPLY_SECS:
            known = (victim for victim in victims if victim.has_digest)
            if not any(map(self.quarantine.find, known)):
                # The engine fails whatever it is given.
                self.quarantine.suspects.clear(self._struck)

    async def _makes_no_token(self) -> bool:
        """An engine that is ending can report good health for a moment."""
        tokens = self._requests.tokens_seen
        test = self._checks.test_token()

        def is_settled() -> bool:
            return test.done() or self._requests.tokens_seen != tokens

        await wait_until(is_settled, _SIGN_OF_LIFE_SECS)
        return test.done() and not test.result()

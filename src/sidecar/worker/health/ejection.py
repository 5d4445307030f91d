"""Takes a worker out of routing while it fails, stalls or answers wrongly and its peers do not."""

import asyncio
import logging
import math
import random
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sidecar.common import POLL_SECS, REPLY_SECS
from sidecar.common.tasks import every, run_together, run_until_one_ends, wait_until
from sidecar.worker.health.answer_monitor import AnswerMonitor
from sidecar.worker.health.engine_monitor import TICK_SECS, EngineMonitor
from sidecar.worker.health.evidence import LEAST_FAILURES, stands_out
from sidecar.worker.health.states import Check, Health, State
from sidecar.worker.membership.absences import Absences
from sidecar.worker.membership.peers import Peers
from sidecar.worker.membership.report import Message, Tally
from sidecar.worker.requests.engine_checks import EngineChecks
from sidecar.worker.requests.open_requests import OpenRequests
from sidecar.worker.requests.recovery import Fault, Recovery

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECS = 10
_LONGEST_PAUSE_SECS = 300
# A worker that has served this long starts over with the first pause.
_FORGIVEN_AFTER_SECS = 600
# Older failures are forgotten.
_HISTORY_SECS = 300
# A worker that has returned runs one request at a time, and one more for each that it serves. That
# probation ends after so many, or so long.
_PROBATION_REQUESTS = 10
_PROBATION_SECS = 60
_PEERS_ASKED = 8
# Between two looks for a peer that does better.
_RETRY_SECS = 2


@dataclass
class Ejection:
    """Owns Check.EJECTION, on the event loop. Never more workers are ejected than serve."""

    name: str
    health: Health
    engine: EngineMonitor
    requests: OpenRequests
    checks: EngineChecks
    answers: AnswerMonitor
    recovery: Recovery
    peers: Peers
    absences: Absences
    # A decode worker's word that transfers from this one fail.
    accusation: str | None = None
    _pause_secs: float = 0
    _returned_at: float = -math.inf
    # What had been served by then, while the probation lasts.
    _served_at_return: int | None = None
    _weighed: Fault | None = None
    _history: deque[tuple[float, Tally]] = field(default_factory=deque)

    def tally(self, secs: float) -> Tally:
        """This worker's incidents and answers of the last so many seconds, for a peer."""
        since = time.monotonic() - secs
        then = next((past for at, past in reversed(self._history) if at <= since), Tally(0, 0))
        counts = self.recovery.counts
        silence = self.engine.silence
        makes_tokens = time.monotonic() - silence.progressed_at < secs
        return Tally(counts.incidents - then.failed, counts.served - then.served, makes_tokens)

    async def keep_history(self) -> None:
        def sample() -> None:
            counts = self.recovery.counts
            self._history.append((now := time.monotonic(), Tally(counts.incidents, counts.served)))
            while self._history[0][0] < now - _HISTORY_SECS - 1:
                self._history.popleft()

        await every(POLL_SECS, sample)

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(TICK_SECS)
            self._watch_probation()
            if self.health.state is not State.SERVING:
                continue
            if self.engine.silence.is_stall:
                await self._eject_for_stall()
            elif evidence := await self.answers.evidence() or await self._evidence():
                await self._eject_for_failures(evidence)

    def _watch_probation(self) -> None:
        if self._served_at_return is not None:
            served = self.recovery.counts.served - self._served_at_return
            self.recovery.most_calls = 1 + served
            is_long = time.monotonic() > self._returned_at + _PROBATION_SECS
            if served >= _PROBATION_REQUESTS or is_long:
                self._served_at_return = None
                self.recovery.most_calls = math.inf

    async def _evidence(self) -> str | None:
        if accusation := self.accusation:
            self.accusation = None
            return accusation
        now = time.monotonic()
        faults = [fault for fault in self.recovery.faults if fault.at > now - _HISTORY_SECS]
        if not faults or faults[-1] is self._weighed:
            return None
        self._weighed = latest = faults[-1]
        if latest.prefill:
            await self._accuse(latest.prefill, faults)
        faults = await self._without_the_prefills(faults)
        if self._served_at_return is not None and any(f.digest is None for f in faults):
            return f"on probation, it has failed a request that a peer has served ({latest.text})"
        if len(faults) < LEAST_FAILURES:
            return None
        own = Tally(len(faults), self.recovery.counts.served - faults[0].served_before)
        if not stands_out(own, await self._peers_tallies(now - faults[0].at)):
            await asyncio.sleep(POLL_SECS)
            return None
        return (
            f"its engine has failed {own.failed} times while it served {own.served} requests, and "
            f"its peers do far better ({faults[-1].text})"
        )

    async def _peers_tallies(self, secs: float) -> list[Tally]:
        """Of a peer that does not say, we know only what became of the requests that we passed."""
        replies = await self.peers.ask_some(Message(tally_secs=secs), _PEERS_ASKED)
        told = {peer: extras.tally for peer, (_, extras) in replies.items() if extras.tally}
        since = time.monotonic() - secs - TICK_SECS
        recent = (result for result in self.recovery.passing.results if result.at >= since)
        seen = Counter((result.peer, result.is_served) for result in recent)
        silent = {peer for peer, _ in seen} - told.keys()
        return [*told.values(), *(Tally(seen[peer, False], seen[peer, True]) for peer in silent)]

    async def _without_the_prefills(self, faults: list[Fault]) -> list[Fault]:
        """Transfers that fail from one prefill worker of several may be that one's fault."""
        blamed = {fault.prefill for fault in faults if fault.prefill}
        if len(blamed) != 1 or await self.peers.count_other_leg() <= 1:
            return faults
        return [fault for fault in faults if not fault.prefill]

    async def _accuse(self, prefill: str, faults: list[Fault]) -> None:
        """A prefill worker never learns by itself that its transfers fail."""
        failed = Counter(fault.prefill for fault in faults if fault.prefill)
        since = next(fault.at for fault in faults if fault.prefill)
        served = Counter(name for at, name in self.requests.transfers if at >= since)
        tallies = {name: Tally(failed[name], served[name]) for name in {*failed, *served}}
        if stands_out(own := tallies.pop(prefill), tallies.values()):
            accusation = (
                f"{own.failed} of {own.total} transfers from it to worker {self.name} have failed, "
                f"and those from its peers do far better ({faults[-1].text})"
            )
            await self.peers.tell(int(prefill, 16), Message(accusation=accusation))

    async def _eject_for_failures(self, evidence: str) -> None:
        is_relapse = time.monotonic() < self._returned_at + _FORGIVEN_AFTER_SECS
        pause = min(2 * self._pause_secs, _LONGEST_PAUSE_SECS) if is_relapse else FIRST_PAUSE_SECS

        async def answers_rightly() -> bool:
            return not await self.answers.has_evidence()

        async def until_mended() -> None:
            await asyncio.sleep(pause)
            await wait_until(answers_rightly, changed=TICK_SECS)
            while not await asyncio.shield(self.checks.test_token()):
                await asyncio.sleep(FIRST_PAUSE_SECS)

        engine = self.engine.settings
        outlook = (
            f"It tries requests again in {pause:g} s at the soonest; check the engine's log, and "
            "restart the engine if this lasts"
        )
        if await self._eject(evidence, outlook, until_mended):
            self._pause_secs = pause
            self._returned_at = time.monotonic()
            self.recovery.faults.clear()
            self.accusation = None
            # An engine that has been restarted starts afresh.
            is_same = engine is self.engine.settings
            self._served_at_return = self.recovery.counts.served if is_same else None
            self._watch_probation()

    async def _eject_for_stall(self) -> None:
        silence = self.engine.silence
        began = silence.progressed_at

        def has_resumed() -> bool:
            return silence.progressed_at != began

        if not await self._does_a_peer_progress(silence.secs / 2) or has_resumed():
            await asyncio.sleep(_RETRY_SECS)
            return
        cause = f"its engine has made no token for {silence.secs:.1f} s, while a peer makes some"

        async def until_resumed() -> None:
            calls = self.requests.calls
            quarantine = self.recovery.quarantine
            struck = await quarantine.strike(self.requests.may_have_run(calls))
            await run_together(*(self.recovery.give_up(call, cause) for call in calls))
            await wait_until(has_resumed, changed=TICK_SECS)
            # The engine was only slow.
            quarantine.suspects.clear(struck)

        outlook = (
            "It returns with the next token; check the engine's log, and raise "
            "--engine-stall-secs if such a pause is usual"
        )
        await self._eject(cause, outlook, until_resumed)

    async def _does_a_peer_progress(self, within_secs: float) -> bool:
        replies = await self.peers.ask_some(Message(tally_secs=within_secs), _PEERS_ASKED)
        if any(extras.tally and extras.tally.makes_tokens for _, extras in replies.values()):
            return True
        return await self.peers.any_answers(REPLY_SECS / 2)

    async def _eject(
        self, cause: str, outlook: str, until_mended: Callable[[], Awaitable[None]]
    ) -> bool:
        """Returns, when the ejection is over, whether there was one."""
        settings = self.engine.settings
        async with self.absences.about_to_be(State.EJECTED.value) as others:
            if may_leave := len(others.ejected) < len(others.serving):
                self.requests.metrics.ejections.inc()
                self.recovery.most_calls = 0
                self.health.report(Check.EJECTION, f"{cause}. {outlook}")
        if not may_leave:
            logger.warning("%s, but too few workers would be left without this one", cause)
            # At random, so that two workers that kept each other in do not do so again.
            await asyncio.sleep(FIRST_PAUSE_SECS * random.uniform(0.2, 0.5))
            return False
        await run_until_one_ends(until_mended(), self._until_needed(settings))
        self.recovery.most_calls = math.inf
        self.health.report(Check.EJECTION, None)
        return True

    async def _until_needed(self, settings: object) -> None:
        """Or until the engine has been away, since the one that comes back may be another."""
        while self.engine.settings is settings:
            others = await self.absences.standing()
            # Those with the highest ids return first.
            if sum(name < self.name for name in others.ejected) >= len(others.serving):
                logger.warning("too few workers are left, so this one returns although it fails")
                return
            await asyncio.sleep(POLL_SECS)

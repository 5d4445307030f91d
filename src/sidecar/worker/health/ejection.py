"""Takes a worker that could serve out of routing: at an operator's command, which is a cordon, or
while it fails requests that its peers answer, which is an ejection."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

from sidecar.common import POLL_SECS, REPLY_SECS
from sidecar.common.tasks import run_until_one_ends, wait_until
from sidecar.worker.health.engine_monitor import EngineMonitor
from sidecar.worker.health.states import Check, Health, State
from sidecar.worker.health.trials import Trials
from sidecar.worker.membership.absences import Absences
from sidecar.worker.membership.registration import CORDON_VARIABLE, Registration
from sidecar.worker.membership.report import FailedRequest
from sidecar.worker.requests.failures import Failures

logger = logging.getLogger(__name__)

# Also the time between two trials, which bounds the work that a poison prompt makes.
FIRST_PAUSE_SECS = 10
_LONGEST_PAUSE_SECS = 300
# A worker that has served this long starts over with the first pause.
_FORGIVEN_AFTER_SECS = 600


class Cordon:
    """Owns Check.CORDON, on the event loop. Each command returns its refusal, if there is one."""

    def __init__(
        self, health: Health, registration: Registration, absences: Absences, kept: dict[str, str]
    ) -> None:
        self._kept = kept
        self._health = health
        self._registration = registration
        self._absences = absences
        self._one_at_a_time = asyncio.Lock()
        self._set(kept.get(CORDON_VARIABLE, ""))

    async def cordon(self, *, force: bool) -> str | None:
        health = self._health
        async with self._one_at_a_time:
            if health.state is State.DRAINING:
                return "it is draining already, and will exit or restart"
            if health.passes(Check.CORDON):
                async with self._absences.about_to_be(State.CORDONED.value) as others:
                    if health.state is State.SERVING and not others.serving and not force:
                        return (
                            "it is the last worker of its role that serves, so requests would "
                            "fail; start another, or pass --force"
                        )
                    self._set(f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC")
            await wait_until(lambda: not self._registration.has_instance, REPLY_SECS)
        return None

    async def uncordon(self) -> str | None:
        health = self._health
        async with self._one_at_a_time:
            self._set("")
            await wait_until(lambda: health.state is not State.CORDONED, REPLY_SECS)
        if health.state is State.CORDONED:
            return "the cordon is lifted, but it has yet to register; see `trtllm-sidecar status`"
        return None

    def _set(self, since: str) -> None:
        self._kept[CORDON_VARIABLE] = since
        reason = f"an operator cordoned it at {since}; `trtllm-sidecar uncordon` brings it back"
        self._health.report(Check.CORDON, reason if since else None)


@dataclass
class Ejection:
    """Owns Check.EJECTION, on the event loop. Never more workers are ejected than serve."""

    name: str
    health: Health
    engine: EngineMonitor
    failures: Failures
    trials: Trials
    absences: Absences
    count: Callable[[], None]
    _pause_secs: float = 0
    _returned_at: float = -math.inf

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            was_ejected = await self._judge(await self.failures.until_suspicious())
            self.failures.clear()
            if not was_ejected:
                # At random, so that two workers that kept each other in do not do so again.
                await asyncio.sleep(FIRST_PAUSE_SECS * random.uniform(0.5, 1))

    async def _judge(self, failed: FailedRequest) -> bool:
        settings = self.engine.settings
        if self.health.state is not State.SERVING:
            return False
        if not (evidence := await self.trials.convict(failed)):
            logger.info("requests fail here, but no peer is shown to do better; this worker stays")
            return False
        async with self.absences.about_to_be(State.EJECTED.value) as others:
            if len(others.ejected) >= len(others.serving):
                logger.warning("%s, but too few workers would be left without this one", evidence)
                return False
            self._eject(evidence)
        await run_until_one_ends(self._until_mended(failed), self._until_needed(settings))
        self._returned_at = time.monotonic()
        self.health.report(Check.EJECTION, None)
        return True

    def _eject(self, evidence: str) -> None:
        is_relapse = time.monotonic() < self._returned_at + _FORGIVEN_AFTER_SECS
        doubled = min(2 * self._pause_secs, _LONGEST_PAUSE_SECS)
        self._pause_secs = doubled if is_relapse else FIRST_PAUSE_SECS
        self.count()
        self.health.report(
            Check.EJECTION,
            f"{evidence}. It returns once that request passes here, in {self._pause_secs:g} s at "
            "the soonest; check the engine's log, and restart the engine if this lasts",
        )

    async def _until_mended(self, failed: FailedRequest) -> None:
        await asyncio.sleep(self._pause_secs)
        while await self.trials.still_fails(failed):
            await asyncio.sleep(FIRST_PAUSE_SECS)

    async def _until_needed(self, settings: object) -> None:
        """Or until the engine has been away, since the one that comes back may be another."""
        while self.engine.settings is settings:
            others = await self.absences.standing()
            # Those with the highest ids return first.
            if sum(name < self.name for name in others.ejected) >= len(others.serving):
                logger.warning("too few workers are left, so this one returns although it fails")
                return
            await asyncio.sleep(POLL_SECS)

"""Takes a worker out of routing while it fails requests that its peers answer."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from sidecar.common import POLL_SECS
from sidecar.common.tasks import run_until_one_ends
from sidecar.worker.health.engine_monitor import EngineMonitor
from sidecar.worker.health.states import Check, Health, State
from sidecar.worker.health.trials import Trials
from sidecar.worker.membership.absences import Absences
from sidecar.worker.membership.report import FailedRequest
from sidecar.worker.requests.failures import Failures

logger = logging.getLogger(__name__)

# Also the time between two trials, which bounds the work that a poison prompt makes.
FIRST_PAUSE_SECS = 10
_LONGEST_PAUSE_SECS = 300
# A worker that has served this long starts over with the first pause.
_FORGIVEN_AFTER_SECS = 600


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

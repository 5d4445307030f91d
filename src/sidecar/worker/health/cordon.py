"""Takes a worker out of routing at an operator's command."""

import asyncio
from datetime import datetime, timezone

from sidecar.common import REPLY_SECS
from sidecar.common.tasks import wait_until
from sidecar.worker.health.states import Check, Health, State
from sidecar.worker.membership.absences import Absences
from sidecar.worker.membership.registration import CORDON_VARIABLE, Registration


def _now() -> str:
    return f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC"


class Cordon:
    """Owns Check.CORDON, on the event loop. Each command returns its refusal, if there is one."""

    def __init__(
        self,
        health: Health,
        registration: Registration,
        absences: Absences,
        kept: dict[str, str],
        *,
        at_start: bool,
    ) -> None:
        self._kept = kept
        self._health = health
        self._registration = registration
        self._absences = absences
        self._one_at_a_time = asyncio.Lock()
        self._set(kept.get(CORDON_VARIABLE, _now() if at_start else ""))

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
                    self._set(_now())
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

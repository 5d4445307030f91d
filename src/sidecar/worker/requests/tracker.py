"""Lists the open requests and the slowest recent ones, and logs a stream that falls silent."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from sidecar.common import POLL_SECS
from sidecar.dynamo_io.logs import log_request, request_ids
from sidecar.worker.requests.request import Request
from sidecar.worker.telemetry.progress import Progress

logger = logging.getLogger(__name__)

MAX_LISTED = 500
MAX_SLOWEST = 20
RECENT_SECS = 600
# When many streams stall together, the others get their lines at the next checks.
_LINES_PER_CHECK = 2

_longest_wait = attrgetter("longest_wait_secs")


@dataclass(eq=False, slots=True)
class Tracked:
    """One request, from its arrival until the client has all of it. It holds no prompt."""

    request_id: str
    trace_headers: Mapping[str, str]
    # Until the engine's part is over.
    request: Request | None = None
    progress: Progress = field(default_factory=lambda: Progress(0))
    longest_wait_secs: float = 0.0
    # The time of the token after which a silence was logged.
    logged_after: float | None = None
    ended_at: float = 0.0
    outcome: str = ""

    @property
    def ids(self) -> tuple[str, Mapping[str, str]]:
        return self.request_id, self.trace_headers

    @property
    def state(self) -> str:
        return self.outcome or (self.request.state.name.lower() if self.request else "delivering")

    @property
    def waits_for(self) -> str:
        return "engine" if self.request and not self.request.paused else "client"

    def silent_secs(self, now: float) -> float:
        return now - (self.progress.last_token_at or self.progress.started_at)

    def describe(self, now: float) -> dict[str, object]:
        progress = self.progress
        first_token = progress.first_token_at and progress.first_token_at - progress.started_at
        times = {
            "age_secs": now - progress.started_at,
            "first_token_secs": first_token or None,
            "longest_wait_secs": self.longest_wait_secs,
        }
        if self.outcome:
            times["duration_secs"] = self.ended_at - progress.started_at
        else:
            times["silent_secs"] = self.silent_secs(now)
        return {
            **request_ids(*self.ids),
            "state": self.state,
            **({} if self.outcome else {"waits_for": self.waits_for}),
            "prompt_tokens": progress.prompt_tokens,
            "output_tokens": progress.tokens,
            **{name: secs and round(secs, 3) for name, secs in times.items()},
        }


class Tracker:
    """It runs on the event loop, and samples the waits, so that a token costs it nothing."""

    def __init__(self) -> None:
        # In the order of arrival.
        self.open: dict[Tracked, None] = {}
        # The quickest comes last.
        self._slowest: list[Tracked] = []

    def add(self, request_id: str, trace_headers: Mapping[str, str]) -> Tracked:
        tracked = Tracked(request_id, trace_headers)
        self.open[tracked] = None
        return tracked

    def remove(self, tracked: Tracked, outcome: str) -> None:
        del self.open[tracked]
        progress = tracked.progress
        tracked.outcome = outcome
        tracked.ended_at = now = time.monotonic()
        first_token_secs = (progress.first_token_at or now) - progress.started_at
        tracked.longest_wait_secs = wait = max(tracked.longest_wait_secs, first_token_secs)
        slowest = self._slowest
        if len(slowest) < MAX_SLOWEST or wait > slowest[-1].longest_wait_secs:
            slowest.append(tracked)
            slowest.sort(key=_longest_wait, reverse=True)
            del slowest[MAX_SLOWEST:]

    def describe(self) -> dict[str, object]:
        now = time.monotonic()
        return {
            "open_requests": len(self.open),
            "open": [tracked.describe(now) for tracked in islice(self.open, MAX_LISTED)],
            "slowest": [tracked.describe(now) for tracked in self._slowest],
        }

    async def watch(self, log_after_secs: float) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(POLL_SECS)
            self.sample(time.monotonic(), log_after_secs)

    def sample(self, now: float, log_after_secs: float) -> None:
        self._slowest = [past for past in self._slowest if now - past.ended_at < RECENT_SECS]
        lines_left = _LINES_PER_CHECK
        for tracked in self.open:
            silent_secs = tracked.silent_secs(now)
            tracked.longest_wait_secs = max(tracked.longest_wait_secs, silent_secs)
            last_token_at = tracked.progress.last_token_at
            is_due = 0 < log_after_secs <= silent_secs and tracked.logged_after != last_token_at
            if is_due and lines_left:
                lines_left -= 1
                tracked.logged_after = last_token_at
                _log_silence(tracked, silent_secs)


def _log_silence(tracked: Tracked, silent_secs: float) -> None:
    progress = tracked.progress
    line = (
        f"no token for {silent_secs:.1f} s, and the {tracked.waits_for} is the slow side (state "
        f"{tracked.state}, {progress.prompt_tokens} prompt tokens, {progress.tokens} output tokens)"
    )
    log_request(logger, logging.WARNING, *tracked.ids, line, always=True)

"""A worker's recent rates and means, for `status`, which has no Prometheus."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sidecar.worker.metrics import Metrics, values_of

_TOKEN_RATE_SECS = 5
_REQUESTS_SECS = 60
_HISTORY_SECS = 300


class _Totals(NamedTuple):
    secs: float
    requests: float
    errors: float
    streamed_tokens: float
    output_tokens: float
    prompt_tokens: float
    cached_tokens: float
    first_tokens: float
    first_token_secs: float
    inter_tokens: float
    inter_token_secs: float
    kv_event_losses: float


def _ratio(part: float, whole: float, digits: int) -> float | None:
    return round(part / whole, digits) if whole else None


class Activity:
    """It runs on the event loop."""

    def __init__(self, metrics: Metrics, streamed_tokens: Callable[[], int] = lambda: 0) -> None:
        self._metrics = metrics
        # The metric would miss the tokens of open requests.
        self._streamed_tokens = streamed_tokens
        self._history = deque([self._totals()], _HISTORY_SECS)

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(1)
            self._history.append(self._totals())

    def of_requests(self) -> dict[str, Any]:
        moment = self._during(_TOKEN_RATE_SECS)
        minute = self._during(_REQUESTS_SECS)
        longer = self._during(_HISTORY_SECS)
        usages = values_of(self._metrics.cache_usage)
        computed_tokens = minute.prompt_tokens - minute.cached_tokens
        return {
            "tokens_per_second": _ratio(moment.streamed_tokens, max(moment.secs, 1), 1),
            "cache_hit_rate": _ratio(longer.cached_tokens, longer.prompt_tokens, 3),
            "kv_usage": _ratio(sum(usages), len(usages), 3),
            "recent_requests": int(minute.requests),
            "requests_per_second": _ratio(minute.requests, max(minute.secs, 1), 2),
            "error_share": _ratio(minute.errors, minute.requests, 3),
            "first_token_secs": _ratio(minute.first_token_secs, minute.first_tokens, 4),
            "inter_token_secs": _ratio(minute.inter_token_secs, minute.inter_tokens, 4),
            "mean_computed_tokens": _ratio(computed_tokens, minute.first_tokens, 1),
            "mean_output_tokens": _ratio(minute.output_tokens, minute.first_tokens, 1),
        }

    def of_kv_events(self) -> dict[str, Any]:
        connected = values_of(self._metrics.kv_connected)
        return {
            "kv_event_ranks": len(connected),
            "kv_event_ranks_down": connected.count(0),
            "kv_event_losses": int(self._during(_HISTORY_SECS).kv_event_losses),
        }

    def _during(self, seconds: int) -> _Totals:
        before = self._history[-min(seconds, len(self._history))]
        return _Totals(*(now - then for now, then in zip(self._totals(), before, strict=True)))

    def _totals(self) -> _Totals:
        metrics = self._metrics
        ended = {name: sum(values_of(counter)) for name, counter in metrics.requests.items()}
        return _Totals(
            secs=time.monotonic(),
            requests=sum(ended.values()),
            errors=ended["failed"] + ended["interrupted"],
            streamed_tokens=self._streamed_tokens(),
            output_tokens=sum(values_of(metrics.output_tokens)),
            prompt_tokens=sum(values_of(metrics.prompt_tokens)),
            cached_tokens=sum(values_of(metrics.cached_tokens)),
            first_tokens=sum(values_of(metrics.first_token, "_count")),
            first_token_secs=sum(values_of(metrics.first_token, "_sum"))
            + metrics.secs_without_token,
            inter_tokens=sum(values_of(metrics.inter_token, "_count")),
            inter_token_secs=sum(values_of(metrics.inter_token, "_sum")),
            kv_event_losses=sum(values_of(metrics.kv_clears, reason="gap")),
        )

"""Recent rates, for readers that have no Prometheus to compute them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sidecar.telemetry.metrics import Metrics, values_of

_RATE_SECS = 5
_HISTORY_SECS = 300


class _Totals(NamedTuple):
    at: float
    output_tokens: int
    prompt_tokens: float
    cached_tokens: float
    kv_event_losses: float


class Activity:
    """Keeps the totals of each second, on the event loop."""

    def __init__(self, metrics: Metrics, output_tokens: Callable[[], int] = lambda: 0) -> None:
        self._metrics = metrics
        # The metric would miss the tokens of open requests.
        self._output_tokens = output_tokens
        self._history = deque([self._totals()], _HISTORY_SECS)

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(1)
            self._history.append(self._totals())

    def of_requests(self) -> dict[str, Any]:
        now = self._totals()
        oldest = self._history[0]
        recent = self._history[-min(_RATE_SECS, len(self._history))]
        rate = (now.output_tokens - recent.output_tokens) / max(now.at - recent.at, 1)
        prompt_tokens = now.prompt_tokens - oldest.prompt_tokens
        cached_tokens = now.cached_tokens - oldest.cached_tokens
        usages = values_of(self._metrics.cache_usage)
        return {
            "tokens_per_second": round(rate, 1),
            "cache_hit_rate": round(cached_tokens / prompt_tokens, 3) if prompt_tokens else None,
            "kv_usage": round(sum(usages) / len(usages), 3) if usages else None,
        }

    def of_kv_events(self) -> dict[str, Any]:
        connected = values_of(self._metrics.kv_connected)
        losses = self._totals().kv_event_losses - self._history[0].kv_event_losses
        return {
            "kv_event_ranks": len(connected),
            "kv_event_ranks_down": connected.count(0),
            "kv_event_losses": int(losses),
        }

    def _totals(self) -> _Totals:
        metrics = self._metrics
        return _Totals(
            time.monotonic(),
            self._output_tokens(),
            sum(values_of(metrics.prompt_tokens)),
            sum(values_of(metrics.cached_tokens)),
            sum(values_of(metrics.kv_clears, reason="gap")),
        )

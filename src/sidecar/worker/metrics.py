"""The sidecar's own metrics, which appear on Dynamo's /metrics and, summed up, in `status`."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median_low
from typing import Any, NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)

from sidecar.common.tasks import every

OUTCOMES = ("completed", "cancelled", "refused", "interrupted", "failed", "passed_on")
CLEAR_CAUSES = ("gap", "late_start", "restart", "unreachable", "unreadable", "descriptors")
ACCEPTANCE_LENGTH = "trtllm_spec_decode_acceptance_length"
_HANDOFF_OUTCOMES = ("issued", "claimed", "released", "abandoned")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_RELAY_COUNTERS = {
    "batches": "Batches of KV events passed to the router",
    "stored_blocks": "Stored blocks in those batches",
    "orphaned_blocks": "Stored blocks that the router could not be given",
    "healed_blocks": "Blocks that the router had missed, and was given from a prompt",
    "gaps": "Times that batches were found missing",
    "replays": "Times that the replay socket supplied batches",
    "malformed": "Messages that could not be read",
    "mismatches": "Batches whose block size is not the registered one",
}
_TOKEN_RATE_SECS = 5
_REQUESTS_SECS = 60
_HISTORY_SECS = 300
_KEPT_TIMES = 1024
# With fewer, a few stalls would make the 90th percentile.
_LEAST_FOR_P90 = 50


def values_of(metric: Counter | Gauge | Histogram, suffix: str = "", **labels: str) -> list[float]:
    samples = (sample for family in metric.collect() for sample in family.samples)
    named = (sample for sample in samples if sample.name.endswith(suffix))
    return [sample.value for sample in named if labels.items() <= sample.labels.items()]


@dataclass(frozen=True)
class RelayMetrics:
    batches: Counter
    stored_blocks: Counter
    orphaned_blocks: Counter
    healed_blocks: Counter
    gaps: Counter
    replays: Counter
    malformed: Counter
    mismatches: Counter
    clears: Mapping[str, Counter]
    connected: Gauge


class Metrics:
    """Labels are looked up here, once, so that a request pays for none."""

    def __init__(
        self,
        dynamo_labels: Mapping[str, str] | None = None,
        worker_labels: Mapping[str, str] | None = None,
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._dynamo_labels = dict(dynamo_labels or {})
        # On every sample, so that no query merges two models, or prefill and decode.
        self.worker_labels = dict(worker_labels or {})
        self._acceptance_length: Gauge | None = None
        requests = self._counter(
            "sidecar_requests",
            "Requests: completed, cancelled, refused (400), interrupted, failed or passed_on",
            ["outcome"],
        )
        self.requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        passed = self._counter(
            "sidecar_passed_on", "Requests given to a peer, for a failure or overload", ["cause"]
        )
        self.passed_on = {cause: passed.labels(cause) for cause in ("failure", "overload")}
        self.blocked = self._gauge("sidecar_blocked_requests", "Requests that the fleet blocks now")
        handoffs = self._counter(
            "sidecar_handoffs",
            "Handoffs that were issued, claimed, released or abandoned",
            ["outcome"],
        )
        self.handoffs = {outcome: handoffs.labels(outcome) for outcome in _HANDOFF_OUTCOMES}
        self.prompt_tokens = self._counter(
            "sidecar_prompt_tokens", "Prompt tokens, which a decode worker leaves to its prefill"
        )
        self.cached_tokens = self._counter("sidecar_cached_tokens", "Prompt tokens found cached")
        self.output_tokens = self._counter("sidecar_output_tokens", "Tokens from the engine")
        self.first_token = self._histogram(
            "sidecar_time_to_first_token_seconds", "From the engine call to its first token"
        )
        self.inter_token = self._histogram(
            "sidecar_inter_token_seconds", "Each request's mean time between tokens"
        )
        # The latest of both, each with its time, for the percentiles of `status`. A client that has
        # left without a token counts with its wait.
        self.recent_first_tokens: deque[tuple[float, float]] = deque(maxlen=_KEPT_TIMES)
        self.recent_inter_tokens: deque[tuple[float, float]] = deque(maxlen=_KEPT_TIMES)

        self.state = self._gauge("sidecar_state", "1 for the worker's present state", ["state"])
        self.card_conflict = self._gauge(
            "sidecar_card_conflict", "1 while a peer's model card keeps this worker out"
        )
        self.ejections = self._counter("sidecar_ejections", "Times that the worker was ejected")
        self.answer_checks = self._counter(
            "sidecar_answer_checks", "Checks of the engine's answers"
        )
        self.wrong_answers = self._gauge("sidecar_wrong_answers", "1 while those checks fail")
        self.open_requests = self._gauge("sidecar_open_requests", "Requests being answered")
        self.pool_calls = self._gauge("sidecar_pool_open_calls", "Open calls to the engine")
        self.pool_busiest = self._gauge(
            "sidecar_pool_busiest_connection_calls", "Open calls on the busiest connection"
        )
        self.loop_lag = self._histogram(
            "sidecar_event_loop_lag_seconds",
            "How late a timer fires. It rises when the sidecar lacks CPU",
        )

        self._relay_counters = {
            name: self._counter(f"sidecar_kv_{name}", about, ["dp_rank"])
            for name, about in _RELAY_COUNTERS.items()
        }
        self.kv_clears = self._counter(
            "sidecar_kv_clears",
            f"Times that a rank was cleared, for one of: {', '.join(CLEAR_CAUSES)}",
            ["dp_rank", "reason"],
        )
        self.kv_connected = self._gauge(
            "sidecar_kv_source_connected", "1 while a rank's events can be read", ["dp_rank"]
        )
        self.load_age = self._gauge(
            "sidecar_load_age_seconds", "Age of the last load sample", ["dp_rank"]
        )
        labels = ["dp_rank", *self._dynamo_labels]
        self._total_blocks = self._gauge("dynamo_component_total_blocks", "KV blocks", labels)
        self.cache_usage = self._gauge(
            "dynamo_component_gpu_cache_usage_percent", "Share of them in use, 0 to 1", labels
        )

    def render(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            family.samples = [
                sample._replace(labels=self.worker_labels | sample.labels)
                for sample in family.samples
            ]
            yield family

    def relay(self, rank: int) -> RelayMetrics:
        return RelayMetrics(
            **{name: counter.labels(rank) for name, counter in self._relay_counters.items()},
            clears={cause: self.kv_clears.labels(rank, cause) for cause in CLEAR_CAUSES},
            connected=self.kv_connected.labels(rank),
        )

    def set_blocks(self, rank: int, used: int | None, total: int | None) -> None:
        """An unknown value has no sample."""
        labels = rank, *self._dynamo_labels.values()
        usage = used / total if used is not None and total else None
        for gauge, value in ((self._total_blocks, total), (self.cache_usage, usage)):
            if value is not None:
                gauge.labels(*labels).set(value)
            else:
                with suppress(KeyError):
                    gauge.remove(*labels)

    def set_acceptance_length(self, rank: int, tokens: float) -> None:
        # Made on first use, since without us the engine's own metric has this name.
        if self._acceptance_length is None:
            names = ["dp_rank", *self._dynamo_labels]
            self._acceptance_length = self._gauge(ACCEPTANCE_LENGTH, "Tokens a step", names)
        self._acceptance_length.labels(rank, *self._dynamo_labels.values()).set(tokens)

    def _counter(self, name: str, about: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, about, labels, registry=self.registry)

    def _gauge(self, name: str, about: str, labels: Sequence[str] = ()) -> Gauge:
        return Gauge(name, about, labels, registry=self.registry)

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(name, about, buckets=_SECONDS, registry=self.registry)


class _Totals(NamedTuple):
    secs: float
    requests: float
    errors: float
    streamed_tokens: float
    output_tokens: float
    prompt_tokens: float
    cached_tokens: float
    first_tokens: float
    kv_event_losses: float


def _ratio(part: float, whole: float, digits: int) -> float | None:
    return round(part / whole, digits) if whole else None


def _percentiles(name: str, samples: Iterable[tuple[float, float]]) -> dict[str, float | None]:
    since = time.monotonic() - _REQUESTS_SECS
    times = sorted(round(secs, 4) for at, secs in samples if at >= since)
    return {
        f"{name}_secs": median_low(times) if times else None,
        f"{name}_p90_secs": times[len(times) * 9 // 10] if len(times) >= _LEAST_FOR_P90 else None,
    }


class Activity:
    """Recent rates and times, for `status`, which has no Prometheus. It runs on the event loop."""

    def __init__(self, metrics: Metrics, streamed_tokens: Callable[[], int] = lambda: 0) -> None:
        self._metrics = metrics
        # The metric would miss the tokens of open requests.
        self._streamed_tokens = streamed_tokens
        self._history = deque([self._totals()], _HISTORY_SECS)

    async def run(self) -> None:
        await every(1, lambda: self._history.append(self._totals()))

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
            **_percentiles("first_token", self._metrics.recent_first_tokens),
            **_percentiles("inter_token", self._metrics.recent_inter_tokens),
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
            errors=ended["failed"]
            + ended["interrupted"]
            + sum(values_of(metrics.passed_on["failure"])),
            streamed_tokens=self._streamed_tokens(),
            output_tokens=sum(values_of(metrics.output_tokens)),
            prompt_tokens=sum(values_of(metrics.prompt_tokens)),
            cached_tokens=sum(values_of(metrics.cached_tokens)),
            first_tokens=sum(values_of(metrics.first_token, "_count")),
            kv_event_losses=sum(values_of(metrics.kv_clears, reason="gap")),
        )

"""What the engine counts: its `trtllm_*` metrics, and the true figures of each step."""

import time
from collections import deque
from collections.abc import Collection, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sidecar.fake_engine.blocks import BlockPool
from sidecar.fake_engine.job import Job
from sidecar.fake_engine.options import EngineOptions
from sidecar.openengine.v1 import generation_pb2 as pb

_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_used_blocks")
_TOTALS = ("prompt_tokens", "generation_tokens", "prompt_cached_tokens")


class Statistics:
    def __init__(self, options: EngineOptions) -> None:
        self.registry = registry = CollectorRegistry()
        self.steps: deque[dict[str, float]] = deque(maxlen=4096)
        self._labels = options.name, "pytorch"
        names = ["model_name", "engine_type"]
        ProcessCollector(registry=registry)
        self._finished = Counter(
            "trtllm_request_success", "Requests", [*names, "finished_reason"], registry=registry
        )
        self._totals = [Counter(f"trtllm_{n}", "Tokens", names, registry=registry) for n in _TOTALS]
        self._latency = Histogram(
            "trtllm_e2e_request_latency_seconds", "Request time", names, registry=registry
        )
        self._gauges = [
            Gauge(f"trtllm_{name}", "In the last step", [*names, "dp_rank"], registry=registry)
            for name in _GAUGES
        ]

    def count_request(self, job: Job) -> None:
        if (finish := job.outputs[0].finish) is None:
            return
        reason = pb.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_").lower()
        self._finished.labels(*self._labels, reason).inc()
        usage = job.usage()
        counts = usage.prompt_tokens, usage.completion_tokens, usage.cached_prompt_tokens
        for total, count in zip(self._totals, counts, strict=True):
            total.labels(*self._labels).inc(count)
        self._latency.labels(*self._labels).observe(time.monotonic() - job.arrived_at)

    def count_step(
        self, batch: list[Job], queued: Collection[Job], pools: Sequence[BlockPool], seconds: float
    ) -> None:
        for rank, pool in enumerate(pools):
            jobs = [job for job in batch if job.rank == rank]
            waiting = [job for job in queued if (job.spec.rank or 0) == rank]
            prefills = [job for job in jobs if not job.steps]
            decodes = [job for job in jobs if job.steps]
            self.steps.append(
                {
                    "at": time.time(),
                    "rank": rank,
                    "wall_time": seconds,
                    "prefill_requests": len(prefills),
                    "prefill_tokens": sum(len(j.spec.prompt) - j.cached_tokens for j in prefills),
                    "decode_requests": len(decodes),
                    "decode_kv_tokens": sum(len(job.spec.prompt) + job.steps for job in decodes),
                    "queued_requests": len(waiting),
                    "queued_tokens": sum(len(job.spec.prompt) for job in waiting),
                }
            )
            for gauge, value in zip(
                self._gauges, (len(jobs), len(waiting), pool.used), strict=True
            ):
                gauge.labels(*self._labels, rank).set(value)

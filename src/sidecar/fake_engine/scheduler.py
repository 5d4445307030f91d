"""The step loop: admits queued jobs while slots and blocks last, and advances them together."""

import asyncio
import re
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Collection, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sidecar.fake_engine.blocks import BlockPool, KvStream, Lease
from sidecar.fake_engine.faults import Fault
from sidecar.fake_engine.job import Job
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.spec import OWN_PREFIXES, GuideBroken, Sample, Spec, TokenSource
from sidecar.fake_engine.transceiver import Transceiver, TransferFailed
from sidecar.fake_engine.validation import executor_refusal
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2

_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_used_blocks")
_TOTALS = ("prompt_tokens", "generation_tokens", "prompt_cached_tokens")
_REMEMBERED_CONVERSATIONS = 65536
# What a failed step takes of the engine's error budget, which is 1, by its text.
_ERROR_COSTS = {"device-side assert|illegal memory access": 1, "CUDA|NCCL|memory": 0.5, "": 0.1}
_BUDGET_REFILL_PER_SEC = 0.1


class Statistics:
    """The engine's `trtllm_*` metrics, and the true figures of each step."""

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


class Scheduler:
    def __init__(self, options: EngineOptions, source: TokenSource) -> None:
        self.options = options
        self.source = source
        self.instance_id = str(uuid.uuid4())
        journal = bool(options.kv_events_endpoint)
        layout = options.hash_layout or ("python" if options.generation == "1.3" else "cpp")
        self.pools = [
            BlockPool(options.kv_blocks, options.tokens_per_block, layout, journal=journal)
            for _ in range(options.dp_size)
        ]
        self.kv_streams: list[KvStream] = []
        self.statistics = Statistics(options)
        # Dicts serve as ordered sets.
        self.queued: dict[Job, None] = {}
        self.running: dict[Job, None] = {}
        self.transceiver = Transceiver(options)
        self.step_ms = options.step_ms
        self.generated_tokens = 0
        self.ready = True
        self.wedged = False
        self.damage = ""
        self.crashed = asyncio.Event()
        self._work = asyncio.Event()
        self._budget_full_at = 0.0
        self.failed_batches = 0
        self._conversation_ranks: OrderedDict[str, int] = OrderedDict()

    def submit(self, job: Job) -> None:
        spec = job.spec
        if self.crashed.is_set():
            job.fail("the engine has stopped after a fatal error")
        elif refusal := executor_refusal(spec, self.options, self.source):
            job.fail(refusal)
        else:
            self.queued[job] = None
            self.wake()
            if (spec.context_only or spec.session) and not self.options.transceiver:
                self.crash("kv_cache_transceiver is disabled")
            elif self.options.dp_size > 1 and spec.prompt == [1] and not spec.salt:
                self.crash("a request shares its blocks with attention DP's padding request")

    def abort(self, job: Job) -> None:
        # A queued request is dropped without an event, and its stream stays open.
        if job in self.running:
            job.cancel()
            self.transceiver.note_cancellation(job.spec)
        self.remove(job)

    def remove(self, job: Job) -> None:
        self.queued.pop(job, None)
        self.running.pop(job, None)
        if job.transfer:
            job.transfer.cancel()
        if job.lease:
            pool = self.pools[job.rank]
            if job.steps:
                pool.store(job.lease, job.spec.prompt + job.outputs[0].generated[:-1])
            pool.release(job.lease)
            job.lease = None
            self.wake()

    def crash(self, message: str) -> None:
        self.ready = False
        for job in [*self.queued, *self.running]:
            job.fail(message)
            self.remove(job)
        self.crashed.set()

    def _strike(self, fault: Fault, batch: list[Job]) -> None:
        if fault.kind == "hang":
            self.wedged = True
            return
        now = time.monotonic()
        cost = next(cost for text, cost in _ERROR_COSTS.items() if re.search(text, fault.message))
        self._budget_full_at = max(self._budget_full_at, now) + cost / _BUDGET_REFILL_PER_SEC
        if fault.kind == "crash" or self._budget_full_at - now >= 1 / _BUDGET_REFILL_PER_SEC:
            self.crash(fault.message)
            return
        self.failed_batches += len(batch) > 1
        for job in batch:
            job.fail(fault.message)
            self.remove(job)

    def wake(self) -> None:
        self._work.set()

    async def run(self) -> None:
        step_end = 0.0
        while True:
            admitted = [] if self.wedged else self._admit()
            batch = [
                job for job in self.running if not (self.wedged or job.stalled or job.transfer)
            ]
            if not batch:
                self._publish_kv_events()
                self._work.clear()
                await self._work.wait()
                step_end = time.monotonic()
                continue
            uncached = sum(len(job.spec.prompt) - job.cached_tokens for job in admitted)
            duration = (self.step_ms + uncached * self.options.prefill_ms_per_token) / 1000
            # Steps keep their rhythm, but never hurry to make up for more than one.
            began = time.monotonic()
            queued = list(self.queued)
            step_end = max(step_end + duration, began)
            await asyncio.sleep(max(0.0, step_end - time.monotonic()))
            if self.wedged:
                continue
            if self.options.iteration_stats:
                seconds = max(duration, time.monotonic() - began)
                self.statistics.count_step(batch, queued, self.pools, seconds)
            try:
                await self._step(batch)
            except Exception as error:  # noqa: BLE001 - the real engine ends in the same way
                self.crash(f"{type(error).__name__}: {error}")
            self._publish_kv_events()

    def _publish_kv_events(self) -> None:
        for stream in self.kv_streams:
            if (pool := self.pools[stream.rank]).events:
                stream.publish(pool.events)
                pool.events = []

    def _admit(self) -> list[Job]:
        admitted: list[Job] = []
        budget = self.options.max_num_tokens
        for job in list(self.queued):
            spec = job.spec
            # One with more outputs than a batch holds blocks the queue for good.
            if max(len(self.running) + 1, spec.outputs) > self.options.max_batch_size:
                break
            if admitted and len(spec.prompt) > budget:
                break
            job.rank = self._rank_of(job.spec)
            new_tokens = spec.max_tokens * spec.outputs
            job.lease = self.pools[job.rank].acquire(spec.prompt, spec.salt, new_tokens)
            if job.lease is None:
                break
            job.cached_tokens = job.lease.reused_tokens
            budget -= len(spec.prompt) - job.cached_tokens
            del self.queued[job]
            self.running[job] = None
            if spec.session:
                job.transfer = asyncio.create_task(self._receive(job, spec.session))
            else:
                admitted.append(job)
        return admitted

    def _rank_of(self, spec: Spec) -> int:
        emptiest = min(range(len(self.pools)), key=lambda rank: self.pools[rank].used)
        rank = emptiest if spec.rank is None else spec.rank
        if not self.options.conversation_affinity or not spec.conversation:
            return rank
        if len(self._conversation_ranks) >= _REMEMBERED_CONVERSATIONS:
            self._conversation_ranks.popitem(last=False)
        return self._conversation_ranks.setdefault(spec.conversation, rank)

    async def _receive(self, job: Job, session: kv_pb2.KvSessionRef) -> None:
        try:
            first = await self.transceiver.claim(session, job.spec)
        except TransferFailed as error:
            job.fail(str(error))
            self.remove(job)
            return
        job.transfer = None
        if self.options.generation == "1.3":
            job.cached_tokens = len(job.spec.prompt)
        job.start_decode(first)
        self.wake()

    def _hand_off(self, job: Job, lease: Lease, first: Sample) -> None:
        pool = self.pools[job.rank]
        job.lease = None

        def free_blocks() -> None:
            pool.release(lease)
            self.wake()

        session = self.transceiver.hold(job.spec, job.rank, first, free_blocks)
        job.hand_off(session, send_finished=self.options.generation == "1.3")

    async def _step(self, batch: list[Job]) -> None:
        for job in batch:
            if job in self.running and (fault := job.take_step_fault(self.damage)):
                self._strike(fault, batch)
                return
        for job in batch:
            if job.orphan_steps:
                job.orphan_steps -= 1
                self.generated_tokens += 1
            elif await self._generate(job):
                if not job.steps and job.lease:
                    self.pools[job.rank].store(job.lease, job.spec.prompt)
                job.end_step(self.options)
                if job.must_hand_off and job.lease and job.first_sample:
                    self._hand_off(job, job.lease, job.first_sample)
            if job.ended and not job.orphan_steps:
                self.remove(job)
                if self.options.metrics_port:
                    self.statistics.count_request(job)

    async def _generate(self, job: Job) -> bool:
        """One step's tokens. Returns whether the job is still there."""
        spec = job.spec
        if guide := spec.guide:
            spec.guide = None
            try:
                spec.grammar = await asyncio.to_thread(self.source.compiler.compile, *guide)
            except (RuntimeError, ValueError) as error:
                # With one-model speculation, the real engine only logs this.
                if not self.options.draft_tokens:
                    if spec.session:
                        raise  # nothing catches it on a decode leg
                    job.fail(f"Guided decoding error: {error}")
                    return False
        # The accepted share of a draft differs from step to step.
        accepted = (job.steps + len(spec.prompt)) % (self.options.draft_tokens + 1)
        for _ in range(1 + accepted if job.steps else 1):
            try:
                if self.source.blocking and job in self.running:
                    await asyncio.to_thread(job.draw, self.damage)
                elif job in self.running:
                    job.draw(self.damage)
            except GuideBroken as error:
                job.fail(f"Guided decoding error: Request {spec.request_id} {error}")
                return False
            if job not in self.running:
                return False
            count = job.accept()
            if not spec.request_id.startswith(OWN_PREFIXES):
                self.generated_tokens += count
        return True

"""The step loop: admits queued jobs while slots and blocks last, and advances them together."""

import asyncio
import time
import uuid

from sidecar.fake_engine.blocks import BlockPool, Lease
from sidecar.fake_engine.job import Job
from sidecar.fake_engine.kv_stream import KvStream
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.spec import Sample, TokenSource
from sidecar.fake_engine.statistics import Statistics
from sidecar.fake_engine.transceiver import Transceiver, TransferFailed
from sidecar.fake_engine.validation import window_overflow
from sidecar.openengine.v1 import kv_pb2


class Scheduler:
    def __init__(self, options: EngineOptions, source: TokenSource) -> None:
        self.options = options
        self.source = source
        self.instance_id = str(uuid.uuid4())
        journal = bool(options.kv_events_endpoint)
        self.pools = [
            BlockPool(options.kv_blocks, options.tokens_per_block, journal=journal)
            for _ in range(options.dp_size)
        ]
        self.kv_streams: list[KvStream] = []
        self.statistics = Statistics(options)
        # Dicts serve as ordered sets.
        self.queued: dict[Job, None] = {}
        self.running: dict[Job, None] = {}
        self.transceiver = Transceiver(options)
        self.step_ms = options.step_ms
        self.ready = True
        self.wedged = False
        self.crashed = asyncio.Event()
        self._work = asyncio.Event()

    def submit(self, job: Job) -> None:
        spec = job.spec
        if self.crashed.is_set():
            job.fail("the engine has stopped after a fatal error")
        elif max(spec.prompt) >= self.source.vocab_size:
            job.fail("Token ID out of range")
        elif overflow := window_overflow(spec, self.options):
            job.fail(overflow)
        elif spec.max_tokens == 0:
            job.fail("max_tokens must be greater than 0")
        else:
            self.queued[job] = None
            self.wake()
            if (spec.context_only or spec.session) and not self.options.transceiver:
                self.crash("kv_cache_transceiver is disabled")

    def abort(self, job: Job) -> None:
        # A queued request is dropped without an event, and its stream stays open.
        if job in self.running:
            job.cancel()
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
            if self.options.iteration_stats:
                seconds = max(duration, time.monotonic() - began)
                self.statistics.count_step(batch, queued, self.pools, seconds)
            try:
                await self._step(batch)
            except Exception as error:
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
            if len(self.running) >= self.options.max_batch_size:
                break
            if admitted and len(spec.prompt) > budget:
                break
            emptiest = min(range(len(self.pools)), key=lambda rank: self.pools[rank].used)
            job.rank = emptiest if spec.rank is None else spec.rank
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

    async def _receive(self, job: Job, session: kv_pb2.KvSessionRef) -> None:
        try:
            first = await self.transceiver.claim(session, job.spec)
        except TransferFailed as error:
            job.fail(str(error))
            self.remove(job)
            return
        job.transfer = None
        if self.options.generation == "A":
            job.cached_tokens = len(job.spec.prompt)
        job.take_over(first)
        self.wake()

    def _hand_off(self, job: Job, lease: Lease, first: Sample) -> None:
        pool = self.pools[job.rank]
        job.lease = None

        def free_blocks() -> None:
            pool.release(lease)
            self.wake()

        session = self.transceiver.hold(job.spec, job.rank, first, free_blocks)
        job.hand_off(session, send_finished=self.options.generation == "A")

    async def _step(self, batch: list[Job]) -> None:
        for job in batch:
            if self.source.blocking and job in self.running:
                await asyncio.to_thread(job.draw)
            elif job in self.running:
                job.draw()
            if job not in self.running:
                continue
            if not job.steps and job.lease:
                self.pools[job.rank].store(job.lease, job.spec.prompt)
            job.advance(self.options.stream_interval)
            if job.must_hand_off and job.lease and job.first_sample:
                self._hand_off(job, job.lease, job.first_sample)
            if job.ended:
                self.remove(job)
                if self.options.metrics_port:
                    self.statistics.count_request(job)

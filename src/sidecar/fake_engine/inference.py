"""The Inference service: writes each job's events to its stream, with faults and a record."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import grpc

from sidecar.fake_engine.faults import Fault, broken_messages
from sidecar.fake_engine.job import Job
from sidecar.fake_engine.scheduler import Scheduler
from sidecar.fake_engine.spec import CHECK_PREFIX, OWN_PREFIXES
from sidecar.fake_engine.validation import Metadata, Refusal, validate
from sidecar.openengine.v1 import generation_pb2 as pb

Context = grpc.aio.ServicerContext
RECORD_LENGTH = 1024
_INTERRUPTING = {"stall", "cut", "status", "error", "abort", "malformed", "oversized"}


@dataclass
class RecordedCall:
    """One Generate call. `outcome` is open, refused, finished, stalled, faulted or cancelled."""

    request: pb.GenerateRequest
    metadata: Metadata
    peer: str
    outcome: str = "open"
    tokens_sent: int = 0


@dataclass
class _Stream:
    job: Job
    asked: RecordedCall
    context: "Context[Any, bytes]"
    write_started: float | None = None


class Inference:
    def __init__(self, scheduler: Scheduler) -> None:
        self.record: deque[RecordedCall] = deque(maxlen=RECORD_LENGTH)
        self.probes: deque[RecordedCall] = deque(maxlen=RECORD_LENGTH)
        self.checks: deque[RecordedCall] = deque(maxlen=RECORD_LENGTH)
        self.calls = 0
        self.faults: deque[Fault] = deque(maxlen=RECORD_LENGTH)
        self.streams: dict[str, _Stream] = {}
        self._scheduler = scheduler
        self._dice = Random(scheduler.options.port)

    @property
    def open_requests(self) -> int:
        return sum(not name.startswith(OWN_PREFIXES) for name in self.streams)

    async def generate(self, request: pb.GenerateRequest, context: "Context[Any, bytes]") -> None:
        metadata = [(key, str(value)) for key, value in context.invocation_metadata() or ()]
        asked = RecordedCall(request, metadata, context.peer())
        is_probe = request.request_id.startswith(OWN_PREFIXES)
        own = self.checks if request.request_id.startswith(CHECK_PREFIX) else self.probes
        (own if is_probe else self.record).append(asked)
        self.calls += not is_probe
        try:
            if request.request_id in self.streams:
                raise Refusal(grpc.StatusCode.ALREADY_EXISTS, "this request_id is still active")
            if 0 < self._scheduler.options.max_queued <= len(self._scheduler.queued):
                raise Refusal(grpc.StatusCode.UNAVAILABLE, "the submission queue is full")
            spec = validate(request, metadata, self._scheduler.options, self._scheduler.source)
        except Refusal as refusal:
            asked.outcome = "refused"
            await context.abort(refusal.code, refusal.details)
        fault = None if is_probe else self._next_fault(spec.prompt)
        stream = _Stream(Job(spec, self._scheduler.source, fault), asked, context)
        self.streams[spec.request_id] = stream
        try:
            # A request that fails before any token must not touch a session or a block.
            if not (fault and fault.kind in ("status", "error", "cut") and not fault.after_tokens):
                self._scheduler.submit(stream.job)
            await self._write_events(stream, fault)
        finally:
            if asked.outcome == "open":
                asked.outcome = "cancelled"
                self._scheduler.transceiver.note_cancellation(spec)
            self._free(stream)

    async def watch_for_stalled_consumers(self) -> None:
        limit = self._scheduler.options.stall_timeout_secs
        while True:
            await asyncio.sleep(min(1.0, max(limit / 4, 0.01)))
            cutoff = time.monotonic() - limit
            for stream in list(self.streams.values()):
                if stream.write_started is not None and stream.write_started < cutoff:
                    stream.asked.outcome = "stalled"
                    stream.job.events.clear()
                    stream.job.fail("response consumer stalled", "OVERLOADED", retryable=True)
                    self._free(stream)

    def _free(self, stream: _Stream) -> None:
        if not stream.job.orphan_steps:
            self._scheduler.remove(stream.job)
        if self.streams.get(stream.job.spec.request_id) is stream:
            del self.streams[stream.job.spec.request_id]

    def _next_fault(self, prompt: Sequence[int]) -> Fault | None:
        if not self.faults or not self.faults[0].fits(prompt, self._dice):
            return None
        fault = self.faults.popleft()
        if fault.times > 1:
            self.faults.appendleft(replace(fault, times=fault.times - 1))
        return fault

    async def _write_events(self, stream: _Stream, fault: Fault | None) -> None:
        job = stream.job
        asked = stream.asked
        while job.events or not job.ended:
            if fault and fault.kind in _INTERRUPTING and asked.tokens_sent >= fault.after_tokens:
                if await self._interrupt(stream, fault):
                    return
                fault = None
            elif not job.events:
                job.changed.clear()
                await job.changed.wait()
            else:
                event = job.events.popleft()
                if fault and fault.kind == "delay_terminal" and event.HasField("usage"):
                    await asyncio.sleep(fault.seconds)
                stream.write_started = time.monotonic()
                await stream.context.write(event.SerializeToString())
                stream.write_started = None
                asked.tokens_sent += len(event.token.tokens)
        if asked.outcome == "open":
            asked.outcome = "finished"

    async def _interrupt(self, stream: _Stream, fault: Fault) -> bool:
        """Carry out a fault. Returns whether it ends the stream."""
        job = stream.job
        context = stream.context
        if fault.kind == "stall":
            job.stalled = True
            await (asyncio.sleep(fault.seconds) if fault.seconds else asyncio.Event().wait())
            job.stalled = False
            self._scheduler.wake()
            return False
        if fault.kind in ("malformed", "oversized"):
            for message in broken_messages(fault, job.spec.request_id):
                await context.write(message)
            return False
        stream.asked.outcome = "faulted"
        if fault.kind == "status":
            await context.abort(grpc.StatusCode[fault.code], fault.message)
        elif fault.kind == "error":
            event = job.error_event(fault.message, fault.code, retryable=fault.retryable)
            await context.write(event.SerializeToString())
        elif fault.kind == "abort":
            finish = pb.GenerationFinished(output_index=0, reason=pb.FINISH_REASON_CANCELLED)
            event = pb.GenerateResponse(request_id=job.spec.request_id, finished=finish)
            await context.write(event.SerializeToString())
        return True

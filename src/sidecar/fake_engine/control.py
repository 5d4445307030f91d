"""The Control service. Methods that never wait are plain servicer methods."""

import asyncio
import time
from collections import deque
from typing import Protocol

import grpc

from sidecar.fake_engine import identity
from sidecar.fake_engine.faults import Fault
from sidecar.fake_engine.identity import describe_sources
from sidecar.fake_engine.inference import RECORD_LENGTH, Inference
from sidecar.fake_engine.job import Job
from sidecar.fake_engine.scheduler import Scheduler
from sidecar.fake_engine.spec import Spec
from sidecar.fake_engine.validation import INVALID, UNIMPLEMENTED
from sidecar.openengine.v1 import kv_pb2, model_pb2, server_pb2
from sidecar.openengine.v1 import lifecycle_pb2 as lifecycle

_PROBE_TIMEOUT_SECS = 30


class Reply(Protocol):
    def set_code(self, code: grpc.StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...


def _refuse(context: Reply, code: grpc.StatusCode, details: str) -> None:
    context.set_code(code)
    context.set_details(details)


class Control:
    def __init__(self, scheduler: Scheduler, inference: Inference) -> None:
        self.aborts: deque[str] = deque(maxlen=RECORD_LENGTH)
        self.load_is_stale = False
        self.health_faults: deque[Fault] = deque(maxlen=RECORD_LENGTH)
        self._scheduler = scheduler
        self._inference = inference
        self._options = scheduler.options
        self._probe: asyncio.Task[bool] | None = None

    def GetServerInfo(self, request: object, context: Reply) -> server_pb2.ServerInfo:
        return identity.server_info(self._options, self._scheduler.instance_id)

    def GetModelInfo(self, request: object, context: Reply) -> model_pb2.ModelInfo:
        return identity.model_info(self._options)

    def GetLoad(self, request: server_pb2.GetLoadRequest, context: Reply) -> server_pb2.LoadInfo:
        probing = self._probe is not None and not self._probe.done()
        load = server_pb2.LoadInfo(
            instance_id=self._scheduler.instance_id,
            timestamp_unix_nanos=time.time_ns(),
            running_requests=len(self._inference.streams) + probing,
        )
        if not self._options.load_metrics:
            return load
        if self.load_is_stale:
            _refuse(context, grpc.StatusCode.UNAVAILABLE, "the load sample is stale")
        pools = self._scheduler.pools
        load.used_kv_blocks = sum(pool.used for pool in pools)
        load.total_kv_blocks = sum(pool.total for pool in pools)
        for rank, pool in enumerate(pools if request.include_per_rank else ()):
            load.ranks.add(
                data_parallel_rank=rank,
                used_kv_blocks=pool.used,
                total_kv_blocks=pool.total,
                running_requests=sum(job.rank == rank for job in self._scheduler.running),
            )
        return load

    def GetKvEventSources(
        self, request: kv_pb2.GetKvEventSourcesRequest, context: Reply
    ) -> kv_pb2.GetKvEventSourcesResponse:
        if self._options.version == "1.3":
            _refuse(context, UNIMPLEMENTED, "KV event discovery is not supported")
            return kv_pb2.GetKvEventSourcesResponse()
        wanted = request.data_parallel_ranks
        if any(rank >= self._options.dp_size for rank in wanted):
            _refuse(context, INVALID, "unknown data-parallel rank")
        streams = [s for s in self._scheduler.kv_streams if not wanted or s.rank in wanted]
        return describe_sources(streams, self._options)

    def Abort(self, request: lifecycle.AbortRequest, context: Reply) -> lifecycle.AbortResponse:
        streams = self._inference.streams
        targets = []
        match request.WhichOneof("target"):
            case "request_id":
                self.aborts.append(request.request_id)
                targets = [streams[request.request_id]] if request.request_id in streams else []
            case "all_requests":
                targets = list(streams.values())
            case "kv_session":
                _refuse(context, UNIMPLEMENTED, "a KV session cannot be aborted")
            case _:
                _refuse(context, INVALID, "an abort target is required")
        for stream in targets:
            self._scheduler.abort(stream.job)
        status = "ABORT_STATUS_ABORTED" if targets else "ABORT_STATUS_ALREADY_FINISHED"
        return lifecycle.AbortResponse(status=status, message=request.request_id)

    async def Health(
        self, request: lifecycle.HealthRequest, context: Reply
    ) -> lifecycle.HealthResponse:
        if self.health_faults:
            fault = self.health_faults.popleft()
            _refuse(context, grpc.StatusCode[fault.code], fault.message)
            return lifecycle.HealthResponse()
        ready = lifecycle.HEALTH_STATE_READY
        states = {
            "grpc": ready,
            "model": ready if self._scheduler.ready else lifecycle.HEALTH_STATE_NOT_READY,
        }
        if self._options.transceiver:
            states["kv_connector"] = ready
        if request.include_inference_probe:
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._generate_one_token())
            passed = await asyncio.shield(self._probe)
            states["inference_probe"] = ready if passed else lifecycle.HEALTH_STATE_DEGRADED
        return lifecycle.HealthResponse(
            state=next((state for state in states.values() if state != ready), ready),
            checks=[lifecycle.HealthCheck(name=name, state=states[name]) for name in states],
        )

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    async def _generate_one_token(self) -> bool:
        job = Job(Spec("health-probe", [1], max_tokens=1), self._scheduler.source)
        self._scheduler.submit(job)
        try:
            await asyncio.wait_for(job.changed.wait(), _PROBE_TIMEOUT_SECS)
        except asyncio.TimeoutError:
            return False
        finally:
            self._scheduler.remove(job)
        return not job.events[-1].HasField("error")

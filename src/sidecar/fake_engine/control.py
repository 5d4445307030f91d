"""The Control service: what the engine says of itself, field for field as each generation does."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import grpc

from sidecar.fake_engine.blocks import HIGH_WATER_MARK, KvStream
from sidecar.fake_engine.faults import Fault
from sidecar.fake_engine.inference import RECORD_LENGTH, Inference
from sidecar.fake_engine.job import Job
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.scheduler import Scheduler
from sidecar.fake_engine.spec import Spec
from sidecar.fake_engine.validation import INVALID, MAX_TOP_N, UNIMPLEMENTED
from sidecar.openengine.v1 import kv_pb2, model_pb2, server_pb2
from sidecar.openengine.v1 import lifecycle_pb2 as lifecycle

LEADER = "node-0"
FOLLOWER = "node-1"
_VERSIONS = {"1.3": "1.3.0rc29+fake", "1.4": "1.4.0rc4+fake"}
_PROBE_TIMEOUT_SECS = 30


def owner_of(rank: int, options: EngineOptions) -> str:
    return FOLLOWER if options.follower_port and rank >= options.dp_size / 2 else LEADER


def describe_node(
    info: server_pb2.ServerInfo, options: EngineOptions, node: str
) -> server_pb2.ServerInfo:
    owners = {rank: owner_of(rank, options) for rank in range(options.dp_size)}
    info.extra["trtllm_kv_event_hash_algo"] = "v2_sha256_64"
    info.extra["trtllm_node"] = {
        "version": 1,
        "engine_id": info.instance_id,
        "node_id": node,
        "leader": node == LEADER,
        "node_count": 2 if options.follower_port else 1,
        "kv_block_size": options.tokens_per_block,
        "local_dp_ranks": [rank for rank, owner in owners.items() if owner == node],
        "source_owners": {str(rank): owner for rank, owner in owners.items()},
    }
    return info


def _connectable(endpoint: str) -> str:
    return endpoint.replace("*", socket.getfqdn()) if "*" in endpoint else endpoint


def describe_sources(
    streams: Sequence[KvStream], options: EngineOptions
) -> kv_pb2.GetKvEventSourcesResponse:
    response = kv_pb2.GetKvEventSourcesResponse()
    for stream in streams:
        host, _, port = _connectable(stream.endpoint).removeprefix("tcp://").rpartition(":")
        response.sources.add(
            transport="zmq",
            endpoint_addr=kv_pb2.KvEndpoint(host=host.strip("[]"), port=int(port), protocol="tcp"),
            topic=options.kv_topic,
            replay_endpoint=_connectable(stream.replay_endpoint),
            data_parallel_rank=stream.rank,
            encoding="msgpack",
            schema_version=1,
            buffer_steps=options.kv_buffer_steps,
            hwm=HIGH_WATER_MARK,
            max_queue_size=HIGH_WATER_MARK,
        )
    return response


class Follower:
    """The second node's server. Every other call on it, Health included, is unimplemented."""

    def __init__(self, options: EngineOptions, instance_id: str, streams: list[KvStream]) -> None:
        self._options = options
        self._instance_id = instance_id
        self._streams = streams

    def GetServerInfo(self, request: object, context: object) -> server_pb2.ServerInfo:
        options = self._options
        info = server_pb2.ServerInfo(
            engine_name="tensorrt_llm",
            instance_id=self._instance_id,
            schema_revision=1,
            minimum_client_revision=1,
        )
        info.parallelism.data_parallel_size = options.dp_size
        info.capacity.kv_block_size = options.tokens_per_block
        return describe_node(info, options, FOLLOWER)

    def GetKvEventSources(
        self, request: object, context: object
    ) -> kv_pb2.GetKvEventSourcesResponse:
        local = [s for s in self._streams if owner_of(s.rank, self._options) == FOLLOWER]
        return describe_sources(local, self._options)


def server_info(options: EngineOptions, instance_id: str) -> server_pb2.ServerInfo:
    info = server_pb2.ServerInfo(
        engine_name="tensorrt_llm",
        engine_version=_VERSIONS[options.generation],
        instance_id=instance_id,
        supported_models=[options.name],
        schema_revision=options.schema_revision,
        minimum_client_revision=options.minimum_client_revision,
        schema_release="768a93c7b44e",
        parallelism=server_pb2.ParallelismInfo(
            tensor_parallel_size=options.dp_size,
            pipeline_parallel_size=1,
            decode_context_parallel_size=options.context_parallel_size,
        ),
        capacity=server_pb2.DeploymentCapacity(
            kv_block_size=options.configured_block_size or options.tokens_per_block,
            max_running_requests=options.max_batch_size,
            max_batched_tokens=options.max_num_tokens,
        ),
    )
    if options.transceiver:
        connector = info.kv_connector
        connector.enabled = connector.supports_remote_prefill = True
        connector.supports_decode_pull = connector.supports_abort_cleanup = False
        connector.transfer_backend = "NIXL"
        connector.schema_version = 1
    if options.generation == "1.4":
        info.parallelism.data_parallel_size = options.dp_size
        info.extra["trtllm_supports_dp_rank_targeting"] = True
        info.extra["trtllm_supports_subagent_affinity"] = bool(
            options.conversation_affinity and options.auth_key
        )
        if options.dp_size == 1 or options.advertises_events or options.load_metrics:
            info.capacity.total_kv_blocks = options.kv_blocks * options.dp_size
    return describe_node(info, options, LEADER) if options.advertises_events else info


def model_info(options: EngineOptions) -> model_pb2.ModelInfo:
    info = model_pb2.ModelInfo(
        model_id=options.name,
        served_model_name=options.name,
        max_context_length=options.max_seq_len or None,
    )
    if options.unreported_capabilities:
        return info
    info.supports_text_input = info.supports_token_ids_input = True
    info.supports_lora = False
    info.supports_multimodal = bool(options.modalities)
    logprobs = model_pb2.LogprobCapabilities(
        supported=True,
        candidate_selection_modes=[model_pb2.CANDIDATE_TOKEN_SELECTION_MODE_TOP_N],
        max_top_n=MAX_TOP_N,
    )
    info.generation.CopyFrom(
        model_pb2.GenerationCapabilities(
            prompt_logprobs=logprobs,
            output_logprobs=logprobs,
            guided_decoding=_guided(options.guided_backend),
            supports_priority=False,
            supports_stop_in_output=True,
            supports_cache_salt=True,
            supports_prefix_cache_bypass=False,
        )
    )
    if options.generation == "1.4":
        info.extra["trtllm_supported_modalities"] = options.modality_names
    return info


def _guided(backend: str) -> model_pb2.GuidedDecodingCapabilities:
    modes = ["JSON_SCHEMA", "REGEX", "EBNF_GRAMMAR", "JSON_OBJECT"] if backend else []
    if backend == "xgrammar":
        modes.append("STRUCTURAL_TAG")
    return model_pb2.GuidedDecodingCapabilities(
        supported=bool(backend), modes=[f"GUIDED_DECODING_MODE_{mode}" for mode in modes]
    )


class RpcContext(Protocol):
    def set_code(self, code: grpc.StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...


def _refuse(context: RpcContext, code: grpc.StatusCode, details: str) -> None:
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

    def GetServerInfo(self, request: object, context: RpcContext) -> server_pb2.ServerInfo:
        return server_info(self._options, self._scheduler.instance_id)

    def GetModelInfo(self, request: object, context: RpcContext) -> model_pb2.ModelInfo:
        return model_info(self._options)

    def GetLoad(
        self, request: server_pb2.GetLoadRequest, context: RpcContext
    ) -> server_pb2.LoadInfo:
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
        self, request: kv_pb2.GetKvEventSourcesRequest, context: RpcContext
    ) -> kv_pb2.GetKvEventSourcesResponse:
        if self._options.generation == "1.3":
            _refuse(context, UNIMPLEMENTED, "KV event discovery is not supported")
            return kv_pb2.GetKvEventSourcesResponse()
        wanted = request.data_parallel_ranks
        if any(rank >= self._options.dp_size for rank in wanted):
            _refuse(context, INVALID, "unknown data-parallel rank")
        streams = [s for s in self._scheduler.kv_streams if not wanted or s.rank in wanted]
        return describe_sources(streams, self._options)

    def Abort(
        self, request: lifecycle.AbortRequest, context: RpcContext
    ) -> lifecycle.AbortResponse:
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
        self, request: lifecycle.HealthRequest, context: RpcContext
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

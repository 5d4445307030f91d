"""What the engine says about itself, field for field as each generation fills it in."""

import socket
from collections.abc import Sequence

from sidecar.fake_engine.kv_stream import HIGH_WATER_MARK, KvStream
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.validation import MAX_TOP_N
from sidecar.openengine.v1 import kv_pb2, model_pb2, server_pb2

LEADER = "node-0"
FOLLOWER = "node-1"
_VERSIONS = {"1.3": "1.3.0rc29+fake", "1.4": "1.4.0rc4+fake"}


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
        engine_version=_VERSIONS[options.version],
        instance_id=instance_id,
        supported_models=[options.name],
        schema_revision=options.schema_revision,
        minimum_client_revision=options.minimum_client_revision,
        schema_release="768a93c7b44e",
        parallelism=server_pb2.ParallelismInfo(
            tensor_parallel_size=options.dp_size,
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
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
    if options.version == "1.4":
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
    if options.version == "1.4":
        info.extra["trtllm_supported_modalities"] = options.modality_names
    return info


def _guided(backend: str) -> model_pb2.GuidedDecodingCapabilities:
    modes = ["JSON_SCHEMA", "REGEX", "EBNF_GRAMMAR", "JSON_OBJECT"] if backend else []
    if backend == "xgrammar":
        modes.append("STRUCTURAL_TAG")
    return model_pb2.GuidedDecodingCapabilities(
        supported=bool(backend), modes=[f"GUIDED_DECODING_MODE_{mode}" for mode in modes]
    )

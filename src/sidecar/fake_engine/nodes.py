"""How TensorRT-LLM 1.4 describes its KV event sources, and the nodes that they are on."""

import socket
from collections.abc import Sequence

from sidecar.fake_engine.kv_stream import HIGH_WATER_MARK, KvStream
from sidecar.fake_engine.options import EngineOptions
from sidecar.openengine.v1 import kv_pb2, server_pb2

LEADER = "node-0"
FOLLOWER = "node-1"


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

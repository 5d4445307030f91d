"""What an engine reported about itself. An absent field means "not reported", not "no"."""

from dataclasses import dataclass
from functools import cached_property

from google.protobuf.message import Message

from sidecar.openengine.v1 import kv_pb2, model_pb2, server_pb2


def denies(report: Message, field: str) -> bool:
    """Whether the engine said, in so many words, that it lacks a capability."""
    return report.HasField(field) and not getattr(report, field)


@dataclass(frozen=True)
class Node:
    """The part of an engine that is on the host that answered."""

    engine_id: str
    is_leader: bool
    local_ranks: tuple[int, ...]


@dataclass(frozen=True)
class EngineInfo:
    server: server_pb2.ServerInfo
    model: model_pb2.ModelInfo
    # The name to put in requests.
    model_name: str
    kv_sources: tuple[kv_pb2.KvEventSource, ...] = ()

    def is_same_engine(self, other: "EngineInfo") -> bool:
        return (self.server.instance_id, self.model) == (other.server.instance_id, other.model)

    @cached_property
    def ranks(self) -> int:
        return self.server.parallelism.data_parallel_size or 1

    @cached_property
    def block_size(self) -> int | None:
        """The capacity may hold the configured size, which the engine is free to change."""
        if node := self.server.extra.fields.get("trtllm_node"):
            size = node.struct_value.fields.get("kv_block_size")
            if size and 1 <= size.number_value < 2**31:
                return int(size.number_value)
        return self.server.capacity.kv_block_size or None

    @cached_property
    def takes_salt(self) -> bool:
        return not denies(self.model.generation, "supports_cache_salt")

    @cached_property
    def keeps_stops(self) -> bool:
        return not denies(self.model.generation, "supports_stop_in_output")

    @cached_property
    def targets_ranks(self) -> bool:
        return self.ranks > 1 and self._advertises("trtllm_supports_dp_rank_targeting")

    @cached_property
    def has_subagent_affinity(self) -> bool:
        return self._advertises("trtllm_supports_subagent_affinity")

    @cached_property
    def has_structural_tags(self) -> bool:
        modes = self.model.generation.guided_decoding.modes
        return model_pb2.GUIDED_DECODING_MODE_STRUCTURAL_TAG in modes

    @cached_property
    def node(self) -> Node | None:
        if "trtllm_node" not in self.server.extra.fields:
            return None
        fields = self.server.extra.fields["trtllm_node"].struct_value.fields
        if not {"version", "engine_id", "leader", "local_dp_ranks"} <= set(fields):
            return None
        numbers = {rank.number_value for rank in fields["local_dp_ranks"].list_value.values}
        ranks = tuple(rank for rank in range(self.ranks) if rank in numbers)
        node = Node(fields["engine_id"].string_value, fields["leader"].bool_value, ranks)
        return node if fields["version"].number_value == 1 else None

    @cached_property
    def modalities(self) -> frozenset[str] | None:
        extra = self.model.extra.fields
        if (key := "trtllm_supported_modalities") not in extra:
            return None
        return frozenset(value.string_value for value in extra[key].list_value.values)

    def _advertises(self, key: str) -> bool:
        extra = self.server.extra.fields
        return key in extra and extra[key].bool_value

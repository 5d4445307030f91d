"""What an engine reported about itself. An absent field means "not reported", not "no"."""

from dataclasses import dataclass
from functools import cached_property

from google.protobuf.message import Message

from sidecar.openengine.v1 import model_pb2, server_pb2


def denies(report: Message, field: str) -> bool:
    """Whether the engine said, in so many words, that it lacks a capability."""
    return report.HasField(field) and not getattr(report, field)


@dataclass(frozen=True)
class EngineFacts:
    server: server_pb2.ServerInfo
    model: model_pb2.ModelInfo
    # The name to put in requests.
    model_name: str

    def is_same_engine(self, other: "EngineFacts") -> bool:
        return (self.server.instance_id, self.model) == (other.server.instance_id, other.model)

    @cached_property
    def ranks(self) -> int:
        return self.server.parallelism.data_parallel_size or 1

    @cached_property
    def targets_ranks(self) -> bool:
        extra = self.server.extra.fields
        key = "trtllm_supports_dp_rank_targeting"
        return self.ranks > 1 and key in extra and extra[key].bool_value

    @cached_property
    def modalities(self) -> frozenset[str] | None:
        extra = self.model.extra.fields
        if (key := "trtllm_supported_modalities") not in extra:
            return None
        return frozenset(value.string_value for value in extra[key].list_value.values)

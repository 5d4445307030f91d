"""Finds out whether an engine is there, usable and ready, and what it reports of itself.

An absent field means "not reported", not "no".
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from google.protobuf.message import Message

from sidecar.common import SidecarError, printable
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.v1 import kv_pb2, lifecycle_pb2, model_pb2, server_pb2

CLIENT_REVISION = 1
_LAUNCH_FLAGS = "--grpc --grpc-protocol openengine"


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
    def batch_size(self) -> int:
        """0 if the engine does not say."""
        return self.server.capacity.max_running_requests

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


class EngineUnusable(SidecarError):
    """Waiting will not help."""


class EngineNotReady(SidecarError):
    """The engine may yet become ready."""


async def handshake(
    control: Control,
    preferred_name: str,
    timeout: float,
    *,
    with_sources: bool = True,
    on_reply: Callable[[], None] = lambda: None,
) -> EngineInfo:
    try:
        server = await control.server_info(timeout)
        on_reply()
        _check_revision(server)
        served = server.supported_models
        name = served[0] if served and preferred_name not in served else preferred_name
        model = await control.model_info(name, timeout)
        on_reply()
        if denies(model, "supports_token_ids_input"):
            raise EngineUnusable(
                "the engine's model takes no token ids, and Dynamo sends nothing else",
                "serve a text-generation model",
            )
    except ControlError as error:
        if error.code == "UNIMPLEMENTED":
            raise await _explain_missing_call(control, error, timeout) from error
        raise
    sources = await _kv_sources(control, timeout) if with_sources else ()
    return EngineInfo(server, model, name, sources)


async def handshake_with_follower(control: Control, timeout: float) -> EngineInfo:
    server = await control.server_info(timeout)
    facts = EngineInfo(server, model_pb2.ModelInfo(), "", await _kv_sources(control, timeout))
    if facts.node and facts.node.is_leader:
        raise EngineUnusable(
            f"the server at {control.address} is the engine's leader",
            "leave out --relay-only, or point --grpc-endpoint at a follower node",
        )
    return facts


async def _kv_sources(control: Control, timeout: float) -> tuple[kv_pb2.KvEventSource, ...]:
    try:
        return tuple((await control.kv_event_sources(timeout)).sources)
    except ControlError as error:
        if error.code == "UNIMPLEMENTED":
            return ()
        if error.code == "FAILED_PRECONDITION":
            raise EngineNotReady(error, "--disable-kv-events serves without them") from error
        raise


async def check_health(control: Control, timeout: float) -> None:
    try:
        health = await control.health(timeout)
    except ControlError as error:
        if error.code == "UNIMPLEMENTED":
            return
        raise
    ready = lifecycle_pb2.HEALTH_STATE_READY
    if health.state != ready:
        failing = [f"{c.name} {c.message}".strip() for c in health.checks if c.state != ready]
        raise EngineNotReady(f"the engine reports not ready ({printable(', '.join(failing), 200)})")


def _check_revision(server: server_pb2.ServerInfo) -> None:
    if not server.schema_revision:
        raise EngineUnusable(
            "the engine reports OpenEngine schema revision 0, which is invalid",
            "use TensorRT-LLM 1.3.0rc27 or later",
        )
    if server.minimum_client_revision > CLIENT_REVISION:
        raise EngineUnusable(
            f"the engine needs OpenEngine schema revision {server.minimum_client_revision} and "
            f"this sidecar speaks revision {CLIENT_REVISION}",
            "upgrade trtllm-sidecar",
        )


async def _explain_missing_call(
    control: Control, error: ControlError, timeout: float
) -> EngineUnusable:
    server = f"the server at {control.address}"
    if await control.speaks_smg(timeout):
        remedy = f"start trtllm-serve with {_LAUNCH_FLAGS}"
        return EngineUnusable(f"{server} speaks SMG, not OpenEngine", remedy)
    return EngineUnusable(
        f"{server} is a stub, a follower node or another service ({error})",
        "point --grpc-endpoint at the leader of a TensorRT-LLM 1.3.0rc27 or later, "
        f"started with {_LAUNCH_FLAGS}. A sidecar on a follower node needs --relay-only",
    )

"""Finds out whether an engine is there, usable and ready."""

from collections.abc import Callable

from sidecar.common import SidecarError, printable
from sidecar.openengine.control import Control, ControlError
from sidecar.openengine.info import EngineInfo, denies
from sidecar.openengine.v1 import kv_pb2, lifecycle_pb2, model_pb2, server_pb2

CLIENT_REVISION = 1
_LAUNCH_FLAGS = "--grpc --grpc-protocol openengine"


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

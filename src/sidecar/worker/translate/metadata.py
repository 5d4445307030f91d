"""The gRPC metadata of a Generate call: rank, priority, parent session and trace context."""

import hmac
import re
from collections.abc import Iterator, Mapping

import msgspec

from sidecar.openengine.info import EngineInfo
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.translate.dynamo_request import AgentContext
from sidecar.worker.translate.errors import rejection

RANK_KEY = "openengine-target-dp-rank"
PARENT_KEY = "x-trtllm-subagent-affinity-id"
_SIGNATURE_KEY = "x-trtllm-subagent-affinity-auth"
# What gRPC metadata can hold, up to W3C's limit for tracestate.
_CARRIABLE = re.compile(r"[\x21-\x7e]([\x20-\x7e]{0,510}[\x21-\x7e])?")


def rank_metadata(
    rank: int | None, ranks: int, choices: int, engine: EngineInfo
) -> Iterator[tuple[str, str]]:
    if rank is None:
        return
    if rank >= ranks:
        raise rejection(
            f"this engine has no dp_rank {rank}", f"leave it out, or use one below {ranks}"
        )
    # The KV router always names a rank, also where the engine must choose: it may have no
    # targeting, and it refuses a target with n > 1.
    if engine.targets_ranks and choices == 1:
        yield RANK_KEY, str(rank)


def priority_metadata(priority: int | None, engine: EngineInfo) -> Iterator[tuple[str, str]]:
    """It has ordered the router's queue already, so an engine without priorities serves it too."""
    if priority and engine.model.generation.supports_priority:
        yield "openengine-priority", str(priority)


def subagent_metadata(
    key: bytes, message: pb.GenerateRequest, agent: AgentContext
) -> Iterator[tuple[str, str]]:
    """For a prefill leg: asks for the rank that has the parent's cache. The engine takes that only
    with a signature, in the very form that the Rust sidecar makes."""
    parent = (agent.parent_session_id or "").strip()
    child = (agent.session_id or "").strip()
    if not parent or not child:
        return
    if not _CARRIABLE.fullmatch(parent):
        raise rejection("x-dynamo-parent-session-id takes up to 512 ASCII characters", "shorten it")
    signed = {
        "conversation_id": child,
        "model": message.model,
        "purpose": PARENT_KEY,
        "request_id": message.request_id,
        "request_type": "context_only",
        "subagent_affinity_id": parent,
    }
    text = msgspec.json.encode(signed, order="sorted")
    yield PARENT_KEY, parent
    yield _SIGNATURE_KEY, "sha256=" + hmac.digest(key, text, "sha256").hex()


def trace_metadata(headers: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key in ("traceparent", "tracestate"):
        if _CARRIABLE.fullmatch(headers.get(key, "")):
            yield key, headers[key]

"""The model card, and the routes that Dynamo expects of a worker."""

import functools
import json
import operator
from dataclasses import dataclass, field
from typing import Any

from dynamo._core import (
    DistributedRuntime,
    Endpoint,
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    WorkerType,
    register_model,
    update_model_taints,
)

from sidecar.config import Config
from sidecar.role import Role
from sidecar.translate.request import Target

_MODEL_TYPES = {"chat": ModelType.Chat, "completions": ModelType.Completions}
# Each role's worker type, and the peers without which it cannot serve.
_PLACES = {
    Role.AGGREGATED: (WorkerType.Aggregated, None),
    Role.PREFILL: (WorkerType.Prefill, [[WorkerType.Decode]]),
    Role.DECODE: (WorkerType.Decode, [[WorkerType.Prefill]]),
}
_TOPOLOGY_TAINTS = "dynamo.topology/"
_CAPACITIES = {
    "total_kv_blocks": "blocks",
    "max_num_seqs": "requests",
    "max_num_batched_tokens": "batch tokens",
}
# These enter the card's checksum, which must equal that of the worker's peers.
FLEET_WIDE_FACTS = ("context length", "block size")
# A leader sets this to its engine's id when relay-only sidecars are to find it.
SHARED_ENGINE_KEY = "sidecar_shared_engine"


@dataclass
class Placement:
    """What operators say of this worker. It outlives any one card."""

    topology: dict[str, str] = field(default_factory=dict)
    taints: set[str] = field(default_factory=set)


def card_facts(target: Target) -> dict[str, Any]:
    """What the card says of the engine. When any of it changes, the card must be replaced."""
    capacity, feed = target.engine.server.capacity, target.kv_feed
    return {
        "context length": target.context_length,
        "block size": feed and feed.block_size,
        "shared as": feed and feed.shared_as,
        "ranks": target.ranks,
        "blocks": target.blocks_per_rank,
        "requests": capacity.max_running_requests or None,
        "batch tokens": capacity.max_batched_tokens or None,
    }


def _runtime_config(config: Config, target: Target, placement: Placement) -> ModelRuntimeConfig:
    card, facts = ModelRuntimeConfig(), card_facts(target)
    card.context_length, card.data_parallel_size = target.context_length, target.ranks
    for name, fact in _CAPACITIES.items():
        if facts[fact]:
            setattr(card, name, facts[fact])
    card.kv_event_publishing_enabled = target.kv_feed is not None
    if facts["shared as"]:
        card.set_engine_specific(SHARED_ENGINE_KEY, json.dumps(facts["shared as"]))
    card.enable_local_indexer = config.keeps_kv_index
    card.tool_call_parser = config.dyn_tool_call_parser
    card.reasoning_parser = config.dyn_reasoning_parser
    card.exclude_tools_when_tool_choice_none = config.exclude_tools_when_tool_choice_none
    card.set_engine_specific("grpc_service", json.dumps("openengine.v1.Inference"))
    if mode := config.dyn_default_thinking_mode:
        card.set_engine_specific("default_thinking_mode", json.dumps(mode))
    card.taints = placement.taints
    if placement.topology:
        card.topology_domains = placement.topology
        card.kv_transfer_domain = config.kv_transfer_domain
        card.kv_transfer_enforcement = config.kv_transfer_enforcement
        card.kv_transfer_preferred_weight = config.kv_transfer_preferred_weight
    return card


async def register(
    endpoint: Endpoint, config: Config, target: Target, placement: Placement
) -> None:
    worker_type, needs = _PLACES[config.disaggregation_mode]
    routes = functools.reduce(operator.or_, (_MODEL_TYPES[kind] for kind in config.endpoint_types))
    await register_model(
        ModelInput.Tokens,
        ModelType.Prefill if config.disaggregation_mode is Role.PREFILL else routes,
        endpoint,
        config.model_path,
        config.model_name,
        kv_cache_block_size=card_facts(target)["block size"],
        worker_type=worker_type,
        needs=needs,
        runtime_config=_runtime_config(config, target, placement),
        custom_template_path=config.custom_jinja_template,
        ignore_weights=True,
    )


def add_taint_route(runtime: DistributedRuntime, endpoint: Endpoint, placement: Placement) -> None:
    """POST /engine/update/model_taints on DYN_SYSTEM_PORT, as on the Rust sidecar."""

    async def update(body: Any) -> dict[str, Any]:
        taints = body.get("taints") if isinstance(body, dict) else None
        if not isinstance(taints, list) or not all(isinstance(taint, str) for taint in taints):
            raise ValueError('send {"taints": [...]} with a list of strings')
        if any(taint.startswith(_TOPOLOGY_TAINTS) for taint in taints):
            raise ValueError(f"taints that start with {_TOPOLOGY_TAINTS} are Dynamo's own")
        await update_model_taints(endpoint, set(taints))
        placement.taints = set(taints)
        return {"status": "ok", "taints": sorted(set(taints))}

    runtime.register_engine_route("update/model_taints", update)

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


@dataclass
class Placement:
    """What operators say of this worker. It outlives any one card."""

    topology: dict[str, str] = field(default_factory=dict)
    taints: set[str] = field(default_factory=set)


def card_limits(config: Config, target: Target) -> dict[str, int | None]:
    """What the card says of the engine. When any of it changes, the card must be replaced."""
    return {"context length": target.context_length}


def _runtime_config(config: Config, target: Target, placement: Placement) -> ModelRuntimeConfig:
    card = ModelRuntimeConfig()
    card.context_length = target.context_length
    card.enable_local_indexer = config.disaggregation_mode is not Role.DECODE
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

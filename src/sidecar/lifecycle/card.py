"""The model card: what a worker tells the frontend of its model, its limits and its capacity."""

import functools
import json
import operator
from dataclasses import dataclass

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from sidecar.config import Config
from sidecar.openengine.settings import EngineSettings
from sidecar.role import Role

# What Dynamo puts in a card that names none, as those of the Rust sidecar 1.6.1 do.
DEFAULT_BLOCK_SIZE = 16
# A leader sets this to its engine's id when relay-only sidecars are to find it.
SHARED_ENGINE_KEY = "sidecar_shared_engine"
# Tells peers that this worker would not have registered beside a card that came first.
COMPARES_CARDS_KEY = "sidecar_compares_cards"

_MODEL_TYPES = {"chat": ModelType.Chat, "completions": ModelType.Completions}
# Each role's worker type, and the peers without which it cannot serve.
_WORKER_TYPES = {
    Role.AGGREGATED: (WorkerType.Aggregated, None),
    Role.PREFILL: (WorkerType.Prefill, [[WorkerType.Decode]]),
    Role.DECODE: (WorkerType.Decode, [[WorkerType.Prefill]]),
}


@dataclass(frozen=True)
class Card:
    """What this worker registers. When any of it changes, the card must be replaced."""

    model_path: str
    model_name: str
    endpoint_types: tuple[str, ...]
    context_length: int
    block_size: int
    blocks_per_rank: int | None
    ranks: int
    max_requests: int | None
    max_batch_tokens: int | None
    has_kv_events: bool
    shared_as: str | None

    @classmethod
    def of(
        cls, settings: EngineSettings, path: str, name: str, endpoint_types: tuple[str, ...]
    ) -> "Card":
        capacity = settings.engine.server.capacity
        feed = settings.kv_feed
        return cls(
            model_path=path,
            model_name=name,
            endpoint_types=endpoint_types,
            context_length=settings.context_length,
            block_size=settings.card_block_size or DEFAULT_BLOCK_SIZE,
            blocks_per_rank=settings.in_card_blocks(settings.blocks_per_rank or 0) or None,
            ranks=settings.ranks,
            max_requests=capacity.max_running_requests or None,
            max_batch_tokens=capacity.max_batched_tokens or None,
            has_kv_events=feed is not None,
            shared_as=feed.shared_as if feed else None,
        )


async def register_card(
    endpoint: Endpoint, config: Config, card: Card, taints: set[str], topology: dict[str, str]
) -> None:
    worker_type, needs = _WORKER_TYPES[config.disaggregation_mode]
    routes = functools.reduce(operator.or_, (_MODEL_TYPES[kind] for kind in card.endpoint_types))
    await register_model(
        ModelInput.Tokens,
        ModelType.Prefill if config.disaggregation_mode is Role.PREFILL else routes,
        endpoint,
        card.model_path,
        card.model_name,
        kv_cache_block_size=card.block_size,
        worker_type=worker_type,
        needs=needs,
        runtime_config=_runtime_config(config, card, taints, topology),
        custom_template_path=config.custom_jinja_template,
        ignore_weights=True,
    )


def _runtime_config(
    config: Config, card: Card, taints: set[str], topology: dict[str, str]
) -> ModelRuntimeConfig:
    runtime = ModelRuntimeConfig()
    runtime.context_length = card.context_length
    runtime.data_parallel_size = card.ranks
    capacities = {
        "total_kv_blocks": card.blocks_per_rank,
        "max_num_seqs": card.max_requests,
        "max_num_batched_tokens": card.max_batch_tokens,
    }
    for name, value in capacities.items():
        if value:
            setattr(runtime, name, value)
    runtime.kv_event_publishing_enabled = card.has_kv_events
    if card.shared_as:
        runtime.set_engine_specific(SHARED_ENGINE_KEY, json.dumps(card.shared_as))
    runtime.enable_local_indexer = config.keeps_kv_index
    runtime.tool_call_parser = config.dyn_tool_call_parser
    runtime.reasoning_parser = config.dyn_reasoning_parser
    runtime.exclude_tools_when_tool_choice_none = config.exclude_tools_when_tool_choice_none
    runtime.set_engine_specific("grpc_service", json.dumps("openengine.v1.Inference"))
    runtime.set_engine_specific(COMPARES_CARDS_KEY, "true")
    if mode := config.dyn_default_thinking_mode:
        runtime.set_engine_specific("default_thinking_mode", json.dumps(mode))
    runtime.taints = taints
    if topology:
        runtime.topology_domains = topology
        runtime.kv_transfer_domain = config.kv_transfer_domain
        runtime.kv_transfer_enforcement = config.kv_transfer_enforcement
        runtime.kv_transfer_preferred_weight = config.kv_transfer_preferred_weight
    return runtime

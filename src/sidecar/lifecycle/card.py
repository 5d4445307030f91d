"""The model card: what a worker tells the frontend of its model, its limits and its capacity."""

import functools
import json
import operator
from dataclasses import dataclass
from typing import Any

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from sidecar.common.role import Role
from sidecar.config import Config
from sidecar.config.engine_args import speculation
from sidecar.openengine.settings import EngineSettings
from sidecar.router import router_config

# What Dynamo puts in a card that names none, as those of the Rust sidecar 1.6.1 do.
DEFAULT_BLOCK_SIZE = 16
# A leader sets this to its engine's id when relay-only sidecars are to find it.
SHARED_ENGINE_KEY = "sidecar_shared_engine"
# Tells peers that this worker would not have registered beside a card that came first.
COMPARES_CARDS_KEY = "sidecar_compares_cards"
# Tells prefill workers that this one can continue a constraint that starts with thinking.
THINKS_FIRST_KEY = "sidecar_thinks_first"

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
    has_structural_tags: bool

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
            has_structural_tags=settings.engine.has_structural_tags,
        )

    def structural_tags(self, config: Config) -> dict[str, Any] | None:
        """With these, the frontend sends a tag with every request that has tools."""
        usable = self.has_structural_tags and config.dyn_tool_call_parser
        return config.dyn_structural_tag if usable else None


def worker_type(config: Config) -> WorkerType:
    return _WORKER_TYPES[config.disaggregation_mode][0]


async def register_card(
    endpoint: Endpoint, config: Config, card: Card, taints: set[str], topology: dict[str, str]
) -> None:
    _, needs = _WORKER_TYPES[config.disaggregation_mode]
    types = (_MODEL_TYPES[kind] for kind in card.endpoint_types)
    routes = functools.reduce(operator.or_, types, ModelType.Empty)
    mode = config.router_mode
    await register_model(
        ModelInput.Tokens,
        ModelType.Prefill if config.disaggregation_mode is Role.PREFILL else routes,
        endpoint,
        card.model_path,
        card.model_name,
        kv_cache_block_size=card.block_size,
        worker_type=worker_type(config),
        needs=needs,
        runtime_config=_runtime_config(config, card, taints, topology),
        custom_template_path=config.custom_jinja_template,
        ignore_weights=True,
        model_aliases=config.aliases or None,
        router_config=router_config(mode, config.router_options) if mode else None,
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
    runtime.enable_local_indexer = True
    runtime.tool_call_parser = config.dyn_tool_call_parser
    runtime.reasoning_parser = config.dyn_reasoning_parser
    runtime.exclude_tools_when_tool_choice_none = config.exclude_tools_when_tool_choice_none
    runtime.set_structural_tag(card.structural_tags(config))
    for key, data in _runtime_data(config, card).items():
        if data:
            runtime.set_engine_specific(key, json.dumps(data))
    runtime.taints = taints
    if topology:
        runtime.topology_domains = topology
        runtime.kv_transfer_domain = config.kv_transfer_domain
        runtime.kv_transfer_enforcement = config.kv_transfer_enforcement
        runtime.kv_transfer_preferred_weight = config.kv_transfer_preferred_weight
    return runtime


def _runtime_data(config: Config, card: Card) -> dict[str, object]:
    data: dict[str, object] = {
        "grpc_service": "openengine.v1.Inference",
        "default_thinking_mode": config.dyn_default_thinking_mode,
        # Only the frontend can refuse a streamed request before it has sent the status 200.
        "token_budget": {
            "combined_limit": card.context_length,
            "reject_prompt_overflow": True,
            "reject_total_overflow": False,
        },
        COMPARES_CARDS_KEY: True,
        SHARED_ENGINE_KEY: card.shared_as,
        THINKS_FIRST_KEY: card.has_structural_tags and config.dyn_reasoning_parser,
    }
    if drafts := speculation(config.engine_config):
        method = {"method": drafts.method} if drafts.method else {}
        data["spec_decode"] = {"nextn": drafts.draft_tokens, "source": "backend_config", **method}
    return data

"""Our model card: what a worker tells the frontend of its model, its limits and its place."""

import logging
from dataclasses import asdict
from pathlib import Path

from sidecar.common import POLL_SECS, SidecarError
from sidecar.common.tasks import wait_until
from sidecar.dynamo_io.cards import DEFAULT_BLOCK_SIZE, Card
from sidecar.worker.config import Config
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.model import ModelFiles
from sidecar.worker.model.readers import HARMONY_STAND_INS

logger = logging.getLogger(__name__)

# A leader sets this to its engine's id when relay-only sidecars are to find it.
SHARED_ENGINE_KEY = "sidecar_shared_engine"
# Tells our workers from Rust sidecars.
OURS_KEY = "sidecar_tries_constraints"
# Tells prefill workers that this one can continue a constraint that starts with thinking.
THINKS_FIRST_KEY = "sidecar_thinks_first"
SAMPLING_KEY = "sidecar_model_sampling"
MARKS_TOOLS_KEY = "sidecar_marks_tools"
NOTATION_KEY = "sidecar_notation"
# The operator copies node labels to the pod after it is scheduled.
_TOPOLOGY_WAIT_SECS = 30


def make_card(settings: EngineSettings, model: ModelFiles, topology: dict[str, str]) -> Card:
    config = settings.config
    capacity = settings.engine.server.capacity
    uses_tags = settings.engine.has_structural_tags and config.dyn_tool_call_parser
    stand_ins = HARMONY_STAND_INS if settings.notation.is_harmony else {}
    runtime: dict[str, object] = {
        "context_length": settings.context_length,
        "data_parallel_size": settings.ranks,
        "total_kv_blocks": settings.in_card_blocks(settings.blocks_per_rank or 0) or None,
        "max_num_seqs": capacity.max_running_requests or None,
        "max_num_batched_tokens": capacity.max_batched_tokens or None,
        "kv_event_publishing_enabled": settings.kv_feed is not None,
        "enable_local_indexer": True,
        "tool_call_parser": stand_ins.get(config.dyn_tool_call_parser, config.dyn_tool_call_parser),
        "reasoning_parser": stand_ins.get(config.dyn_reasoning_parser, config.dyn_reasoning_parser),
        "exclude_tools_when_tool_choice_none": config.exclude_tools_when_tool_choice_none,
        "structural_tag": config.dyn_structural_tag if uses_tags else None,
        "runtime_data": _runtime_data(config, settings),
    }
    if topology:
        runtime["topology_domains"] = topology
        runtime["kv_transfer_domain"] = config.kv_transfer_domain
        runtime["kv_transfer_enforcement"] = config.kv_transfer_enforcement
        runtime["kv_transfer_preferred_weight"] = config.kv_transfer_preferred_weight
    return Card(
        model.path,
        config.model_name,
        model.endpoint_types,
        config.disaggregation_mode,
        settings.card_block_size or DEFAULT_BLOCK_SIZE,
        model.template_file,
        config.aliases,
        config.router_mode,
        config.router_options,
        runtime,
    )


def _runtime_data(config: Config, settings: EngineSettings) -> dict[str, object]:
    data: dict[str, object] = {
        "grpc_service": "openengine.v1.Inference",
        "default_thinking_mode": config.dyn_default_thinking_mode,
        # The frontend's own refusal says only "Invalid request", which no agent recognizes.
        "token_budget": {
            "combined_limit": settings.context_length,
            "reject_prompt_overflow": False,
            "reject_total_overflow": False,
        },
        OURS_KEY: True,
        SAMPLING_KEY: config.model_sampling,
        MARKS_TOOLS_KEY: bool(settings.tools_mark),
        NOTATION_KEY: asdict(settings.notation),
        # Peers of 0.2.0 look for this one too.
        "sidecar_compares_cards": True,
        SHARED_ENGINE_KEY: settings.kv_feed and settings.kv_feed.shared_as,
        THINKS_FIRST_KEY: settings.engine.has_structural_tags and config.dyn_reasoning_parser,
    }
    if drafts := config.engine_args.speculation:
        method = {"method": drafts.method} if drafts.method else {}
        data["spec_decode"] = {"nextn": drafts.draft_tokens, "source": "backend_config", **method}
    return {key: value for key, value in data.items() if value}


def _read_domains(folder: Path) -> dict[str, str]:
    try:
        files = [path for path in folder.iterdir() if path.is_file()]
        found = {p.name: p.read_text().strip() for p in files if not p.name.startswith(".")}
    except (OSError, UnicodeError):
        return {}
    return {domain: value for domain, value in found.items() if value}


async def wait_for_topology(config: Config) -> dict[str, str]:
    """Where this worker runs, as Dynamo's operator describes it: one file for each domain."""
    if not config.topology_enabled:
        return {}
    folder = Path(config.topology_folder)
    wanted = config.kv_transfer_domain
    logger.info("reading topology domain %s from %s", wanted, folder)
    if not await wait_until(
        lambda: wanted in _read_domains(folder), _TOPOLOGY_WAIT_SECS, POLL_SECS
    ):
        raise SidecarError(
            f"{folder} has no value for the domain {wanted} after {_TOPOLOGY_WAIT_SECS} s",
            "check the node's labels, DYN_KV_TRANSFER_DOMAIN and DYN_TOPOLOGY_MOUNT_PATH",
        )
    return _read_domains(folder)

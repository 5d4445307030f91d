"""The effective settings: what the operator and the engine say, and what cannot be met."""

import logging
import os
from collections.abc import Iterator

from sidecar.common import Role, printable
from sidecar.dynamo_io import offers
from sidecar.openengine.handshake import EngineUnusable
from sidecar.openengine.info import EngineInfo
from sidecar.openengine.settings import EngineSettings
from sidecar.worker.config import Config
from sidecar.worker.config.kv_sources import BadEvents, NoEvents, find_feed, rank_count
from sidecar.worker.config.values import holds_all_tools

logger = logging.getLogger(__name__)


def effective_settings(config: Config, engine: EngineInfo) -> EngineSettings:
    reported = engine.model.max_context_length
    context_length = config.context_length or reported
    if not context_length:
        raise EngineUnusable(
            "the engine reports no context length",
            "start trtllm-serve with --max_seq_len, or the sidecar with --context-length",
        )
    if config.disaggregation_mode is not Role.AGGREGATED and not engine.server.kv_connector.enabled:
        raise EngineUnusable(
            f"--disaggregation-mode {config.disaggregation_mode} needs an engine with a KV "
            "transceiver",
            "set cache_transceiver_config.backend: NIXL in its --config file",
        )
    try:
        feed = find_feed(config, engine)
    except (NoEvents, BadEvents) as error:
        if config.publish_kv_events or (config.kv_events_endpoint and isinstance(error, BadEvents)):
            raise EngineUnusable(
                f"KV events are required, but {error.cause}", error.remedy
            ) from None
        feed = None
    key = config.subagent_key if engine.has_subagent_affinity else None
    return EngineSettings(
        engine,
        context_length,
        config.enable_multimodal,
        rank_count(config, engine),
        feed,
        allow_remote_media=config.allow_remote_media,
        reasoning_parser=config.dyn_reasoning_parser,
        chats_are_marked=bool(config.dyn_default_thinking_mode),
        holds_all_tools=holds_all_tools(config.dyn_structural_tag),
        holds_lax_tools=(config.dyn_structural_tag or {}).get("schema") == "strict",
        max_compile_secs=config.max_compile_secs,
        endpoint_types=config.endpoint_types,
        subagent_key=os.fsencode(key.text) if key else None,
    )


def _announce_kv_events(config: Config, settings: EngineSettings) -> None:
    engine = settings.engine
    try:
        feed = find_feed(config, engine)
    except (NoEvents, BadEvents) as error:
        level = logging.WARNING if isinstance(error, BadEvents) else logging.INFO
        logger.log(level, "serving without KV events: %s", error)
        return
    if (reported := engine.block_size) not in (None, feed.block_size):
        source = config.sources["kv_block_size"]
        logger.warning("%s says %d, but the engine says %d", source, feed.block_size, reported)
    if config.kv_events_endpoint and engine.kv_sources:
        logger.warning("%s replaces the KV event sources that the engine advertises", feed.origin)
    if settings.ranks > 1 and not engine.targets_ranks:
        logger.warning(
            "the engine chooses the rank itself, so the router can choose only the worker"
        )


def unmet_settings(config: Config, engine: EngineInfo) -> Iterator[str]:
    """Warnings of what the operator has asked for, and this engine cannot give."""
    prefills = config.disaggregation_mode is Role.PREFILL
    tags = config.dyn_structural_tag and config.dyn_tool_call_parser
    if (tags or config.dyn_reasoning_parser) and not engine.has_structural_tags:
        yield (
            "the engine has no structural tags, so the model cannot think before a constrained "
            "answer, and strict tools are not held to their schemas; start it with "
            "guided_decoding_backend: xgrammar"
        )
    asked = config.dyn_structural_tag and config.sources["dyn_structural_tag"] != "default"
    if asked and not tags and not prefills:
        yield f"{config.sources['dyn_structural_tag']} does nothing without --dyn-tool-call-parser"
    has_key = config.subagent_affinity_auth_key or config.subagent_affinity_auth_key_file
    if has_key and prefills and not engine.has_subagent_affinity:
        yield (
            "the key for sub-agent affinity is unused, since the engine does not offer that; it "
            "needs TensorRT-LLM 1.4 with conversation affinity and internal_request_auth_key"
        )


def log_settings(config: Config, settings: EngineSettings) -> None:
    engine = settings.engine
    context_length = settings.context_length
    reported = engine.model.max_context_length
    source = config.sources["context_length"] if config.context_length else "the engine"
    server = engine.server
    identity = f"{server.engine_name} {server.engine_version}, instance {server.instance_id}"
    logger.info(
        "engine %s; context length %d (from %s)", printable(identity, 200), context_length, source
    )
    if reported and reported != context_length:
        logger.warning("%s says %d, but the engine says %d", source, context_length, reported)
    _announce_kv_events(config, settings)
    for warning in unmet_settings(config, engine):
        logger.warning("%s", warning)
    if engine.model_name != config.model_name:
        logger.info(
            "clients must ask for '%s', although the engine calls its model '%s'; "
            "--served-model-name changes that",
            config.model_name,
            printable(engine.model_name, 200),
        )


def runtime_warnings(config: Config) -> Iterator[str]:
    if warning := offers.version_warning():
        yield str(warning)
    if config.disaggregation_mode is Role.DECODE and offers.has_admission_gate():
        yield (
            "while this runtime's admission gate is on, it drops a cancelled request before this "
            "worker sees it, and the KV blocks stay held until the prefill engine's timeout. A "
            "nightly's is always on, and a release's only with DYN_ENGINE_REQUEST_LIMIT or a "
            "DYN_BACKEND_ADMISSION_ limit; there, lower the engine's kv_transfer_timeout_ms"
        )
    for name in ("canary_enabled", "endpoint_health_status"):
        if getattr(config, name):
            yield (
                f"{config.sources[name]} makes /live on DYN_SYSTEM_PORT fail while the engine is "
                "away, which can deadlock a pod; unset it, or probe the pod at --probe-port"
            )

"""The effective settings: what the operator and the engine say, and what cannot be met."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sidecar.common import Role, printable
from sidecar.dynamo_io import offers
from sidecar.openengine.handshake import EngineInfo, EngineUnusable
from sidecar.worker.config import ENGINE_KEYS, PARSER_SETTINGS, Config, flag_of
from sidecar.worker.config.engine_args import leaves, shown
from sidecar.worker.config.values import holds_all_tools
from sidecar.worker.kv_events.sources import BadEvents, Feed, NoEvents, find_feed, rank_count
from sidecar.worker.model.readers import Notation, harmony_markers
from sidecar.worker.model.tokenizer import Vocabulary

logger = logging.getLogger(__name__)

_MOST_SHOWN_SETTINGS = 200
_PLAIN_VALUE = re.compile(r'"?[\w.+-]{0,24}"?|\[[\d, ]*\]')


@dataclass(frozen=True)
class EngineSettings:
    """The engine that requests go to, and the operator's choices about it."""

    config: Config
    engine: EngineInfo
    context_length: int
    # The attention-DP ranks that the router is told of.
    ranks: int
    kv_feed: Feed | None
    why_no_feed: NoEvents | BadEvents | None
    # The frontend may send tags for tools that no client has asked to have held to their schemas.
    holds_all_tools: bool
    # The model card may count in blocks of another size than the engine's.
    card_block_size: int | None = None
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    # The model's own values for options that a request leaves unset.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # The first tokens of a prompt with tools, if those cannot be served.
    tools_mark: list[int] | None = None
    notation: Notation = field(default_factory=Notation)

    @cached_property
    def harmony_markers(self) -> dict[int, str]:
        return harmony_markers(self.vocabulary)

    @property
    def block_size(self) -> int | None:
        return self.kv_feed.block_size if self.kv_feed else self.engine.block_size

    @property
    def blocks_per_rank(self) -> int | None:
        return self.engine.server.capacity.total_kv_blocks // self.ranks or None

    @property
    def kv_cache_tokens(self) -> int | None:
        """Of one rank."""
        return (self.blocks_per_rank or 0) * (self.block_size or 0) or None

    @cached_property
    def summary(self) -> dict[str, str]:
        """What `status` groups workers by. Addresses are left out, since each has its own."""
        server = self.engine.server
        parallelism = server.parallelism
        reported = {
            "version": server.engine_version,
            "max_seq_len": self.context_length,
            "max_batch_size": self.engine.batch_size,
            "max_num_tokens": server.capacity.max_batched_tokens,
            "tensor_parallel_size": parallelism.tensor_parallel_size,
            "pipeline_parallel_size": parallelism.pipeline_parallel_size,
            "attention DP ranks": self.ranks,
            "kv_cache_config.tokens_per_block": self.block_size,
        }
        given = leaves(self.config.engine_args.values)
        named = {printable(".".join(map(str, path)), 100): value for path, value in given}
        kept = [key for key in named if not key.endswith("endpoint")][:_MOST_SHOWN_SETTINGS]
        return {key: _for_peers(key, named[key]) for key in kept} | {
            key: printable(value, 100) for key, value in reported.items() if value
        }

    def in_card_blocks(self, engine_blocks: int) -> int:
        if self.block_size and self.card_block_size:
            return engine_blocks * self.block_size // self.card_block_size
        return engine_blocks


def _for_peers(key: str, value: object) -> str:
    """Any variable, URL or long text may hold a secret."""
    text = shown(key, value)
    is_plain = _PLAIN_VALUE.fullmatch(text) and not key.startswith("env_overrides.")
    return text if is_plain else "(hidden)"


def effective_settings(
    config: Config, engine: EngineInfo, model_length: int | None = None
) -> EngineSettings:
    in_config = length if type(length := config.engine_args.get("max_seq_len")) is int else None
    lengths = config.context_length, engine.model.max_context_length, in_config, model_length
    if not (context_length := next(filter(None, lengths), None)):
        raise EngineUnusable(
            "the engine reports no context length",
            "start trtllm-serve with --max_seq_len, or the sidecar with --context-length",
        )
    if config.disaggregation_mode is not Role.AGGREGATED and not engine.server.kv_connector.enabled:
        role = f"--disaggregation-mode {config.disaggregation_mode}"
        remedy = "set cache_transceiver_config.backend: NIXL in its --config file"
        raise EngineUnusable(f"{role} needs an engine with a KV transceiver", remedy)
    feed = why_no_feed = None
    try:
        feed = find_feed(config, engine)
    except (NoEvents, BadEvents) as error:
        has_no_cache = (
            config.disaggregation_mode is Role.DECODE and not config.engine_args.reuses_blocks
        )
        if (config.publish_kv_events and not has_no_cache) or (
            config.kv_events_endpoint and isinstance(error, BadEvents)
        ):
            cause = f"KV events are required, but {error.cause}"
            raise EngineUnusable(cause, error.remedy) from None
        why_no_feed = error
    ranks = rank_count(config, engine)
    holds_all = holds_all_tools(config.dyn_structural_tag)
    return EngineSettings(config, engine, context_length, ranks, feed, why_no_feed, holds_all)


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
    asked = config.dyn_structural_tag and config.is_given("dyn_structural_tag")
    if asked and not tags and not prefills:
        yield f"{config.sources['dyn_structural_tag']} does nothing without --dyn-tool-call-parser"
    has_key = config.subagent_affinity_auth_key or config.subagent_affinity_auth_key_file
    if has_key and prefills and not engine.has_subagent_affinity:
        yield (
            "the key for sub-agent affinity is unused, since the engine does not offer that; it "
            "needs TensorRT-LLM 1.4 with conversation affinity and internal_request_auth_key"
        )


def log_settings(settings: EngineSettings) -> None:
    config = settings.config
    engine = settings.engine
    length = settings.context_length
    source = (
        config.sources["context_length"]
        if config.context_length
        else "the engine"
        if engine.model.max_context_length
        else "the model"
    )
    server = engine.server
    identity = f"{server.engine_name} {server.engine_version}, instance {server.instance_id}"
    logger.info("engine %s; context length %d (from %s)", printable(identity, 200), length, source)
    if (reported := engine.model.max_context_length) not in (0, length) and config.is_given(
        "context_length"
    ):
        logger.warning("%s says %d, but the engine says %d", source, length, reported)
    if feed := settings.kv_feed:
        _log_feed(settings, feed)
    else:
        level = logging.WARNING if isinstance(settings.why_no_feed, BadEvents) else logging.INFO
        logger.log(level, "serving without KV events: %s", settings.why_no_feed)
    for name in (*PARSER_SETTINGS, "dyn_default_thinking_mode"):
        if value := getattr(config, name):
            logger.info("%s is %s (from %s)", flag_of(name), printable(value), config.sources[name])
    if settings.sampling:
        logger.info(
            "the model's own sampling applies where a request is silent: %s", settings.sampling
        )
    if engine.model_name != config.model_name:
        logger.info(
            "clients must ask for '%s', although the engine calls its model '%s'; "
            "--served-model-name changes that",
            config.model_name,
            printable(engine.model_name, 200),
        )


def _log_feed(settings: EngineSettings, feed: Feed) -> None:
    engine = settings.engine
    if (reported := engine.block_size) not in (None, feed.block_size):
        source = settings.config.sources["kv_block_size"]
        logger.warning("%s says %d, but the engine says %d", source, feed.block_size, reported)
    if settings.config.kv_events_endpoint and engine.kv_sources:
        logger.warning("%s replaces the KV event sources that the engine advertises", feed.origin)
    if settings.ranks > 1 and not engine.targets_ranks:
        logger.warning("the engine chooses the rank, so the router can choose only the worker")


def config_warnings(config: Config) -> Iterator[str]:
    """The warnings that the settings alone give, before any engine has answered."""
    if warning := offers.version_warning():
        yield str(warning)
    if config.disaggregation_mode is Role.DECODE and offers.has_admission_gate():
        yield (
            "Dynamo's admission gate is on, and drops cancelled requests before this worker sees "
            "them, so their KV blocks stay held until the prefill engine's timeout; use a release "
            "of Dynamo with no DYN_BACKEND_ADMISSION_ limit, or lower kv_transfer_timeout_ms"
        )
    for name in ("canary_enabled", "endpoint_health_status"):
        if getattr(config, name):
            yield (
                f"{config.sources[name]} makes /live on DYN_SYSTEM_PORT fail while the engine is "
                "away, which can deadlock a pod; unset it, or probe the pod at --probe-port"
            )
    for name, (key, read) in ENGINE_KEYS.items():
        # What we cannot read, such as a folder that only the engine has, may well be the same.
        with suppress(ValueError):
            theirs = config.engine_args.get(key)
            if config.is_given(name) and theirs and read(str(theirs)) != getattr(config, name):
                yield f"{config.sources[name]} differs from {key} in the engine's config"

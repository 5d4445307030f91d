"""An engine's --config file as we write it: our defaults, overridden by the user's own.

TensorRT-LLM gains keys often, so a key that looks like a slip draws a warning, and none is refused.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from sidecar.common import Role, printable
from sidecar.worker.config import Config, ConfigError
from sidecar.worker.config.engine_args import (
    BINDS_FIXED_PORT,
    EVENT_SWITCHES,
    EVENTS,
    KNOWN_KEYS,
    EngineArgs,
    leaves,
    merged,
    shown,
)
from sidecar.worker.config.model_length import LONGEST_DEFAULT, fetch_length

logger = logging.getLogger(__name__)

# max_seq_length scores 0.88 against max_seq_len.
_CLOSE = 0.87
_ENGINES_MAX_NUM_TOKENS = 8192
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
_BE_TRUE = "set it to true, or leave it out"
_ABSENT = object()

Values = Mapping[str, Any]
# Each rank adds its number to both.
_EVENTS_PORT = 5557
_REPLAY_PORT = 6557


def likely_slips(values: Mapping[Any, Any], section: str = "") -> Iterator[str]:
    known = KNOWN_KEYS.get(section, [])
    for key, value in values.items():
        name = printable(key, 100)
        if name.endswith("_config") and isinstance(value, str):
            yield (
                f"{name} is a string, and should be a section; put its keys on lines of their own, "
                "each with a space after the colon"
            )
        elif name in known:
            yield from likely_slips(value, name) if isinstance(value, Mapping) else ()
        elif close := get_close_matches(name.lower().replace("-", "_"), known, 1, _CLOSE):
            yield f"{name} is no key that we know; did you mean {close[0]}?"
        elif not section and (homes := [home for home in KNOWN_KEYS if name in KNOWN_KEYS[home]]):
            yield f"{name} belongs in the section {homes[0]}; indent it there"


@dataclass(frozen=True)
class EngineNeeds:
    """What an engine's config must provide for, beyond the sidecar's own settings."""

    # The flag that asks for prefill and decode, if one does.
    transceiver_asked_by: str | None
    # The model's own context length. It is called only if the user gives none.
    model_length: Callable[[], int | None]
    decodes: bool = False
    kv_routing: bool = False
    tp_size: int | None = None
    # The GPUs that it must fill, by any kind of parallelism.
    gpus: int | None = None
    # Whether the sidecar reads the KV events of ranks on other hosts.
    remote_ranks: bool = False
    engines_on_host: int = 1
    # For one role alone. Each overrides its counterpart for all engines.
    role_file: EngineArgs | None = None
    role_overrides: EngineArgs | None = None


def _nested(dotted: Values) -> Values:
    result: Values = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        result = merged(result, value)
    return result


class EngineConfig:
    """Raises ConfigError when a value of the user's defeats something that was asked for."""

    def __init__(
        self, config: Config, needs: EngineNeeds, events_port: int = 0, replay_port: int = 0
    ) -> None:
        self._config = config
        self._needs = needs
        given = (
            config.extra_engine_args,
            needs.role_file,
            config.override_engine_args,
            needs.role_overrides,
        )
        self._user_layers = list(filter(None, given))
        self._chosen = EngineArgs.layered(*given)
        self._default_layers = list(self._defaults(events_port, replay_port))
        defaults = EngineArgs.layered(*self._default_layers)
        values = merged(defaults.values, self._chosen.values, keep_sections=True)
        self.args = replace(defaults, values=values)
        self.get = self.args.get
        if problems := list(self._problems()):
            raise ConfigError(*problems)

    @property
    def gpus(self) -> int:
        return math.prod(self.get(key, 1) for key in _PARALLELISM)

    @property
    def events_asked_by(self) -> str | None:
        config = self._config
        key = f"{EVENTS}.enable_kv_cache_events"
        # The router goes by the prefill engines' caches, and a decode engine may well have none.
        if self._needs.decodes and not self._chosen.reuses_blocks:
            return None
        if self._needs.kv_routing:
            return "--kv-routing"
        if config.publish_kv_events:
            return config.sources["publish_kv_events"]
        return key if self._chosen.get(key) is True else None

    @property
    def has_default_length(self) -> bool:
        return not self._config.context_length and "max_seq_len" not in self._chosen.values

    def warnings(self) -> Iterator[str]:
        for layer in self._user_layers:
            origin = printable(layer.origin, 200)
            yield from (f"in {origin}, {slip}" for slip in likely_slips(layer.values))
        if self.has_default_length and not self.get("max_seq_len"):
            yield "the model's config.json cannot be read here, so the engine chooses max_seq_len"
        if self.get("num_postprocess_workers"):
            yield "num_postprocess_workers does nothing for a stream of tokens; leave it out"
        if self.args.hides_broken_constraints:
            yield (
                "guided_decoding_backend turns torch.compile off under this speculative decoding; "
                "if no client needs JSON output or forced tool calls, set it to null"
            )

    def describe(self) -> Iterator[str]:
        """Each effective key, with its value and its source."""
        sources = {
            path: layer.origin
            for layer in (*self._default_layers, *self._user_layers)
            for path, _ in leaves(layer.values)
        }
        for path, value in leaves(self.args.values):
            key = printable(".".join(map(str, path)), 200)
            yield f"{key} = {shown(key, value)} ({printable(sources[path], 200)})"

    def _defaults(self, events_port: int, replay_port: int) -> Iterator[EngineArgs]:
        needs = self._needs
        config = self._config
        # JSON output and forced tool calls need a backend.
        yield EngineArgs("default", {"guided_decoding_backend": "xgrammar"})
        length = config.context_length or self._chosen.get("max_seq_len")
        if config.context_length:
            yield EngineArgs(config.sources["context_length"], {"max_seq_len": length})
        elif self.has_default_length and (length := needs.model_length()):
            yield EngineArgs(f"the model's own, up to {LONGEST_DEFAULT}", {"max_seq_len": length})
        length = length or LONGEST_DEFAULT
        step = self._chosen.get("max_num_tokens") or _ENGINES_MAX_NUM_TOKENS
        if isinstance(length, int) and isinstance(step, int) and length > step:
            # Without it, the engine refuses a prompt that fits the context length but not one step.
            yield EngineArgs(
                "default for a context length above max_num_tokens",
                {"enable_chunked_prefill": True},
            )
        for key, value in self._model_sources().items():
            yield EngineArgs(config.sources[key], {key: value})
        if needs.tp_size:
            yield EngineArgs("--tp-size", {"tensor_parallel_size": needs.tp_size})
        if needs.gpus:
            others = [self._chosen.get(key, 1) for key in _PARALLELISM[1:]]
            share = math.prod(size for size in others if type(size) is int and size > 0)
            size = {"tensor_parallel_size": max(needs.gpus // share, 1)}
            yield EngineArgs(f"default for {needs.gpus} GPUs", size)
            yield EngineArgs(
                config.sources["gpus_per_node"], {"gpus_per_node": config.gpus_per_node}
            )
        if asker := needs.transceiver_asked_by:
            yield EngineArgs(
                f"default for {asker}", {"cache_transceiver_config": {"backend": "NIXL"}}
            )
        if asker := self.events_asked_by:
            spans_nodes = needs.remote_ranks and self._chosen.get("enable_attention_dp")
            host = "*" if spans_nodes else "127.0.0.1"
            events = {
                **dict.fromkeys(EVENT_SWITCHES, True),
                f"{EVENTS}.endpoint": f"tcp://{host}:{events_port}",
                f"{EVENTS}.replay_endpoint": f"tcp://{host}:{replay_port}",
            }
            yield EngineArgs(f"default for {asker}", _nested(events))
        if config.publish_metrics:
            metrics = {"return_perf_metrics": True, "enable_iter_perf_stats": True}
            yield EngineArgs(f"default for {config.sources['publish_metrics']}", metrics)

    def _model_sources(self) -> dict[str, str]:
        """The engine must load the same files as the sidecar, and has the same names for them."""
        given = filter(self._config.is_given, ("revision", "tokenizer"))
        return {key: getattr(self._config, key) for key in given}

    def _clash(self, key: str, asker: str, remedy: str) -> str:
        """Names the user's key: this one, or the section above it that is no section."""
        while self.get(key, _ABSENT) is _ABSENT and "." in key:
            key = key.rpartition(".")[0]
        origins = [a.origin for a in self._user_layers if a.get(key, _ABSENT) != _ABSENT]
        value = "a section" if isinstance(found := self.get(key), dict) else shown(key, found)
        origin = printable(origins[-1] if origins else "the defaults", 200)
        return f"{key} is {value} in {origin}, which {asker} cannot work with; {remedy}"

    def _problems(self) -> Iterator[str]:
        needs = self._needs
        config = self._config
        for layer in self._user_layers:
            for dotted in (key for key in layer.values if "." in str(key)):
                origin = printable(layer.origin, 200)
                name = printable(dotted, 200)
                yield f"{name} in {origin} is one key to the engine; nest it, in place of the dots"
        yield from self._size_problems()
        for key in ("revision", "tokenizer"):
            if not isinstance(self.get(key), str | None):
                yield self._clash(key, "the engine", "put it in quotes")
        flags = {
            "max_seq_len": (config.sources["context_length"], config.context_length),
            "tensor_parallel_size": ("--tp-size", needs.tp_size),
            **{key: (config.sources[key], value) for key, value in self._model_sources().items()},
        }
        for key, (flag, value) in flags.items():
            if value and self.get(key) != value:
                yield self._clash(key, f"{flag} {value}", "make them equal, or leave one out")
        asker = needs.transceiver_asked_by
        if asker and not self.get(key := "cache_transceiver_config.backend"):
            yield self._clash(key, asker, f"set {key}: NIXL, or leave it out")
        for key, harm, remedy in self.args.harmful_settings(prefills=bool(asker)):
            yield self._clash(key, "the sidecar", f"it {harm}, so {remedy}")
        if (count := needs.engines_on_host) > 1 and self.get(key := "perf_metrics_output_dir"):
            remedy = f"it {BINDS_FIXED_PORT}; leave it out"
            yield self._clash(key, f"{count} workers on one host", remedy)
        if config.publish_metrics and self.get("return_perf_metrics") is not True:
            yield self._clash("return_perf_metrics", config.sources["publish_metrics"], _BE_TRUE)
        if asker := self.events_asked_by:
            yield from dict.fromkeys(self._event_problems(asker))

    def _size_problems(self) -> Iterator[str]:
        sizes = {key: self.get(key, 1) for key in ("max_seq_len", *_PARALLELISM)}
        bad = [key for key, size in sizes.items() if type(size) is not int or not 0 < size < 2**31]
        for key in bad:
            yield self._clash(key, "the engine", "use a whole number above 0")
        if not bad and (gpus := self._needs.gpus) and gpus != self.gpus:
            factors = " x ".join(
                f"{key} {sizes[key]}" for key in _PARALLELISM if key in self.args.values
            )
            yield (
                f"the engine's config has {factors}, but the engine has {gpus} GPUs; make them "
                "equal, or leave tensor_parallel_size out"
            )

    def _event_problems(self, asker: str) -> Iterator[str]:
        for key, needed in self.args.event_blockers():
            yield self._clash(key, asker, f"set it to {needed}, or leave it out")
        for key in _PARALLELISM[1:]:
            if self.get(key, 1) != 1:
                yield self._clash(key, asker, "use tensor parallelism alone")
        if not self.get(key := f"{EVENTS}.endpoint", True):
            yield self._clash(key, asker, "leave it out")
        for key in (f"{EVENTS}.endpoint", f"{EVENTS}.replay_endpoint"):
            if (count := self._needs.engines_on_host) > 1 and self._chosen.get(key):
                yield self._clash(key, f"{count} workers on one host", "leave it out")


def write_engine_file(config: Config, path: Path) -> Config:
    """--write-engine-args, for an engine that something else starts, such as a kubelet. Returns
    the sidecar's settings, with the engine's as they were written."""
    role = config.disaggregation_mode
    needs = EngineNeeds(
        transceiver_asked_by=None if role is Role.AGGREGATED else f"the role {role}",
        model_length=partial(fetch_length, config.model_path, config.revision),
        decodes=role is Role.DECODE,
        gpus=config.gpus_per_node and config.gpus_per_node * config.engine_nodes,
        remote_ranks=config.engine_nodes > 1 and not config.kv_events_local_only,
    )
    engine = EngineConfig(config, needs, _EVENTS_PORT, _REPLAY_PORT)
    given = filter(None, (config.extra_engine_args, config.override_engine_args))
    if any(path.resolve() == Path(args.origin).expanduser().resolve() for args in given):
        raise ConfigError("--write-engine-args would overwrite your own file; name another")
    try:
        # A sidecar may restart just as its engine reads the file.
        draft = path.with_name(f".{path.name}")
        draft.write_text(yaml.safe_dump(engine.args.values))
        draft.replace(path)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--write-engine-args: {error}; name a file in a writable folder"
        ) from None
    for line in engine.describe():
        logger.info("engine config: %s", line)
    for warning in engine.warnings():
        logger.warning("%s", warning)
    written = replace(engine.args, origin=str(path))
    return replace(
        config, extra_engine_args=written, override_engine_args=None, engine_args=written
    )

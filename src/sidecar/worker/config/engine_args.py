"""trtllm-serve's own settings, from its YAML file or from overrides."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from sidecar.common import printable

MAX_BYTES = 1 << 20
# Counted with every alias written out.
MAX_VALUES = 100_000
MAX_DEPTH = 32
BINDS_FIXED_PORT = "makes every engine bind port 8001, so a second one on the host fails"
EVENTS = "kv_cache_config.kv_events_config"
# The switches that KV events need, each with the engine's default.
EVENT_SWITCHES = {
    "kv_cache_config.use_kv_cache_manager_v2": False,
    "kv_cache_config.enable_block_reuse": True,
    f"{EVENTS}.enable_kv_cache_events": False,
}
# The origin of settings that come from no file.
OVERRIDES = "overrides"
# Of TensorRT-LLM's LlmArgs, by section. Some are here only so that they pass for no other.
_KEYS = {
    "": """allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms cache_transceiver_config checkpoint_format
        context_parallel_size cp_config cuda_graph_config custom_tokenizer decoding_config
        disable_overlap_scheduler dtype enable_attention_dp enable_autotuner enable_chunked_prefill
        enable_iter_perf_stats enable_iter_req_stats enable_lm_head_tp_in_adp enable_lora
        env_overrides generation_config gpus_per_node guided_decoding_backend
        internal_request_auth_key
        kv_cache_config kv_connector_config load_format lora_config max_batch_size max_beam_width
        max_input_len max_num_tokens max_seq_len max_stats_len model_kwargs
        moe_cluster_parallel_size moe_config moe_expert_parallel_size moe_tensor_parallel_size
        num_postprocess_workers otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
        perf_metrics_output_dir pipeline_parallel_size print_iter_log reasoning_parser
        return_perf_metrics revision scheduler_config skip_tokenizer_init
        sparse_attention_config speculative_config stream_interval tensor_parallel_size tokenizer
        tokenizer_mode tokenizer_revision torch_compile_config trust_remote_code""",
    "kv_cache_config": """dtype enable_block_reuse enable_partial_reuse event_buffer_max_size
        free_gpu_memory_fraction host_cache_size kv_cache_event_hash_algo kv_events_config
        max_attention_window max_tokens tokens_per_block use_kv_cache_manager_v2""",
    "kv_events_config": "buffer_steps enable_kv_cache_events endpoint publisher replay_endpoint",
    "cache_transceiver_config": "backend kv_transfer_timeout_ms max_tokens_in_buffer",
    "cuda_graph_config": "batch_sizes enable_padding max_batch_size",
    "speculative_config": "decoding_type max_draft_len num_nextn_predict_layers",
}
KNOWN_KEYS = {section: keys.split() for section, keys in _KEYS.items()}
_SECRET_KEY = re.compile(r"secret|password|credential|(token|key)$", re.IGNORECASE)
_MERGE_TAG = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Speculation:
    # The most tokens that one step adds to the usual one.
    draft_tokens: int
    method: str | None
    # The engine sends a request's tokens once in this many steps.
    stream_interval: int


@dataclass(frozen=True)
class EngineArgs:
    """An engine's settings, and what follows from them. OpenEngine reports none of this."""

    origin: str
    values: Mapping[str, Any]

    def __str__(self) -> str:
        """Never the values, which may hold a secret."""
        return self.origin

    @classmethod
    def layered(cls, *layers: "EngineArgs | None") -> "EngineArgs":
        """Each overrides those before it."""
        values: Mapping[str, Any] = reduce(merged, (one.values for one in layers if one), {})
        return cls("the engine's config", values)

    def get(self, dotted_key: str, default: Any = None) -> Any:
        found: Any = self.values
        for key in dotted_key.split("."):
            if not isinstance(found, Mapping) or key not in found:
                return default
            found = found[key]
        return found

    def harmful_settings(self, *, prefills: bool) -> Iterator[tuple[str, str, str]]:
        """Each key with which the engine refuses what a sidecar sends, its harm and the remedy."""
        if self.get("max_beam_width") not in (None, 1):
            yield "max_beam_width", "makes the engine refuse every request", "set it to 1"
        if self.get("skip_tokenizer_init"):
            yield "skip_tokenizer_init", "makes the engine refuse every request", "leave it out"
        if prefills and self.get(key := "cache_transceiver_config.enable_pipelined_transfer"):
            yield key, "makes the engine refuse every prefill", "leave it out"

    @property
    def reuses_blocks(self) -> bool:
        return self.get("kv_cache_config.enable_block_reuse") is not False

    def event_blockers(self) -> Iterator[tuple[str, str]]:
        """Each key that keeps the engine from publishing KV events, and the value that it needs."""
        for key, default in EVENT_SWITCHES.items():
            if self.get(key, default) is not True:
                yield key, "true"
        # An unquoted null is YAML's "unset", which the engine takes as zmq.
        if self.get(key := f"{EVENTS}.publisher") not in (None, "zmq"):
            yield key, "zmq"

    @property
    def speculation(self) -> Speculation | None:
        count = self.get("speculative_config.max_draft_len")
        if count is None:
            count = self.get("speculative_config.num_nextn_predict_layers")
        if type(count) is not int or count < 1:
            return None
        method = self.get("speculative_config.decoding_type")
        interval = self.get("stream_interval")
        steps = interval if type(interval) is int and interval > 0 else 1
        return Speculation(count, printable(method, 80) if method else None, steps)

    @property
    def hides_broken_constraints(self) -> bool:
        """One-model speculation drafts inside the model's own step, where such errors are lost."""
        method = str(self.get("speculative_config.decoding_type") or "").upper()
        has_two = self.get("speculative_config.eagle3_one_model") is False
        has_one = method not in ("", "NGRAM", "AUTO", "USER_PROVIDED", "SAVESTATE") and not has_two
        return has_one and bool(self.get("guided_decoding_backend"))


def merged(
    lower: Mapping[str, Any], upper: Mapping[str, Any], *, keep_sections: bool = False
) -> dict[str, Any]:
    """`upper` over `lower`, key by key at every depth. With `keep_sections`, an empty section,
    which YAML reads as null, leaves the lower one as it is."""
    result = dict(lower)
    for key, value in upper.items():
        below = result.get(key)
        is_section = isinstance(value, Mapping) or (keep_sections and value is None)
        if is_section and isinstance(below, Mapping):
            result[key] = merged(below, value or {}, keep_sections=keep_sections)
        else:
            result[key] = value
    return result


def leaves(
    values: Mapping[str, Any], path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def shown(key: str, value: object) -> str:
    if isinstance(value, list) and any(isinstance(item, Mapping | list) for item in value):
        return f"a list of {len(value)}"
    text = json.dumps(value, default=str)
    secret = _SECRET_KEY.search(key) and not isinstance(value, bool | None)
    return "(hidden)" if secret or "@" in text else printable(text, 200)


def engine_key(name: str) -> str | None:
    """Where the engine's config has a key of that name."""
    sections = (section for section, keys in KNOWN_KEYS.items() if name in keys)
    return next((f"{section}.{name}".lstrip(".") for section in sections), None)


def from_file(path: str) -> EngineArgs:
    try:
        with open(Path(path).expanduser(), "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the file ({error.strerror}); check the path") from error
    if len(raw) > MAX_BYTES:
        raise ValueError(f"the file has more than {MAX_BYTES} bytes; check the path")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return EngineArgs(path, _parse(raw.decode("utf-16" if wide else "utf-8-sig")))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def from_text(text: str) -> EngineArgs:
    if not text.startswith("@"):
        return EngineArgs(OVERRIDES, _parse(text))
    try:
        return from_file(text[1:])
    except ValueError as error:
        raise ValueError(f"{printable(text[1:], 200)}: {error}") from None


def _parse(text: str) -> Mapping[str, Any]:
    try:
        values = _load_json(text)
        if values is None:
            values = _load_yaml(text)
    except RecursionError:
        raise ValueError(f"values nest more than {MAX_DEPTH} deep; flatten them") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise ValueError("line 1: write `key: value` pairs, or a JSON object")
    for count, _ in enumerate(_walk(values, 0)):
        if count > MAX_VALUES:
            raise ValueError(f"there are more than {MAX_VALUES} values; use fewer aliases")
    return values


def _walk(value: object, depth: int) -> Iterator[object]:
    if depth > MAX_DEPTH:
        raise ValueError(f"values nest more than {MAX_DEPTH} deep; flatten them")
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _walk(child, depth + 1)


def _load_json(text: str) -> object:
    """YAML 1.1 misreads some JSON, such as tabs and 1e5. On any doubt, YAML names the line."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(unique := dict(pairs)) < len(pairs):
            raise ValueError
        return unique

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except ValueError:
        return None


def _load_yaml(text: str) -> object:
    import yaml  # most sidecars never read a file, and need not pay for the import

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            lines = dict[str, int]()
            for key, _ in node.value:
                name = printable(key.value, 80)
                line = key.start_mark.line + 1
                if key.tag != _MERGE_TAG and name in lines:
                    first = lines[name]
                    raise ValueError(f"line {line} repeats '{name}' of line {first}; keep one")
                lines[name] = line
            return node

        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, KeyError, AttributeError):  # such as the date 2024-13-45
                line = node.start_mark.line + 1
                raise ValueError(f"line {line} has an impossible value; quote it") from None

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = printable(", ".join(filter(None, (error.context, error.problem))), 200)
        raise ValueError(f"line {line} is not valid YAML ({problem}); correct it") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"line {line} holds a control character; remove it") from None

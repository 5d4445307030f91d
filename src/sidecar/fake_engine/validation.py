"""What TensorRT-LLM refuses: its servicer with a gRPC status, and its executor with an error."""

import base64
import binascii
import hashlib
import hmac
import ipaddress
import json
import os
from collections.abc import Sequence
from urllib.parse import urlsplit

import grpc

from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.spec import Spec, TokenSource, has_xgrammar
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2

Metadata = Sequence[tuple[str, str]]
INVALID = grpc.StatusCode.INVALID_ARGUMENT
UNIMPLEMENTED = grpc.StatusCode.UNIMPLEMENTED
MAX_TOP_N = 100
_RANK_KEY = "openengine-target-dp-rank"
_PARENT_KEY = "x-trtllm-subagent-affinity-id"


class Refusal(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code
        self.details = details


def _require(condition: object, details: str, code: grpc.StatusCode = INVALID) -> None:
    if not condition:
        raise Refusal(code, details)


def validate(
    request: pb.GenerateRequest, metadata: Metadata, options: EngineOptions, source: TokenSource
) -> Spec:
    _require(request.request_id, "request_id must not be empty")
    _require(request.model, "model must not be empty")
    _require(request.WhichOneof("input"), "either prompt or token_ids is required")
    _require(not request.lora_name, "LoRA adapters are not supported", UNIMPLEMENTED)
    _require(not request.kv.bypass_prefix_cache, "cache bypass is not supported", UNIMPLEMENTED)
    _require(len(request.kv.cache_salt.encode()) <= 256, "cache_salt exceeds 256 bytes")
    _check_guided(request.guided, options)
    _check_media(request.media, options)
    prompt = list(request.token_ids.ids) or source.encode(request.prompt)
    _require(prompt, "the prompt must not be empty")
    spec = Spec(request.request_id, prompt, options.context_length - len(prompt))
    spec.salt = request.kv.cache_salt
    spec.media = [item.url or item.data_uri or item.raw_bytes.hex() for item in request.media]
    spec.rank = _target_rank(metadata, options)
    _read_extra(request, spec, options)
    if options.generation == "1.4":
        _read_parent(request, dict(metadata), spec, options)
    _read_sampling(request.sampling, spec)
    _read_stopping(request.stopping, spec, source)
    _read_response_options(request.response, spec)
    _check_length(spec, options)
    _require(
        not (options.draft_tokens and spec.min_tokens),
        "min_length is not supported with one-model speculative decoding.",
        grpc.StatusCode.INTERNAL,
    )
    mode = request.guided.WhichOneof("guide")
    if mode and options.guided_backend == "xgrammar" and has_xgrammar():
        spec.guide = (mode, str(getattr(request.guided, mode)))
    return spec


def executor_refusal(spec: Spec, options: EngineOptions, source: TokenSource) -> str | None:
    """The text of an engine error that comes before the request is scheduled."""
    if max(spec.prompt) >= source.vocab_size:
        return "Token ID out of range"
    if overflow := _context_overflow(spec, options):
        return overflow
    if spec.max_tokens == 0:
        return "max_tokens must be greater than 0"
    if (length := len(spec.prompt)) > (pool := options.kv_blocks * options.tokens_per_block):
        return f"The prompt of {length} tokens needs more KV tokens than the {pool} in the pool"
    if (needed := length + spec.max_tokens * spec.outputs) > pool:
        blocks = -(-needed // options.tokens_per_block)
        return f"The request needs {blocks} KV cache blocks to complete the request, and has fewer"
    if (width := options.max_beam_width) > 1:
        return f"Request beam width 1 is not equal to max_beam_width {width}."
    if options.prefill_only and not spec.context_only:
        return "a model without its decoder's weights serves only context-only requests"
    if options.pipelined_transfer and spec.context_only:
        return "enable_pipelined_transfer requires schedule_style='generation_first'"
    sampling = spec.sampling
    if sampling.HasField("top_p") and not sampling.top_p:
        return "Assertion failed: topP.value() > 0.f"
    return _speculation_refusal(spec, options) if options.draft_tokens else None


def _speculation_refusal(spec: Spec, options: EngineOptions) -> str | None:
    sampling = spec.sampling
    outputs = {"prompt_logprobs": spec.prompt_top_n, "logprobs": spec.output_top_n}
    if asked := ", ".join(name for name, top_n in outputs.items() if top_n is not None):
        return f"The following output options are not supported with speculative decoding: {asked}."
    if sampling.min_p and options.generation == "1.3":
        return "min_p is not supported with one-model speculative decoding."
    repeats = sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1
    penalizes = repeats or sampling.presence_penalty or sampling.frequency_penalty
    if penalizes and not options.enable_penalty:
        return (
            "repetition_penalty / presence_penalty / frequency_penalty require "
            "'enable_penalty: true' in the speculative decoding config"
        )
    return None


def _context_overflow(spec: Spec, options: EngineOptions) -> str | None:
    if len(spec.prompt) < options.context_length:
        return None
    return (
        f"This model's maximum context length is {options.context_length} tokens, "
        f"but the prompt has {len(spec.prompt)}"
    )


def _check_length(spec: Spec, options: EngineOptions) -> None:
    internal = grpc.StatusCode.INTERNAL
    _require(
        options.chunked_prefill or spec.session or len(spec.prompt) <= options.max_num_tokens,
        f"The prompt length ({len(spec.prompt)}) should not exceed max_num_tokens "
        f"({options.max_num_tokens})",
        internal,
    )
    if options.single_process and (overflow := _context_overflow(spec, options)):
        raise Refusal(internal, overflow)


def _target_rank(metadata: Metadata, options: EngineOptions) -> int | None:
    ours = [(key, value) for key, value in metadata if key.startswith("openengine-")]
    values = dict(ours)
    _require(len(values) == len(ours), "an openengine-* metadata key is repeated")
    if options.generation == "1.3":
        _require(values.get("openengine-routing-key") != "", "the routing key is empty")
        refused = values.keys() & {_RANK_KEY, "openengine-priority"}
    else:
        refused = values.keys() - {_RANK_KEY}
    _require(not refused, f"metadata {sorted(refused)} is not supported", UNIMPLEMENTED)
    if (rank := values.get(_RANK_KEY)) is None:
        return None
    _require(rank.isdecimal() and int(rank) < options.dp_size, f"no DP rank {rank!r}")
    return int(rank)


def _read_extra(request: pb.GenerateRequest, spec: Spec, options: EngineOptions) -> None:
    extra = request.extra.fields
    spec.detokenize = True
    if options.generation == "1.4":
        for key, kind in (("detokenize", "bool_value"), ("conversation_id", "string_value")):
            if key in extra:
                _require(extra[key].WhichOneof("kind") == kind, f"extra.{key} has the wrong type")
        spec.detokenize = "detokenize" not in extra or extra["detokenize"].bool_value
        if "conversation_id" in extra:
            spec.conversation = extra["conversation_id"].string_value
    _require(
        not options.conversation_affinity or spec.rank is None or spec.conversation,
        "A stable conversation ID is required with conversation affinity and a DP-rank hint",
    )
    if request.kv.HasField("session"):
        _check_session(request.kv.session)
        spec.session = request.kv.session
    elif "request_type" in extra:
        leg = extra["request_type"].string_value
        _require(leg in ("context_only", "context_and_generation"), f"bad request_type {leg!r}")
        spec.context_only = leg == "context_only"


def _read_parent(
    request: pb.GenerateRequest, metadata: dict[str, str], spec: Spec, options: EngineOptions
) -> None:
    parent = metadata.get(_PARENT_KEY)
    signature = metadata.get("x-trtllm-subagent-affinity-auth")
    if parent is None and signature is None:
        return
    _require(
        options.auth_key and parent is not None and signature is not None,
        "Subagent affinity requires a configured key and signed parent ID",
    )
    _require(
        parent and parent == parent.strip(),
        "Subagent affinity parent ID must be non-empty and trimmed",
    )
    _require(spec.conversation, "Subagent affinity requires a stable child conversation ID")
    _require(spec.context_only, "Subagent affinity is supported on context requests only")
    claim = {
        "purpose": _PARENT_KEY,
        "model": request.model,
        "request_id": request.request_id,
        "request_type": "context_only",
        "conversation_id": spec.conversation,
        "subagent_affinity_id": parent,
    }
    text = json.dumps(claim, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    digest = hmac.new(options.auth_key.encode(), text.encode(), hashlib.sha256).hexdigest()
    _require(signature == f"sha256={digest}", "Invalid internal subagent affinity authentication")
    spec.conversation = parent or ""


def _check_session(session: kv_pb2.KvSessionRef) -> None:
    attributes = session.attributes_struct.fields
    _require(all(e.host and e.port for e in session.endpoints), "an endpoint lacks host or port")
    _require(session.endpoints or "opaque_state" in attributes, "the session has no endpoint")
    _require(session.session_id or "disagg_request_id" in attributes, "the session has no id")
    _require((session.session_id or "0").isdecimal(), "session_id must be an integer")


def _read_sampling(sampling: pb.SamplingParams, spec: Spec) -> None:
    _require(sampling.temperature >= 0, f"require temperature >= 0, got {sampling.temperature}")
    _require(sampling.top_k >= 0, f"require top_k >= 0, got {sampling.top_k}")
    _require(0 <= sampling.top_p <= 1, f"require 0 <= top_p <= 1, got {sampling.top_p}")
    _require(0 <= sampling.min_p <= 1, f"require 0 <= min_p <= 1, got {sampling.min_p}")
    spec.sampling = sampling
    spec.greedy = (
        (sampling.HasField("temperature") and sampling.temperature == 0)
        or (sampling.HasField("top_p") and sampling.top_p == 0)
        or 1 in (sampling.top_k, sampling.min_p)
    )
    if sampling.HasField("num_sequences"):
        spec.outputs = sampling.num_sequences
    _require(spec.outputs, "num_sequences must be at least 1")
    if spec.outputs > 1:
        _require(not spec.greedy, "Greedy decoding in the LLM API does not allow multiple returns.")
        _require(spec.rank is None, "a DP rank target allows only one sequence")
        _require(not (spec.context_only or spec.session), "a handoff allows only one sequence")


def _read_stopping(stopping: pb.StoppingOptions, spec: Spec, source: TokenSource) -> None:
    conditions = stopping.conditions
    _require(len(conditions) <= 64, f"at most 64 stop conditions, got {len(conditions)}")
    _require(all(c.WhichOneof("condition") for c in conditions), "a stop condition is unset")
    if stopping.HasField("max_tokens"):
        spec.max_tokens = min(spec.max_tokens, stopping.max_tokens)
    if spec.context_only:
        spec.max_tokens = 1
    spec.min_tokens = stopping.min_tokens
    spec.ignore_eos = stopping.ignore_eos
    spec.include_stop = stopping.include_stop_in_output
    ids = {c.stop_token_id for c in conditions if c.HasField("stop_token_id")}
    spec.stop_ids = source.further_eos_ids | ids
    spec.stop_texts = {c.stop_text: source.encode(c.stop_text) for c in conditions if c.stop_text}


def _read_response_options(response: pb.ResponseOptions, spec: Spec) -> None:
    _require(not response.prompt_logprob_start, "prompt_logprob_start must be 0", UNIMPLEMENTED)
    if response.return_output_logprobs:
        spec.output_top_n = _top_n(response.output_candidates)
    if response.return_prompt_logprobs:
        spec.prompt_top_n = _top_n(response.prompt_candidates)


def _top_n(selection: pb.CandidateTokenSelection) -> int:
    mode = selection.WhichOneof("selection")
    _require(mode in (None, "top_n"), f"candidate selection {mode} is unsupported", UNIMPLEMENTED)
    _require(selection.top_n <= MAX_TOP_N, f"top_n must be at most {MAX_TOP_N}")
    return selection.top_n


def _check_guided(guided: pb.GuidedDecoding, options: EngineOptions) -> None:
    _require(not guided.backend, "a guided backend per request is not supported", UNIMPLEMENTED)
    if mode := guided.WhichOneof("guide"):
        _require(options.guided_backend, "no guided decoding backend is set", UNIMPLEMENTED)
        lacking = mode == "structural_tag" and options.guided_backend != "xgrammar"
        _require(mode != "choice" and not lacking, f"guided {mode} is unsupported", UNIMPLEMENTED)


def _check_media(media: Sequence[pb.MediaItem], options: EngineOptions) -> None:
    """Checks the form only: the fake engine never fetches anything."""
    _require(not media or options.modalities, "media input is not supported", UNIMPLEMENTED)
    _require(len(media) <= 64, "at most 64 media items")
    accepted = {pb.Modality.Value(f"MODALITY_{name.upper()}") for name in options.modality_names}
    for item in media:
        _require(item.modality in accepted, "this modality is not supported", UNIMPLEMENTED)
        well_formed = item.url.startswith(("http://", "https://")) or _is_base64(item.data_uri)
        _require(well_formed or item.raw_bytes, "malformed media source")
        is_allowed = os.environ.get("TRTLLM_MEDIA_ALLOW_PRIVATE_URLS") == "1"
        _require(
            is_allowed or not _is_private(urlsplit(item.url).hostname or ""),
            "the URL resolves to a non-public address",
            grpc.StatusCode.INTERNAL,
        )


def _is_private(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return host == "localhost"


def _is_base64(uri: str) -> bool:
    header, _, data = uri.partition(";base64,")
    try:
        return header.startswith("data:") and bool(base64.b64decode(data, validate=True))
    except (binascii.Error, ValueError):
        return False

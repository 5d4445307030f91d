"""Builds the Generate call for a Dynamo request. Each option is honoured or refused by name.

To add an option, give it a field in `dynamo_request.py`, and fill the message from it here.
"""

import hmac
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from sidecar.common import printable
from sidecar.openengine import MAX_MESSAGE_BYTES, Metadata
from sidecar.openengine.handshake import EngineInfo, denies
from sidecar.openengine.token_ids import encode_prompt
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2, model_pb2
from sidecar.worker.config.values import Secret
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.model.readers import Reader
from sidecar.worker.model.tokenizer import CONTEXT_TOKENS, Detokenizer, Vocabulary
from sidecar.worker.translate.dynamo_request import (
    AgentContext,
    DynamoRequest,
    Extensions,
    Sampling,
    is_chat,
    known_as_chat,
    prompt_ids,
)
from sidecar.worker.translate.errors import rejection
from sidecar.worker.translate.media import media_items

# The frontend makes a request of each prompt of a completion, and adds its place to the id.
_FURTHER_PROMPT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-[1-9][0-9]{0,3}")
MAX_CACHE_SALT_BYTES = 256
# To encode one image or video.
_MEDIA_SECS = 10
_HEALTH_CHECK_SALT = "sidecar-health-check"
# Attention DP pads its batches with this prompt, unsalted, and a request like it can kill a rank.
_PADDING_PROMPT = [1]
LEAST_REPETITION_PENALTY = 0.001
# The engine divides its logits by some of these, and an overflow to NaN ends it. Each range is far
# wider than what anyone uses.
_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
    "repetition_penalty": (LEAST_REPETITION_PENALTY, 1000),
}
# A lower temperature is served as 0, as vLLM does.
LEAST_TEMPERATURE = 1e-5
# Any top_p up to this keeps one token only. A far lower one is 0 in the engine's 32 bits.
_LEAST_TOP_P = 1e-7
_NO_VOCABULARY = Vocabulary()
RANK_KEY = "openengine-target-dp-rank"
_PARENT_KEY = "x-trtllm-subagent-affinity-id"
_SIGNATURE_KEY = "x-trtllm-subagent-affinity-auth"
# What gRPC metadata can hold, up to W3C's limit for tracestate.
_CARRIABLE = re.compile(r"[\x21-\x7e]([\x20-\x7e]{0,510}[\x21-\x7e])?")


@dataclass(eq=False)
class Handoff:
    """What a prefill passes to its decode leg."""

    session: kv_pb2.KvSessionRef
    # The answer reports these two, and only the prefill knows them.
    cached_tokens: int | None = None
    prompt_logprobs: Sequence[Any] | None = None
    # The prefill's salt, if that is not the one in the request. The engine's C++ transceiver may
    # look the blocks up by it.
    salt: str | None = None
    # As in the prefill's Plan. The first token was made under that constraint.
    thinks_first: str | None = None
    constraint_is_dropped: bool = False
    # The length of the prefill's prompt, if that may have lost a mark of tools.
    prompt_tokens: int | None = None
    # How long the prefill engine holds the blocks, and the last moment at which we may free them.
    held_secs: float = 0
    release_by: float = 0
    # The prefill worker's name, if we know it.
    prefill: str | None = None


@dataclass(eq=False, slots=True)
class Plan:
    """A Generate call, and what reading its answer needs to know. A role may still amend it."""

    request_id: str
    prompt_tokens: int
    max_tokens: int
    # All of the call but its prompt.
    message: pb.GenerateRequest = field(default_factory=pb.GenerateRequest)
    prompt: Sequence[int] = ()
    encoded_prompt: bytes = b""
    # The mark of tools, if the request had that before this prompt.
    removed_mark: Sequence[int] = ()
    metadata: Metadata = ()
    # None where the engine chooses.
    rank: int | None = None
    min_tokens: int = 0
    choices: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # The frontend ends a choice by itself on any of these.
    stop_ids: frozenset[int] = frozenset()
    # Stop ids that come from the model rather than the caller: they are no stop reason.
    eos_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    # The caller's stop ids, which are no part of the answer unless it asks for that.
    trimmed_ids: frozenset[int] = frozenset()
    # Stop ids that the caller gave as text.
    stop_names: Mapping[int, str] = field(default_factory=dict)
    stop_strings: tuple[str, ...] = ()
    # Makes one for each choice. Without any, stop strings are sought in the engine's own text.
    detokenizer: Callable[[], Detokenizer | None] = lambda: None
    media_items: int = 0
    vocabulary: Vocabulary = _NO_VOCABULARY
    # A salt of our own, in place of the request's.
    own_salt: str | None = None
    is_prefill: bool = False
    # For a prefill's handoff, if we have been told how long our engine holds the blocks.
    held_secs: float | None = None
    # For a prefill's handoff, if the frontend's template writes a mark of tools.
    may_lose_mark: bool = False
    # For a prefill's handoff: what the decode worker is to get as `migration_link`.
    link: dict[str, str] | None = None
    # Set on a decode leg.
    handoff: Handoff | None = None

    # The rest is set by `constraints`. The reasoning parser whose block starts the constraint:
    thinks_first: str | None = None
    # Markers to put before an answer whose constraint leaves the model no way to write them.
    missing_end: str | None = None
    # The frontend misses a marker if a chunk ends inside it, so such a token waits for the next.
    may_start_marker: Callable[[int], bool] | None = None
    # Makes a reader for each choice, if some of its text must be ours.
    reader: Callable[[], Reader] | None = None
    # No client has asked for the constraint, so one that does not compile is dropped.
    constraint_is_optional: bool = False
    is_guided: bool = False
    # As the request had it.
    constraint_bytes: int = 0
    compile_secs: float = 0
    constraint_is_dropped: bool = False

    @property
    def prompt_logprob_entries(self) -> int:
        top_n = self.prompt_logprobs
        return 0 if top_n is None else self.prompt_tokens * (top_n + 1)

    @property
    def payload(self) -> bytes:
        return self.message.SerializeToString() + self.encoded_prompt

    def slowest_start_secs(self, prefill_rate: float) -> float:
        """What its constraint and its media may take of a step, and at that rate its prompt."""
        return (
            2 * self.compile_secs
            + _MEDIA_SECS * self.media_items
            + self.prompt_tokens / prefill_rate
        )

    def set_prompt(self, ids: Sequence[int]) -> None:
        try:
            self.encoded_prompt = encode_prompt(ids)
        except (TypeError, ValueError, OverflowError):
            raise rejection(f"token_ids must be whole numbers from 0 to {2**32 - 1}") from None
        self.prompt = ids
        self.prompt_tokens = len(ids)

    def drop_constraint(self) -> None:
        self.message.ClearField("guided")
        self.constraint_is_optional = False
        self.constraint_is_dropped = True

    def take_payload(self) -> bytes:
        """The plan lasts as long as its request, so it lets go of the prompt here."""
        payload = self.payload
        self.message = pb.GenerateRequest()
        self.prompt = ()
        self.encoded_prompt = b""
        if len(payload) > MAX_MESSAGE_BYTES:
            raise rejection(
                f"the request has {len(payload)} bytes and the engine takes at most "
                f"{MAX_MESSAGE_BYTES}",
                "send less, or pass media by http URL",
            )
        return payload


def translate(
    request: DynamoRequest,
    request_id: str,
    settings: EngineSettings,
    trace_headers: Mapping[str, str],
    *,
    is_prefill: bool = False,
) -> Plan:
    """All but the constraint and a leg's handoff, which are the role's to add."""
    engine = settings.engine
    _refuse_inexpressible(request)
    plan = plan_prompt(request, request_id, settings)
    message = plan.message
    # As the frontend has counted them, with any mark.
    prompt_tokens = plan.prompt_tokens
    if settings.tools_mark:
        _refuse_tools(plan, request, settings)
    sampling = request.sampling_options
    if settings.sampling and not request.is_health_check:
        sampling = _with_defaults(sampling, settings.sampling)
    _fill_sampling(message.sampling, sampling, engine)
    _fill_length(message.stopping, request, prompt_tokens, settings, is_prefill)
    plan.max_tokens = message.stopping.max_tokens
    plan.min_tokens = message.stopping.min_tokens
    plan.choices = message.sampling.num_sequences
    plan.is_prefill = is_prefill
    plan.media_items = len(message.media)
    plan.vocabulary = settings.vocabulary
    _plan_stops(plan, request, settings)
    _plan_logprobs(plan, request, settings)
    _plan_rank(plan, request, settings)
    plan.metadata = tuple(_metadata(plan, request, settings, trace_headers))
    return plan


def plan_prompt(request: DynamoRequest, request_id: str, settings: EngineSettings) -> Plan:
    """A call with all that identifies its KV blocks: tokens, media, salt and adapter."""
    engine = settings.engine
    message = pb.GenerateRequest(request_id=request_id, model=engine.model_name)
    ids = prompt_ids(request.token_ids)
    if len(ids) + (request.stop_conditions.max_tokens != 0) > settings.context_length:
        # Agents look for OpenAI's or Anthropic's words, and then compact their history.
        raise rejection(
            f"This model's maximum context length is {settings.context_length} tokens, and the "
            f"prompt is too long: {len(ids)} tokens > {settings.context_length - 1} maximum",
            "shorten it (context_length_exceeded)",
        )
    plan = Plan(request_id, len(ids), 1, message)
    plan.set_prompt(ids)
    if request.multi_modal_data:
        message.media.extend(media_items(request, settings))
    if salt := request.routing.cache_salt:
        if not engine.takes_salt:
            raise rejection("the engine does not support cache_salt", "leave it out")
        if len(salt.encode()) > MAX_CACHE_SALT_BYTES:
            raise rejection(f"cache_salt is over {MAX_CACHE_SALT_BYTES} bytes", "shorten it")
        message.kv.cache_salt = salt
    elif (request.is_health_check or list(ids[:2]) == _PADDING_PROMPT) and engine.takes_salt:
        message.kv.cache_salt = _HEALTH_CHECK_SALT
    if request.routing.lora_name:
        if denies(engine.model, "supports_lora"):
            raise rejection(
                "the engine does not support LoRA (lora_name)", "ask for the base model"
            )
        message.lora_name = request.routing.lora_name
    # The frontend makes the text.
    message.extra.fields["detokenize"].bool_value = False
    return plan


def _refuse_inexpressible(request: DynamoRequest) -> None:
    sampling = request.sampling_options
    present = {
        "best_of above n": (sampling.best_of or 1) > (sampling.n or 1),
        "use_beam_search": sampling.use_beam_search,
        "length_penalty": sampling.length_penalty not in (None, 1),
        "logit_bias": any((sampling.logit_bias or {}).values()),
        "nvext.metadata_upload": (request.extra_args.nvext or Extensions()).metadata_upload,
        "max_thinking_tokens": request.stop_conditions.max_thinking_tokens is not None,
        "prompt_embeds": request.prompt_embeds is not None,
        "encoder_result": request.encoder_result is not None,
        "mm_processor_kwargs": request.mm_processor_kwargs,
        "media_io_kwargs": request.media_io_kwargs,
    }
    for name, value in (request.extra_args.sampling_options or {}).items():
        present[printable(name, 40)] = value not in (None, [], {})
    if names := [name for name, is_set in present.items() if is_set]:
        raise rejection(f"OpenEngine cannot express {', '.join(names)}", "leave it out")


def _refuse_tools(plan: Plan, request: DynamoRequest, settings: EngineSettings) -> None:
    if not _starts_with(plan, settings.tools_mark) or known_as_chat(request, settings) is False:
        return
    # A forced call is plain JSON, which needs no parser.
    if not request.sampling_options.guided_decoding:
        raise rejection(
            "this model's chat template leaves tools out, or no tool-call parser fits its calls",
            "leave out tools, or have the operator run `trtllm-sidecar check-model`",
        )
    # A decode leg does as its prefill has done.
    if not request.prefill_result:
        remove_mark(plan, settings.tools_mark)


def _starts_with(plan: Plan, mark: list[int] | None) -> bool:
    """A chat follows a real mark. Less could be empty, or the padding prompt."""
    if not mark or plan.prompt_tokens <= len(mark) + len(_PADDING_PROMPT):
        return False
    return list(plan.prompt[: len(mark)]) == mark


def remove_mark(plan: Plan, mark: list[int] | None) -> None:
    if mark and not plan.removed_mark and _starts_with(plan, mark):
        plan.set_prompt(plan.prompt[len(mark) :])
        plan.removed_mark = mark


def _with_defaults(sampling: Sampling, defaults: Mapping[str, Any]) -> Sampling:
    unset = {name: value for name, value in defaults.items() if getattr(sampling, name) is None}
    if (sampling.n or 1) > 1:
        # The engine refuses several greedy choices.
        unset = {name: value for name, value in unset.items() if not _is_greedy(name, value)}
    return msgspec.structs.replace(sampling, **unset)


def _is_greedy(name: str, value: float) -> bool:
    return (
        value < LEAST_TEMPERATURE
        if name == "temperature"
        else value == 1 and name in ("top_k", "min_p")
    )


def _fill_sampling(params: pb.SamplingParams, sampling: Sampling, engine: EngineInfo) -> None:
    for name, (least, most) in _RANGES.items():
        if (value := getattr(sampling, name)) is not None:
            if not least <= value <= most:
                raise rejection(f"{name} is {value:g}", f"use one from {least} to {most}")
            setattr(params, name, value)
    if 0 < params.temperature < LEAST_TEMPERATURE:
        params.temperature = 0
    if 0 < params.top_p < _LEAST_TOP_P:
        params.top_p = _LEAST_TOP_P
    if sampling.top_k is not None:
        if sampling.top_k < -1:
            raise rejection(f"top_k is {sampling.top_k}", "use -1 or 0 for all tokens, or a count")
        params.top_k = max(sampling.top_k, 0)
    # Chat front ends send -1 for "random".
    if sampling.seed is not None and sampling.seed != -1:
        # OpenEngine's seed has no sign. Any fixed mapping keeps a seed repeatable.
        params.seed = sampling.seed % 2**63
    params.num_sequences = sampling.n or 1
    # A request that no batch can hold would block the engine's queue for good.
    for most in (engine.model.generation.max_num_sequences, engine.batch_size):
        if 0 < most < params.num_sequences:
            raise rejection(f"n is {params.num_sequences}", f"the engine allows at most {most}")


def _fill_length(
    stopping: pb.StoppingOptions,
    request: DynamoRequest,
    prompt_tokens: int,
    settings: EngineSettings,
    is_prefill: bool,
) -> None:
    conditions = request.stop_conditions
    room = settings.context_length - prompt_tokens
    # The frontend may have put the whole room in place of an unset limit.
    if conditions.max_tokens in (None, room):
        stopping.max_tokens = min(room, settings.engine.model.max_output_tokens or room)
        if pool := settings.kv_cache_tokens:
            # The engine refuses a request that could outgrow its cache. It keeps a block spare.
            free = pool - prompt_tokens - 2 * (settings.block_size or 0)
            share = free // (request.sampling_options.n or 1)
            stopping.max_tokens = min(stopping.max_tokens, max(share, conditions.min_tokens or 1))
    else:
        # The engine clamps only to its own limit, which may be above --context-length.
        stopping.max_tokens = min(room, conditions.max_tokens)
    if conditions.min_tokens is not None:
        # A prefill makes one token, and the decode worker's context may be longer.
        if conditions.min_tokens > room and not is_prefill:
            raise rejection(
                f"min_tokens is {conditions.min_tokens}, but the prompt leaves room for {room} "
                "tokens",
                "lower min_tokens or shorten the prompt",
            )
        stopping.min_tokens = conditions.min_tokens


def _options_that_keep_stops(request: DynamoRequest) -> list[str]:
    keeping = {
        "include_stop_str_in_output": request.sampling_options.include_stop_str_in_output,
        "no_stop_trim": request.output_options.no_stop_trim,
        "stop_token_ids_visible": request.stop_conditions.stop_token_ids_visible,
    }
    return [name for name, is_set in keeping.items() if is_set]


def _plan_stops(plan: Plan, request: DynamoRequest, settings: EngineSettings) -> None:
    conditions = request.stop_conditions
    stopping = plan.message.stopping
    if conditions.stop:
        _plan_stop_strings(plan, request, settings.vocabulary)
    stop_ids = frozenset(plan.stop_names).union(
        conditions.stop_token_ids or (),
        conditions.stop_token_ids_hidden or (),
        conditions.stop_token_ids_visible or (),
    )
    for token in sorted(stop_ids):
        stopping.conditions.add(stop_token_id=token)
    if conditions.ignore_eos is not None:
        plan.ignore_eos = stopping.ignore_eos = conditions.ignore_eos
    keeping = _options_that_keep_stops(request)
    if settings.engine.keeps_stops:
        # Otherwise the engine would trim every end token of the model but the tokenizer's own.
        stopping.include_stop_in_output = True
    elif keeping:
        raise rejection("the engine cannot keep a stop in the output", f"leave out {keeping[0]}")
    eos_ids = frozenset(request.eos_token_ids or ())
    plan.stop_ids = stop_ids if plan.ignore_eos else stop_ids | eos_ids
    plan.eos_ids = eos_ids.difference(conditions.stop_token_ids or ())
    plan.trimmed_ids = frozenset() if keeping else stop_ids - eos_ids


def _plan_stop_strings(plan: Plan, request: DynamoRequest, vocabulary: Vocabulary) -> None:
    texts = tuple(filter(None, request.stop_conditions.stop or ()))
    # Decoded text never holds a special token, so a stop such as <|im_end|> goes by its id.
    special = vocabulary.special_ids
    plan.stop_names = {special[text]: text for text in texts if text in special}
    plan.stop_strings = () if plan.is_prefill else texts
    if plan.stop_strings and (decoder := vocabulary.decoder):
        skip_special = request.output_options.skip_special_tokens is not False
        tail = list(plan.prompt[-CONTEXT_TOKENS:])
        plan.detokenizer = partial(decoder.detokenizer, tail, skip_special=skip_special)
    elif plan.stop_strings:
        plan.message.extra["detokenize"] = True


def _plan_logprobs(plan: Plan, request: DynamoRequest, settings: EngineSettings) -> None:
    offered = settings.engine.model.generation
    response = plan.message.response
    plan.logprobs = request.output_options.logprobs
    plan.prompt_logprobs = request.output_options.prompt_logprobs
    response.return_output_logprobs = plan.logprobs is not None
    if plan.logprobs is not None:
        top_n = _top_n("logprobs", plan.logprobs, offered.output_logprobs)
        response.output_candidates.top_n = top_n
    if plan.prompt_logprobs is None:
        return
    top_n = _top_n("prompt_logprobs", plan.prompt_logprobs, offered.prompt_logprobs)
    _refuse_unseen_prompt_logprobs(plan, request, settings)
    # A decode leg has them in its handoff.
    if not request.prefill_result:
        response.return_prompt_logprobs = True
        response.prompt_candidates.top_n = top_n
        if settings.engine.takes_salt:
            # The engine has no logits for cached tokens. No block is cached under a new salt.
            plan.own_salt = plan.message.kv.cache_salt = secrets.token_hex(16)


def _refuse_unseen_prompt_logprobs(
    plan: Plan, request: DynamoRequest, settings: EngineSettings
) -> None:
    """The frontend turns `echo` into prompt_logprobs 1, and then echoes nothing."""
    nvext = request.extra_args.nvext
    if _FURTHER_PROMPT.fullmatch(plan.request_id):
        raise rejection(
            "Dynamo's frontend returns prompt_logprobs for only one prompt of a completion",
            "send each prompt in a request of its own",
        )
    if nvext and "prompt_logprobs" in (nvext.extra_fields or ()):
        return
    # A chat that is not streamed gets them unasked.
    may_be_echo = plan.prompt_logprobs == 1 and plan.logprobs is not None
    may_be_echo &= not known_as_chat(request, settings)
    if may_be_echo or not is_chat(request, plan.prompt, settings):
        raise rejection(
            "Dynamo's frontend cannot echo a prompt, and drops its logprobs unless they are asked "
            "for",
            'leave out echo, and to score text send "prompt_logprobs": 0 with "nvext": '
            '{"extra_fields": ["prompt_logprobs"]}',
        )


def _top_n(option: str, count: int, offered: model_pb2.LogprobCapabilities) -> int:
    if denies(offered, "supported"):
        raise rejection(f"the engine does not support {option}", "leave it out")
    modes = offered.candidate_selection_modes
    most = offered.max_top_n if offered.HasField("max_top_n") else 2**32
    if modes and model_pb2.CANDIDATE_TOKEN_SELECTION_MODE_TOP_N not in modes:
        most = 0
    if count > most:
        raise rejection(f"{option} asks for {count} candidates", f"the engine gives at most {most}")
    # At least one, as the Rust sidecar asks: that path has run on real engines.
    return min(max(count, 1), most)


def _plan_rank(plan: Plan, request: DynamoRequest, settings: EngineSettings) -> None:
    rank = request.routing.dp_rank
    if plan.is_prefill and request.routing.prefill_dp_rank is not None:
        rank = request.routing.prefill_dp_rank
    if rank is not None and rank >= settings.ranks:
        remedy = f"leave it out, or use one below {settings.ranks}"
        raise rejection(f"this engine has no dp_rank {rank}", remedy)
    # The KV router always names a rank, also where the engine must choose: it may have no
    # targeting, and it refuses a target with n > 1.
    plan.rank = rank if settings.engine.targets_ranks and plan.choices == 1 else None
    conversation = (request.agent_context.session_id or "").strip()
    # With conversation affinity, the engine takes no rank without a conversation.
    if conversation or plan.rank is not None:
        plan.message.extra["conversation_id"] = conversation or plan.request_id


def _metadata(
    plan: Plan, request: DynamoRequest, settings: EngineSettings, trace_headers: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    engine = settings.engine
    if plan.rank is not None:
        yield RANK_KEY, str(plan.rank)
    # A priority has ordered the router's queue already, so an engine without any serves it too.
    if request.routing.priority and engine.model.generation.supports_priority:
        yield "openengine-priority", str(request.routing.priority)
    for name in ("traceparent", "tracestate"):
        if _CARRIABLE.fullmatch(trace_headers.get(name, "")):
            yield name, trace_headers[name]
    if plan.is_prefill and engine.has_subagent_affinity and (key := settings.config.subagent_key):
        yield from _subagent_metadata(key, plan.message, request.agent_context)


def _subagent_metadata(
    key: Secret, message: pb.GenerateRequest, agent: AgentContext
) -> Iterator[tuple[str, str]]:
    """For a prefill leg: asks for the rank that has the parent's cache. The engine takes that only
    with a signature, in the very form that the Rust sidecar makes."""
    parent = (agent.parent_session_id or "").strip()
    child = (agent.session_id or "").strip()
    if not parent or not child:
        return
    if not _CARRIABLE.fullmatch(parent):
        raise rejection("x-dynamo-parent-session-id takes up to 512 ASCII characters", "shorten it")
    signed = {
        "conversation_id": child,
        "model": message.model,
        "purpose": _PARENT_KEY,
        "request_id": message.request_id,
        "request_type": "context_only",
        "subagent_affinity_id": parent,
    }
    text = msgspec.json.encode(signed, order="sorted")
    yield _PARENT_KEY, parent
    yield _SIGNATURE_KEY, "sha256=" + hmac.digest(os.fsencode(key.text), text, "sha256").hex()

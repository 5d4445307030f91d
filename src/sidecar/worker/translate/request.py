"""Builds the Generate call for a Dynamo request. Each option is honoured or refused by name."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from sidecar.common import printable
from sidecar.openengine.info import EngineInfo, denies
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.model.tokenizer import CONTEXT_TOKENS
from sidecar.worker.translate.dynamo_request import DynamoRequest, Extensions, Sampling, prompt_ids
from sidecar.worker.translate.errors import rejection
from sidecar.worker.translate.guided import Liberties, fill_constraint
from sidecar.worker.translate.markers import markers_for
from sidecar.worker.translate.media import media_items
from sidecar.worker.translate.metadata import (
    RANK_KEY,
    priority_metadata,
    rank_metadata,
    subagent_metadata,
    trace_metadata,
)
from sidecar.worker.translate.plan import Draft, Expectation
from sidecar.worker.translate.reasoning import is_chat, known_as_chat
from sidecar.worker.translate.token_ids import add_packed

# The frontend makes a request of each prompt of a completion, and adds its place to the id.
_FURTHER_PROMPT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-[1-9][0-9]{0,3}")
MAX_CACHE_SALT_BYTES = 256
_PROBE_SALT = "sidecar-health-check"
# Attention DP pads its batches with this prompt, unsalted, and a request like it can kill a rank.
_PADDING_PROMPT = [1]
_ALL_LIBERTIES = Liberties()
_SAME_NAMED = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


def draft_request(
    request: DynamoRequest,
    request_id: str,
    settings: EngineSettings,
    trace_headers: Mapping[str, str],
    *,
    prefill: bool = False,
    liberties: Liberties = _ALL_LIBERTIES,
) -> Draft:
    engine = settings.engine
    routing = request.routing
    _refuse_inexpressible(request)
    message = prompt_message(request, request_id, settings)
    _fill_sampling(message.sampling, request.sampling_options, engine)
    _fill_length(message.stopping, request, len(message.token_ids.ids), settings, prefill)
    stop_names = _special_stops(request, settings)
    _fill_stops(message.stopping, request, engine, stop_names)
    _fill_logprobs(message, request, engine.model.generation)
    _refuse_unseen_prompt_logprobs(request, message, settings)
    expectation = _expectation(request, message, stop_names)
    if guided := request.sampling_options.guided_decoding:
        guidance = fill_constraint(message, guided, request, settings, liberties)
        expectation = replace(expectation, guidance=guidance)
    if settings.reasoning_parser and not prefill:
        markers = markers_for(settings, expectation.guidance.missing_end)
        expectation = replace(expectation, markers=markers)
    rank = routing.dp_rank
    if prefill and routing.prefill_dp_rank is not None:
        rank = routing.prefill_dp_rank
    metadata = (
        *rank_metadata(rank, settings.ranks, message.sampling.num_sequences, engine),
        *priority_metadata(routing.priority, engine),
        *trace_metadata(trace_headers),
    )
    if prefill and settings.subagent_key:
        metadata += tuple(subagent_metadata(settings.subagent_key, message, request.agent_context))
    if conversation := (request.agent_context.session_id or "").strip():
        message.extra["conversation_id"] = conversation
    elif RANK_KEY in dict(metadata):
        # With conversation affinity, the engine takes no rank without one.
        message.extra["conversation_id"] = request_id
    if message.response.return_prompt_logprobs and engine.takes_salt:
        # The engine has no logits for cached tokens. No block is cached under a new salt.
        expectation = replace(expectation, own_salt=secrets.token_hex(16))
    if expectation.stop_strings and (decoder := settings.vocabulary.decoder):
        skip_special = request.output_options.skip_special_tokens is not False
        tail = message.token_ids.ids[-CONTEXT_TOKENS:]
        detokenizer = partial(decoder.detokenizer, tail, skip_special=skip_special)
        expectation = replace(expectation, detokenizer=detokenizer)
    elif expectation.stop_strings and not prefill:
        message.extra["detokenize"] = True
    return Draft(message, metadata, expectation)


def prompt_message(
    request: DynamoRequest, request_id: str, settings: EngineSettings
) -> pb.GenerateRequest:
    """A request with all that identifies its KV blocks: tokens, media, salt and adapter."""
    engine = settings.engine
    message = pb.GenerateRequest(request_id=request_id, model=engine.model_name)
    ids = prompt_ids(request.token_ids)
    if len(ids) + (request.stop_conditions.max_tokens != 0) > settings.context_length:
        raise rejection(
            f"the prompt has {len(ids)} tokens and the context length is "
            f"{settings.context_length}, which leaves no room for an answer",
            "shorten the prompt",
        )
    packed = request.token_ids
    try:
        if not (isinstance(packed, bytes) and add_packed(message.token_ids, packed)):
            message.token_ids.ids[:] = ids
    except (TypeError, ValueError):
        raise rejection(f"token_ids must be whole numbers from 0 to {2**32 - 1}") from None
    if request.multi_modal_data:
        message.media.extend(media_items(request, settings))
    if salt := request.routing.cache_salt:
        if not engine.takes_salt:
            raise rejection("the engine does not support cache_salt", "leave it out")
        if len(salt.encode()) > MAX_CACHE_SALT_BYTES:
            raise rejection(f"cache_salt is over {MAX_CACHE_SALT_BYTES} bytes", "shorten it")
        message.kv.cache_salt = salt
    elif (request.is_probe or list(ids[:2]) == _PADDING_PROMPT) and engine.takes_salt:
        message.kv.cache_salt = _PROBE_SALT
    if request.routing.lora_name:
        if denies(engine.model, "supports_lora"):
            raise rejection(
                "the engine does not support LoRA (lora_name)", "ask for the base model"
            )
        message.lora_name = request.routing.lora_name
    # The frontend makes the text.
    message.extra["detokenize"] = False
    return message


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


def _fill_sampling(params: pb.SamplingParams, sampling: Sampling, engine: EngineInfo) -> None:
    for name in _SAME_NAMED:
        if (value := getattr(sampling, name)) is not None:
            setattr(params, name, value)
    if sampling.top_k is not None:
        if sampling.top_k < -1:
            raise rejection(f"top_k is {sampling.top_k}", "use -1 or 0 for all tokens, or a count")
        params.top_k = max(sampling.top_k, 0)
    if sampling.seed is not None:
        # OpenEngine's seed has no sign. Any fixed mapping keeps a seed repeatable.
        params.seed = sampling.seed % 2**63
    params.num_sequences = sampling.n or 1
    if 0 < (most := engine.model.generation.max_num_sequences) < params.num_sequences:
        raise rejection(f"n is {params.num_sequences}", f"the engine allows at most {most}")


def _fill_length(
    stopping: pb.StoppingOptions,
    request: DynamoRequest,
    prompt_tokens: int,
    settings: EngineSettings,
    prefill: bool,
) -> None:
    conditions = request.stop_conditions
    room = settings.context_length - prompt_tokens
    if conditions.max_tokens is None:
        stopping.max_tokens = min(room, settings.engine.model.max_output_tokens or room)
    else:
        # The engine clamps only to its own limit, which may be above --context-length.
        stopping.max_tokens = min(room, conditions.max_tokens)
    if conditions.min_tokens is not None:
        # A prefill makes one token, and the decode worker's context may be longer.
        if conditions.min_tokens > room and not prefill:
            raise rejection(
                f"min_tokens is {conditions.min_tokens}, but the prompt leaves room for {room} "
                "tokens",
                "lower min_tokens or shorten the prompt",
            )
        stopping.min_tokens = conditions.min_tokens


def _special_stops(request: DynamoRequest, settings: EngineSettings) -> dict[int, str]:
    """Stop strings such as <|im_end|>, by id. Decoded text never holds a special token."""
    special = settings.vocabulary.special_ids
    texts = request.stop_conditions.stop or ()
    return {special[text]: text for text in texts if text in special}


def _options_that_keep_stops(request: DynamoRequest) -> list[str]:
    keeping = {
        "include_stop_str_in_output": request.sampling_options.include_stop_str_in_output,
        "no_stop_trim": request.output_options.no_stop_trim,
        "stop_token_ids_visible": request.stop_conditions.stop_token_ids_visible,
    }
    return [name for name, is_set in keeping.items() if is_set]


def _fill_stops(
    stopping: pb.StoppingOptions,
    request: DynamoRequest,
    engine: EngineInfo,
    stop_names: Mapping[int, str],
) -> None:
    for token in sorted(_stop_ids(request).union(stop_names)):
        stopping.conditions.add(stop_token_id=token)
    if (ignore_eos := request.stop_conditions.ignore_eos) is not None:
        stopping.ignore_eos = ignore_eos
    if engine.keeps_stops:
        # Otherwise the engine would trim every end token of the model but the tokenizer's own.
        stopping.include_stop_in_output = True
    elif names := _options_that_keep_stops(request):
        raise rejection("the engine cannot keep a stop in the output", f"leave out {names[0]}")


def _stop_ids(request: DynamoRequest) -> set[int]:
    conditions = request.stop_conditions
    return {
        *(conditions.stop_token_ids or ()),
        *(conditions.stop_token_ids_hidden or ()),
        *(conditions.stop_token_ids_visible or ()),
    }


def _fill_logprobs(
    message: pb.GenerateRequest, request: DynamoRequest, offered: model_pb2.GenerationCapabilities
) -> None:
    output = request.output_options
    message.response.return_output_logprobs = output.logprobs is not None
    if output.logprobs is not None:
        top_n = _top_n("logprobs", output.logprobs, offered.output_logprobs)
        message.response.output_candidates.top_n = top_n
    if output.prompt_logprobs is not None:
        top_n = _top_n("prompt_logprobs", output.prompt_logprobs, offered.prompt_logprobs)
        message.response.return_prompt_logprobs = True
        message.response.prompt_candidates.top_n = top_n


def _refuse_unseen_prompt_logprobs(
    request: DynamoRequest, message: pb.GenerateRequest, settings: EngineSettings
) -> None:
    """The frontend turns `echo` into prompt_logprobs 1, and then echoes nothing."""
    output = request.output_options
    nvext = request.extra_args.nvext
    if output.prompt_logprobs is not None and _FURTHER_PROMPT.fullmatch(message.request_id):
        raise rejection(
            "Dynamo's frontend returns prompt_logprobs for only one prompt of a completion",
            "send each prompt in a request of its own",
        )
    if output.prompt_logprobs is None or "prompt_logprobs" in (
        (nvext and nvext.extra_fields) or ()
    ):
        return
    # A chat that is not streamed gets them unasked.
    may_be_echo = output.prompt_logprobs == 1 and output.logprobs is not None
    may_be_echo &= not known_as_chat(request, settings)
    if may_be_echo or not is_chat(request, message.token_ids.ids, settings):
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


def _expectation(
    request: DynamoRequest, message: pb.GenerateRequest, stop_names: Mapping[int, str]
) -> Expectation:
    stopping = message.stopping
    eos_ids = frozenset(request.eos_token_ids or ())
    stop_ids = frozenset(condition.stop_token_id for condition in stopping.conditions)
    return Expectation(
        request_id=message.request_id,
        prompt_tokens=len(message.token_ids.ids),
        max_tokens=stopping.max_tokens,
        min_tokens=stopping.min_tokens,
        choices=message.sampling.num_sequences,
        logprobs=request.output_options.logprobs,
        prompt_logprobs=request.output_options.prompt_logprobs,
        stop_ids=stop_ids if stopping.ignore_eos else stop_ids | eos_ids,
        eos_ids=eos_ids.difference(request.stop_conditions.stop_token_ids or ()),
        ignore_eos=stopping.ignore_eos,
        trimmed_ids=frozenset() if _options_that_keep_stops(request) else stop_ids - eos_ids,
        stop_names=stop_names,
        stop_strings=tuple(filter(None, request.stop_conditions.stop or ())),
    )

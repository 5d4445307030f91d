"""Builds the Generate call for a Dynamo request. Each option is honoured or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass

from sidecar.openengine.call import MAX_MESSAGE_BYTES, Metadata
from sidecar.openengine.info import EngineInfo, denies
from sidecar.openengine.settings import EngineSettings
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.text import printable
from sidecar.translate.dynamo_request import DynamoRequest, Sampling, prompt_ids
from sidecar.translate.errors import rejection
from sidecar.translate.guided import fill_guided
from sidecar.translate.media import media_items
from sidecar.translate.metadata import priority_metadata, rank_metadata, trace_metadata

MAX_CACHE_SALT_BYTES = 256
_SAME_NAMED = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


@dataclass(frozen=True)
class Expectation:
    """What reading the answer needs to know about the request."""

    request_id: str
    prompt_tokens: int
    max_tokens: int
    choices: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # The frontend ends a choice by itself on any of these.
    stop_ids: frozenset[int] = frozenset()
    # Stop ids that come from the model rather than the caller: they are no stop reason.
    eos_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    keeps_stops: bool = False


@dataclass(frozen=True)
class Plan:
    payload: bytes
    metadata: Metadata
    expectation: Expectation


@dataclass(frozen=True)
class Draft:
    """The call for a whole request. A leg of a handoff may still amend the message."""

    message: pb.GenerateRequest
    metadata: Metadata
    expectation: Expectation

    def plan(self) -> Plan:
        return Plan(serialize(self.message), self.metadata, self.expectation)


def draft_request(
    request: DynamoRequest,
    request_id: str,
    settings: EngineSettings,
    trace_headers: Mapping[str, str],
    *,
    prefill: bool = False,
) -> Draft:
    engine = settings.engine
    routing = request.routing
    _refuse_inexpressible(request)
    message = prompt_message(request, request_id, settings)
    _fill_sampling(message.sampling, request.sampling_options, engine)
    _fill_length(message.stopping, request, len(message.token_ids.ids), settings, prefill)
    _fill_stops(message.stopping, request, engine)
    _fill_logprobs(message, request, engine.model.generation)
    if guided := request.sampling_options.guided_decoding:
        fill_guided(message.guided, guided, engine.model.generation.guided_decoding)
    if conversation := (request.agent_context.session_id or "").strip():
        message.extra["conversation_id"] = conversation
    rank = routing.dp_rank
    if prefill and routing.prefill_dp_rank is not None:
        rank = routing.prefill_dp_rank
    metadata = (
        *rank_metadata(rank, settings.ranks, message.sampling.num_sequences, engine),
        *priority_metadata(routing.priority, engine),
        *trace_metadata(trace_headers),
    )
    return Draft(message, metadata, _expectation(request, message))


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
            f"{settings.context_length}, which leaves no room for an answer; shorten the prompt"
        )
    try:
        message.token_ids.ids.extend(ids)
    except (TypeError, ValueError):
        raise rejection(f"token_ids must be whole numbers from 0 to {2**32 - 1}") from None
    if request.multi_modal_data:
        message.media.extend(media_items(request, engine, enabled=settings.multimodal))
    if salt := request.routing.cache_salt:
        if denies(engine.model.generation, "supports_cache_salt"):
            raise rejection("the engine does not support cache_salt; leave it out")
        if len(salt.encode()) > MAX_CACHE_SALT_BYTES:
            raise rejection(f"cache_salt is over {MAX_CACHE_SALT_BYTES} bytes; shorten it")
        message.kv.cache_salt = salt
    if request.routing.lora_name:
        if denies(engine.model, "supports_lora"):
            raise rejection("the engine does not support LoRA (lora_name); ask for the base model")
        message.lora_name = request.routing.lora_name
    # The frontend makes the text.
    message.extra["detokenize"] = False
    return message


def serialize(message: pb.GenerateRequest) -> bytes:
    payload = message.SerializeToString()
    if len(payload) > MAX_MESSAGE_BYTES:
        raise rejection(
            f"the request has {len(payload)} bytes and the engine takes at most "
            f"{MAX_MESSAGE_BYTES}; send less, or pass media by http URL"
        )
    return payload


def _refuse_inexpressible(request: DynamoRequest) -> None:
    sampling = request.sampling_options
    present = {
        "best_of above n": (sampling.best_of or 1) > (sampling.n or 1),
        "use_beam_search": sampling.use_beam_search,
        "length_penalty": sampling.length_penalty not in (None, 1),
        "max_thinking_tokens": request.stop_conditions.max_thinking_tokens is not None,
        "prompt_embeds": request.prompt_embeds is not None,
        "encoder_result": request.encoder_result is not None,
        "mm_processor_kwargs": request.mm_processor_kwargs,
        "media_io_kwargs": request.media_io_kwargs,
    }
    for name, value in (request.extra_args.sampling_options or {}).items():
        present[printable(name, 40)] = value not in (None, [], {})
    if names := [name for name, is_set in present.items() if is_set]:
        raise rejection(f"OpenEngine cannot express {', '.join(names)}; leave it out")


def _fill_sampling(params: pb.SamplingParams, sampling: Sampling, engine: EngineInfo) -> None:
    for name in _SAME_NAMED:
        if (value := getattr(sampling, name)) is not None:
            setattr(params, name, value)
    if sampling.top_k is not None:
        if sampling.top_k < -1:
            raise rejection(f"top_k is {sampling.top_k}; use -1 or 0 for all tokens, or a count")
        params.top_k = max(sampling.top_k, 0)
    if sampling.seed is not None:
        # OpenEngine's seed has no sign. Any fixed mapping keeps a seed repeatable.
        params.seed = sampling.seed % 2**63
    params.num_sequences = sampling.n or 1
    if 0 < (most := engine.model.generation.max_num_sequences) < params.num_sequences:
        raise rejection(f"n is {params.num_sequences}; the engine allows at most {most}")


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
        # The engine clamps only to its own window, which may be wider than --context-length.
        stopping.max_tokens = min(room, conditions.max_tokens)
    if conditions.min_tokens is not None:
        # A prefill makes one token, and the decode worker's window may be wider.
        if conditions.min_tokens > room and not prefill:
            raise rejection(
                f"min_tokens is {conditions.min_tokens}, but the prompt leaves room for {room} "
                "tokens; lower min_tokens or shorten the prompt"
            )
        stopping.min_tokens = conditions.min_tokens


def _fill_stops(stopping: pb.StoppingOptions, request: DynamoRequest, engine: EngineInfo) -> None:
    conditions = request.stop_conditions
    for text in conditions.stop or ():
        if text:
            stopping.conditions.add(stop_text=text)
    for token in sorted(_stop_ids(request)):
        stopping.conditions.add(stop_token_id=token)
    if conditions.ignore_eos is not None:
        stopping.ignore_eos = conditions.ignore_eos
    # The engine keeps all stops or none. The frontend then hides those that must not show.
    keeping = {
        "include_stop_str_in_output": request.sampling_options.include_stop_str_in_output,
        "no_stop_trim": request.output_options.no_stop_trim,
        "stop_token_ids_visible": conditions.stop_token_ids_visible,
    }
    if names := [name for name, is_set in keeping.items() if is_set]:
        if denies(engine.model.generation, "supports_stop_in_output"):
            raise rejection(f"the engine cannot keep a stop in the output; leave out {names[0]}")
        stopping.include_stop_in_output = True
    elif request.sampling_options.include_stop_str_in_output is False:
        stopping.include_stop_in_output = False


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


def _top_n(option: str, count: int, offered: model_pb2.LogprobCapabilities) -> int:
    if denies(offered, "supported"):
        raise rejection(f"the engine does not support {option}; leave it out")
    modes = offered.candidate_selection_modes
    most = offered.max_top_n if offered.HasField("max_top_n") else 2**32
    if modes and model_pb2.CANDIDATE_TOKEN_SELECTION_MODE_TOP_N not in modes:
        most = 0
    if count > most:
        raise rejection(f"{option} asks for {count} candidates; the engine gives at most {most}")
    # At least one, as the Rust sidecar asks: that path has run on real engines.
    return min(max(count, 1), most)


def _expectation(request: DynamoRequest, message: pb.GenerateRequest) -> Expectation:
    eos_ids = frozenset(request.eos_token_ids or ())
    return Expectation(
        request_id=message.request_id,
        prompt_tokens=len(message.token_ids.ids),
        max_tokens=message.stopping.max_tokens,
        choices=message.sampling.num_sequences,
        logprobs=request.output_options.logprobs,
        prompt_logprobs=request.output_options.prompt_logprobs,
        stop_ids=frozenset(_stop_ids(request))
        | (set() if message.stopping.ignore_eos else eos_ids),
        eos_ids=eos_ids.difference(request.stop_conditions.stop_token_ids or ()),
        ignore_eos=message.stopping.ignore_eos,
        keeps_stops=message.stopping.include_stop_in_output,
    )

"""Every field of Dynamo's preprocessed request: its type if we read it, and else why we do not."""

import hashlib
import logging
import re
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from sidecar.common import printable
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate.errors import rejection

logger = logging.getLogger(__name__)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
# The engine keeps these in signed 32-bit tensors, which it fills for a whole batch at once.
Int32 = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Signed = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
# The frontend's own limit is 128.
Choices = Annotated[int, msgspec.Meta(ge=1, le=255)]
# A template puts a role and a marker or two behind its last token of its own.
_TEMPLATE_TOKENS = 8
# One greedy token, which every role runs whole, so that no KV session is made.
HEALTH_CHECK_REQUEST = {
    "token_ids": [10],
    "stop_conditions": {"max_tokens": 1},
    "sampling_options": {"temperature": 0},
    "_HEALTH_CHECK": True,
}
# A chunk's key, which the frontend gives the request's retry as `migration_link`.
LINK_KEY = "worker_trace_link"
_NOTE_MARK = "trtllm-sidecar"
_NOTE = re.compile(r"([01])-([0-9a-f]{0,16})-([0-9a-f]{0,32})-([01])")


class Guided(msgspec.Struct, frozen=True):
    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: Any = None
    choice: list[str] | None = None
    backend: str | None = None
    whitespace_pattern: str | None = None


class Sampling(msgspec.Struct, frozen=True):
    temperature: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    length_penalty: float | None = None
    top_k: Signed | None = None
    seed: int | None = None
    logit_bias: dict[Any, float] | None = None
    n: Choices | None = None
    best_of: Choices | None = None
    use_beam_search: bool | None = None
    include_stop_str_in_output: bool | None = None
    guided_decoding: Guided | None = None


class Stopping(msgspec.Struct, frozen=True):
    max_tokens: Count | None = None
    min_tokens: Int32 | None = None
    stop: list[str] | None = None
    stop_token_ids: list[Int32] | None = None
    stop_token_ids_hidden: list[Int32] | None = None
    stop_token_ids_visible: list[Int32] | None = None
    ignore_eos: bool | None = None
    max_thinking_tokens: int | None = None


class Output(msgspec.Struct, frozen=True):
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None


class Routing(msgspec.Struct, frozen=True):
    dp_rank: Count | None = None
    prefill_dp_rank: Count | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    priority: Signed | None = None
    prefill_worker_id: int | None = None


class AgentContext(msgspec.Struct, frozen=True):
    session_id: str | None = None
    parent_session_id: str | None = None


class ParserArguments(msgspec.Struct, frozen=True):
    chat_template_kwargs: dict[str, Any] | None = None


class Extensions(msgspec.Struct, frozen=True):
    extra_fields: list[str] | None = None
    metadata_upload: Any = None


class ExtraArgs(msgspec.Struct, frozen=True):
    sampling_options: dict[str, Any] | None = None
    reasoning_parser_kwargs: ParserArguments | None = None
    nvext: Extensions | None = None
    # The chat itself, which comes only with media.
    messages: list[dict[str, Any]] | None = None


class MediaPlace(msgspec.Struct, frozen=True):
    modality: str
    index: Count


class PrefillResult(msgspec.Struct, frozen=True):
    disaggregated_params: Any = None
    prompt_tokens_details: dict[str, Count | None] | None = None


class DynamoRequest(msgspec.Struct, frozen=True):
    # Left untyped: protobuf checks each id anyway, and prompts are long.
    token_ids: Any = None
    sampling_options: Sampling = Sampling()
    stop_conditions: Stopping = Stopping()
    output_options: Output = Output()
    routing: Routing = Routing()
    agent_context: AgentContext = AgentContext()
    extra_args: ExtraArgs = ExtraArgs()
    eos_token_ids: list[Int32] | None = None
    prefill_result: PrefillResult | None = None
    multi_modal_data: dict[str, list[dict[str, Any]]] | None = None
    multi_modal_uuids: dict[str, list[str | None]] | None = None
    multi_modal_order: list[MediaPlace] | None = None
    require_reasoning: bool = False
    migration_link: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    prompt_embeds: Any = None
    encoder_result: Any = None
    is_health_check: bool = msgspec.field(default=False, name="_HEALTH_CHECK")


def read_request(raw: object) -> DynamoRequest:
    if isinstance(raw, dict):
        raw = {key: value for key, value in raw.items() if value is not None}
    try:
        return msgspec.convert(raw, DynamoRequest)
    except msgspec.ValidationError as error:
        raise rejection(f"the request is malformed: {error}") from None


@dataclass(frozen=True)
class Note:
    """What a worker tells the next one of a request. It travels in place of a link to a span."""

    was_passed: bool = False
    # The latest worker whose engine has failed it.
    failed_on: str = ""
    # Set once it is a suspect.
    fingerprint: str = ""
    # Whether its client has had tokens.
    has_begun: bool = False

    @classmethod
    def of_link(cls, link: object) -> "Note | None":
        match link:
            case {"trace_id": mark, "span_id": str(text)} if mark == _NOTE_MARK:
                parts = _NOTE.fullmatch(text)
                return cls(parts[1] == "1", parts[2], parts[3], parts[4] == "1") if parts else None
        return None

    def as_link(self) -> dict[str, str]:
        text = f"{self.was_passed:d}-{self.failed_on}-{self.fingerprint}-{self.has_begun:d}"
        return {"trace_id": _NOTE_MARK, "span_id": text}


NO_NOTE = Note()


def digest_of(request: DynamoRequest) -> bytes:
    """The same for each leg, and for each copy that a client sends. A prefill is sent other limits
    on the answer's length, so those are left out."""
    stopping = msgspec.structs.replace(request.stop_conditions, max_tokens=None, min_tokens=None)
    options = (
        (request.sampling_options, stopping, request.output_options),
        (request.routing.cache_salt, request.routing.lora_name, request.multi_modal_data),
    )
    ids = request.token_ids
    packed = ids if isinstance(ids, bytes) else array("I", ids)
    digest = hashlib.sha256(msgspec.json.encode(options, order="deterministic"))
    digest.update(packed)
    return digest.digest()


def prompt_ids(token_ids: object) -> Sequence[int]:
    """The prompt, from a list or from packed little-endian 32-bit integers."""
    if isinstance(token_ids, bytes | bytearray | memoryview):
        if len(token_ids) % 4:
            raise rejection("packed token_ids must have four bytes for each token")
        unpacked = array("I", bytes(token_ids))
        if sys.byteorder == "big":
            unpacked.byteswap()
        token_ids = unpacked
    if not isinstance(token_ids, list | array) or not token_ids:
        raise rejection("the prompt is empty: token_ids must list at least one token")
    return token_ids


def known_as_chat(request: DynamoRequest, settings: EngineSettings) -> bool | None:
    """Dynamo does not say which route a request took. None if nothing else tells."""
    extra = request.extra_args
    if request.require_reasoning or extra.reasoning_parser_kwargs or extra.messages:
        return True
    if len(routes := settings.config.endpoint_types) == 1:
        return routes == ("chat",)
    # With a default thinking mode, the frontend adds it to every chat and to nothing else.
    return False if settings.config.dyn_default_thinking_mode else None


def is_chat(request: DynamoRequest, prompt: Sequence[int], settings: EngineSettings) -> bool:
    """In doubt, whether the prompt ends as a chat template does.

    After a wrong guess, a constrained completion starts with the thinking or its markers, a
    constrained chat has its answer in `reasoning_content`, or a request with a constraint or prompt
    logprobs is refused.
    """
    if (known := known_as_chat(request, settings)) is not None:
        return known
    # Any prompt may start with one.
    tail = prompt[max(1, len(prompt) - _TEMPLATE_TOKENS) :]
    added = settings.vocabulary.added
    return any(token in added and added[token].content[:1] in "<[" for token in tail)


MAX_REPORTED = 64

# The fields that do not reach the engine, and why that does no harm.
_IGNORED_BECAUSE = {
    "the router has applied it": """router router_config_override mm_routing_info
        routing.allowed_worker_ids routing.backend_instance_id routing.decode_worker_id
        routing.expected_output_tokens routing.priority_jump
        routing.routing_constraints routing.strict_priority agent_context.session_final
        extra_args.mm_hashes extra_args.mm_hashes_by_modality""",
    "the frontend applies it to the answer": """annotations output_options.formatted_prompt
        output_options.return_tokens_as_token_ids""",
    "it is for tracing": """request_timestamp_ms elapsed_since_arrival_ms
        agent_context.agent_headers agent_context.input_trigger""",
    "it comes with lora_name, which decides": """routing.base_model_name routing.lora_source_uri
        routing.lora_resolution_version""",
    "a worker has one model": "model",
    "model cards are compared at registration": "mdc_sum",
    "it is for a worker that fetches images itself": "image_cache_scope",
    "it is advice, and OpenEngine cannot carry it": "kv_hint",
    "it is for other engines": "bootstrap_info",
    "the engine gets token ids": "extra_args.formatted_prompt",
    "the prompt's own end says the same": "extra_args.reasoning_ended",
}
IGNORED = frozenset(" ".join(_IGNORED_BECAUSE.values()).split())
# Each part of the request, by the prefix of its fields.
_PARTS: dict[str, type[msgspec.Struct]] = {
    "": DynamoRequest,
    "sampling_options.": Sampling,
    "sampling_options.guided_decoding.": Guided,
    "stop_conditions.": Stopping,
    "output_options.": Output,
    "routing.": Routing,
    "agent_context.": AgentContext,
    "extra_args.": ExtraArgs,
    "prefill_result.": PrefillResult,
}
READ = frozenset(
    prefix + name for prefix, part in _PARTS.items() for name in part.__struct_encode_fields__
)


class UnknownFields:
    """Logs each field that a later Dynamo has added, once."""

    def __init__(self) -> None:
        # For each part: its fields that we know, and those of them that are parts themselves.
        self._seen = {part: _fields_of(part, {*READ, *IGNORED}) for part in _PARTS}
        self._inner = {
            part: _fields_of(part, {name[:-1] for name in _PARTS if name}) for part in _PARTS
        }
        self._reports_left = MAX_REPORTED

    def report(self, raw: object, part: str = "") -> None:
        if not isinstance(raw, dict) or not self._reports_left:
            return
        if not (seen := self._seen[part]).issuperset(raw):
            new = [key for key, value in raw.items() if key not in seen and value is not None]
            for key in new[: self._reports_left]:
                seen.add(key)
                self._reports_left -= 1
                logger.warning(
                    "requests have the field '%s', which this version does not know and ignores; "
                    "if clients rely on it, upgrade the sidecar",
                    printable(f"{part}{key}", 80),
                )
        for key in self._inner[part]:
            if inner := raw.get(key):
                self.report(inner, f"{part}{key}.")


def _fields_of(part: str, names: set[str]) -> set[str]:
    return {name.removeprefix(part) for name in names if name.rpartition(".")[0] == part[:-1]}

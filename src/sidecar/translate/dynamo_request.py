"""The fields of Dynamo's preprocessed request that concern a worker, with their types."""

import sys
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from sidecar.translate.errors import rejection

Count = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
Signed = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
# The frontend's own limit is 128.
Choices = Annotated[int, msgspec.Meta(ge=1, le=255)]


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
    n: Choices | None = None
    best_of: Choices | None = None
    use_beam_search: bool | None = None
    include_stop_str_in_output: bool | None = None
    guided_decoding: Guided | None = None


class Stopping(msgspec.Struct, frozen=True):
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    stop: list[str] | None = None
    stop_token_ids: list[Count] | None = None
    stop_token_ids_hidden: list[Count] | None = None
    stop_token_ids_visible: list[Count] | None = None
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


class AgentContext(msgspec.Struct, frozen=True):
    session_id: str | None = None
    parent_session_id: str | None = None


class ParserArguments(msgspec.Struct, frozen=True):
    chat_template_kwargs: dict[str, Any] | None = None


class Extensions(msgspec.Struct, frozen=True):
    extra_fields: list[str] | None = None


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
    eos_token_ids: list[Count] | None = None
    prefill_result: PrefillResult | None = None
    multi_modal_data: dict[str, list[dict[str, Any]]] | None = None
    multi_modal_uuids: dict[str, list[str | None]] | None = None
    multi_modal_order: list[MediaPlace] | None = None
    require_reasoning: bool = False
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    prompt_embeds: Any = None
    encoder_result: Any = None
    is_probe: bool = msgspec.field(default=False, name="_HEALTH_CHECK")


def read_request(raw: object) -> DynamoRequest:
    if isinstance(raw, dict):
        raw = {key: value for key, value in raw.items() if value is not None}
    try:
        return msgspec.convert(raw, DynamoRequest)
    except msgspec.ValidationError as error:
        raise rejection(f"the request is malformed: {error}") from None


def prompt_ids(token_ids: object) -> Sequence[int]:
    """The prompt, from a list or from packed little-endian 32-bit integers."""
    if isinstance(token_ids, bytes | bytearray | memoryview):
        if len(token_ids) % 4:
            raise rejection("packed token_ids must have four bytes for each token")
        unpacked = array("i", bytes(token_ids))
        if sys.byteorder == "big":
            unpacked.byteswap()
        token_ids = unpacked
    if not isinstance(token_ids, list | array) or not token_ids:
        raise rejection("the prompt is empty: token_ids must list at least one token")
    return token_ids

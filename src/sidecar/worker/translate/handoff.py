"""The two legs of a disaggregated request, and the handoff that travels between them.

The handoff is JSON, in the Rust sidecar's form. Its attributes are the engine's business: they pass
unread, and exactly or not at all.
"""

import math
import re
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from google.protobuf.struct_pb2 import Struct, Value

from sidecar.common import SidecarError, printable
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2
from sidecar.worker.config.settings import DEFAULT
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate import logprobs
from sidecar.worker.translate.dynamo_request import LINK_KEY, DynamoRequest, PrefillResult
from sidecar.worker.translate.errors import ErrorKind, RequestError, rejection, violation
from sidecar.worker.translate.plan import (
    MAX_CACHE_SALT_BYTES,
    Handoff,
    Plan,
    plan_prompt,
    remove_mark,
)
from sidecar.worker.translate.stream import AnswerStream, Chunk

# Protobuf parsers stop at 100 nested messages, and each level of JSON takes three.
MAX_DEPTH = 24
MAX_BYTES = 8 << 20
MAX_VALUES = 100_000
_MAX_EXACT_INTEGER = 2**53

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
_Label = Annotated[str, msgspec.Meta(max_length=1024)]
# Only the prefill computes prompt logprobs, so they travel beside the session. This many keep
# the decode request well inside Dynamo's message limit.
MAX_CARRIED_LOGPROBS = 200_000
_CARRIED_KEY = "prompt_logprobs"
_SALT_KEY = "cache_salt"
_THINKS_FIRST_KEY = "thinks_first"
_UNCONSTRAINED_KEY = "unconstrained"
_LENGTH_KEY = "prompt_tokens"
# Set by a worker that has passed a prefill on, since the router then names the wrong one.
PREFILL_KEY = "prefill_worker"
HELD_KEY = "held_secs"
_FIRST_LOGPROBS = "first_gen_log_probs"


class BadHandoff(SidecarError):
    pass


class _Endpoint(msgspec.Struct, forbid_unknown_fields=True):
    host: _Name
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    protocol: _Label


class _Session(msgspec.Struct):
    session_id: _Name
    transfer_backend: _Label
    endpoints: Annotated[list[_Endpoint], msgspec.Meta(max_length=1024)]
    dp_rank: Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
    attributes: dict[str, Any]


class _Attributes:
    """Checks them alike in both directions, so that a decode takes all that a prefill sends."""

    def __init__(self) -> None:
        self._bytes = self._values = 0

    def exact(self, value: object, path: str = "attributes", depth: int = 0) -> Any:
        """`value` as JSON. It may be protobuf's or Python's."""
        self._values += 1
        if depth > MAX_DEPTH:
            raise _bad(path, f"is nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES:
            raise _bad("attributes", f"has more than {MAX_VALUES} values")
        match _unwrapped(value, path) if isinstance(value, Value) else value:
            case str(text):
                return self._counted(text)
            case int(number) if abs(number) > _MAX_EXACT_INTEGER:
                raise _bad(path, "is an integer past 2^53, which must travel as a string")
            case float(number) if not math.isfinite(number):
                raise _bad(path, "is not a finite number")
            case (int() | float() | None) as scalar:
                return scalar
            case list(items):
                return [self.exact(v, f"{path}[{at}]", depth + 1) for at, v in enumerate(items)]
            case dict(fields) if all(isinstance(key, str) for key in fields):
                return {
                    self._counted(key): self.exact(item, f"{path}.{key[:64]}", depth + 1)
                    for key, item in fields.items()
                }
        raise _bad(path, "is not a JSON value")

    def _counted(self, text: str) -> str:
        self._bytes += len(text.encode())
        if self._bytes > MAX_BYTES:
            raise _bad("attributes", f"has more than {MAX_BYTES} bytes of text")
        return text


def _unwrapped(value: Value, path: str) -> object:
    match kind := value.WhichOneof("kind"):
        case None:
            raise _bad(path, "is a value with no kind")
        case "list_value":
            return list(value.list_value.values)
        case "struct_value":
            return dict(value.struct_value.fields)
        case "number_value" if (number := value.number_value).is_integer():
            is_exact = abs(number) <= _MAX_EXACT_INTEGER and repr(number) != "-0.0"
            return int(number) if is_exact else number
    return None if kind == "null_value" else getattr(value, kind)


def _bad(path: str, problem: str) -> BadHandoff:
    return BadHandoff(f"{printable(path, 200)} {problem}")


def _checked(handoff: object) -> _Session:
    try:
        return msgspec.convert(handoff, _Session)
    except msgspec.ValidationError as error:
        raise BadHandoff(printable(error, 200)) from None


def to_json(session: kv_pb2.KvSessionRef) -> dict[str, Any]:
    handoff = {
        "session_id": session.session_id,
        "transfer_backend": session.transfer_backend,
        "endpoints": [
            {"host": endpoint.host, "port": endpoint.port, "protocol": endpoint.protocol}
            for endpoint in session.endpoints
        ],
        "dp_rank": session.dp_rank,
        "attributes": _Attributes().exact(Value(struct_value=session.attributes_struct)),
    }
    _checked(handoff)
    return handoff


def from_json(handoff: object) -> kv_pb2.KvSessionRef:
    fields = msgspec.structs.asdict(_checked(handoff))
    attributes = Struct()
    attributes.update(_Attributes().exact(fields.pop("attributes")))
    fields["endpoints"] = list(map(msgspec.structs.asdict, fields["endpoints"]))
    return kv_pb2.KvSessionRef(**fields, attributes_struct=attributes)


def read_handoff(result: PrefillResult, held_secs: float) -> Handoff:
    """`held_secs` is for a prefill that does not say."""
    params = result.disaggregated_params
    try:
        handoff = Handoff(from_json(params))
    except BadHandoff as error:
        cause = f"the handoff in prefill_result is not valid: {error}"
        raise rejection(cause, "the prefill worker must be a TensorRT-LLM sidecar") from None
    handoff.cached_tokens = (result.prompt_tokens_details or {}).get("cached_tokens")
    if isinstance(carried := params.get(_CARRIED_KEY), list):
        handoff.prompt_logprobs = carried
    if isinstance(salt := params.get(_SALT_KEY), str):
        handoff.salt = salt if len(salt.encode()) <= MAX_CACHE_SALT_BYTES else None
    if isinstance(parser := params.get(_THINKS_FIRST_KEY), str):
        handoff.thinks_first = parser
    handoff.constraint_is_dropped = params.get(_UNCONSTRAINED_KEY) is True
    if type(length := params.get(_LENGTH_KEY)) is int:
        handoff.prompt_tokens = length
    if isinstance(name := params.get(PREFILL_KEY), str) and re.fullmatch("[0-9a-f]{1,16}", name):
        handoff.prefill = name
    said = params.get(HELD_KEY)
    handoff.held_secs = said if type(said) in (int, float) and 0 < said < math.inf else held_secs
    return handoff


def _refuse_several_choices(plan: Plan) -> None:
    if plan.choices > 1:
        raise rejection("n above 1 does not work across prefill and decode", "send n requests")


def plan_prefill(plan: Plan, settings: EngineSettings) -> None:
    """Refuses all that decode is sure to refuse, since by then blocks would be held."""
    _refuse_several_choices(plan)
    if plan.prompt_logprob_entries > MAX_CARRIED_LOGPROBS:
        raise rejection(
            f"prompt_logprobs would have more than {MAX_CARRIED_LOGPROBS} entries, which is "
            "the most that a handoff carries",
            "ask for fewer",
        )
    plan.max_tokens = plan.message.stopping.max_tokens = 1
    plan.message.extra["request_type"] = "context_only"
    if settings.config.sources["kv_transfer_timeout_secs"] != DEFAULT:
        plan.held_secs = settings.config.kv_transfer_timeout_secs


def plan_decode(plan: Plan, handoff: Handoff) -> None:
    _refuse_several_choices(plan)
    if handoff.prompt_tokens and handoff.prompt_tokens < plan.prompt_tokens:
        remove_mark(plan, plan.vocabulary.tools_mark)
    if plan.prompt_logprobs is not None and handoff.prompt_logprobs is None:
        raise rejection("the prefill worker sent no prompt_logprobs", "leave the option out")
    plan.handoff = handoff
    plan.message.kv.session.CopyFrom(handoff.session)
    if handoff.salt:
        plan.message.kv.cache_salt = handoff.salt


def plan_release(
    request: DynamoRequest, request_id: str, settings: EngineSettings, handoff: Handoff
) -> Plan:
    """The least request that claims a session. Decode files the blocks in its prefix cache under
    the tokens, media and salt that it is sent, so those stay exactly as they were."""
    limit = settings.engine.model.max_context_length or settings.context_length
    plan = plan_prompt(request, request_id, replace(settings, context_length=limit))
    if plan.prompt_tokens >= limit:
        raise rejection("the prompt fills the decode engine's context")
    plan.message.stopping.max_tokens = 1
    plan.vocabulary = settings.vocabulary
    least = Handoff(handoff.session, salt=handoff.salt, prompt_tokens=handoff.prompt_tokens)
    plan_decode(plan, least)
    return plan


def _make_finite(value: Value) -> None:
    """A masked candidate's logprob is minus infinity. The client would see the floor anyway,
    and refusing the handoff would strand its blocks."""
    if not math.isfinite(value.number_value):
        value.number_value = logprobs.finite(value.number_value)
    for item in value.list_value.values:
        _make_finite(item)


class PrefillStream(AnswerStream):
    """Gives exactly one chunk, since Dynamo's prefill router decides on the first."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.handoff_received = False
        # A handoff may still follow these, so only the status settles what they mean.
        self._tokens = pb.GenerateResponse(token=pb.TokenOutput(output_index=0))
        self._finish: pb.GenerateResponse | None = None

    def read(self, response: pb.GenerateResponse) -> list[Chunk]:
        match response.WhichOneof("event"):
            case "token":
                self.running_index(response.token)
                logprobs.refuse_nan(response.token.tokens)
                self._tokens.token.tokens.extend(response.token.tokens)
            case "finished":
                self.running_index(response.finished)
                self._finish = response
            case "prefill_ready":
                return [self._handoff_chunk(response)]
            case _:
                return super().read(response)
        self.tokens_seen = len(self._tokens.token.tokens)
        return []

    def receive_status(self, code: str, details: str) -> list[Chunk]:
        if self.complete or self._finish is None or code != "OK":
            return super().receive_status(code, details)
        if self._finish.finished.reason == pb.FINISH_REASON_LENGTH or self.tokens_seen > 1:
            raise violation("a prefill ended without a handoff, and not on a stop")
        # The first token was the end of the answer, and the engine holds nothing.
        self.tokens_seen = 0
        chunks = super().read(self._tokens) + super().read(self._finish)
        return [chunks[-1] | chunks[0]]

    def _handoff_chunk(self, response: pb.GenerateResponse) -> Chunk:
        self.handoff_received = True
        session = response.prefill_ready.kv_session
        if _FIRST_LOGPROBS in session.attributes_struct.fields:
            _make_finite(session.attributes_struct.fields[_FIRST_LOGPROBS])
        try:
            params = to_json(session)
        except BadHandoff as error:
            message = f"the engine's handoff cannot travel: {error}"
            raise RequestError(ErrorKind.FAILED, message) from None
        chunk = self.finish_choice(0, "length", response.usage)
        if carried := chunk.pop("engine_data", None):
            params[_CARRIED_KEY] = carried["prompt_logprobs"]
        if self.plan.own_salt:
            params[_SALT_KEY] = self.plan.own_salt
        if parser := self.plan.thinks_first:
            params[_THINKS_FIRST_KEY] = parser
        if self.plan.constraint_is_dropped:
            params[_UNCONSTRAINED_KEY] = True
        if self.plan.may_lose_mark:
            params[_LENGTH_KEY] = self.plan.prompt_tokens
        if self.plan.held_secs:
            params[HELD_KEY] = self.plan.held_secs
        if self.plan.link:
            chunk[LINK_KEY] = self.plan.link
        return {**chunk, "disaggregated_params": params}

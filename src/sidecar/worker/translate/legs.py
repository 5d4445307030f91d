"""The two legs of a disaggregated request: what each sends, and how each reads its stream."""

import math
from dataclasses import dataclass, replace

from google.protobuf.struct_pb2 import Value

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate import handoff, logprobs
from sidecar.worker.translate.dynamo_request import DynamoRequest, PrefillResult
from sidecar.worker.translate.errors import ErrorKind, RequestError, rejection, violation
from sidecar.worker.translate.plan import Draft, Expectation, Plan, PrefillFigures, serialize
from sidecar.worker.translate.request import MAX_CACHE_SALT_BYTES, prompt_message
from sidecar.worker.translate.stream import AnswerStream, Chunk

# Only the prefill computes prompt logprobs, so they travel beside the session. This many keep
# the decode request well inside Dynamo's message limit.
MAX_CARRIED_LOGPROBS = 200_000
_CARRIED_KEY = "prompt_logprobs"
_SALT_KEY = "cache_salt"
_THINKS_FIRST_KEY = "thinks_first"
_UNCONSTRAINED_KEY = "unconstrained"
_FIRST_LOGPROBS = "first_gen_log_probs"


@dataclass(frozen=True)
class Handoff:
    session: kv_pb2.KvSessionRef
    figures: PrefillFigures
    # The prefill's salt, if that is not the one in the request. The engine's C++ transceiver may
    # look the blocks up by it.
    salt: str | None = None
    # The first token was made under a constraint that starts with this parser's thinking block.
    thinks_first: str | None = None
    # The prefill has dropped an optional constraint, since it does not compile.
    unconstrained: bool = False

    def fill(self, message: pb.GenerateRequest) -> None:
        message.kv.session.CopyFrom(self.session)
        if self.salt:
            message.kv.cache_salt = self.salt


def read_handoff(result: PrefillResult) -> Handoff:
    try:
        session = handoff.from_json(result.disaggregated_params)
    except handoff.BadHandoff as error:
        raise rejection(
            f"the handoff in prefill_result is not valid: {error}",
            "the prefill worker must be a TensorRT-LLM sidecar",
        ) from None
    carried = result.disaggregated_params.get(_CARRIED_KEY)
    cached = (result.prompt_tokens_details or {}).get("cached_tokens")
    salt = result.disaggregated_params.get(_SALT_KEY)
    usable = isinstance(salt, str) and len(salt.encode()) <= MAX_CACHE_SALT_BYTES
    figures = PrefillFigures(cached, carried if isinstance(carried, list) else None)
    parser = result.disaggregated_params.get(_THINKS_FIRST_KEY)
    return Handoff(
        session,
        figures,
        salt if usable else None,
        parser if isinstance(parser, str) else None,
        result.disaggregated_params.get(_UNCONSTRAINED_KEY) is True,
    )


def _refuse_several_choices(draft: Draft) -> None:
    if draft.expectation.choices > 1:
        raise rejection("n above 1 does not work across prefill and decode", "send n requests")


def plan_prefill(draft: Draft) -> Plan:
    """Refuses all that decode is sure to refuse, since by then blocks would be held."""
    _refuse_several_choices(draft)
    expected = draft.expectation
    if expected.prompt_logprob_entries > MAX_CARRIED_LOGPROBS:
        raise rejection(
            f"prompt_logprobs would have more than {MAX_CARRIED_LOGPROBS} entries, which is the "
            "most that a handoff carries",
            "ask for fewer",
        )
    draft.message.stopping.max_tokens = 1
    draft.message.extra["request_type"] = "context_only"
    return replace(draft, expectation=replace(expected, max_tokens=1, stop_strings=())).plan()


def plan_decode(draft: Draft, received: Handoff) -> Plan:
    _refuse_several_choices(draft)
    if draft.expectation.prompt_logprobs is not None and received.figures.prompt_logprobs is None:
        raise rejection("the prefill worker sent no prompt_logprobs", "leave the option out")
    draft.message.response.ClearField("return_prompt_logprobs")
    draft.message.response.ClearField("prompt_candidates")
    received.fill(draft.message)
    expected = replace(draft.expectation, prefill=received.figures, own_salt=None)
    return replace(draft, expectation=expected).plan()


def plan_release(
    request: DynamoRequest, request_id: str, settings: EngineSettings, received: Handoff
) -> Plan:
    """The least request that claims a session. Decode files the blocks in its prefix cache under
    the tokens, media and salt that it is sent, so those stay exactly as they were."""
    limit = settings.engine.model.max_context_length or settings.context_length
    message = prompt_message(request, request_id, replace(settings, context_length=limit))
    if (prompt_tokens := len(message.token_ids.ids)) >= limit:
        raise rejection("the prompt fills the decode engine's context")
    message.stopping.max_tokens = 1
    received.fill(message)
    expected = Expectation(request_id, prompt_tokens, max_tokens=1, prefill=PrefillFigures())
    return Plan(serialize(message), (), expected, message.kv.cache_salt or None)


def _make_finite(value: Value) -> None:
    """A masked candidate's logprob is minus infinity. The client would see the floor anyway,
    and refusing the handoff would strand its blocks."""
    if not math.isfinite(value.number_value):
        value.number_value = logprobs.finite(value.number_value)
    for item in value.list_value.values:
        _make_finite(item)


class PrefillStream(AnswerStream):
    """Gives exactly one chunk, since Dynamo's prefill router decides on the first."""

    def __init__(self, expected: Expectation) -> None:
        super().__init__(expected)
        self.handoff_received = False
        # A handoff may still follow these, so only the status settles what they mean.
        self._tokens = pb.GenerateResponse(token=pb.TokenOutput(output_index=0))
        self._finish: pb.GenerateResponse | None = None

    def read(self, response: pb.GenerateResponse) -> list[Chunk]:
        match response.WhichOneof("event"):
            case "token":
                self.running_index(response.token)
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
            params = handoff.to_json(session)
        except handoff.BadHandoff as error:
            message = f"the engine's handoff cannot travel: {error}"
            raise RequestError(ErrorKind.FAILED, message) from None
        chunk = self.finish_choice(0, "length", response.usage)
        if carried := chunk.pop("engine_data", None):
            params[_CARRIED_KEY] = carried["prompt_logprobs"]
        if self.expected.own_salt:
            params[_SALT_KEY] = self.expected.own_salt
        if parser := self.expected.guidance.thinks_first:
            params[_THINKS_FIRST_KEY] = parser
        if self.expected.guidance.is_dropped:
            params[_UNCONSTRAINED_KEY] = True
        return {**chunk, "disaggregated_params": params}

"""The two legs of a disaggregated request: what each sends, and how each reads its stream."""

import math
from dataclasses import dataclass, replace
from typing import Any

from google.protobuf.struct_pb2 import Value

from sidecar.openengine.settings import EngineSettings
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import kv_pb2
from sidecar.translate import handoff, logprobs
from sidecar.translate.dynamo_request import DynamoRequest, PrefillResult
from sidecar.translate.errors import ErrorKind, RequestError, rejection, violation
from sidecar.translate.request import Draft, Expectation, Plan, prompt_message, serialize
from sidecar.translate.stream import AnswerStream, Chunk

# Only the prefill computes prompt logprobs, so they travel beside the session. This many keep
# the decode request well inside Dynamo's message limit.
MAX_CARRIED_LOGPROBS = 200_000
_CARRIED_KEY = "prompt_logprobs"
_FIRST_LOGPROBS = "first_gen_log_probs"


@dataclass(frozen=True)
class Handoff:
    session: kv_pb2.KvSessionRef
    cached_tokens: int | None
    prompt_logprobs: list[dict[str, Any] | None] | None


def read_handoff(result: PrefillResult) -> Handoff:
    try:
        session = handoff.from_json(result.disaggregated_params)
    except handoff.BadHandoff as error:
        raise rejection(
            f"the handoff in prefill_result is not valid: {error}; "
            "the prefill worker must be a TensorRT-LLM sidecar"
        ) from None
    carried = result.disaggregated_params.get(_CARRIED_KEY)
    cached = (result.prompt_tokens_details or {}).get("cached_tokens")
    return Handoff(session, cached, carried if isinstance(carried, list) else None)


def _refuse_several_choices(draft: Draft) -> None:
    if draft.expectation.choices > 1:
        raise rejection("n above 1 does not work across prefill and decode; send n requests")


def plan_prefill(draft: Draft) -> Plan:
    """Refuses all that decode is sure to refuse, since by then blocks would be held."""
    _refuse_several_choices(draft)
    expected = draft.expectation
    top_n = expected.prompt_logprobs
    if top_n is not None and expected.prompt_tokens * (top_n + 1) > MAX_CARRIED_LOGPROBS:
        raise rejection(
            f"prompt_logprobs would have more than {MAX_CARRIED_LOGPROBS} entries, which is "
            "the most that a handoff carries; ask for fewer"
        )
    draft.message.stopping.max_tokens = 1
    draft.message.extra["request_type"] = "context_only"
    return Plan(serialize(draft.message), draft.metadata, replace(expected, max_tokens=1))


def plan_decode(draft: Draft, received: Handoff) -> Plan:
    _refuse_several_choices(draft)
    if draft.expectation.prompt_logprobs is not None and received.prompt_logprobs is None:
        raise rejection("the prefill worker sent no prompt_logprobs; leave the option out")
    draft.message.response.ClearField("return_prompt_logprobs")
    draft.message.response.ClearField("prompt_candidates")
    draft.message.kv.session.CopyFrom(received.session)
    return draft.plan()


def plan_release(
    request: DynamoRequest, request_id: str, settings: EngineSettings, received: Handoff
) -> Plan:
    """The least request that claims a session. Decode files the blocks in its prefix cache under
    the tokens, media and salt that it is sent, so those stay exactly as they were."""
    window = settings.engine.model.max_context_length or settings.context_length
    message = prompt_message(request, request_id, replace(settings, context_length=window))
    if (prompt_tokens := len(message.token_ids.ids)) >= window:
        raise rejection("the prompt fills the decode engine's window")
    message.stopping.max_tokens = 1
    message.kv.session.CopyFrom(received.session)
    return Plan(serialize(message), (), Expectation(request_id, prompt_tokens, max_tokens=1))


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
        self._withheld: list[pb.TokenInfo] = []
        self._finish: tuple[pb.GenerationFinished, pb.Usage] | None = None

    def receive_status(self, code: str, details: str) -> list[Chunk]:
        if self.complete or self._finish is None or code != "OK":
            return super().receive_status(code, details)
        if self._finish[0].reason == pb.FINISH_REASON_LENGTH:
            raise violation("a prefill ended on its length without a handoff")
        # The first token was the end of the answer, and the engine holds nothing.
        self._open[0] = len(self._withheld)
        self.held[0] = self._chunk(0, self._withheld)
        return super()._on_finished(*self._finish)

    def _on_tokens(self, event: pb.TokenOutput) -> list[Chunk]:
        self._open_index(event)
        self._withheld += event.tokens
        return []

    def _on_finished(self, event: pb.GenerationFinished, usage: pb.Usage) -> list[Chunk]:
        # A handoff may still follow, so only the status settles it.
        self._open_index(event)
        self._finish = event, usage
        return []

    def _on_prefill_ready(self, response: pb.GenerateResponse) -> list[Chunk]:
        self.handoff_received = True
        session = response.prefill_ready.kv_session
        if _FIRST_LOGPROBS in session.attributes_struct.fields:
            _make_finite(session.attributes_struct.fields[_FIRST_LOGPROBS])
        try:
            params = handoff.to_json(session)
        except handoff.BadHandoff as error:
            raise RequestError(
                ErrorKind.FAILED, f"the engine's handoff cannot travel: {error}"
            ) from None
        chunk = self._close(0, "length", response.usage)
        if carried := chunk.pop("engine_data", None):
            params[_CARRIED_KEY] = carried["prompt_logprobs"]
        return [{**chunk, "disaggregated_params": params}]


class DecodeStream(AnswerStream):
    """The engine repeats the prefill's token, and applies no stop rule or limit to it."""

    def __init__(self, expected: Expectation, received: Handoff) -> None:
        super().__init__(expected)
        self.transferred = False
        self._cached_tokens = received.cached_tokens
        self._prompt_logprobs = received.prompt_logprobs
        self._first_token_due = True

    def _on_tokens(self, event: pb.TokenOutput) -> list[Chunk]:
        self.transferred = True
        if not self._first_token_due or not event.tokens:
            return super()._on_tokens(event)
        self._first_token_due = False
        expected = self.expected
        token = event.tokens[0].token_id
        # As in the engine, length beats a stop token.
        at_limit = expected.max_tokens == 1
        if not at_limit and (token not in expected.stop_ids or expected.ignore_eos):
            return super()._on_tokens(event)
        if at_limit or expected.keeps_stops:
            self._open[self._open_index(event)] = 1
            self.held[0] = self._chunk(0, event.tokens[:1])
        self.engine_runs_on = not at_limit
        finish = pb.GenerationFinished(output_index=0, reason=pb.FINISH_REASON_LENGTH)
        if not at_limit:
            finish.reason = pb.FINISH_REASON_STOP
            finish.stop_match.stop_token_id = token
        return self._on_finished(finish, pb.Usage())

    def _on_finished(self, event: pb.GenerationFinished, usage: pb.Usage) -> list[Chunk]:
        # A stop text can trim every token.
        self.transferred |= event.reason != pb.FINISH_REASON_CANCELLED
        return super()._on_finished(event, usage)

    def _usage(self, completion_tokens: int, reported: pb.Usage) -> dict[str, Any]:
        # A decode engine counts the transferred blocks as hits.
        usage = pb.Usage(
            prompt_tokens=reported.prompt_tokens, cached_prompt_tokens=self._cached_tokens
        )
        return super()._usage(completion_tokens, usage)

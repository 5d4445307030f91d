"""One output of a request: TensorRT-LLM's stop rules, trimming and holdback."""

from sidecar.fake_engine.spec import Sample, Spec, TokenSource
from sidecar.openengine.v1 import generation_pb2 as pb

_LOGPROB_FLOOR = -9999.0


def describe_token(info: pb.TokenInfo, sample: Sample, source: TokenSource) -> None:
    info.token_id = sample.token
    if sample.logprob is None:
        return
    info.token = source.decode([sample.token])
    info.logprob = sample.logprob
    info.rank = sample.rank
    for rank, (token, logprob) in enumerate(sample.candidates, start=1):
        floored = max(logprob, _LOGPROB_FLOOR)
        info.candidates.add(
            token_id=token, logprob=floored, token=source.decode([token]), rank=rank
        )


class Output:
    def __init__(self, spec: Spec, index: int, source: TokenSource) -> None:
        self.index = index
        self.sampler = source.sampler(spec, index)
        self.generated: list[int] = []
        self.finish: pb.GenerationFinished | None = None
        self.sent = 0
        # The servicer has found a stop in the text. The executor knows nothing of that.
        self.stopped_in_text = False
        self.executor_runs_on = False
        self._spec = spec
        self._source = source
        self._unsent: list[Sample] = []
        self._detokenize = source.detokenizer() if spec.detokenize else None
        self._text = ""
        self._text_sent = 0
        self._text_at_last_result = 0
        self._holdback = 0
        if spec.stop_texts and not spec.include_stop:
            self._holdback = max(1, max(map(len, spec.stop_texts.values())) - 1)

    def append(self, sample: Sample, *, apply_stop_rules: bool = True) -> None:
        self.generated.append(sample.token)
        self._unsent.append(sample)
        if self._detokenize:
            self._text += self._detokenize(sample.token)
        if apply_stop_rules:
            self._apply_stop_rules(sample.token)

    def end(self, reason: "pb.FinishReason", match: pb.StopMatch | None = None) -> None:
        self.finish = pb.GenerationFinished(
            output_index=self.index, reason=reason, stop_match=match
        )

    def take_result(self) -> pb.GenerateResponse | None:
        """The token event that is due now, if any."""
        count = len(self._unsent)
        text_end = len(self._text)
        if self._holdback and self.finish is None:
            count = max(0, count - self._holdback)
            text_end = self._text_at_last_result
            self._text_at_last_result = len(self._text)
        text = self._text[self._text_sent : text_end]
        if not count and not text:
            return None
        response = pb.GenerateResponse(request_id=self._spec.request_id)
        event = response.token
        event.output_index = self.index
        event.text = text
        for sample in self._unsent[:count]:
            describe_token(event.tokens.add(), sample, self._source)
        del self._unsent[:count]
        self.sent += count
        self._text_sent += len(text)
        return response

    def _apply_stop_rules(self, token: int) -> None:
        spec = self._spec
        if token == self._source.eos_id and not spec.ignore_eos:
            self.end(pb.FINISH_REASON_STOP, pb.StopMatch(eos_token_id=token))
        elif len(self.generated) >= spec.max_tokens:
            self.end(pb.FINISH_REASON_LENGTH)
        elif token in spec.stop_ids and not spec.ignore_eos:
            self._trim([token])
            self.end(pb.FINISH_REASON_STOP, pb.StopMatch(stop_token_id=token))
        elif spec.stop_texts:
            self._match_stop_texts()

    def _match_stop_texts(self) -> None:
        spec = self._spec
        for text, ids in spec.stop_texts.items():
            # The executor's comparison reaches back into the prompt.
            tail = (spec.prompt[-len(ids) :] + self.generated[-len(ids) :])[-len(ids) :]
            if exact := bool(ids) and not spec.ignore_eos and tail == ids:
                self._trim(ids)
            if (start := self._text.find(text)) >= 0:
                self._text = self._text[: start + len(text) * spec.include_stop]
                self.stopped_in_text = True
            if exact or self.stopped_in_text:
                self.executor_runs_on = not exact
                self.end(pb.FINISH_REASON_STOP, pb.StopMatch(stop_text=text))
                return

    def _trim(self, ids: list[int]) -> None:
        if not self._spec.include_stop:
            del self._unsent[-len(ids) :]
            trimmed = self._source.decode(ids)
            self._text = self._text.removesuffix(trimmed).removesuffix(trimmed.lstrip())

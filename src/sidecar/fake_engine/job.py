"""An accepted request: turns each step's samples into the events that the stream carries."""

import asyncio
import math
import time
from collections import deque
from dataclasses import replace
from itertools import zip_longest

from sidecar.fake_engine.blocks import Lease
from sidecar.fake_engine.faults import STEP_KINDS, Fault
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.scripted import scripted_sample
from sidecar.fake_engine.spec import Sample, Spec, TokenSource
from sidecar.openengine.v1 import error_pb2, kv_pb2
from sidecar.openengine.v1 import generation_pb2 as pb

_LOGPROB_FLOOR = -9999.0
_MAX_PROMPT_LOGPROBS = 1_000_000
_LARGE_LOGIT = 30
_REPEATED_TOKEN = 48
_LARGEST_FLOAT32 = 3.4e38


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
    """One choice, with TensorRT-LLM's stop rules, trimming and holdback."""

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


class Job:
    def __init__(self, spec: Spec, source: TokenSource, fault: Fault | None = None) -> None:
        self.spec = spec
        self.arrived_at = time.monotonic()
        self.outputs = [Output(spec, index, source) for index in range(spec.outputs)]
        self.events: deque[pb.GenerateResponse] = deque()
        self.changed = asyncio.Event()
        self.ended = False
        self.stalled = False
        self.steps = 0
        # Steps that the executor will still take, although the call has ended.
        self.orphan_steps = 0
        self.rank = 0
        self.lease: Lease | None = None
        self.cached_tokens = 0
        self.transfer: asyncio.Task[None] | None = None
        self.first_sample: Sample | None = None
        self._source = source
        self._fault = fault
        self._drawn: list[tuple[Output, Sample]] = []
        self._unreported = list(self.outputs)
        self._prompt_scores: list[Sample] | None = None

    def take_step_fault(self, damage: str) -> Fault | None:
        """The fault that this job brings on the engine's next step."""
        fault = self._fault
        if fault and fault.kind in STEP_KINDS and self.steps >= fault.after_tokens:
            self._fault = None
            return fault
        sampling = self.spec.sampling
        divisor = (sampling.temperature or 1) * min(sampling.repetition_penalty or 1, 1)
        if not self.spec.greedy and (damage == "nan" or _LARGEST_FLOAT32 * divisor < _LARGE_LOGIT):
            return Fault("crash", message="Sampling failed: the probabilities contain inf or nan")
        return None

    def draw(self, damage: str) -> None:
        """The model's share of a step. It runs off the event loop when the source blocks."""
        if not self.steps and self.spec.prompt_top_n is not None and self._prompt_scores_fit():
            self._prompt_scores = self._source.score_prompt(self.spec)
        running = [output for output in self.outputs if output.finish is None]
        if damage in ("other_prompt", "other_cache") and self.first_sample is None:
            self._swap_kv(len(self.spec.prompt) if damage == "other_prompt" else self.cached_tokens)
        self._drawn = [(output, output.sampler.draw(output.generated)) for output in running]
        if damage in ("nan", "one_token"):
            sample = self._constant_sample(is_nan=damage == "nan")
            self._drawn = [(output, sample) for output in running]

    def _swap_kv(self, count: int) -> None:
        """The model sees other tokens in so many first places of the prompt."""
        prompt = self.spec.prompt
        others = [(7 * token + 11) % self._source.vocab_size for token in prompt[:count]]
        seen = replace(self.spec, prompt=others + prompt[count:])
        for output in self.outputs:
            output.sampler = self._source.sampler(seen, output.index)

    def _constant_sample(self, *, is_nan: bool) -> Sample:
        """Of logits that are all NaN, a greedy request gets the first token."""
        top_n = self.spec.output_top_n
        if is_nan and top_n is not None:
            return Sample(0, math.nan, 1, [(token, math.nan) for token in range(top_n)])
        return scripted_sample(0 if is_nan else _REPEATED_TOKEN, top_n, self._source.vocab_size)

    def accept(self) -> int:
        """Add what was drawn to the outputs. Returns the number of tokens."""
        for output, sample in self._drawn:
            sample = self._apply_fault(output, sample) if self._fault else sample
            self.first_sample = self.first_sample or sample
            output.append(sample)
        return len(self._drawn)

    def end_step(self, options: EngineOptions) -> None:
        if not self.steps and self.spec.prompt_top_n is not None:
            self._emit_prompt_scores()
        self.steps += 1
        due = self.steps == 1 or self.steps % options.stream_interval == 0
        if not self.must_hand_off:
            self._report([o for o in self._unreported if due or o.finish is not None])
        if any(output.stopped_in_text for output in self.outputs):
            self._end_call_but_not_executor(options)

    def _end_call_but_not_executor(self, options: EngineOptions) -> None:
        busy = [o for o in self.outputs if o.finish is None or o.executor_runs_on]
        self.orphan_steps = max((self.spec.max_tokens - len(o.generated) for o in busy), default=0)
        if not self.ended and options.generation == "1.4":
            self.fail("generation stream ended before all outputs finished")
        self.ended = True
        self.changed.set()

    @property
    def must_hand_off(self) -> bool:
        finish = self.outputs[0].finish
        return self.spec.context_only and bool(finish and finish.reason == pb.FINISH_REASON_LENGTH)

    def hand_off(self, session: kv_pb2.KvSessionRef, *, send_finished: bool) -> None:
        output = self.outputs[0]
        request_id = self.spec.request_id
        if (result := output.take_result()) is not None:
            self.emit(result)
        if send_finished:
            self.emit(pb.GenerateResponse(request_id=request_id, finished=output.finish))
        ready = pb.PrefillReady(kv_session=session)
        self.emit(
            pb.GenerateResponse(request_id=request_id, prefill_ready=ready, usage=self.usage())
        )
        self.ended = True

    def start_decode(self, first: Sample) -> None:
        """Start a decode leg: the prefill's token is streamed again, and no rule applies to it."""
        self.steps = 1
        self.outputs[0].append(first, apply_stop_rules=False)
        self._report(self.outputs[:1])

    def cancel(self) -> None:
        running = [output for output in self.outputs if output.finish is None]
        for output in running:
            output.end(pb.FINISH_REASON_CANCELLED)
        self._report(list(self._unreported))

    def fail(self, message: str, code: str = "INTERNAL", *, retryable: bool = False) -> None:
        self.emit(self.error_event(message, code, retryable=retryable))
        self.ended = True

    def error_event(self, message: str, code: str, *, retryable: bool) -> pb.GenerateResponse:
        error = error_pb2.EngineError(
            code=f"ERROR_CODE_{code}", message=message, retryable=retryable
        )
        return pb.GenerateResponse(request_id=self.spec.request_id, error=error, usage=self.usage())

    def emit(self, response: pb.GenerateResponse) -> None:
        self.events.append(response)
        self.changed.set()

    def usage(self) -> pb.Usage:
        prompt = len(self.spec.prompt)
        completion = sum(output.sent for output in self.outputs)
        return pb.Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_prompt_tokens=self.cached_tokens,
        )

    def _report(self, outputs: list[Output]) -> None:
        last_finish = None
        for output in outputs:
            if (result := output.take_result()) is not None:
                self.emit(result)
            if output.finish is not None:
                self._unreported.remove(output)
                last_finish = pb.GenerateResponse(
                    request_id=self.spec.request_id, finished=output.finish
                )
                self.emit(last_finish)
        if last_finish is not None and all(o.finish is not None for o in self.outputs):
            last_finish.usage.CopyFrom(self.usage())
            self.ended = True

    def _apply_fault(self, output: Output, sample: Sample) -> Sample:
        fault = self._fault
        count = len(output.generated)
        start = 0 if fault is None or fault.kind == "cut" else fault.after_tokens
        if fault is None or output.index != fault.index or count < start:
            return sample
        if fault.kind == "logprob":
            value = float(fault.value)
            candidates = [(token, value) for token, _ in sample.candidates]
            return sample._replace(logprob=value, candidates=candidates)
        if count - start < len(fault.tokens):
            token = fault.tokens[count - start]
            if token != self._source.eos_id or count >= self.spec.min_tokens:
                return scripted_sample(token, self.spec.output_top_n, self._source.vocab_size)
        return sample

    def _prompt_scores_fit(self) -> bool:
        return len(self.spec.prompt) * (self.spec.prompt_top_n or 1) <= _MAX_PROMPT_LOGPROBS

    def _emit_prompt_scores(self) -> None:
        if self._prompt_scores is None:
            # The real engine reports this and then goes on generating.
            message = f"prompt logprobs exceed {_MAX_PROMPT_LOGPROBS} entries"
            self.emit(self.error_event(message, "INVALID_ARGUMENT", retryable=False))
            return
        response = pb.GenerateResponse(request_id=self.spec.request_id)
        # Cached tokens have no logits, and the servicer lines the rest up from the start.
        scores = [None, *self._prompt_scores[self.cached_tokens :]]
        for token, score in zip_longest(self.spec.prompt, scores):
            sample = score._replace(token=token) if score else Sample(token)
            describe_token(response.prompt.tokens.add(), sample, self._source)
        self.emit(response)

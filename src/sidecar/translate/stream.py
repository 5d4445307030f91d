"""The stream state machine: engine messages in, Dynamo chunks out.

Each choice is open until its `finished`, and the stream is complete when none is open. A token
that the frontend would stop on is held for that `finished`: sent alone, it would make the frontend
stop reading, and the usage would be lost. The caller bounds the wait with `release_held`.
Anything else that ends the stream raises RequestError.
"""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.translate import logprobs
from sidecar.translate.errors import ErrorKind, RequestError, from_event, from_status, violation
from sidecar.translate.lone_token import LoneTokenReader
from sidecar.translate.request import Expectation

Chunk = dict[str, Any]

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
_parse = pb.GenerateResponse.FromString


class AnswerStream:
    def __init__(self, expected: Expectation) -> None:
        self.expected = expected
        self.complete = False
        self.tokens_seen = self.cached_tokens = 0
        # Whether we ended the answer ourselves, before the engine did.
        self.engine_runs_on = False
        self.held: dict[int, Chunk] = {}
        # Tokens so far, for each open choice.
        self._open = dict.fromkeys(range(expected.choices), 0)
        self._lone_tokens = LoneTokenReader(expected.request_id)
        # Whether choice 0 is under way, and its next token needs no more than counting.
        self._fast_path = False
        self._prompt_seen = False
        self._prompt_logprobs: list[dict[str, Any] | None] | None = None

    def receive(self, payload: bytes) -> list[Chunk]:
        if self._fast_path:
            token = self._lone_tokens.read(payload)
            if token is not None and token not in self.expected.stop_ids:
                self.tokens_seen += 1
                self._open[0] += 1
                return [{"token_ids": [token], "index": 0}]
        chunks = self._receive_any(payload)
        if self.expected.logprobs is None:
            self._fast_path = bool(self._open.get(0)) and not self.held
        return chunks

    def _receive_any(self, payload: bytes) -> list[Chunk]:
        try:
            response = _parse(payload)
        except DecodeError:
            raise violation("a message cannot be decoded") from None
        if response.request_id != self.expected.request_id and response.request_id:
            raise violation("a message belongs to another request")
        match response.WhichOneof("event"):
            case "token":
                event = response.token
                self.tokens_seen += len(event.tokens)
                return self._on_tokens(event)
            case "finished":
                return self._on_finished(response.finished, response.usage)
            case "error":
                raise from_event(response.error)
            case "prompt":
                return self._on_prompt(response.prompt)
            case "prefill_ready":
                return self._on_prefill_ready(response)
        raise violation("a message has no event")

    def receive_status(self, code: str, details: str) -> list[Chunk]:
        if self.complete:
            return []
        if code != "OK":
            raise from_status(code, details)
        raise RequestError(
            ErrorKind.INCOMPLETE, "the engine ended the stream before the answer's end"
        )

    @property
    def has_every_token(self) -> bool:
        return all(count >= self.expected.max_tokens for count in self._open.values())

    def release_held(self) -> list[Chunk]:
        chunks = list(self.held.values())
        self.held.clear()
        return chunks

    def end(self, finish_reason: str) -> list[Chunk]:
        """End every open choice on our own account."""
        return [self._close(index, finish_reason, pb.Usage()) for index in list(self._open)]

    def cancellation_notice(self) -> list[Chunk]:
        """Last chunks for a client that has cancelled. The stream itself can still be read."""
        notice = {"token_ids": [], "finish_reason": "cancelled"}
        return [
            {**notice, "index": index, "completion_usage": self._usage(count, pb.Usage())}
            for index, count in self._open.items()
        ]

    def _open_index(self, event: pb.TokenOutput | pb.GenerationFinished) -> int:
        index = event.output_index
        if not event.HasField("output_index"):
            raise violation("an event has no output_index")
        if index not in self._open:
            raise violation(f"output {index} was not requested, or has already finished")
        return index

    def _on_tokens(self, event: pb.TokenOutput) -> list[Chunk]:
        index = self._open_index(event)
        # A slice is much quicker to walk than protobuf's own container.
        if not (tokens := event.tokens[:]):
            return []
        chunk = self._chunk(index, tokens)
        self._open[index] += len(tokens)
        chunks = [self.held.pop(index)] if index in self.held else []
        if chunk["token_ids"][-1] not in self.expected.stop_ids:
            chunks.append(chunk)
            return chunks
        if len(tokens) > 1:
            chunks.append(self._chunk(index, tokens[:-1]))
        self.held[index] = self._chunk(index, tokens[-1:])
        return chunks

    def _chunk(self, index: int, tokens: Sequence[pb.TokenInfo]) -> Chunk:
        chunk: Chunk = {"token_ids": [token.token_id for token in tokens], "index": index}
        if (top_n := self.expected.logprobs) is not None:
            chunk["log_probs"] = [logprobs.chosen_logprob(token) for token in tokens]
            if top_n:
                chunk["top_logprobs"] = [logprobs.candidates(token) for token in tokens]
        return chunk

    def _on_prompt(self, prompt: pb.PromptOutput) -> list[Chunk]:
        if self._prompt_seen:
            raise violation("a second prompt event")
        self._prompt_seen = True
        if self.expected.prompt_logprobs is not None:
            self._prompt_logprobs = logprobs.prompt_logprobs(prompt, self.expected.prompt_logprobs)
        return []

    def _on_prefill_ready(self, response: pb.GenerateResponse) -> list[Chunk]:
        raise violation("a handoff for a request that asked for none")

    def _on_finished(self, event: pb.GenerationFinished, usage: pb.Usage) -> list[Chunk]:
        index = self._open_index(event)
        if event.reason == pb.FINISH_REASON_CANCELLED:
            raise RequestError(
                ErrorKind.INCOMPLETE, "the engine aborted the request", may_be_fatal=True
            )
        if event.reason not in _FINISH_REASONS:
            raise violation("a finish has no known reason")
        if self.expected.prompt_logprobs is not None and self._prompt_logprobs is None:
            raise violation("the requested prompt logprobs did not come")
        chunk = self._close(index, _FINISH_REASONS[event.reason], usage)
        if matched := event.stop_match.WhichOneof("match"):
            stop = getattr(event.stop_match, matched)
            if stop not in self.expected.eos_ids:
                chunk["stop_reason"] = stop
        return [chunk]

    def _close(self, index: int, finish_reason: str, usage: pb.Usage) -> Chunk:
        self._fast_path = False
        chunk = self.held.pop(index, None) or {"token_ids": [], "index": index}
        chunk["finish_reason"] = finish_reason
        # The frontend adds up the choices, so each reports its own count, not the engine's total.
        chunk["completion_usage"] = self._usage(self._open.pop(index), usage)
        self.complete = not self._open
        # The frontend reads these only from a finish, and skips that of a choice it ended itself.
        is_first = len(self._open) == self.expected.choices - 1
        if (is_first or self.complete) and self._prompt_logprobs is not None:
            chunk["engine_data"] = {"prompt_logprobs": self._prompt_logprobs}
        return chunk

    def _usage(self, completion_tokens: int, reported: pb.Usage) -> dict[str, Any]:
        # With media, only the engine knows the prompt's length.
        prompt_tokens = reported.prompt_tokens or self.expected.prompt_tokens
        usage: dict[str, Any] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": min(prompt_tokens + completion_tokens, 2**32 - 1),
        }
        if reported.HasField("cached_prompt_tokens"):
            self.cached_tokens = cached = min(reported.cached_prompt_tokens, prompt_tokens)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

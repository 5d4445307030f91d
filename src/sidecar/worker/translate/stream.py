"""Reads an answer: engine messages in, Dynamo chunks out.

The frontend stops reading at a stop token or a stop string, and the usage comes only with the
engine's last message. So a chunk that would end the answer early waits here for that message. The
caller bounds each wait. Anything but a finish that ends the stream raises RequestError.
"""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from sidecar.openengine.token_ids import PlainTokenReader
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.translate import logprobs
from sidecar.worker.translate.errors import (
    ErrorKind,
    RequestError,
    from_event,
    from_status,
    violation,
)
from sidecar.worker.translate.plan import Plan

Chunk = dict[str, Any]
PER_TOKEN_KEYS = ("token_ids", "log_probs", "top_logprobs")

# Backlogs are counted in chunks, so this bounds what waits for a slow client. A candidate
# counts as a token.
MAX_MERGED_TOKENS = 256
_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
_NO_USAGE = pb.Usage()
_parse = pb.GenerateResponse.FromString


class StopStrings:
    """Finds them in the text of one choice, just as the frontend does.

    The engine is never sent them. It would match the prompt's tail too, and TensorRT-LLM 1.3 ends
    all choices on one match while its executor runs on. The frontend cuts the text, but does not
    tell us that one choice of several has ended.

    With a tiktoken file and no tokenizer.json, we read the engine's text instead, and can miss a
    stop that the frontend finds. The text is still right, but the answer lacks its usage details.
    """

    def __init__(self, plan: Plan) -> None:
        self._stops = stops = plan.stop_strings
        self._min_tokens = plan.min_tokens
        self._decode = plan.detokenizer()
        self._reader = plan.reader and plan.reader()
        self._tail_length = max(map(len, stops)) - 1
        self._tail = ""

    def find(self, earlier: int, ids: Sequence[int], engine_text: str) -> tuple[str | None, int]:
        """The stop string that `ids` complete after `earlier` tokens, and how many that takes.
        The frontend looks for none in the first min_tokens."""
        if self._decode is None:
            # If those end inside this event we skip all of it: a false match would cut the answer.
            return self._match(engine_text) if earlier >= self._min_tokens else None, len(ids)
        for count, token in enumerate(ids, start=1):
            if self._reader and self._reader.text_of(token) is not None:
                continue
            text = self._decode(token)
            if earlier + count > self._min_tokens and (stop := self._match(text)):
                return stop, count
        return None, len(ids)

    def _match(self, text: str) -> str | None:
        """The stop string that is complete first, once `text` is added to what came before."""
        text = self._tail + text
        self._tail = text[max(0, len(text) - self._tail_length) :]
        found = [stop for stop in self._stops if stop in text]
        return min(found, key=lambda stop: text.index(stop) + len(stop), default=None)


def _size(chunk: Chunk) -> int:
    return len(chunk["token_ids"]) + sum(map(len, chunk.get("top_logprobs", ())))


def merged(chunks: list[Chunk]) -> list[Chunk]:
    """Joins chunks that are ready together, since Dynamo's cost is by the chunk. Each choice keeps
    its order. Changes `chunks`."""
    result: list[Chunk] = []
    growing: dict[int, Chunk] = {}
    for chunk in chunks:
        earlier = growing.get(chunk["index"])
        if "finish_reason" in chunk:
            # Finishes keep their order, since the last one has the usage.
            if earlier and earlier is result[-1] and not chunk["token_ids"]:
                earlier |= chunk | {"token_ids": earlier["token_ids"]}
            else:
                result.append(chunk)
        elif earlier and _size(earlier) + _size(chunk) <= MAX_MERGED_TOKENS:
            for key in PER_TOKEN_KEYS:
                if key in chunk:
                    earlier[key] += chunk[key]
        else:
            growing[chunk["index"]] = chunk
            result.append(chunk)
    return result


class AnswerStream:
    """A choice is open until the client has been given its end, and running until the engine has
    finished it. The two differ when we end it ourselves, on a stop that the engine misses."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.complete = False
        self.tokens_seen = 0
        # Of those, the ones that came behind another in the same message.
        self.further_tokens = 0
        self.prompt_tokens = plan.prompt_tokens
        self.cached_tokens = 0
        # For each choice, a stop token that waits for its finish.
        self.held: dict[int, Chunk] = {}
        # The answer's last chunk, while it waits for the usage of a call that still runs.
        self.lacks_usage: Chunk | None = None
        # Tokens so far, for each open choice.
        self._open = dict.fromkeys(range(plan.choices), 0)
        self._running = set(self._open)
        self._stop_strings = {index: StopStrings(plan) for index in self._open if plan.stop_strings}
        self._plain_reader = PlainTokenReader(plan.request_id)
        # Whether choice 0 is under way, and its next tokens need no more than counting.
        self._fast_path = False
        self._stop_ids = plan.stop_ids
        self._prompt_seen = False
        self._prompt_logprobs: logprobs.Positions | None = None
        if plan.handoff and (carried := plan.handoff.prompt_logprobs) is not None:
            top_n = plan.prompt_logprobs or 0
            self._prompt_logprobs = logprobs.Positions(len(carried), top_n, carried.__getitem__)

    def plain_tokens(self, payloads: list[bytes]) -> tuple[list[int], int]:
        """Reads the leading messages that only continue choice 0. Gives their ids and number."""
        if self._fast_path:
            ids, messages = self._plain_reader.read(payloads)
            if self._stop_ids.isdisjoint(ids):
                self.tokens_seen += (count := len(ids))
                self.further_tokens += count - messages
                self._open[0] += count
                return ids, messages
        return [], 0

    def receive(self, payload: bytes) -> list[Chunk]:
        try:
            response = _parse(payload)
        except DecodeError:
            raise violation("a message cannot be decoded") from None
        if response.request_id != self.plan.request_id and response.request_id:
            raise violation("a message belongs to another request")
        chunks = self.read(response)
        if self.plan.logprobs is None and not self._stop_strings:
            self._fast_path = bool(self._open.get(0)) and not self.held
        return chunks

    def read(self, response: pb.GenerateResponse) -> list[Chunk]:
        match response.WhichOneof("event"):
            case "token":
                return self._on_tokens(response.token)
            case "finished":
                return self._on_finished(response.finished, response.usage)
            case "error":
                raise from_event(response.error, after_tokens=bool(self.tokens_seen))
            case "prompt":
                return self._on_prompt(response.prompt)
            case "prefill_ready":
                raise violation("a handoff for a request that asked for none")
        raise violation("a message has no event")

    def receive_status(self, code: str, details: str) -> list[Chunk]:
        if not self._open:
            return self.end("length")
        if code != "OK":
            raise from_status(code, details, after_tokens=bool(self.tokens_seen))
        raise RequestError(
            ErrorKind.INCOMPLETE, "the engine ended the stream before the answer's end"
        )

    def note_relayed(self, chunk: Chunk) -> None:
        """Of a peer's answer, which is in Dynamo's form already."""
        self.tokens_seen += (count := len(chunk["token_ids"]))
        if (index := chunk.get("index") or 0) in self._open:
            self._open[index] += count
            if chunk.get("finish_reason"):
                del self._open[index]
                self.complete = not self._open

    @property
    def engine_runs_on(self) -> bool:
        return bool(self._running)

    @property
    def has_every_token(self) -> bool:
        return all(count >= self.plan.max_tokens for count in self._open.values())

    def drop_large_parts(self) -> None:
        """At the call's end, since a client that does not read keeps this object alive."""
        self._prompt_logprobs = None
        if self.plan.handoff:
            self.plan.handoff.prompt_logprobs = None

    def release_held(self) -> list[Chunk]:
        chunks = list(self.held.values())
        self.held.clear()
        return chunks

    def end(self, finish_reason: str) -> list[Chunk]:
        """Complete the answer now, with no more from the engine."""
        chunks = [self.lacks_usage] if self.lacks_usage else []
        chunks += [self.finish_choice(index, finish_reason) for index in list(self._open)]
        self.lacks_usage = None
        self.complete = True
        return chunks

    def finish_choice(self, index: int, finish_reason: str, usage: pb.Usage = _NO_USAGE) -> Chunk:
        """The last chunk of a choice that needs nothing more of the engine."""
        self._running.discard(index)
        return self._close(index, finish_reason, usage)

    def cancellation_notice(self) -> list[Chunk]:
        """Last chunks for a client that has cancelled. The stream itself can still be read."""
        notice = {"token_ids": [], "finish_reason": "cancelled"}
        return [
            {**notice, "index": index, "completion_usage": self._usage(count, _NO_USAGE)}
            for index, count in self._open.items()
        ]

    def running_index(self, event: pb.TokenOutput | pb.GenerationFinished) -> int:
        index = event.output_index
        if not event.HasField("output_index"):
            raise violation("an event has no output_index")
        if index not in self._running:
            raise violation(f"output {index} was not requested, or has already finished")
        return index

    def _on_tokens(self, event: pb.TokenOutput) -> list[Chunk]:
        plan = self.plan
        index = self.running_index(event)
        # A slice is much quicker to walk than protobuf's own container.
        tokens = list(event.tokens[:])
        if plan.logprobs is not None:
            logprobs.refuse_nan(tokens)
        self.tokens_seen += len(tokens)
        self.further_tokens += max(len(tokens) - 1, 0)
        if (earlier := self._open.get(index)) is None:
            return []
        if plan.handoff and tokens and not earlier and self._ends_at_once(tokens[0].token_id):
            return self._end_on_first_token(tokens[0])
        stop = None
        if self._stop_strings:
            ids = [token.token_id for token in tokens]
            stop, count = self._stop_strings[index].find(earlier, ids, event.text)
            del tokens[count:]
        self._open[index] += len(tokens)
        if not tokens and not stop:
            return []
        chunks = [self.held.pop(index)] if index in self.held else []
        if stop:
            self.held[index] = self._chunk(index, tokens)
            return chunks + self._end_choice(index, "stop", stop, _NO_USAGE)
        if tokens[-1].token_id not in plan.stop_ids:
            chunks.append(self._chunk(index, tokens))
            return chunks
        if len(tokens) > 1:
            chunks.append(self._chunk(index, tokens[:-1]))
        self.held[index] = self._chunk(index, tokens[-1:])
        return chunks

    def _ends_at_once(self, token: int) -> bool:
        """A decode engine repeats the prefill's token, and applies no stop rule or limit to it."""
        plan = self.plan
        return plan.max_tokens == 1 or (token in plan.stop_ids and not plan.ignore_eos)

    def _end_on_first_token(self, token: pb.TokenInfo) -> list[Chunk]:
        self._open[0] = 1
        self.held[0] = self._chunk(0, [token])
        # As in the engine, length beats a stop token. The engine then ends a step later.
        if self.plan.max_tokens == 1:
            return [self.finish_choice(0, "length")]
        return self._end_choice(0, "stop", token.token_id, _NO_USAGE)

    def _chunk(self, index: int, tokens: Sequence[pb.TokenInfo]) -> Chunk:
        chunk: Chunk = {"token_ids": [token.token_id for token in tokens], "index": index}
        if (top_n := self.plan.logprobs) is not None:
            chunk["log_probs"] = [logprobs.chosen_logprob(token) for token in tokens]
            if top_n:
                chunk["top_logprobs"] = [
                    logprobs.candidates(token, self.plan.vocabulary) for token in tokens
                ]
        return chunk

    def _on_prompt(self, prompt: pb.PromptOutput) -> list[Chunk]:
        if self._prompt_seen:
            raise violation("a second prompt event")
        self._prompt_seen = True
        if self.plan.prompt_logprobs is not None:
            self._prompt_logprobs = logprobs.prompt_logprobs(prompt, self.plan.prompt_logprobs)
        return []

    def _on_finished(self, event: pb.GenerationFinished, usage: pb.Usage) -> list[Chunk]:
        index = self.running_index(event)
        if index not in self._open:
            self._running.remove(index)
            return self._add_usage(usage)
        if event.reason == pb.FINISH_REASON_CANCELLED:
            message = "the engine aborted the request"
            raise RequestError(ErrorKind.INCOMPLETE, message, may_be_fatal=True)
        if event.reason not in _FINISH_REASONS:
            raise violation("a finish has no known reason")
        self._running.remove(index)
        matched = event.stop_match.WhichOneof("match")
        stop = getattr(event.stop_match, matched) if matched else None
        return self._end_choice(index, _FINISH_REASONS[event.reason], stop, usage)

    def _end_choice(
        self, index: int, finish_reason: str, stop: int | str | None, usage: pb.Usage
    ) -> list[Chunk]:
        plan = self.plan
        if plan.prompt_logprobs is not None and self._prompt_logprobs is None:
            raise violation("the requested prompt logprobs did not come")
        if stop in plan.trimmed_ids and index in self.held:
            del self.held[index]
            self._open[index] -= 1
        chunk = self._close(index, finish_reason, usage)
        if isinstance(stop, str):
            chunk["stop_reason"] = stop
        elif stop is not None and stop not in plan.eos_ids:
            chunk["stop_reason"] = plan.stop_names.get(stop, stop)
        # A decode leg has the prefill's figures already.
        if self._open or not self._running or plan.handoff:
            return [chunk]
        self.lacks_usage = chunk
        self.complete = False
        return []

    def _add_usage(self, usage: pb.Usage) -> list[Chunk]:
        if self._running or not (chunk := self.lacks_usage):
            return []
        count = chunk["completion_usage"]["completion_tokens"]
        chunk["completion_usage"] = self._usage(count, usage)
        return self.end("length")

    def _close(self, index: int, finish_reason: str, usage: pb.Usage) -> Chunk:
        self._fast_path = False
        chunk = self.held.pop(index, None) or {"token_ids": [], "index": index}
        chunk["finish_reason"] = finish_reason
        # The frontend adds up the choices, so each reports its own count, not the engine's total.
        chunk["completion_usage"] = self._usage(self._open.pop(index), usage)
        self.complete = not self._open
        # The frontend reads these only from a finish, and skips that of a choice it ended itself.
        is_first = len(self._open) == self.plan.choices - 1
        wanted = self.plan.prompt_logprobs is not None and (is_first or self.complete)
        if wanted and self._prompt_logprobs is not None:
            chunk["engine_data"] = {"prompt_logprobs": self._prompt_logprobs}
        return chunk

    def _usage(self, completion_tokens: int, reported: pb.Usage) -> dict[str, Any]:
        # With media, only the engine knows the prompt's length.
        self.prompt_tokens = prompt_tokens = reported.prompt_tokens or self.prompt_tokens
        usage: dict[str, Any] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": min(prompt_tokens + completion_tokens, 2**32 - 1),
        }
        cached = None
        if handoff := self.plan.handoff:
            # A decode engine counts the transferred blocks as hits.
            cached = handoff.cached_tokens
        elif reported.HasField("cached_prompt_tokens"):
            cached = reported.cached_prompt_tokens
        self.cached_tokens = min(self.cached_tokens if cached is None else cached, prompt_tokens)
        if cached is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        return usage

"""Logprobs in the shapes that Dynamo's frontend reads."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.model.tokenizer import Vocabulary
from sidecar.worker.translate.errors import ErrorKind, RequestError, violation

# TensorRT-LLM's own floor. JSON has no infinity.
FLOOR = -9999.0
# About half a millisecond of work.
_ENTRIES_PER_TURN = 200
_TURN_PAUSE_SECS = 0.00002


def finite(logprob: float) -> float:
    if FLOOR <= logprob <= 0:
        return logprob
    if not logprob < math.inf:
        error = RequestError(ErrorKind.FAILED, f"the engine gives a logprob of {logprob}")
        error.is_nan = True
        raise error
    return 0.0 if logprob > 0 else FLOOR


def chosen_logprob(token: pb.TokenInfo) -> float:
    if not token.HasField("logprob"):
        raise violation("a token has no logprob, although logprobs were requested")
    return finite(token.logprob)


def refuse_nan(tokens: Iterable[pb.TokenInfo]) -> None:
    """Before any of them counts as made, since a request without a token can go to a peer."""
    for token in tokens:
        finite(token.logprob)


def candidates(token: pb.TokenInfo, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """The engine's candidates, or else the chosen token. The frontend fills in their text."""
    entries: Sequence[pb.LogProb | pb.TokenInfo] = token.candidates[:] or [token]
    found: list[dict[str, Any]] = [
        {"rank": entry.rank, "token_id": entry.token_id, "logprob": finite(entry.logprob)}
        for entry in entries
    ]
    for entry in found:
        # For a part of a character, the frontend would give the bytes of U+FFFD.
        if own := vocabulary.partial_characters.get(entry["token_id"]):
            entry |= {"token": own.decode(errors="replace"), "bytes": list(own)}
    return found


class Positions(Sequence[Any]):
    """A prompt's logprobs, each position made only when Dynamo reads it.

    All at once they would take twenty times the memory of the engine's message. Dynamo reads them
    in one call, which must not be on the event loop, and which this makes let other threads run.
    """

    def __init__(self, count: int, top_n: int, make: Callable[[int], Any]) -> None:
        self._places = range(count)
        self._per_turn = max(1, _ENTRIES_PER_TURN // (top_n + 1))
        self._make = make

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        place = self._places[index]
        if place % self._per_turn == self._per_turn - 1:
            time.sleep(_TURN_PAUSE_SECS)
        return self._make(place)


def prompt_logprobs(prompt: pb.PromptOutput, top_n: int) -> Positions:
    """For each prompt position, its token and candidates by id. The first has no context."""
    tokens = prompt.tokens
    for token in islice(tokens, 1, None):
        chosen_logprob(token)

    def position(place: int) -> dict[str, Any] | None:
        token = tokens[place]
        entries: list[pb.LogProb | pb.TokenInfo] = [token, *(token.candidates if top_n else ())]
        return {str(entry.token_id): _prompt_entry(entry) for entry in entries} if place else None

    return Positions(len(tokens), top_n, position)


def _prompt_entry(entry: pb.LogProb | pb.TokenInfo) -> dict[str, Any]:
    described: dict[str, Any] = {"logprob": finite(entry.logprob)}
    if entry.HasField("rank"):
        described["rank"] = entry.rank
    if entry.token:
        described["decoded_token"] = entry.token
    return described

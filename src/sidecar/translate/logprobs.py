"""Logprobs in the shapes that Dynamo's frontend reads."""

from collections.abc import Sequence
from typing import Any

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.translate.errors import violation

# TensorRT-LLM's own floor. JSON has no infinity.
FLOOR = -9999.0


def finite(logprob: float) -> float:
    if FLOOR <= logprob <= 0:
        return logprob
    return 0.0 if logprob > 0 else FLOOR


def chosen_logprob(token: pb.TokenInfo) -> float:
    if not token.HasField("logprob"):
        raise violation("a token has no logprob, although logprobs were requested")
    return finite(token.logprob)


def candidates(token: pb.TokenInfo) -> list[dict[str, Any]]:
    """The engine's candidates, or else the chosen token. The frontend fills in their text."""
    entries: Sequence[pb.LogProb | pb.TokenInfo] = token.candidates[:] or [token]
    return [
        {"rank": entry.rank, "token_id": entry.token_id, "logprob": finite(entry.logprob)}
        for entry in entries
    ]


def prompt_logprobs(prompt: pb.PromptOutput, top_n: int) -> list[dict[str, Any] | None]:
    """For each prompt position, its token and candidates by id. The first has no context."""
    positions: list[dict[str, Any] | None] = [None]
    for token in prompt.tokens[1:]:
        chosen_logprob(token)
        entries: list[pb.LogProb | pb.TokenInfo] = [token, *(token.candidates if top_n else ())]
        positions.append({str(entry.token_id): _prompt_entry(entry) for entry in entries})
    return positions


def _prompt_entry(entry: pb.LogProb | pb.TokenInfo) -> dict[str, Any]:
    described: dict[str, Any] = {"logprob": finite(entry.logprob)}
    if entry.HasField("rank"):
        described["rank"] = entry.rank
    if entry.token:
        described["decoded_token"] = entry.token
    return described

"""Helps the frontend's reasoning parser to find the markers in an answer's chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate.reasoning import PARSERS

Chunk = dict[str, Any]
PER_TOKEN_KEYS = ("token_ids", "log_probs", "top_logprobs")


@dataclass(frozen=True)
class Markers:
    # An end marker to put before an answer whose constraint leaves the model no way to write it.
    missing_end: str | None = None
    # Whether a token's text ends with the first character of a marker. The parser misses the
    # marker if a chunk ends there, so such a token waits for the next.
    may_start_one: Callable[[int], bool] | None = None


def markers_for(settings: EngineSettings, missing_end: str | None) -> Markers | None:
    parser = PARSERS.get(settings.reasoning_parser or "")
    vocabulary = settings.vocabulary
    if parser and vocabulary.decoder and parser.end not in vocabulary.added_texts:
        return Markers(missing_end, partial(vocabulary.ends_with, parser.end[0]))
    return Markers(missing_end) if missing_end else None


class MarkerFilter:
    """Stands between one answer and its sink, and helps the frontend to find the markers."""

    def __init__(self, markers: Markers, put: Callable[[Chunk], int]) -> None:
        self._markers = markers
        self._put = put
        self._begun: set[int] = set()
        self._waiting: dict[int, Chunk] = {}

    def put(self, chunk: Chunk) -> int:
        index = chunk["index"]
        if index not in self._begun and (end := self._markers.missing_end):
            self._begun.add(index)
            self._put({"token_ids": [], "text": end, "index": index})
        for key, earlier in self._waiting.pop(index, {}).items():
            chunk[key] = earlier + chunk.get(key, [])
        may_start_one = self._markers.may_start_one
        if may_start_one and "finish_reason" not in chunk and may_start_one(chunk["token_ids"][-1]):
            self._waiting[index] = {k: [chunk[k].pop()] for k in PER_TOKEN_KEYS if k in chunk}
            if not chunk["token_ids"]:
                return 0
        return self._put(chunk)

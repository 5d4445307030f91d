"""Reads some of an answer's tokens in the frontend's stead.

The frontend takes a chunk's `text` as it is: it does not decode that chunk's tokens, and looks for
no stop string in it. The tokens still count, and a request that migrates goes on behind them.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

from sidecar.worker.model.reasoning_parsers import PARSERS, Parser
from sidecar.worker.model.tokenizer import Detokenizer, Vocabulary

HARMONY_TOOLS = "harmony"
HARMONY_THINKING = "gpt_oss"
# Dynamo's own parsers for gpt-oss download a vocabulary, and lose calls. The frontend gets these.
# They take no plain JSON for a call, and their markers are rare in any text.
HARMONY_STAND_INS: dict[str | None, str] = {HARMONY_TOOLS: "kimi_k2", HARMONY_THINKING: "kimi"}
BEFORE_NAME = "<|tool_call_begin|>functions."
_CALL_START = f"<|tool_calls_section_begin|>{BEFORE_NAME}{{}}:{{}}<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|><|tool_calls_section_end|>"
# In arguments, a marker can only be a part of a JSON string.
_ESCAPES = str.maketrans({"<": r"\u003c", "◁": r"\u25c1"})
_THOUGHT = PARSERS[HARMONY_STAND_INS[HARMONY_THINKING]]
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_Maker = Callable[[], Detokenizer | None]
_FUNCTION = re.compile(r'to=functions\.([^\s<"\\]+)')


@dataclass(frozen=True)
class Notation:
    """How a worker reads and constrains its model's answers. Prefill workers go by decode's."""

    is_harmony: bool = False
    # Tokens that the template writes only for a chat with tools, and the first text of any call.
    tools_sign: tuple[int, ...] = ()
    call_start: str = ""


class Reader(Protocol):
    """Of one choice."""

    def leaves(self, ids: Sequence[int]) -> bool:
        """Whether all of these are sure to be the frontend's, so that they need no reading."""

    def text_of(self, token: int) -> str | None:
        """None for a token that the frontend is to decode."""

    def ending(self) -> str:
        """What is still owed when the model has stopped."""


class ThoughtReader:
    """Reads up to the first character of the answer, so that no stop string applies before it."""

    def __init__(
        self, parser: Parser, detokenizer: _Maker, stop_ids: frozenset[int], *, is_open: bool
    ) -> None:
        self._parser = parser
        self._decode = detokenizer()
        self._stop_ids = stop_ids
        self._is_open = is_open
        self._start = "" if is_open else parser.start.strip()
        self._seen = ""
        self._is_in_character = False
        self._is_over = False

    def leaves(self, ids: Sequence[int]) -> bool:
        return self._is_over

    def text_of(self, token: int) -> str | None:
        if self._is_over or not self._decode or token in self._stop_ids:
            return None
        text = self._decode(token)
        was_in_character = self._is_in_character
        self._is_in_character = not text
        self._seen = (self._seen + text).lstrip()
        if self._start and self._seen.startswith(self._start):
            self._is_open = True
            self._start = ""
        if self._is_open:
            _, end, rest = self._seen.partition(self._parser.end)
            self._is_open = not end
            self._seen = rest if end else self._seen[-len(self._parser.end) :]
            return text
        self._is_over = not self._start.startswith(self._seen)
        return None if self._is_over and not was_in_character else text

    def ending(self) -> str:
        return ""


def harmony_markers(vocabulary: Vocabulary) -> dict[int, str]:
    """Empty for a model that has not all of them."""
    found = {n: t.content for n, t in vocabulary.added.items() if t.content in _HARMONY_MARKERS}
    return found if len(found) == len(_HARMONY_MARKERS) and vocabulary.decoder else {}


class HarmonyReader:
    """Gives gpt-oss's messages the markers of HARMONY_STAND_INS.

    A message is a header, `<|message|>`, a body and an end. The header names a channel, and before
    or behind that a call's recipient.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        markers: dict[int, str],
        begun: Sequence[int],
        *,
        reads_thoughts: bool = False,
    ) -> None:
        """`begun` is the prompt's last message."""
        assert vocabulary.decoder
        self._vocabulary = vocabulary
        self._markers = markers
        self._decode = vocabulary.decoder.detokenizer((), skip_special=True)
        # The bodies that no stop string may end, by what closes them.
        self._read = (_CALL_END, _THOUGHT.end) if reads_thoughts else (_CALL_END,)
        self._is_empty = True
        # None in a body.
        self._header: list[int] | None = []
        self._closing = ""
        for token in begun:
            self.text_of(token)

    def leaves(self, ids: Sequence[int]) -> bool:
        is_plain = self._header is None and self._closing not in self._read
        return is_plain and self._markers.keys().isdisjoint(ids)

    def text_of(self, token: int) -> str | None:
        marker = self._markers.get(token)
        if self._header is None and not marker:
            self._is_empty = False
            if self._closing == _CALL_END:
                return self._decode(token).translate(_ESCAPES)
            return self._decode(token) if self._closing in self._read else None
        if self._header is None or marker in _HARMONY_MARKERS[3:]:
            owed = self.ending()
            self._header = [token]
            return owed
        if marker != "<|message|>":
            self._header.append(token)
            return ""
        header = self._vocabulary.text(self._header)
        self._header = None
        self._is_empty = True
        if function := _FUNCTION.search(header):
            self._closing = _CALL_END
            # The number makes the call's id.
            return _CALL_START.format(function[1], secrets.randbelow(10**9))
        # No client has offered any other recipient, such as the browser that the model knows of.
        if "<|channel|>analysis" in header or "to=" in header:
            self._closing = _THOUGHT.end
            return _THOUGHT.start
        return ""

    def ending(self) -> str:
        owed = "{}" * (self._is_empty and self._closing == _CALL_END) + self._closing
        self._closing = ""
        if self._header and "<|channel|>" not in (header := self._vocabulary.text(self._header)):
            # The model has answered with no header at all.
            owed = header.rpartition("|>")[2].removeprefix("assistant")
            self._header = []
        return owed


def with_texts(chunk: dict[str, Any], reader: Reader, vocabulary: Vocabulary) -> Iterator[Any]:
    """The chunk in parts, each with only tokens that the reader has read, or only others."""
    ids = chunk["token_ids"]
    texts = [reader.text_of(token) for token in ids]
    per_token: dict[str, Any] = {
        key: chunk.pop(key) for key in ("token_ids", "log_probs", "top_logprobs") if key in chunk
    }
    parts = []
    for is_read, run in groupby(range(len(ids)), lambda place: texts[place] is not None):
        places = list(run)
        span = slice(places[0], places[-1] + 1)
        part = {key: values[span] for key, values in per_token.items()}
        if is_read:
            part["text"] = "".join(filter(None, texts[span]))
        if is_read and "log_probs" in part:
            part["tokens"] = [vocabulary.text([token]) for token in ids[span]]
        parts.append(part)
    if chunk.get("finish_reason") == "stop" and (owed := reader.ending()):
        parts.append({"token_ids": [], "text": owed})
    *earlier, last = parts or [per_token]
    yield from ({"index": chunk["index"], **part} for part in earlier)
    yield chunk | last

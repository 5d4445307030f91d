"""The text of a model's tokens, for the few places where the sidecar must read any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import msgspec

# The frontend decodes an answer as the sequel of this many tokens of the prompt.
CONTEXT_TOKENS = 5
UNREADABLE = "\ufffd"

Detokenizer = Callable[[int], str]


class AddedToken(msgspec.Struct):
    content: str
    id: int = 0
    # Decoding leaves a special token out of the text, unless the request says otherwise.
    special: bool = False


class Decoder(Protocol):
    def text(self, ids: Sequence[int]) -> str: ...

    def detokenizer(self, prompt: Sequence[int], *, skip_special: bool) -> Detokenizer:
        """Gives the text that each next token adds after `prompt`."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    added: dict[int, AddedToken] = field(default_factory=dict)
    # None for a tiktoken model, of which only the added tokens are known.
    decoder: Decoder | None = None

    @cached_property
    def special_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in self.added.items() if token.special}

    @cached_property
    def added_texts(self) -> frozenset[str]:
        return frozenset(token.content for token in self.added.values())

    def ends_with(self, ending: str, token: int) -> bool:
        return self.text([token]).endswith(ending)

    def text(self, ids: Sequence[int]) -> str:
        """With the special tokens."""
        if self.decoder:
            return self.decoder.text(ids)
        return "".join(self.added[id].content if id in self.added else UNREADABLE for id in ids)

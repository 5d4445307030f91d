"""The text of a model's tokens, for the few places where the sidecar must read any."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# The frontend decodes an answer as the sequel of this many tokens of the prompt.
CONTEXT_TOKENS = 5
_UNREADABLE = "\ufffd"

Detokenizer = Callable[[int], str]


class AddedToken(msgspec.Struct):
    content: str
    id: int = 0
    # Decoding leaves a special token out of the text, unless the request says otherwise.
    special: bool = False


class _AddedTokens(msgspec.Struct):
    added_tokens: list[AddedToken] = []
    added_tokens_decoder: dict[int, AddedToken] = {}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    added: dict[int, AddedToken] = field(default_factory=dict)
    # None for a tiktoken model, of which only the added tokens are known.
    tokenizer: Tokenizer | None = None

    @classmethod
    def read(cls, folder: Path) -> "Vocabulary":
        """A broken file counts as missing here, since the frontend reports it."""
        added: dict[int, AddedToken] = {}
        for name in ("tokenizer_config.json", "tokenizer.json"):
            with suppress(OSError, msgspec.DecodeError):
                listed = msgspec.json.decode((folder / name).read_bytes(), type=_AddedTokens)
                added |= listed.added_tokens_decoder | {t.id: t for t in listed.added_tokens}
        with suppress(Exception):  # the library raises plain ones
            return cls(added, _read_decoder(folder / "tokenizer.json"))
        return cls(added)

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
        if self.tokenizer:
            return str(self.tokenizer.decode(list(ids), skip_special_tokens=False))
        return "".join(self.added[id].content if id in self.added else _UNREADABLE for id in ids)

    def detokenizer(self, prompt: Sequence[int], *, skip_special: bool) -> Detokenizer:
        """Gives the text that each next token adds after `prompt`. It needs the tokenizer."""
        tokenizer = self.tokenizer
        assert tokenizer
        context = list(prompt[-CONTEXT_TOKENS:])
        # After half a character, the stream would repeat the text of its context.
        if self.text(context).endswith(_UNREADABLE):
            context = []
        stream = DecodeStream(context, skip_special_tokens=skip_special)

        def step(token: int) -> str:
            nonlocal stream
            try:
                return str(stream.step(tokenizer, token) or "")
            except Exception:  # bytes that are not UTF-8 can change text that it has given already
                stream = DecodeStream(skip_special_tokens=skip_special)
                return _UNREADABLE

        return step


def _read_decoder(path: Path) -> Tokenizer:
    """Without the merges, which only encoding needs, and which take most of the memory."""
    parts = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
    if "merges" in model:
        model["merges"] = msgspec.Raw(b"[]")
    return Tokenizer.from_buffer(msgspec.json.encode({**parts, "model": model}))

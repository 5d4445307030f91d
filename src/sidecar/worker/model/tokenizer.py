"""The text of a model's tokens, for the few places where the sidecar must read any.

It works with version 0 or 1 of the tokenizers library.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sidecar.common import printable
from sidecar.worker.model.sources import ModelUnusable, read_json

# The frontend decodes an answer as the sequel of this many tokens of the prompt.
CONTEXT_TOKENS = 5
UNREADABLE = "\ufffd"

Detokenizer = Callable[[int], str]
NO_TOKENIZER_FILE = (
    "the model has no tokenizer.json, so stop strings are sought in the engine's own text, an "
    "answer that ends on one may lack cached_tokens, and thinking before a constraint works only "
    "where each of its markers is one token; add that file, or pass --tokenizer"
)


class AddedToken(msgspec.Struct):
    content: str
    id: int = 0
    # Decoding leaves a special token out of the text, unless the request says otherwise.
    special: bool = False


@dataclass(frozen=True, eq=False)
class Vocabulary:
    added: dict[int, AddedToken] = field(default_factory=dict)
    # None for a tiktoken model, of which only the added tokens are known.
    decoder: "Decoder | None" = None
    # As far as config.json says.
    size: int | None = None
    bos_id: int | None = None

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


class _AddedTokens(msgspec.Struct):
    added_tokens: list[AddedToken] | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None


class Decoder:
    def __init__(self, content: bytes) -> None:
        """Leaves out the merges, which only encoding needs, and which take most of the memory."""
        parts = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.get("model", b"{}"), type=dict[str, msgspec.Raw])
        if "merges" in model:
            model["merges"] = msgspec.Raw(b"[]")
        loaded: Any = Tokenizer.from_str(msgspec.json.encode({**parts, "model": model}).decode())
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def detokenizer(self, prompt: Sequence[int], *, skip_special: bool) -> Detokenizer:
        """Gives the text that each next token adds after `prompt`."""
        # After half a character, the stream would repeat the text of its context.
        context = [] if self.text(prompt).endswith(UNREADABLE) else list(prompt)
        advance = self._stream(context, skip_special)

        def step(token: int) -> str:
            nonlocal advance
            try:
                return advance(token) or ""
            except Exception as error:
                # Bytes that are not UTF-8 can change text that the stream has given already.
                if "Invalid prefix" not in str(error):
                    raise
                advance = self._stream([], skip_special)
                return UNREADABLE

        return step

    def _stream(self, context: list[int], skip_special: bool) -> Callable[[int], str | None]:
        if hasattr(self._tokenizer, "decode_stream"):
            return self._tokenizer.decode_stream(context, skip_special).step  # type: ignore[no-any-return]
        return partial(DecodeStream(context, skip_special).step, self._tokenizer)


def read_vocabulary(folder: Path) -> Vocabulary:
    added: dict[int, AddedToken] = {}
    decoder = None
    for path in filter(Path.exists, (folder / "tokenizer_config.json", folder / "tokenizer.json")):
        try:
            content = path.read_bytes()
            listed = msgspec.json.decode(content, type=_AddedTokens)
            added |= listed.added_tokens_decoder or {t.id: t for t in listed.added_tokens or ()}
            decoder = Decoder(content) if path.name == "tokenizer.json" else None
        except Exception as error:
            # Version 0 of the library raises a plain Exception.
            expected = (OSError, ValueError, msgspec.DecodeError)
            if type(error) is not Exception and not isinstance(error, expected):
                raise
            raise ModelUnusable(
                f"cannot read {path} ({printable(error, 300)})",
                "fetch or correct that file. A new kind of tokenizer may need a later tokenizers "
                f"than {version('tokenizers')}",
            ) from error
    config = read_json(folder / "config.json")
    if isinstance(text_config := config.get("text_config"), dict):
        config |= text_config
    numbers = (config.get(key) for key in ("vocab_size", "bos_token_id"))
    return Vocabulary(added, decoder, *(n if type(n) is int else None for n in numbers))

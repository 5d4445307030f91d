"""The text of a model's tokens, for the few places where the sidecar must read any.

It works with version 0 or 1 of the tokenizers library.
"""

from collections.abc import Callable, Iterator, Sequence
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
    # The bytes of each token that is no whole text by itself.
    partial_characters: dict[int, bytes] = field(default_factory=dict)

    @cached_property
    def special_ids(self) -> dict[str, int]:
        return {token.content: id for id, token in self.added.items() if token.special}

    @cached_property
    def tools_mark(self) -> list[int]:
        """Special tokens that start no real prompt, not even a load test's run of one id."""
        return sorted(self.special_ids.values())[1::-1] * 2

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


class _Pieces(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}


class _Spelling(msgspec.Struct):
    model: _Pieces
    decoder: Any = None


def _partial_characters(content: bytes) -> Iterator[tuple[int, bytes]]:
    """A tokenizer spells a byte either as <0xF0>, or as one letter of GPT-2's alphabet."""
    spelling = msgspec.json.decode(content, type=_Spelling)
    vocab = spelling.model.vocab
    pieces = vocab if isinstance(vocab, dict) else {row[0]: n for n, row in enumerate(vocab)}
    if "ByteLevel" not in str(spelling.decoder):
        spelled = ((f"<0x{byte:02X}>", byte) for byte in range(128, 256))
        yield from ((pieces[text], bytes([byte])) for text, byte in spelled if text in pieces)
        return
    unprintable = [*range(33), *range(127, 161), 173]
    bytes_of_letters = dict(enumerate(unprintable, start=256))
    for piece, token in pieces.items():
        if not piece.isascii():
            own = piece.translate(bytes_of_letters).encode("latin-1", "ignore")
            if UNREADABLE in own.decode(errors="replace"):
                yield token, own


def read_vocabulary(folder: Path) -> Vocabulary:
    added: dict[int, AddedToken] = {}
    decoder = None
    partial_characters = {}
    for path in filter(Path.exists, (folder / "tokenizer_config.json", folder / "tokenizer.json")):
        try:
            content = path.read_bytes()
            listed = msgspec.json.decode(content, type=_AddedTokens)
            added |= listed.added_tokens_decoder or {t.id: t for t in listed.added_tokens or ()}
            if path.name == "tokenizer.json":
                decoder = Decoder(content)
                partial_characters = dict(_partial_characters(content))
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
    size, bos_id = (number if type(number) is int else None for number in numbers)
    return Vocabulary(added, decoder, size, bos_id, partial_characters)

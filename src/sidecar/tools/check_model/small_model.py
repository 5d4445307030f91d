"""A copy of a model's folder whose tokenizer has only its added tokens, and one for each byte.

The frontend loads a tokenizer for each parser that is tried, and a real one takes 100 MB. With this
one it still treats special tokens as it would, and a prompt's text can be read back exactly.
"""

import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from sidecar.tools.check_model.reference import read_json
from sidecar.worker.model.tokenizer import AddedToken

_KEPT_FILES = ("*config.json", "chat_template.*", "special_tokens_map.json")


def _ids_in(given: object) -> list[int]:
    listed = given if isinstance(given, list) else [given]
    return [number for number in listed if isinstance(number, int)]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the start that the two have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


class SmallModel:
    def __init__(self, source: Path, added: Mapping[int, AddedToken], folder: Path) -> None:
        self.folder = folder
        self.config = read_json(source / "config.json")
        configs = self.config, read_json(source / "generation_config.json")
        end_ids = {number for config in configs for number in _ids_in(config.get("eos_token_id"))}
        # The frontend ends an answer at these.
        self.end_tokens = [added[number].content for number in end_ids & added.keys()]
        self._ids = {token.content: number for number, token in added.items() if token.content}
        self._texts = {number: text for text, number in self._ids.items()}
        self._first_byte = max({0, *end_ids, *added}) + 1
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._added_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        folder.mkdir()
        for path in (path for pattern in _KEPT_FILES for path in source.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
        self._write_tokenizer(added)

    def _write_tokenizer(self, added: Mapping[int, AddedToken]) -> None:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        of_bytes = {f"<0x{byte:02X}>": self._first_byte + byte for byte in range(256)}
        vocabulary = self._ids | of_bytes
        fields = {
            "version": "1.0",
            "added_tokens": [
                {"id": number, "content": text, "special": added[number].special, **flags}
                for number, text in sorted(self._texts.items())
            ],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
            "decoder": {"type": "ByteFallback"},
        }
        (self.folder / "tokenizer.json").write_text(json.dumps(fields))

    def pieces(self, text: str) -> list[str]:
        """Added tokens, words and the spaces between, which is about how an engine sends them."""
        parts = self._added_token.split(text)
        split = ([part] if part in self._ids else re.split(r"(\s)", part) for part in parts)
        return [piece for pieces in split for piece in pieces if piece]

    def chunks(self, text: str) -> list[list[int]]:
        return [
            [self._ids[piece]]
            if piece in self._ids
            else [self._first_byte + b for b in piece.encode()]
            for piece in self.pieces(text)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        def content(number: int) -> bytes:
            text = self._texts.get(number)
            return text.encode() if text else bytes([number - self._first_byte])

        return b"".join(map(content, ids)).decode()

"""What a model would write: an assistant's turn with known thinking and calls, by its template.

The frontend loads a tokenizer for each parser that is tried, and a real one takes 100 MB. So it is
given a SmallModel. It still treats special tokens as it would, and a prompt can be read back.
"""

import json
import re
import shutil
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sidecar.worker.model import chats
from sidecar.worker.model.chats import Call, Json
from sidecar.worker.model.reasoning_parsers import PARSERS
from sidecar.worker.model.sources import read_json
from sidecar.worker.model.tokenizer import AddedToken

_KEPT_FILES = ("*config.json", "chat_template.*", "special_tokens_map.json")
# Gives a request's prompt, or None. The second argument asks for the start of an answer behind it.
Render = Callable[[Json, bool], Awaitable[str | None]]


def _ids_in(given: object) -> list[int]:
    listed = given if isinstance(given, list) else [given]
    return [number for number in listed if isinstance(number, int)]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the start that the two have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


class SmallModel:
    """A copy of a model whose tokenizer has only its added tokens, and one for each byte."""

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


@dataclass(frozen=True)
class Turn:
    name: str
    request: Json
    # What the engine sends.
    text: str
    # What the client must get.
    thought: str = ""
    content: str = ""
    calls: Sequence[Call] = ()


def _asking(thinking: bool | None) -> Json:
    # Mistral's parser runs only for a request with an effort.
    effort = {"reasoning_effort": "high"} if thinking else {}
    return {"messages": [chats.USER], **chats.thinking(thinking), **effort}


class TurnWriter:
    def __init__(self, model: SmallModel, render: Render, source: str) -> None:
        self._model = model
        self._render = render
        self._source = source
        # What stands before and behind a thought, if the model thinks.
        self._markers: tuple[str, str] | None = None

    async def thinking_turns(self) -> list[Turn]:
        """None at all if the model does not think. The first has a thought."""
        self._markers = await self._find_markers()
        modes = {"on": True, "unset": None, "off": False}
        prompts = {on: await self._render(_asking(on), True) for on in modes.values()}
        turns = []
        for label, on in modes.items():
            is_on = prompts[on] == prompts[True]
            # A template without a switch has no "off".
            if on is False and is_on:
                continue
            for thought in (chats.THOUGHT, "") if is_on else ("",):
                name = f"{'a' if thought else 'no'} thought with thinking {label}"
                turns.append(await self._turn(name, _asking(on), thought, chats.ANSWER, ()))
        return [turn for turn in turns if turn] if turns[0] else []

    async def calling_turns(self) -> list[Turn]:
        """None at all if the template writes no calls. The first is the simplest."""
        kinds: dict[str, list[Call]] = {
            "one call": [chats.CALL],
            "several calls": [chats.CALL, chats.SECOND_CALL],
            "nested values": [chats.NESTED_CALL],
            "no arguments": [chats.BARE_CALL],
            "an answer without a call": [],
        }
        request = _asking(True) | {"tools": chats.TOOLS}
        turns = [
            await self._turn(name, request, chats.THOUGHT, "" if calls else chats.ANSWER, calls)
            or await self._turn(name, request, "", "" if calls else chats.ANSWER, calls)
            for name, calls in kinds.items()
        ]
        return [turn for turn in turns if turn] if turns[0] else []

    async def _find_markers(self) -> tuple[str, str] | None:
        written = await self._written(_asking(True), chats.THOUGHT, chats.ANSWER, ())
        prompt, text = written or ("", "")
        before, found, after = text.partition(chats.THOUGHT)
        if found and chats.ANSWER in after:
            # If the prompt has opened the block, its last word has done so.
            opening = before.strip() or "".join(self._model.pieces(prompt.rstrip())[-1:])
            return opening, after.partition(chats.ANSWER)[0]
        # Many templates drop the thought of every past turn, and so name its end.
        known = (p for p in PARSERS.values() if p.end in self._source or p.end in prompt)
        return next(((parser.start, parser.end) for parser in known), None)

    async def _turn(
        self, name: str, request: Json, thought: str, content: str, calls: Sequence[Call]
    ) -> Turn | None:
        """None if the template cannot write it, or the model could not after that prompt."""
        written = await self._written(request, thought, content, calls)
        # Some templates write calls only for a turn whose content is null.
        if calls and not (written and calls[0][0] in written[1]):
            written = await self._written(request, thought, None, calls)
        if not written:
            return None
        prompt, text = written
        if self._markers:
            start, end = self._markers
            is_open = prompt.rstrip().endswith(start.strip())
            is_closed = bool(end.strip()) and prompt.rstrip().endswith(end.strip())
            if is_open != bool(thought) and (is_open or is_closed):
                return None
            if thought and thought not in text:
                # The template may have written an empty block.
                rest = text.partition(end.strip())[2] if end.strip() in text else text
                text = f"{'' if is_open else start}{thought}{end}{rest}"
        parts = [part for tool, given in calls for part in (tool, given.get("harbour", ""))]
        if not all(part in text for part in (thought, content, *parts)):
            return None
        return Turn(name, request, text, thought, content, calls)

    async def _written(
        self, request: Json, thought: str, content: str | None, calls: Sequence[Call]
    ) -> tuple[str, str] | None:
        """The prompt, and what the template writes behind it for that turn."""
        turn = chats.assistant(content, calls, thought)
        prompt = await self._render(request, True)
        whole = await self._render(request | {"messages": [chats.USER, turn]}, False)
        if prompt is None or whole is None:
            return None
        # From the question on, since a template may write an earlier part in another way by now.
        before, after = (
            self._model.pieces(t.rpartition(chats.QUESTION)[2]) for t in (prompt, whole)
        )
        shared = shared_length(before, after)
        # The answer may go on in the middle of the prompt's last word.
        is_sequel = "".join(after).startswith("".join(before))
        text = "".join(after)[len("".join(before if is_sequel else before[:shared])) :]
        ends = [at + len(end) for end in self._model.end_tokens if (at := text.find(end)) >= 0]
        return prompt, text[: min(ends, default=len(text))]

"""Finds a model's parsers: those under which the frontend gives its turns back as meant.

Where several fit, harder turns decide. After those, one wins that has a structural tag.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from sidecar.common import REPLY_SECS, SidecarError
from sidecar.dynamo_io.cards import Card
from sidecar.dynamo_io.offers import parser_names
from sidecar.worker.model import chats
from sidecar.worker.model.chats import Json
from sidecar.worker.model.private_frontend import PrivateFrontend
from sidecar.worker.model.readers import (
    HARMONY_STAND_INS,
    HarmonyReader,
    harmony_markers,
    with_texts,
)
from sidecar.worker.model.search.turns import SmallModel, Turn
from sidecar.worker.model.tokenizer import read_vocabulary


@dataclass(frozen=True)
class Fit:
    parser: str
    # The turns that do not come back right.
    failures: tuple[str, ...]
    # Whether the frontend can hold a forced call to the model's own notation.
    has_tag: bool = False

    @property
    def rank(self) -> tuple[int, bool]:
        return len(self.failures), not self.has_tag


def _understood(replies: list[Json]) -> tuple[str, str, list[tuple[str, object]]]:
    """The thought, the content and the calls that a client gets, streamed or not."""
    choices = (choice for reply in replies for choice in reply.get("choices", ()))
    parts = [choice.get("message") or choice.get("delta") or {} for choice in choices]
    calls: dict[int, list[str]] = {}
    for number, call in (
        pair for part in parts for pair in enumerate(part.get("tool_calls") or ())
    ):
        function = call.get("function") or {}
        known = calls.setdefault(call.get("index", number), ["", ""])
        known[0] += function.get("name") or ""
        known[1] += function.get("arguments") or ""
    return (
        "".join(part.get("reasoning_content") or "" for part in parts).strip(),
        "".join(part.get("content") or "" for part in parts).strip(),
        [(name, _parsed(arguments)) for name, arguments in calls.values()],
    )


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _call_starts(tag: object) -> Iterator[str]:
    """The first word of each part of a structural tag that begins a call."""
    parts = tag.values() if isinstance(tag, dict) else tag if isinstance(tag, list) else ()
    if isinstance(tag, dict) and chats.CALL[0] in str(tag.get("begin")):
        yield tag["begin"].split()[0]
    for part in parts:
        yield from _call_starts(part)


class ParserSearch:
    def __init__(self, frontend: PrivateFrontend, model: SmallModel, card: Card) -> None:
        self._frontend = frontend
        self._model = model
        self._card = card
        self._added: set[str] = set()
        self._vocabulary = read_vocabulary(model.folder)
        self._harmony = harmony_markers(self._vocabulary)

    async def reasoning(self, turns: Sequence[Turn], tool_parser: str | None) -> list[Fit]:
        names = self._candidates(turns, for_tools=False)
        fits = await asyncio.gather(*(self._try(name, tool_parser, name, turns) for name in names))
        return self._best_first(fits)

    async def tools(
        self, turns: Sequence[Turn], reasoning_parser: str | None, only: list[str | None] | None
    ) -> list[Fit]:
        names = [n for n in self._candidates(turns, for_tools=True) if not only or n in only]
        tries = (self._try(name, name, reasoning_parser, turns) for name in names)
        return self._best_first(await asyncio.gather(*tries))

    def _candidates(self, turns: Sequence[Turn], *, for_tools: bool) -> list[str]:
        names = parser_names(for_tools=for_tools) if turns else []
        return [name for name in names if (name in HARMONY_STAND_INS) == bool(self._harmony)]

    def _best_first(self, fits: Sequence[Fit | None]) -> list[Fit]:
        """Among equals, the name most like the model's type is the least surprising."""
        model_type = str(self._model.config.get("model_type"))

        def place(fit: Fit) -> tuple[object, ...]:
            is_kin = fit.parser[:3] == model_type[:3]
            likeness = is_kin * SequenceMatcher(None, fit.parser, model_type).ratio()
            is_alias = fit.parser == "default" or "-" in fit.parser
            return fit.rank, -likeness, is_alias, fit.parser

        return sorted(filter(None, fits), key=place)

    async def _try(
        self, parser: str, tool_parser: str | None, reasoning: str | None, turns: Sequence[Turn]
    ) -> Fit | None:
        """None if even the first turn does not come back."""
        name = f"{tool_parser}+{reasoning}"
        if name not in self._added:
            self._added.add(name)
            runtime: Json = {
                **self._card.runtime,
                "tool_call_parser": HARMONY_STAND_INS.get(tool_parser, tool_parser),
                "reasoning_parser": HARMONY_STAND_INS.get(reasoning, reasoning),
                "structural_tag": {} if tool_parser else None,
            }
            await self._frontend.add(replace(self._card, model_name=name, runtime=runtime))
        if not await self._frontend.loaded([name], 12 * REPLY_SECS):
            raise SidecarError(f"the frontend did not load {parser} in time", "try an idle host")
        failures = []
        for turn in turns:
            if not await self._comes_back(name, turn, reads_thought=reasoning is not None):
                if turn is turns[0]:
                    return None
                failures.append(turn.name)
        tag = await self._forced_tag(name, turns[0]) if turns[0].calls else None
        is_own = self._harmony or any(start in turns[0].text for start in _call_starts(tag))
        if tag and not is_own:
            failures.append("a forced call")
        return Fit(parser, tuple(failures), bool(tag))

    async def _comes_back(self, name: str, turn: Turn, *, reads_thought: bool) -> bool:
        for stream in (False, True):
            body = turn.request | {"stream": stream}
            exchange = await self._frontend.chat(name, body, self._chunks(turn))
            thought, content, calls = _understood(exchange.replies)
            # With no reasoning parser, a thought has to land in the content.
            is_judged = reads_thought or not turn.thought
            if calls != list(turn.calls) or (
                is_judged and (thought, content) != (turn.thought, turn.content)
            ):
                return False
        return True

    def _chunks(self, turn: Turn) -> list[Json]:
        """As a worker sends them."""
        chunks: list[Json] = [
            {"token_ids": ids, "index": 0} for ids in self._model.chunks(turn.text)
        ]
        chunks.append({"token_ids": [], "index": 0, "finish_reason": "stop"})
        if not self._harmony:
            return chunks
        reader = HarmonyReader(self._vocabulary, self._harmony, ())
        parts = (part for chunk in chunks for part in with_texts(chunk, reader, self._vocabulary))
        # The frontend would hold back the small model's bytes until the next marker.
        return [{"text": self._model.decode(part["token_ids"])} | part for part in parts]

    async def _forced_tag(self, name: str, turn: Turn) -> object:
        forced = await self._frontend.chat(name, turn.request | {"tool_choice": "required"})
        constraint = forced.request.get("sampling_options", {}).get("guided_decoding")
        return constraint and constraint.get("structural_tag")

"""Finds how the frontend must read a model's answers. It runs in a child, with a private frontend.

The serving process never imports this package. `defaults.py` starts the child.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sidecar.common import REPLY_SECS, SidecarError
from sidecar.dynamo_io.cards import Card
from sidecar.worker.model import chats
from sidecar.worker.model.private_frontend import Json, PrivateFrontend, tell_parent
from sidecar.worker.model.reasoning_parsers import PARSERS
from sidecar.worker.model.search.parsers import Fit, ParserSearch
from sidecar.worker.model.search.reference import CannotRender, Reference
from sidecar.worker.model.search.turns import SmallModel, Turn, TurnWriter
from sidecar.worker.model.templates import read_template
from sidecar.worker.model.tokenizer import read_vocabulary

# The names under which the frontend has the model's small copy, and the model itself.
SMALL = "small"
REAL = "real"
_SIGN_TOKENS = (32, 16, 8, 4)
_CLOSED = {"type": "object", "properties": {}, "additionalProperties": False}
_UNLIKE_CHATS: list[Json] = [
    {"messages": [chats.USER], "tools": chats.TOOLS},
    {
        "messages": [
            {"role": "system", "content": chats.INSTRUCTION},
            {"role": "user", "content": "1"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "x", "description": "y", "parameters": _CLOSED},
            }
        ],
        **chats.thinking(False),
    },
]
LOAD_SECS = 6 * REPLY_SECS
REASONING = "dyn_reasoning_parser"
TOOLS = "dyn_tool_call_parser"


def _runs(prompt: list[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(prompt[at : at + size]) for at in range(len(prompt) - size + 1)]


def best_of(fits: list[Fit], preferred: str | None) -> str | None:
    best = [fit.parser for fit in fits if len(fit.failures) == len(fits[0].failures)]
    return preferred if preferred in best else next(iter(best), None)


class Search:
    def __init__(self, job: Json) -> None:
        if not job.get("loads", True):
            raise SidecarError("that needs a folder for temporary files", "set TMPDIR to one")
        self.folder = folder = Path(job["folder"])
        template = read_template(folder, job["custom_template"])
        self.source = template.as_one if template else ""
        # None for a model whose prompts the frontend writes by itself.
        self.reference = Reference(folder, template) if template else None
        self.model = SmallModel(folder, read_vocabulary(folder).added, Path.home() / "small")
        self.card = Card(str(self.model.folder), SMALL, ("chat",), template=job["template_file"])
        self.frontend = PrivateFrontend()
        # Both by the name of the parser's setting.
        self.turns: dict[str, list[Turn]] = {}
        self.fits: dict[str, list[Fit]] = {REASONING: [], TOOLS: []}
        self.thinking_mode: str | None = None

    async def start(self) -> None:
        self.frontend.start()
        await self.frontend.add(self.card)
        await self.frontend.loaded([SMALL], LOAD_SECS)

    async def prompt(self, body: Json, name: str = SMALL) -> str | None:
        ids = (await self.frontend.chat(name, body)).request.get("token_ids")
        return self.model.decode(ids) if ids else None

    async def offers_tools(self) -> bool:
        prompt = await self.prompt({"messages": [chats.USER], "tools": chats.TOOLS})
        return chats.NESTED_CALL[0] in (prompt or "")

    async def run(
        self, preferred: Mapping[str, str | None], settled: Mapping[str, str | None]
    ) -> dict[str, str | None]:
        """Gives both parsers. A `preferred` one wins if it is as good as any, and a `settled` one
        is not sought."""

        def chosen(kind: str) -> str | None:
            return settled[kind] if kind in settled else best_of(self.fits[kind], preferred[kind])

        writer = TurnWriter(self.model, self._render, self.source)
        self.turns[REASONING] = thinking = await writer.thinking_turns()
        self.turns[TOOLS] = await writer.calling_turns()
        search = ParserSearch(self.frontend, self.model, await self._card_with_thinking_mode())
        if REASONING not in settled:
            self.fits[REASONING] = await search.reasoning(thinking, None)
        only = [settled[TOOLS]] if TOOLS in settled else None
        self.fits[TOOLS] = await search.tools(self.turns[TOOLS], chosen(REASONING), only)
        # Some notations are read only by the two parsers together.
        if REASONING not in settled and chosen(TOOLS) and not self.fits[REASONING]:
            self.fits[REASONING] = await search.reasoning(thinking, chosen(TOOLS))
        return {kind: chosen(kind) for kind in self.fits}

    async def start_of_calls(self, parsers: Mapping[str, str | None]) -> Json:
        """For a Notation. Under a parser with no tag, a forced call comes as a JSON schema too,
        and must not be widened."""
        if not any(fit.has_tag and fit.parser == parsers[TOOLS] for fit in self.fits[TOOLS]):
            return {}
        start = self.turns[TOOLS][0].text.rpartition(chats.CALL[0])[0]
        if reasoning := PARSERS.get(parsers[REASONING] or ""):
            start = start.rpartition(reasoning.end)[2]
        return {"call_start": start.lstrip(), "tools_sign": await self._tools_sign()}

    async def _tools_sign(self) -> list[int]:
        """A run of tokens that all kinds of chat with tools have, and none without."""

        async def prompt_of(body: Json) -> list[int]:
            return (await self.frontend.chat(REAL, body)).request.get("token_ids") or []

        await self.add_real_model()
        offered = [await prompt_of(body) for body in _UNLIKE_CHATS]
        plain = [await prompt_of({**body, "tools": None}) for body in _UNLIKE_CHATS]
        for size in _SIGN_TOKENS:
            first, *others = (_runs(prompt, size) for prompt in offered)
            shared = set(first).intersection(*others).difference(*(_runs(p, size) for p in plain))
            if found := [run for run in first if run in shared]:
                return list(found[len(found) // 2])
        return []

    async def add_real_model(self) -> None:
        await self.frontend.add(replace(self.card, model_path=str(self.folder), model_name=REAL))
        await self.frontend.loaded([REAL], LOAD_SECS)

    async def _render(self, body: Json, add_generation_prompt: bool) -> str | None:
        if not self.reference:
            return await self.prompt(body)
        with suppress(CannotRender):
            return self.reference.render(body, add_generation_prompt=add_generation_prompt)
        return None

    async def _card_with_thinking_mode(self) -> Card:
        """The template's own default is the mode that leaves the prompt as it is."""
        plain = {"messages": [chats.USER]}
        usual = await self.prompt(plain)
        for mode in ("enabled", "disabled") if usual else ():
            card = replace(self.card, runtime={"runtime_data": {"default_thinking_mode": mode}})
            await self.frontend.add(replace(card, model_name=mode))
            if (
                await self.frontend.loaded([mode], LOAD_SECS)
                and await self.prompt(plain, mode) == usual
            ):
                self.thinking_mode = mode
                return card
        return self.card


async def search_in_child(job: Json) -> None:
    search = Search(job)
    await search.start()
    found = await search.run({REASONING: job["hint"], TOOLS: None}, job["named"])
    # With nothing to try it on, a hint is taken only if it cannot mistake an answer for a thought.
    hinted = PARSERS.get(job["hint"])
    if hinted and not (
        hinted.starts_inside or search.turns[REASONING] or REASONING in job["named"]
    ):
        found[REASONING] = job["hint"]
    result = {
        "settings": found
        | {"dyn_default_thinking_mode": found[REASONING] and search.thinking_mode},
        "offers_tools": await search.offers_tools(),
        "thinks": bool(search.turns[REASONING]),
        "calls": await search.start_of_calls(found),
    }
    tell_parent(result=result)

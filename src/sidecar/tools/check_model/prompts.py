"""Whether the frontend takes what clients send, and makes the prompt that transformers makes."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass

from sidecar.common import SidecarError, printable
from sidecar.tools import CheckWarning, Finding
from sidecar.worker.model import chats
from sidecar.worker.model.chats import Json
from sidecar.worker.model.private_frontend import PrivateFrontend
from sidecar.worker.model.search import REAL, SMALL
from sidecar.worker.model.search.reference import CannotRender, Reference
from sidecar.worker.model.search.turns import SmallModel, shared_length

# For the top of a template. Both Jinjas can run it.
NULL_REMEDY = (
    "{%- set kept = namespace(all=[]) %}{% for m in messages %}"
    "{% set kept.all = kept.all + [dict(m, content=m.content or '')] %}{% endfor %}"
    "{% set messages = kept.all %}"
)
# The name under which the frontend has the model's own files.
_OTHER_TEMPLATE = "correct a copy of the template, and pass that as --custom-jinja-template"
_SHOWN_CHARACTERS = 30


@dataclass(frozen=True)
class _Case:
    body: Json
    # Each part of the request that the prompt must hold, by its name.
    parts: dict[str, str]
    # The same request as templates are usually given it. Its prompt is right too.
    usual: Json | None = None


def _cases() -> dict[str, _Case]:
    plain = {"messages": [chats.USER]}
    question = {"the question": chats.QUESTION}
    system = {"role": "system", "content": chats.INSTRUCTION}
    in_parts = {"role": "user", "content": [{"type": "text", "text": chats.QUESTION}]}
    call = {"the call": chats.CALL[1]["harbour"]}
    return {
        "plain chat": _Case(plain, question),
        "system message": _Case(
            {"messages": [system, chats.USER]}, {"the system message": chats.INSTRUCTION}
        ),
        "content as parts": _Case({"messages": [in_parts]}, question, plain),
        "tools": _Case(plain | {"tools": chats.TOOLS}, {"the tools": chats.NESTED_CALL[0]}),
        "tool results": _Case(chats.tool_turn(""), call | {"the result": chats.RESULT}),
        "call with null content": _Case(chats.tool_turn(None), call, chats.tool_turn("")),
        "thinking on": _Case(plain | chats.thinking(True), question),
        "thinking off": _Case(plain | chats.thinking(False), question),
    }


def _difference(ours: str, theirs: str) -> str:
    at = shared_length(ours, theirs)
    shown = slice(max(at - _SHOWN_CHARACTERS // 2, 0), at + _SHOWN_CHARACTERS)
    return f"the frontend writes {ours[shown]!r} where transformers writes {theirs[shown]!r}"


class PromptChecks:
    def __init__(
        self, frontend: PrivateFrontend, model: SmallModel, reference: Reference | None
    ) -> None:
        """There is no `reference` for a model whose prompts the frontend writes by itself."""
        self._frontend = frontend
        self._model = model
        self._reference = reference
        self._prompts: dict[str, str] = {}

    @property
    def offers_tools(self) -> bool:
        return chats.NESTED_CALL[0] in self._prompts.get("tools", "")

    async def run(self) -> AsyncIterator[Finding]:
        for name, case in _cases().items():
            try:
                yield Finding.of(name, "model", await self._check(name, case))
            except SidecarError as error:
                yield Finding.of(name, "model", error)

    async def _check(self, name: str, case: _Case) -> str:
        exchange = await self._frontend.chat(SMALL, case.body)
        if not exchange.request:
            raise self._explain_refusal(case, exchange.error)
        prompt = self._prompts[name] = self._model.decode(exchange.request["token_ids"])
        expected = list(self._expected(case))
        if lacking := [part for part, text in case.parts.items() if text not in prompt]:
            cause = f"the prompt lacks {' and '.join(lacking)}"
            lost = any(case.parts[part] in text for part in lacking for text in expected)
            if lost or "the question" in lacking:
                raise SidecarError(cause, _OTHER_TEMPLATE)
            remedy = "if clients send that, use another model or --custom-jinja-template"
            raise CheckWarning(f"{cause}, for which the template has no place", remedy)
        if expected and prompt not in expected:
            remedy = f"the model may answer a little differently; to be exact, {_OTHER_TEMPLATE}"
            raise CheckWarning(
                _difference(prompt, expected[0] if "tools" in case.body else expected[-1]), remedy
            )
        if not self._reference or not expected:
            return "works; transformers has no prompt for it to compare with"
        await self._compare_ids(case, self._reference.encode(prompt))
        if name == "thinking off" and prompt == self._prompts.get("thinking on"):
            return "the same prompt as with thinking on, since the template has no such switch"
        return "the same prompt as transformers makes"

    def _expected(self, case: _Case) -> Iterator[str]:
        for body in filter(None, (case.body, case.usual)) if self._reference else ():
            with suppress(CannotRender):
                assert self._reference
                yield self._reference.render(body)

    async def _compare_ids(self, case: _Case, theirs: list[int] | None) -> None:
        ours = (await self._frontend.chat(REAL, case.body)).request.get("token_ids", [])
        if theirs is not None and ours != theirs:
            at = shared_length(ours, theirs)
            raise SidecarError(
                f"the prompt's text is right, but from token {at} on the frontend makes the ids "
                f"{ours[at : at + 5]} of it, and transformers {theirs[at : at + 5]}",
                "save the tokenizer again with transformers, and pass that folder as --tokenizer",
            )

    def _explain_refusal(self, case: _Case, error: str | None) -> SidecarError:
        refusal = f"the frontend answers {printable(error, 200)}"
        if not self._reference:
            return SidecarError(refusal, "pass a template as --custom-jinja-template")
        try:
            expected = self._reference.render(case.body)
            cause = "although transformers renders it. The frontend's Jinja differs from Python's"
        except CannotRender as failure:
            expected = ""
            cause = f"since the template fails: {failure}"
        call = chats.CALL[1]["harbour"]
        with_empty = self._prompts.get("tool results")
        # A model without tools makes no calls that a client could send back.
        has_calls = self.offers_tools or call in expected + (with_empty or "")
        kind = CheckWarning if "tools" in case.body and not has_calls else SidecarError
        # An empty text would not do for a template that writes calls only beside a null.
        if case.usual and with_empty and (call in with_empty or call not in expected):
            remedy = (
                "pass a copy of the template as --custom-jinja-template, with this as its first "
                f"line: {NULL_REMEDY}"
            )
            return kind(f"{refusal}, since the template cannot take content that is null", remedy)
        return kind(f"{refusal}, {cause}", _OTHER_TEMPLATE)

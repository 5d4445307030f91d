"""The prompt that transformers' `apply_chat_template` makes, without importing that and PyTorch.

It is the same Jinja with the same settings. tests/e2e/test_check_model.py holds the two together.
"""

import json
import re
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from sidecar.common import SidecarError, printable
from sidecar.worker.model.chats import Json
from sidecar.worker.model.sources import read_json
from sidecar.worker.model.templates import ChatTemplate

# Generation tags only mark the assistant's tokens for training. A `with` block writes the same.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})")


class CannotRender(SidecarError):
    pass


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_parsed_arguments(message: Json) -> Json:
    def parsed(call: Json) -> Json:
        arguments = json.loads(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = list(map(parsed, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


class Reference:
    def __init__(self, folder: Path, template: ChatTemplate) -> None:
        self._folder = folder
        self._template = template
        self._config = read_json(folder / "tokenizer_config.json")
        named = read_json(folder / "special_tokens_map.json") | self._config
        self._tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._jinja.filters["tojson"] = _to_json
        self._jinja.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        self._compiled: dict[str, jinja2.Template] = {}

    def render(self, body: Json, *, add_generation_prompt: bool = True) -> str:
        """Most templates expect a call's arguments as an object, and some as OpenAI's text."""
        parsed = body | {"messages": list(map(_with_parsed_arguments, body["messages"]))}
        try:
            return self._render(parsed, add_generation_prompt)
        except CannotRender:
            return self._render(body, add_generation_prompt)

    def _render(self, body: Json, add_generation_prompt: bool) -> str:
        source = (body.get("tools") and self._template.tool_use) or self._template.default
        try:
            if source not in self._compiled:
                plain = _GENERATION_TAG.sub(r"\1with\2", source)
                self._compiled[source] = self._jinja.from_string(plain)
            return self._compiled[source].render(
                messages=body["messages"],
                tools=body.get("tools"),
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self._tokens,
                **body.get("chat_template_kwargs", {}),
            )
        except (
            jinja2.TemplateError,
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise CannotRender(printable(error, 200)) from None

    def encode(self, text: str) -> list[int] | None:
        """None for a model without a tokenizer.json."""
        tokenizer = self._tokenizer
        return tokenizer and list(tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _tokenizer(self) -> Any:
        if not (fields := read_json(self._folder / "tokenizer.json")):
            return None
        added = {token["id"]: token for token in fields.get("added_tokens") or ()}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        for number, token in (self._config.get("added_tokens_decoder") or {}).items():
            added.setdefault(int(number), {**flags, **token, "id": int(number)})
        fields |= {"added_tokens": list(added.values()), "truncation": None, "padding": None}
        loaded: Any = Tokenizer.from_str(json.dumps(fields))
        return loaded.compile() if hasattr(loaded, "compile") else loaded

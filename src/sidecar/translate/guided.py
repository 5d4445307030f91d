"""Guided decoding: a request's constraint, with room for the model to think before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from sidecar.openengine.info import EngineInfo, denies
from sidecar.openengine.settings import EngineSettings
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.translate.dynamo_request import DynamoRequest, Guided
from sidecar.translate.errors import rejection
from sidecar.translate.reasoning import (
    PARSERS,
    PASS_ALL,
    PASS_NONE,
    Block,
    Thinking,
    is_chat,
    read_thinking,
)

Format = dict[str, Any]

# An agent's hundred tools take about 200 kB.
MAX_CONSTRAINT_BYTES = 4 << 20
MAX_CHOICES = 20_000

# Dynamo's name for each mode, then OpenEngine's field and its capability.
_MODES = {
    "json": ("json_schema", model_pb2.GUIDED_DECODING_MODE_JSON_SCHEMA),
    "regex": ("regex", model_pb2.GUIDED_DECODING_MODE_REGEX),
    "grammar": ("ebnf_grammar", model_pb2.GUIDED_DECODING_MODE_EBNF_GRAMMAR),
    "structural_tag": ("structural_tag", model_pb2.GUIDED_DECODING_MODE_STRUCTURAL_TAG),
    "choice": ("choice", model_pb2.GUIDED_DECODING_MODE_CHOICE),
}
# re.escape also escapes spaces and other marks, which not every grammar compiler accepts.
_REGEX_ESCAPES = str.maketrans(
    {**{mark: "\\" + mark for mark in "\\^$.|?*+()[]{}"}, "\n": r"\n", "\r": r"\r", "\t": r"\t"}
)
# With this trigger, a tag that looks optional holds the client's response_format too.
_HARMONY_ANSWER = "<|channel|>final"
# TensorRT-LLM's xgrammar is too old for the format `optional`.
_NOTHING = {"type": "grammar", "grammar": 'root ::= ""'}


@dataclass(frozen=True)
class Constraint:
    # One of _MODES.
    mode: str
    value: Any

    @classmethod
    def read(cls, guided: Guided) -> "Constraint | None":
        if guided.whitespace_pattern is not None:
            raise rejection("OpenEngine cannot express guided_whitespace_pattern; leave it out")
        asked = [name for name in _MODES if getattr(guided, name) not in (None, [])]
        if len(asked) > 1:
            raise rejection(f"guided decoding takes one constraint, not {' and '.join(asked)}")
        if not asked and guided.choice is not None:
            raise rejection("guided_choice is empty; list at least one choice")
        if not asked:
            return None
        if len(guided.choice or ()) > MAX_CHOICES:
            raise rejection(
                f"guided_choice has more than {MAX_CHOICES} entries; use a guided_regex"
            )
        value = getattr(guided, asked[0])
        if len(msgspec.json.encode(value)) > MAX_CONSTRAINT_BYTES:
            raise rejection(
                "the constraint in response_format, tools or the guided option has more than "
                f"{MAX_CONSTRAINT_BYTES} bytes; make it smaller"
            )
        return cls(asked[0], _with_usable_triggers(value) if guided.structural_tag else value)

    @property
    def allows_free_text(self) -> bool:
        """As the tag for optional tool calls does. Any thinking fits such a constraint."""
        calls: Any = _after_thought(self.value) if self.mode == "structural_tag" else None
        if _kind(calls) == "triggered_tags":
            triggers = str(calls.get("triggers"))
            return not calls.get("at_least_one") and _HARMONY_ANSWER not in triggers
        return _kind(calls) == "any_text"

    def has_own_thinking(self, end_marker: str) -> bool:
        return self.mode == "structural_tag" and _ends_a_tag_with(self._as_format(), end_marker)

    def after(self, thinking: Thinking) -> "Constraint | None":
        """None if it is so malformed that the engine had better see it as it is."""
        if (answer := self._as_format()) is None:
            return None
        thought = [_thought(thinking)]
        # Models are trained to leave a blank line. It stays in `content`, so a choice gets none.
        if self.mode in ("json", "structural_tag"):
            thought.append(_regex(r"\n{0,2}"))
        if thinking.block is Block.MAY_OPEN:
            thought = [{"type": "or", "elements": [_sequence(*thought), _NOTHING]}]
        tag = {"type": "structural_tag", "format": _sequence(*thought, answer)}
        return Constraint("structural_tag", tag)

    def fill(self, target: pb.GuidedDecoding, engine: EngineInfo) -> None:
        offered = engine.model.generation.guided_decoding
        value = self.value
        field, mode = _MODES[self.mode]
        if self.mode == "choice" and mode not in offered.modes:
            field, mode = _MODES["regex"]
            value = choice_regex(value)
        if denies(offered, "supported") or (offered.modes and mode not in offered.modes):
            raise rejection(
                f"the engine does not support guided decoding by {self.mode} (guided_{self.mode}, "
                "response_format or tools); start it with guided_decoding_backend: xgrammar"
            )
        if field == "choice":
            target.choice.choices.extend(value)
        else:
            setattr(target, field, value if isinstance(value, str) else msgspec.json.encode(value))

    def _as_format(self) -> Format | None:
        if self.mode in ("choice", "regex"):
            return _regex(choice_regex(self.value) if self.mode == "choice" else self.value)
        if self.mode == "grammar":
            return {"type": "grammar", "grammar": self.value}
        value = _parsed(self.value)
        if self.mode == "json" and isinstance(value, dict | bool):
            return {"type": "json_schema", "json_schema": value}
        return value.get("format") if isinstance(value, dict) else None


def choice_regex(choices: Sequence[str]) -> str:
    return "(" + "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices) + ")"


@dataclass(frozen=True)
class Guidance:
    """What became of a request's constraint."""

    # The reasoning parser for which it starts with a thinking block.
    thinks_first: str | None = None
    # The markers that the frontend waits for, and that the constraint does not allow.
    missing_end: str | None = None
    # The frontend added it for optional tool calls, so the request can do without.
    is_optional: bool = False
    # It has had to.
    is_dropped: bool = False


def fill_constraint(
    message: pb.GenerateRequest,
    guided: Guided,
    request: DynamoRequest,
    settings: EngineSettings,
    *,
    may_think: bool,
    drop_optional: bool,
) -> Guidance:
    if not (constraint := Constraint.read(guided)):
        return Guidance()
    engine = settings.engine
    name = settings.reasoning_parser
    prompt = message.token_ids.ids
    guidance = Guidance()
    if constraint.allows_free_text:
        # Without tags here, it was a peer's card that asked for it.
        if drop_optional or not engine.has_structural_tags:
            return Guidance(is_dropped=drop_optional)
        guidance = Guidance(is_optional=True)
    elif (parser := PARSERS.get(name or "")) and not constraint.has_own_thinking(parser.end):
        thinking = read_thinking(parser, request, prompt, settings)
        # A stop string is meant for the answer, and would end the thinking too.
        may_think &= engine.has_structural_tags and not request.stop_conditions.stop
        if may_think and thinking.block is not Block.NONE and (wider := constraint.after(thinking)):
            constraint = wider
            guidance = Guidance(thinks_first=name)
        elif not (parser.end_looks_like_json and constraint.mode == "json"):
            guidance = Guidance(missing_end=thinking.missing_end)
    elif name and is_chat(request, prompt, settings):
        _refuse_lost_answer(name, constraint)
    constraint.fill(message.guided, engine)
    message.guided.backend = guided.backend or ""
    return guidance


def _refuse_lost_answer(parser: str, constraint: Constraint) -> None:
    """For a chat under a parser whose markers we cannot write into a constraint."""
    if parser in PARSERS or parser in PASS_ALL or constraint.mode == "structural_tag":
        return
    remedy = "use a response_format with a JSON schema, such as an enum"
    if parser in PASS_NONE:
        remedy = "leave the constraint out"
    elif constraint.mode == "json":
        return
    raise rejection(
        f"the reasoning parser {parser} would not pass on an answer that is constrained by "
        f"{constraint.mode}; {remedy}, or send a completion of plain text"
    )


def _parsed(value: object) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        return None


def _kind(element: object) -> object:
    return element.get("type") if isinstance(element, dict) else None


def _after_thought(tag: object) -> Any:
    """A tag's format, without the end of the thinking that the frontend may have put first."""
    outer = parsed.get("format") if isinstance(parsed := _parsed(tag), dict) else None
    match outer:
        case {"type": "sequence", "elements": [{"begin": "", "content": text}, *gaps, rest]}:
            if _kind(text) == "any_text" and all(_kind(gap) == "const_string" for gap in gaps):
                return rest
    return outer


def _with_usable_triggers(tag: object) -> object:
    """Dynamo 1.7 excludes a part of a call's own trigger, and xgrammar then allows no call."""
    match calls := _after_thought(parsed := _parsed(tag)):
        case {"triggers": list(triggers), "excludes": list(excludes)}:
            kept = [text for text in excludes if not any(str(text) in str(t) for t in triggers)]
            calls["excludes"] = kept
            return tag if kept == excludes else parsed
    return tag


def _ends_a_tag_with(outer: Any, marker: str) -> bool:
    """Looks only at a tag's first elements, since a schema further on may quote the marker."""
    pending = [outer]
    while pending:
        if not isinstance(element := pending.pop(), dict):
            continue
        if any(marker in str(element.get(key)) for key in ("end", "value")):
            return True
        inner = element.get("elements")
        pending += inner if isinstance(inner, list) else [element.get("content")]
    return False


def _regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _thought(thinking: Thinking) -> Format:
    parser = thinking.parser
    rest = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": parser.end}
    if thinking.block is not Block.IS_OPEN:
        return rest | {"begin": parser.start}
    # The frontend takes an answer that starts with { or [ for JSON with no thinking. And a first
    # character that starts the end marker would hide that marker from `rest`.
    first = _regex(r"[^ \t\r\n{\[" + parser.end[0].translate(_REGEX_ESCAPES) + "]")
    text = _sequence(first, rest)
    if not parser.end_looks_like_json:
        text = {"type": "or", "elements": [{"type": "const_string", "value": parser.end}, text]}
    return _sequence(_regex(r"[ \t\r\n]*"), text)

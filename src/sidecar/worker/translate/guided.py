"""Guided decoding: a request's constraint, with room for the model to think before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from sidecar.openengine.info import EngineInfo, denies
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate import formats as f
from sidecar.worker.translate import tool_tags
from sidecar.worker.translate.compile_time import MAX_DEPTH, CompileTime
from sidecar.worker.translate.dynamo_request import DynamoRequest, Guided
from sidecar.worker.translate.errors import RequestError, rejection
from sidecar.worker.translate.formats import Format
from sidecar.worker.translate.reasoning import (
    PARSERS,
    PASS_ALL,
    PASS_NONE,
    Block,
    Thinking,
    is_chat,
    read_thinking,
)
from sidecar.worker.translate.schemas import repaired_schema

# An agent's hundred tools take about 200 kB.
MAX_CONSTRAINT_BYTES = 4 << 20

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


@dataclass(frozen=True)
class Constraint:
    # One of _MODES.
    mode: str
    value: Any

    @classmethod
    def read(cls, guided: Guided) -> "Constraint | None":
        if guided.whitespace_pattern is not None:
            raise rejection("OpenEngine cannot express guided_whitespace_pattern", "leave it out")
        asked = [name for name in _MODES if getattr(guided, name) not in (None, [])]
        if len(asked) > 1:
            raise rejection(f"guided decoding takes one constraint, not {' and '.join(asked)}")
        if not asked and guided.choice is not None:
            raise rejection("guided_choice is empty", "list at least one choice")
        if not asked:
            return None
        value = getattr(guided, asked[0])
        if len(msgspec.json.encode(value)) > MAX_CONSTRAINT_BYTES:
            raise rejection(
                "the constraint in response_format, tools or the guided option has more than "
                f"{MAX_CONSTRAINT_BYTES} bytes",
                "make it smaller",
            )
        return cls(asked[0], value)

    @classmethod
    def of_format(cls, outer: Format) -> "Constraint":
        return cls("structural_tag", {"type": "structural_tag", "format": outer})

    @cached_property
    def tag_format(self) -> Format | None:
        """None for another mode, or for a tag that is malformed."""
        match _parsed(self.value) if self.mode == "structural_tag" else None:
            case {"format": dict(outer)}:
                return outer
        return None

    def check_compile_time(self, limit_secs: float) -> float:
        estimate = CompileTime(limit_secs)
        add: dict[str, Callable[[Any], None]] = {
            "choice": estimate.add_choices,
            "regex": estimate.add_regex,
            "grammar": estimate.add_grammar,
        }
        if self.mode in add:
            add[self.mode](self.value)
        else:
            estimate.add_json(_parsed(self.value))
        return estimate.secs

    def repaired(self) -> "Constraint":
        if self.tag_format:
            return Constraint.of_format(tool_tags.repaired_format(self.tag_format))
        if self.mode == "json" and isinstance(schema := _parsed(self.value), dict):
            return Constraint("json", repaired_schema(schema))
        return self

    def has_own_thinking(self, end_marker: str) -> bool:
        return _ends_a_tag_with(self.tag_format, end_marker)

    def after(self, thinking: Thinking) -> "Constraint | None":
        """None if it is so malformed that the engine had better see it as it is."""
        if (answer := self._as_format()) is None:
            return None
        thought = [_thought(thinking)]
        # Models are trained to leave a blank line. It stays in `content`, so a choice gets none.
        if self.mode == "json":
            thought.append(tool_tags.BLANK_LINE)
        if thinking.block is Block.MAY_OPEN:
            thought = [f.either(f.sequence(*thought), f.NOTHING)]
        return Constraint.of_format(f.sequence(*thought, answer))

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
                "response_format or tools)",
                "start it with guided_decoding_backend: xgrammar",
            )
        if field == "choice":
            target.choice.choices.extend(value)
        else:
            setattr(target, field, value if isinstance(value, str) else msgspec.json.encode(value))

    def _as_format(self) -> Format | None:
        if self.mode in ("choice", "regex"):
            return f.regex(choice_regex(self.value) if self.mode == "choice" else self.value)
        if self.mode == "grammar":
            return {"type": "grammar", "grammar": self.value}
        if self.mode == "json" and isinstance(schema := _parsed(self.value), dict | bool):
            return f.json_value(schema)
        return self.tag_format


def choice_regex(choices: Sequence[str]) -> str:
    return "(" + "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices) + ")"


@dataclass(frozen=True)
class Liberties:
    """What may be done to a constraint. A prefill takes only those that its decode workers can."""

    think_first: bool = True
    repair: bool = True
    drop: bool = True
    # It is known not to compile, or the prefill has run without it.
    must_drop: bool = False


@dataclass(frozen=True)
class Guidance:
    """What became of a request's constraint."""

    # The reasoning parser for which it starts with a thinking block.
    thinks_first: str | None = None
    # The markers that the frontend waits for, and that the constraint does not allow.
    missing_end: str | None = None
    # No client asked for it, so the request can do without.
    is_optional: bool = False
    # It has had to.
    is_dropped: bool = False


def fill_constraint(
    message: pb.GenerateRequest,
    guided: Guided,
    request: DynamoRequest,
    settings: EngineSettings,
    may: Liberties,
) -> Guidance:
    if not (constraint := Constraint.read(guided)):
        return Guidance()
    engine = settings.engine
    outer = constraint.tag_format
    is_free = bool(outer) and tool_tags.allows_free_text(outer)
    # Without tags here, it was a peer's card that asked for it.
    if is_free and may.drop and (may.must_drop or not engine.has_structural_tags):
        return Guidance(is_dropped=True)
    holds_lax = (
        settings.holds_all_tools
        or (settings.config.dyn_structural_tag or {}).get("schema") == "strict"
    )
    if outer and is_free and may.repair and not holds_lax:
        constraint = Constraint.of_format(tool_tags.only_strict_tools(outer))
    guidance = Guidance(is_optional=is_free and may.drop and settings.holds_all_tools)
    try:
        constraint.check_compile_time(settings.config.max_compile_secs)
    except RequestError:
        if guidance.is_optional:
            return Guidance(is_dropped=True)
        raise
    if may.repair:
        constraint = constraint.repaired()
    if not is_free:
        prompt = message.token_ids.ids
        constraint, guidance = _with_thinking(constraint, request, prompt, settings, may)
    constraint.fill(message.guided, engine)
    message.guided.backend = guided.backend or ""
    return guidance


def _with_thinking(
    constraint: Constraint,
    request: DynamoRequest,
    prompt: Sequence[int],
    settings: EngineSettings,
    may: Liberties,
) -> tuple[Constraint, Guidance]:
    name = settings.reasoning_parser
    if (parser := PARSERS.get(name or "")) and not constraint.has_own_thinking(parser.end):
        thinking = read_thinking(parser, request, prompt, settings)
        # A stop string is meant for the answer, and would end the thinking too.
        can_think = settings.engine.has_structural_tags and not request.stop_conditions.stop
        thinks = may.think_first and can_think and thinking.block is not Block.NONE
        if thinks and (wider := constraint.after(thinking)):
            return wider, Guidance(thinks_first=name)
        if not (parser.end_looks_like_json and constraint.mode == "json"):
            return constraint, Guidance(missing_end=thinking.missing_end)
    elif name and is_chat(request, prompt, settings):
        _refuse_lost_answer(name, constraint)
    return constraint, Guidance()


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
        f"{constraint.mode}",
        f"{remedy}, or send a completion of plain text",
    )


def _parsed(value: object) -> Any:
    """None for text that is not JSON, which the engine then refuses."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError:
        return None
    except RecursionError:
        raise rejection(f"the constraint nests more than {MAX_DEPTH} deep", "flatten it") from None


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


def _thought(thinking: Thinking) -> Format:
    parser = thinking.parser
    if thinking.block is not Block.IS_OPEN:
        return f.tag(parser.start, f.ANY_TEXT, parser.end)
    # The frontend takes an answer that starts with { or [ for JSON with no thinking. And a first
    # character that starts the end marker would hide that marker from the rest.
    first = f.regex(r"[^ \t\r\n{\[" + parser.end[0].translate(_REGEX_ESCAPES) + "]")
    text = f.sequence(first, f.tag("", f.ANY_TEXT, parser.end))
    if not parser.end_looks_like_json:
        text = f.either(f.text(parser.end), text)
    return f.sequence(f.regex(r"[ \t\r\n]*"), text)

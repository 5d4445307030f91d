"""A constraint in any of its modes: its checks, its repair, and its form for the engine."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from sidecar.openengine.handshake import EngineInfo, denies
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.worker.constraints import formats as f
from sidecar.worker.constraints import tool_tags
from sidecar.worker.constraints.compile_time import MAX_DEPTH, CompileTime
from sidecar.worker.constraints.formats import Format, repaired_schema
from sidecar.worker.constraints.thinking import Block, Thinking
from sidecar.worker.translate.dynamo_request import Guided
from sidecar.worker.translate.errors import RequestError, rejection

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


@dataclass
class Constraint:
    # One of _MODES.
    mode: str
    value: Any
    # The estimate of the last check.
    compile_secs: float = dataclasses.field(default=0, compare=False)
    # What the model may write in place of JSON.
    alternative: Format | None = None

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
        return cls(asked[0], getattr(guided, asked[0]))

    def encoded(self) -> bytes:
        if len(text := msgspec.json.encode(self.value)) > MAX_CONSTRAINT_BYTES:
            raise rejection(
                "the constraint in response_format, tools or the guided option has more than "
                f"{MAX_CONSTRAINT_BYTES} bytes",
                "make it smaller",
            )
        return text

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

    def check_compile_time(self, limit_secs: float, remedy: str = "make it smaller") -> float:
        estimate = CompileTime(limit_secs, remedy)
        add: dict[str, Callable[[Any], None]] = {
            "choice": estimate.add_choices,
            "regex": estimate.add_regex,
            "grammar": estimate.add_grammar,
        }
        if self.mode in add:
            add[self.mode](self.value)
        else:
            estimate.add_json(_parsed(self.value))
        self.compile_secs = estimate.secs
        return estimate.secs

    def repaired(self) -> "Constraint":
        if self.tag_format:
            return Constraint.of_format(tool_tags.repaired_format(self.tag_format))
        if self.mode == "json" and isinstance(schema := _parsed(self.value), dict):
            return Constraint("json", repaired_schema(schema))
        return self

    def within(self, limit_secs: float, *, repairs: bool = True) -> "Constraint":
        """The constraint as it goes to the engine. The first check bounds the repair's work."""
        self.check_compile_time(limit_secs)
        if (result := self.repaired() if repairs else self) is self:
            return self
        remedy = "use fewer of $ref, and of patterns that lack ^ and $"
        try:
            result.check_compile_time(limit_secs, remedy)
        except RequestError:
            if not result.tag_format:
                raise
            # No valid call is forbidden that way, as some would be by xgrammar's own rule.
            result = Constraint.of_format(tool_tags.with_cheap_lengths(result.tag_format))
            result.check_compile_time(limit_secs, remedy)
        return result

    def has_own_thinking(self, end_marker: str) -> bool:
        return _ends_a_tag_with(self.tag_format, end_marker)

    def after(self, thinking: Thinking) -> "Constraint | None":
        """None if it is so malformed that the engine had better see it as it is."""
        if (answer := self.as_format()) is None:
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

    def as_format(self) -> Format | None:
        if self.mode in ("choice", "regex"):
            return f.regex(choice_regex(self.value) if self.mode == "choice" else self.value)
        if self.mode == "grammar":
            return {"type": "grammar", "grammar": self.value}
        if self.mode == "json" and isinstance(schema := _parsed(self.value), dict | bool):
            return f.either(f.json_value(schema), *filter(None, [self.alternative]))
        return self.tag_format


def choice_regex(choices: Sequence[str]) -> str:
    return "(" + "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices) + ")"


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

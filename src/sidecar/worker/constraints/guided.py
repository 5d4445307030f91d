"""Guided decoding: a request's constraint, with room for the model to think before it."""

import dataclasses
import logging
from array import array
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
from sidecar.worker.constraints.harmony import in_harmony
from sidecar.worker.constraints.thinking import (
    Block,
    Thinking,
    harmony_reader,
    marker_start_finder,
    read_thinking,
    thought_reader,
)
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.model.readers import Notation
from sidecar.worker.model.reasoning_parsers import PARSERS, PASS_ALL, PASS_NONE
from sidecar.worker.translate.dynamo_request import DynamoRequest, Guided, is_chat
from sidecar.worker.translate.errors import RequestError, rejection
from sidecar.worker.translate.plan import Plan

logger = logging.getLogger(__name__)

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


def constrain(
    plan: Plan,
    request: DynamoRequest,
    settings: EngineSettings,
    thinks_first: str | None,
    *,
    rewrites: bool = True,
) -> None:
    """Adds the request's constraint to the plan.

    `thinks_first` is the reasoning parser whose block may come before it. Without `rewrites`, it
    goes to the engine as it came, as it will on a Rust decode worker.
    """
    parser = thinks_first or settings.config.dyn_reasoning_parser
    is_harmony = settings.notation.is_harmony and is_chat(
        request, plan.message.token_ids.ids, settings
    )
    writes_freely = _add_constraint(
        plan, request, settings, parser, thinks_first, rewrites=rewrites
    )
    if plan.is_prefill or not parser:
        return
    plan.may_start_marker = marker_start_finder(parser, settings.vocabulary)
    if is_harmony and (writes_freely or plan.thinks_first):
        plan.reader = harmony_reader(plan, settings)
    elif plan.stop_strings and parser in PARSERS:
        plan.reader = thought_reader(PARSERS[parser], plan, request, settings)


def _add_constraint(
    plan: Plan,
    request: DynamoRequest,
    settings: EngineSettings,
    parser: str | None,
    thinks_first: str | None,
    *,
    rewrites: bool,
) -> bool:
    """Returns whether the model can still begin its answer as it likes."""
    guided = request.sampling_options.guided_decoding
    if not guided or plan.constraint_is_dropped or not (constraint := Constraint.read(guided)):
        return True
    is_free = tool_tags.allows_free_text(outer := constraint.tag_format)
    if outer and is_free and rewrites:
        # Our engine has no tags, so the frontend made this one for a peer's card.
        if not settings.engine.has_structural_tags:
            plan.drop_constraint()
            return True
        plan.constraint_is_optional = settings.holds_all_tools
        holds_lax = (settings.config.dyn_structural_tag or {}).get("schema") == "strict"
        if not (settings.holds_all_tools or holds_lax):
            constraint = Constraint.of_format(tool_tags.only_strict_tools(outer))
    try:
        constraint = constraint.within(settings.config.max_compile_secs, repairs=rewrites)
    except RequestError as error:
        if not plan.constraint_is_optional:
            raise
        logger.warning("a request's tool calls are not constrained: %s", error)
        plan.drop_constraint()
        return True
    plan.is_guided = True
    plan.compile_secs = constraint.compile_secs
    takes_tags = rewrites and settings.engine.has_structural_tags
    prompt = plan.message.token_ids.ids
    notation = settings.notation
    may_call = takes_tags and constraint.mode == "json" and _offers_tools(prompt, notation)
    answer = constraint.as_format()
    if (
        notation.is_harmony
        and thinks_first
        and takes_tags
        and answer
        and is_chat(request, prompt, settings)
    ):
        plan.thinks_first = thinks_first
        constraint = Constraint.of_format(in_harmony(answer, is_free=is_free, may_call=may_call))
    else:
        call = f.sequence(f.text(notation.call_start), f.ANY_REST)
        constraint.alternative = call if may_call and not notation.is_harmony else None
        if parser and not is_free:
            constraint = _with_thinking(constraint, plan, request, settings, parser, thinks_first)
    if (
        takes_tags
        and constraint.mode in ("json", "structural_tag")
        and (whole := constraint.as_format())
    ):
        constraint = Constraint.of_format(tool_tags.with_bounded_blanks(whole))
    constraint.fill(plan.message.guided, settings.engine)
    plan.message.guided.backend = guided.backend or ""
    return is_free


def _offers_tools(prompt: Sequence[int], notation: Notation) -> bool:
    """The frontend sends only the response_format of a chat that has tools too."""
    sign = notation.tools_sign
    return bool(sign) and array("I", sign).tobytes() in array("I", prompt[:]).tobytes()


def _with_thinking(
    constraint: Constraint,
    plan: Plan,
    request: DynamoRequest,
    settings: EngineSettings,
    parser_name: str,
    thinks_first: str | None,
) -> Constraint:
    prompt = plan.message.token_ids.ids
    if (parser := PARSERS.get(parser_name)) and not constraint.has_own_thinking(parser.end):
        thinking = read_thinking(parser, request, prompt, settings)
        # Without a decoder, a stop string would end the thinking too.
        can_stop = settings.vocabulary.decoder or not request.stop_conditions.stop
        can_think = settings.engine.has_structural_tags and can_stop
        thinks = thinks_first and can_think and thinking.block is not Block.NONE
        if thinks and (wider := constraint.after(thinking)):
            plan.thinks_first = thinks_first
            return wider
        if not (plan.is_prefill or (parser.end_looks_like_json and constraint.mode == "json")):
            plan.missing_end = thinking.missing_end
    elif is_chat(request, prompt, settings):
        _refuse_lost_answer(parser_name, constraint)
    return constraint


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

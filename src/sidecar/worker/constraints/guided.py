"""Guided decoding: a request's constraint, with room for the model to think before it."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec

from sidecar.worker.constraints import formats as f
from sidecar.worker.constraints import tool_tags
from sidecar.worker.constraints.constraint import Constraint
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
from sidecar.worker.translate.dynamo_request import DynamoRequest, is_chat
from sidecar.worker.translate.errors import RequestError, rejection
from sidecar.worker.translate.plan import Plan

logger = logging.getLogger(__name__)

# Rewriting so much takes up to 2 ms.
QUICK_BYTES = 4 << 10
# An agent sends the same tools in every turn, and rewriting 50 of them takes 20 ms.
_KEPT_CONSTRAINTS = 16
_MAX_KEPT_BYTES = 256 << 10


@dataclass(frozen=True)
class _Circumstances:
    """All that a constraint's final form depends on, but for the constraint."""

    limit_secs: float
    rewrites: bool
    has_tags: bool
    holds_all_tools: bool
    holds_lax_tools: bool
    is_chat: bool
    notation: Notation
    offers_tools: bool
    parser: str | None
    thinking: Thinking | None
    may_think: bool


@dataclass(frozen=True)
class _Rewritten:
    # None if it is dropped.
    constraint: Constraint | None
    # Whether the model can still begin its answer as it likes.
    is_free: bool = True
    thinks_first: bool = False
    missing_end: str | None = None
    why_dropped: str = ""


def constrain(
    plan: Plan,
    request: DynamoRequest,
    settings: EngineSettings,
    thinks_first: str | None,
    *,
    rewrites: bool = True,
) -> None:
    """Adds the request's constraint to the plan, and what the answer's markers need.

    `thinks_first` is the reasoning parser whose block may come before it. Without `rewrites`, it
    goes to the engine as it came, as it will on a Rust decode worker.
    """
    parser = thinks_first or settings.config.dyn_reasoning_parser
    guided = request.sampling_options.guided_decoding
    result = _Rewritten(None)
    if guided and not plan.constraint_is_dropped and (asked := Constraint.read(guided)):
        given = _circumstances(plan, request, settings, thinks_first, rewrites=rewrites)
        text = asked.encoded()
        rewrite = _rewrite_once if QUICK_BYTES < len(text) <= _MAX_KEPT_BYTES else _rewrite
        result = rewrite(asked.mode, text, given)
        if result.why_dropped:
            logger.warning("a request's tool calls are not constrained: %s", result.why_dropped)
        if constraint := result.constraint:
            constraint.fill(plan.message.guided, settings.engine)
            plan.message.guided.backend = guided.backend or ""
            plan.is_guided = True
            plan.compile_secs = constraint.compile_secs
            plan.constraint_is_optional = result.is_free and rewrites and settings.holds_all_tools
            plan.thinks_first = thinks_first if result.thinks_first else None
        else:
            plan.drop_constraint()
    if plan.is_prefill or not parser:
        return
    plan.missing_end = result.missing_end
    plan.may_start_marker = marker_start_finder(parser, settings.vocabulary)
    writes_headers = settings.notation.is_harmony and (result.is_free or result.thinks_first)
    if writes_headers and is_chat(request, plan.prompt, settings):
        plan.reader = harmony_reader(plan, settings)
    elif plan.stop_strings and parser in PARSERS:
        plan.reader = thought_reader(PARSERS[parser], plan, request, settings)


def _circumstances(
    plan: Plan,
    request: DynamoRequest,
    settings: EngineSettings,
    thinks_first: str | None,
    *,
    rewrites: bool,
) -> _Circumstances:
    prompt = plan.prompt
    name = thinks_first or settings.config.dyn_reasoning_parser
    parser = PARSERS.get(name or "")
    guided = request.sampling_options.guided_decoding
    wants_json = guided is not None and guided.json is not None
    # Without a decoder, a stop string would end the thinking too.
    can_stop = bool(settings.vocabulary.decoder or not request.stop_conditions.stop)
    return _Circumstances(
        limit_secs=settings.config.max_compile_secs,
        rewrites=rewrites,
        has_tags=settings.engine.has_structural_tags,
        holds_all_tools=settings.holds_all_tools,
        holds_lax_tools=(settings.config.dyn_structural_tag or {}).get("schema") == "strict",
        is_chat=bool(name) and is_chat(request, prompt, settings),
        notation=settings.notation,
        offers_tools=wants_json and _offers_tools(prompt, settings.notation),
        parser=name,
        thinking=read_thinking(parser, request, prompt, settings) if parser else None,
        may_think=bool(thinks_first) and settings.engine.has_structural_tags and can_stop,
    )


def _offers_tools(prompt: Sequence[int], notation: Notation) -> bool:
    """The frontend sends only the response_format of a chat that has tools too."""
    sign = array("I", notation.tools_sign).tobytes()
    return bool(sign) and sign in array("I", prompt).tobytes()


def _rewrite(mode: str, text: bytes, given: _Circumstances) -> _Rewritten:
    constraint = Constraint(mode, msgspec.json.decode(text))
    is_free = tool_tags.allows_free_text(outer := constraint.tag_format)
    if outer and is_free and given.rewrites:
        # Our engine has no tags, so the frontend made this one for a peer's card.
        if not given.has_tags:
            return _Rewritten(None)
        if not (given.holds_all_tools or given.holds_lax_tools):
            constraint = Constraint.of_format(tool_tags.only_strict_tools(outer))
    try:
        constraint = constraint.within(given.limit_secs, repairs=given.rewrites)
    except RequestError as error:
        if is_free and given.rewrites and given.holds_all_tools:
            return _Rewritten(None, why_dropped=str(error))
        raise
    result = _in_notation(constraint, given, is_free=is_free)
    final = result.constraint or constraint
    is_bounded = given.rewrites and given.has_tags and final.mode in ("json", "structural_tag")
    if is_bounded and (whole := final.as_format()):
        final = Constraint.of_format(tool_tags.with_bounded_blanks(whole))
    # As text, it takes a tenth of the room.
    is_text = isinstance(final.value, str) or final.mode == "choice"
    value = final.value if is_text else msgspec.json.encode(final.value).decode()
    return replace(result, constraint=Constraint(final.mode, value, constraint.compile_secs))


_rewrite_once = lru_cache(_KEPT_CONSTRAINTS)(_rewrite)


def _in_notation(constraint: Constraint, given: _Circumstances, *, is_free: bool) -> _Rewritten:
    """With the model's thinking before it, and with a call beside a response_format."""
    may_call = given.offers_tools and given.rewrites and given.has_tags
    if given.notation.is_harmony:
        if given.may_think and given.is_chat and (answer := constraint.as_format()):
            whole = in_harmony(answer, is_free=is_free, may_call=may_call)
            return _Rewritten(Constraint.of_format(whole), is_free, thinks_first=True)
    elif may_call:
        constraint.alternative = f.sequence(f.text(given.notation.call_start), f.ANY_REST)
    thinking = given.thinking
    if (
        is_free
        or not given.parser
        or (thinking and constraint.has_own_thinking(thinking.parser.end))
    ):
        return _Rewritten(constraint, is_free)
    if not thinking:
        if given.is_chat:
            _refuse_lost_answer(given.parser, constraint)
        return _Rewritten(constraint, is_free)
    if (
        given.may_think
        and thinking.block is not Block.NONE
        and (wider := constraint.after(thinking))
    ):
        return _Rewritten(wider, is_free, thinks_first=True)
    passes_as_json = thinking.parser.end_looks_like_json and constraint.mode == "json"
    return _Rewritten(
        constraint, is_free, missing_end=None if passes_as_json else thinking.missing_end
    )


def _refuse_lost_answer(parser: str, constraint: Constraint) -> None:
    """For a chat under a parser whose markers we cannot write into a constraint."""
    if parser in PASS_ALL or constraint.mode == "structural_tag":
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

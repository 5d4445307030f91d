"""Rewrites the frontend's tags for tool calls, so that they allow what the model's template writes.

The result compiles on xgrammar 0.1.32 as on later ones, since no call tells which an engine has.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from sidecar.common.background import give_way
from sidecar.worker.constraints import formats as f
from sidecar.worker.constraints.arguments import spelled_arguments
from sidecar.worker.constraints.formats import Format, repaired_arguments

# Templates have one before a call, or after the thinking.
BLANK_LINE = f.regex(r"\n{0,2}")
# With this trigger, a tag that looks optional holds the client's response_format too.
_HARMONY_ANSWER = "<|channel|>final"
# Inkling's template names the tool before this marker, and writes JSON without spaces.
_INKLING_CALL = re.compile(r'(<\|content_invoke_tool_json\|>\{"name":) (".*",) ("args":) ')
_INKLING_LEAD = f.regex(r"(<\|message_model\|>)?[\w.\-]*")
_KIMI_K3_END = f.either(f.text("<|close|>message<|sep|>"), f.NOTHING)
# On xgrammar 0.1.32, spelling out this many JSON arguments takes 1 s, and twice as many take 4 s.
MAX_SPELLED_JSON = 300


def split_thought(outer: Any) -> tuple[list[Format], Any]:
    """The end of the thinking, if the frontend has put that first, and the rest."""
    match outer:
        case {"elements": [{"begin": "", "content": {"type": "any_text"}} as thought, *gaps, rest]}:
            if all(isinstance(gap, dict) and "value" in gap for gap in gaps):
                return [thought], rest
    return [], outer


def allows_free_text(outer: Any) -> bool:
    """As the tag for optional calls does."""
    match split_thought(outer)[1]:
        case {"type": "triggered_tags"} as calls:
            triggers = str(calls.get("triggers"))
            return not calls.get("at_least_one") and _HARMONY_ANSWER not in triggers
        case {"type": "any_text"} | {"elements": [{"type": "any_text"}, {"type": "optional"}]}:
            return True
    return False


def only_strict_tools(outer: Format) -> Format:
    """With any arguments for the others. The frontend holds them all, once it sends a tag."""

    def loosened(element: Format) -> Format:
        is_lax = _cannot_be_strict(element.get("json_schema"))
        return element | {"json_schema": {"type": "object"}} if is_lax else element

    return _rewritten(outer, loosened)


def repaired_format(outer: Format) -> Format:
    thought, calls = split_thought(outer)
    lead = [] if allows_free_text(outer) else [BLANK_LINE]
    match calls:
        case {"tags": [{"begin": str(begin)}, *_]} if lead and _INKLING_CALL.fullmatch(begin):
            lead = [_INKLING_LEAD]
        case {"elements": [*first, {"content": {"end": "<|close|>tools<|sep|>"}} as tools]}:
            calls = f.sequence(*first, tools, _KIMI_K3_END)
    repair = partial(_repaired, spells_json=_count_arguments(calls) <= MAX_SPELLED_JSON)
    return _rewritten(f.sequence(*thought, *lead, calls), repair)


def with_cheap_lengths(outer: Format) -> Format:
    """Holds a JSON string's `minLength` only as far as xgrammar shares the work among strings."""
    kept = f.JSON_CHARACTER * f.SHARED_CHARACTERS

    def shortened(element: Format) -> Format:
        is_length = element.get("pattern", "").startswith(f'"{kept}')
        return f.regex(f'"{kept}+"') if is_length else element

    return _rewritten(outer, shortened)


def with_bounded_blanks(outer: Format) -> Format:
    """xgrammar ignores the bound before 0.2.4."""
    bound = {"max_whitespace_cnt": f.MAX_BLANKS}
    return _rewritten(outer, lambda part: part | bound if "json_schema" in part else part)


def _count_arguments(element: Any) -> int:
    match element:
        case {"json_schema": {"properties": dict(properties)}}:
            return len(properties)
        case {"content": content}:
            return _count_arguments(content)
        case {"elements": list(items)} | {"tags": list(items)}:
            return sum(map(_count_arguments, items))
    return 0


def _rewritten(element: Format, change: Callable[[Format], Format]) -> Format:
    """Changes each format, the inner ones first."""
    give_way()
    inner: Format = {}
    if "content" in element:
        inner["content"] = _rewritten(element["content"], change)
    for key in element.keys() & {"elements", "tags"}:
        inner[key] = [_rewritten(item, change) for item in element[key]]
    return change(element | inner)


def _repaired(element: Format, *, spells_json: bool) -> Format:
    match element:
        case {"type": "json_schema", "json_schema": schema}:
            style = element.get("style", "json")
            spelled = spelled_arguments(schema, style) if spells_json or style != "json" else None
            return spelled or element | {"json_schema": repaired_arguments(schema)}
        case {"type": "optional", "content": content}:
            return f.either(content, f.NOTHING)
        case {"type": "star", "content": content}:
            return f.any_number_of(content)
        case {"elements": [*first, {"type": "tags_with_separator"} as calls, {"value": str(end)}]}:
            # xgrammar 0.1.32 takes a repetition only at the end of a tag.
            return element | {"elements": [*first, f.tag("", calls, end)]}
        case {"triggers": list(triggers), "excludes": list(excludes)}:
            # Dynamo 1.7 excludes a part of a call's own trigger, and xgrammar then allows no call.
            kept = [text for text in excludes if not any(text in trigger for trigger in triggers)]
            return element | {"excludes": kept}
        case {"begin": str(begin), "content": content} if call := _INKLING_CALL.fullmatch(begin):
            space = f.regex(" ?")
            rest = f.sequence(space, f.text(call[2]), space, f.text(call[3]), space, content)
            return element | {"begin": call[1], "content": rest}
        case {"content": {"excludes": list(excludes)} as content, "end": str(end)}:
            # xgrammar 0.1.32 cannot exclude what the end itself starts with.
            kept = [text for text in excludes if not end.startswith(text)]
            return element | {"content": content | {"excludes": kept}}
        case {"content": content, "end": str(end)} if end.startswith("\n</function>"):
            # That line break is the last argument's, and a call without any has none.
            if content.get("value") == "":
                return element | {"end": [end, end[1:]]}
            return element | {"end": end[1:]} if content.get("type") == "sequence" else element
    return element


def _cannot_be_strict(schema: Any) -> bool:
    """A tag does not say which tools are strict, but the frontend refuses a strict one so open."""
    match schema:
        case {"additionalProperties": False, "properties": dict(keys), "required": list(required)}:
            return any(key not in required for key in keys)
        case {"additionalProperties": False}:
            return bool(schema.get("properties"))
    return isinstance(schema, dict) and (schema.get("type") == "object" or "properties" in schema)

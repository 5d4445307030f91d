"""The parts of a constraint, in forms that every xgrammar of ours takes.

Those are the formats of a structural tag, and JSON schemas. A schema is rewritten where xgrammar
would forbid values that it allows.
"""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from sidecar.common.background import give_way

Format = dict[str, Any]

NOTHING: Format = {"type": "grammar", "grammar": 'root ::= ""'}
ANY_TEXT: Format = {"type": "any_text"}
# The same at the very end. xgrammar 0.1.32 takes only this one as an alternative to other formats.
ANY_REST: Format = {"type": "regex", "pattern": r"[\s\S]*"}
# Enough to indent JSON seven levels deep. A model can otherwise write blanks until its limit.
MAX_BLANKS = 32
# One escape, class, count or other character of a regex.
REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\{\d*,?\d*\}|.", re.DOTALL)
JSON_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
# xgrammar 0.1.32 compiles a run of so many of them once for all strings.
SHARED_CHARACTERS = 2
# The keywords under which schemas stand, alone or in a list, and those that give them names.
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_MAX_REF_HOPS = 8


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern} if pattern else NOTHING


def json_value(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema}


def tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)} if len(elements) > 1 else elements[0]


def any_number_of(*elements: Format, separator: str = "") -> Format:
    """In any order. xgrammar 0.1.32 takes this only at the end of a tag."""
    tags = [tag("", element, "") for element in elements]
    return {"type": "tags_with_separator", "tags": tags, "separator": separator}


class Branch(NamedTuple):
    """One alternative of a `pattern`. An end that has no anchor allows any text there."""

    is_open_before: bool
    regex: str
    is_open_after: bool


def branches(pattern: str) -> list[Branch]:
    """xgrammar matches a pattern against the whole string, where JSON Schema searches for it."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    pattern = _without_lookaheads(pattern)
    for piece in REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    found = []
    for pieces in alternatives:
        starts = pieces[:1] == ["^"]
        ends = pieces[-1:] == ["$"]
        inner = pieces[starts : len(pieces) - ends]
        if "^" in inner or "$" in inner or depth or re.match(r"\(\?[a-z]", pattern):
            return [Branch(False, pattern, False)]
        found.append(Branch(not starts, "".join(inner), not ends))
    return found


def _without_lookaheads(pattern: str) -> str:
    """pydantic and zod write them. xgrammar 0.2.8 skips one in JSON, and else none compiles."""
    pieces = REGEX_PIECE.findall(pattern)
    kept = []
    skipped_depth = 0
    for place, piece in enumerate(pieces):
        if skipped_depth or pieces[place : place + 3] in (["(", "?", "="], ["(", "?", "!"]):
            skipped_depth += (piece == "(") - (piece == ")")
        else:
            kept.append(piece)
    return pattern if skipped_depth else "".join(kept)


def repaired_arguments(schema: Any) -> Any:
    """Under a length limit, xgrammar allows no quote and no line break in a string. A tool can
    refuse a value that is too long, but nobody would notice one that was cut short."""
    return repaired_schema(schema, ("minLength", "maxLength"))


def repaired_schema(schema: Any, dropped: tuple[str, ...] = ()) -> Any:
    if isinstance(schema, list):
        return [repaired_schema(item, dropped) for item in schema]
    if not isinstance(schema, dict):
        return schema
    give_way()
    result = with_required_properties(schema)
    for key in dropped:
        result.pop(key, None)
    for key in _NESTED:
        if key in result:
            result[key] = repaired_schema(result[key], dropped)
    for key in _NAMED:
        if isinstance(result.get(key), dict):
            result[key] = {name: repaired_schema(one, dropped) for name, one in result[key].items()}
    if isinstance(result.get("pattern"), str):
        result["pattern"] = _searched(result["pattern"])
    _keep_tighter(result, "minimum", "exclusiveMinimum", operator.gt)
    _keep_tighter(result, "maximum", "exclusiveMaximum", operator.lt)
    if _lacks_fractions(result):
        return {**result, "anyOf": [result, {**result, "maximum": 1}]}
    return result


def with_required_properties(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy. xgrammar allows no required key that `properties` leaves out."""
    required = schema.get("required")
    declared = schema.get("properties", {})
    if not isinstance(required, list) or not isinstance(declared, dict):
        return dict(schema)
    further = schema.get("additionalProperties", not declared)
    missing = [name for name in required if isinstance(name, str) and name not in declared]
    if not missing or schema.get("type") != "object" or "patternProperties" in schema:
        return dict(schema)
    properties = declared | dict.fromkeys(missing, further or {})
    return {**schema, "properties": properties, "additionalProperties": further}


def _searched(pattern: str) -> str:
    parts = branches(pattern)
    if len(parts) == 1 and not (parts[0].is_open_before or parts[0].is_open_after):
        return _without_lookaheads(pattern)
    any_text = f"{JSON_CHARACTER}*"
    whole = [any_text * before + inner + any_text * after for before, inner, after in parts]
    # xgrammar 0.1.32 misreads an empty alternative.
    return f"^({'|'.join(filter(None, whole))}){'' if all(whole) else '?'}$"


def _keep_tighter(
    schema: dict[str, Any], inclusive: str, exclusive: str, is_tighter: Callable[[Any, Any], bool]
) -> None:
    """Of two bounds on one side, xgrammar 0.1.32 reads only the exclusive one."""
    bounds = schema.get(inclusive), schema.get(exclusive)
    if all(type(bound) in (int, float) for bound in bounds):
        del schema[exclusive if is_tighter(*bounds) else inclusive]


def _lacks_fractions(schema: dict[str, Any]) -> bool:
    """xgrammar 0.1.32 allows nothing between 0 and 1, unless there is an upper bound too."""
    given = schema.get("minimum"), schema.get("exclusiveMinimum")
    bounds: list[Any] = [bound for bound in given if type(bound) in (int, float)]
    # With any of these, the range from 0 to 1 may hold no valid value, or need no repair.
    others = {"maximum", "exclusiveMaximum", "multipleOf", "anyOf", "enum", "const", "$ref"}
    return (
        "number" in kinds_of(schema) and max(bounds, default=1) == 0 and not others & schema.keys()
    )


def resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """One whose $ref leads nowhere stays as it is, for xgrammar to refuse."""
    for _ in range(_MAX_REF_HOPS):
        match schema:
            case {"allOf": [only]} if schema is not root:
                schema = only
            case {"$ref": str(path)} if path.startswith("#/"):
                target: Any = root
                for key in path.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                schema = schema if target is None else target
    return schema if isinstance(schema, dict) else {}


def kinds_of(schema: dict[str, Any]) -> list[Any]:
    kinds = schema.get("type", [])
    return kinds if isinstance(kinds, list) else [kinds]

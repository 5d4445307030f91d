"""Spells out a tool's arguments one by one, in the notation that the model's template has.

xgrammar's own styles differ by version, and none lets a model go back to an optional argument.
Here the required ones keep their order, and each optional one may also follow them.

Limits: an optional argument may come twice. Where strings are plain text in XML, a `maxLength` can
let a wrong value through in the next argument, a `minLength` holds only up to the first `<`, and
`glm47` enforces no `format`. On xgrammar 0.1.32, such calls are forbidden if `parameters` has
`anyOf`, `minProperties` or `propertyNames` at its top, or a `$ref` to `#`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from sidecar.worker.constraints import formats as f
from sidecar.worker.constraints.formats import (
    JSON_CHARACTER,
    Format,
    branches,
    kinds_of,
    repaired_arguments,
    resolved,
    with_required_properties,
)

# The usual indents. With a count in their place, xgrammar 0.1.32 would compile 25 times as long.
_SPACE = {
    "type": "grammar",
    "grammar": r'root ::= "" | " " | "\n" | "\n\t" | "\n  " | "\n    " | "\n        "',
}
_REF = re.compile(r'"\$ref":"([^"]*)"')
_NOT_PLAIN = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_KEY_RULES = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_STRING_RULES = {"maxLength", "pattern", "format", *_NOT_PLAIN}
# Each argument that has a $ref takes a copy of its target along.
_MAX_COPIED_BYTES = 1 << 20
_MAX_COPIED_CHARACTERS = 16
_MAX_UNIONS = 128
# With a longer limit on a raw string, xgrammar 0.2.8 would hold up the engine 90 ms for each token.
_MAX_COUNTED_CHARACTERS = 100
_KNOWN_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)


@dataclass(frozen=True)
class _Notation:
    """An argument is `before_name`, its name, one of the next two, its value, and `end`."""

    before_name: str
    before_string: str
    before_json: str
    end: str
    between: Format
    # Whether xgrammar 0.1.32 has this style too, so that it can check a string's `format`.
    is_native: bool = True
    # Whether the template writes True, False and None.
    is_pythonic: bool = False


_NEW_LINE = f.regex(r"\n?")
_NOTATIONS = {
    "qwen_xml": _Notation(
        "<parameter=", ">\n", ">\n", "\n</parameter>", _NEW_LINE, is_pythonic=True
    ),
    "deepseek_xml": _Notation(
        '<｜DSML｜parameter name="',  # noqa: RUF001
        '" string="true">',
        '" string="false">',
        "</｜DSML｜parameter>",  # noqa: RUF001
        _NEW_LINE,
    ),
    "glm_xml": _Notation(
        "<arg_key>",
        "</arg_key><arg_value>",
        "</arg_key><arg_value>",
        "</arg_value>",
        f.NOTHING,
        is_native=False,
    ),
}


def spelled_arguments(schema: Any, style: str) -> Format | None:
    """None where xgrammar's own style does as well, or the schema is more than a list of keys."""
    whole = schema if isinstance(schema, dict) else {}
    # pydantic refers to a recursive model from the root.
    beside = {key: value for key, value in whole.items() if key != "$ref"}
    root = with_required_properties(beside | resolved(whole, whole))
    properties = root.get("properties", {})
    required = root.get("required", [])
    if (
        schema is False
        or root.get("type", "object") != "object"
        or root.keys() & (_NOT_PLAIN | _KEY_RULES)
        or not (isinstance(properties, dict) and isinstance(required, list))
    ):
        return None
    encoded = msgspec.json.encode(root)
    copies = sum(map(_has_ref, properties.values()))
    if b'"$ref":"#"' in encoded or copies * len(encoded) > _MAX_COPIED_BYTES:
        return None
    tool = _Tool(root, properties, {name for name in required if isinstance(name, str)})
    takes_others = bool(root.get("additionalProperties", "properties" not in root))
    if style in _NOTATIONS:
        return tool.as_xml(style, takes_others)
    gains = properties.keys() - tool.required or any(map(_only_least_length, properties.values()))
    return tool.as_json() if style == "json" and gains and not takes_others else None


@dataclass(frozen=True)
class _Tool:
    root: dict[str, Any]
    properties: dict[str, Any]
    required: set[str]

    def as_json(self) -> Format:
        first = next((name for name in self.properties if name in self.required), None)
        names = list(self.properties)
        early = set(names[: names.index(first)] if first is not None else ())
        comma = f.text(",")

        def in_place(name: str) -> Format:
            if name in early:
                return f.sequence(self._member(name), comma)
            return self._member(name) if name == first else later(name)

        def later(name: str) -> Format:
            return self._member(name) if first is None else f.sequence(comma, self._member(name))

        members = self._in_order(in_place, later, "," if first is None else "")
        return f.tag("{", f.sequence(*members), "}")

    def as_xml(self, style: str, takes_others: bool) -> Format:
        notation = _NOTATIONS[style]

        def argument(name: str) -> Format:
            return f.sequence(f.either(*self._xml_forms(name, style)), notation.between)

        others = []
        if takes_others:
            starts = map(f.text, dict.fromkeys((notation.before_string, notation.before_json)))
            rest = f.sequence(f.regex(r'[^<>"\n]+'), f.either(*starts), f.ANY_TEXT)
            other = f.tag(notation.before_name, rest, notation.end.lstrip())
            others.append(f.sequence(other, notation.between))
        return f.sequence(notation.between, *self._in_order(argument, argument, "", *others))

    def _in_order(
        self,
        in_place: Callable[[str], Format],
        later: Callable[[str], Format],
        separator: str,
        *others: Format,
    ) -> Iterator[Format]:
        to_come = len(self.required & self.properties.keys())
        for name in self.properties:
            if to_come:
                is_required = name in self.required
                to_come -= is_required
                yield in_place(name) if is_required else f.either(in_place(name), f.NOTHING)
        optional = [later(name) for name in self.properties if name not in self.required]
        if optional or others:
            yield f.any_number_of(*optional, *others, separator=separator)

    def _member(self, name: str) -> Format:
        schema = self.properties[name]
        value = self._json(schema)
        if least := _only_least_length(schema):
            # xgrammar's own rule allows no quote and no line break. With a count in place of
            # these copies, 0.2.8 would take 80 ms for each token.
            value = f.regex(f'"{JSON_CHARACTER * least}+"')
        key = f.text(msgspec.json.encode(name).decode() + ":")
        return f.sequence(_SPACE, key, f.regex(" ?"), value, _SPACE)

    def _json(self, schema: Any) -> Format:
        if _has_ref(schema):
            # xgrammar follows a $ref, and reads nothing beside it.
            moved = _only_referred(self.root, schema) | {"$ref": "#/argument"}
            return f.json_value(
                repaired_arguments(moved) | {"argument": repaired_arguments(schema)}
            )
        return f.json_value(repaired_arguments(schema))

    def _xml_forms(self, name: str, style: str) -> Iterator[Format]:
        """A string stands there as it is, and any other value as JSON."""
        notation = _NOTATIONS[style]
        start = notation.before_name + name
        variants = list(self._variants(self.properties[name], set())) or [{}]
        strings, others = zip(*map(_split, variants), strict=True)
        for string in filter(None, strings):
            if string.get("format") in _KNOWN_FORMATS and notation.is_native:
                rule = {"type": "string", "format": string["format"]}
                alone = {"type": "object", "properties": {name: rule}, "required": [name]}
                yield f.json_value(alone) | {"style": style}
                continue
            for content, end in _raw_strings(string, notation.end):
                yield f.tag(start + notation.before_string, content, end)
        if rest := [other for other in others if other is not None]:
            values = [self._json(rest[0] if len(rest) == 1 else {"anyOf": rest})]
            if notation.is_pythonic:
                values += (f.text(str(value)) for other in rest for value in _literals(other))
            yield f.tag(start + notation.before_json, f.either(*values), notation.end)

    def _variants(self, schema: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
        schema = resolved(schema, self.root)
        listed = schema.get("anyOf") or schema.get("oneOf")
        if not (isinstance(listed, list) and listed):
            yield schema
        # Each union once, since one may refer to itself.
        elif id(schema) not in seen and len(seen) < _MAX_UNIONS:
            seen.add(id(schema))
            for inner in listed:
                yield from self._variants(inner, seen)


def _literals(schema: dict[str, Any]) -> list[bool | None]:
    """Those of true, false and null that it allows."""
    if isinstance(values := schema.get("enum"), list):
        return [value for value in values if value is None or isinstance(value, bool)]
    kinds = kinds_of(schema)
    literals: list[bool | None] = [True, False] if "boolean" in kinds else []
    return [*literals, None] if "null" in kinds else literals


def _only_referred(root: dict[str, Any], schema: Any) -> dict[str, Any]:
    """What `schema` needs of `root`, since the rest would count toward the time to compile."""
    kept: dict[str, Any] = {}
    pending = [schema]
    while pending:
        for path in _REF.findall(msgspec.json.encode(pending.pop()).decode()):
            section, _, name = path.removeprefix("#/").partition("/")
            entries = root.get(section)
            if not (isinstance(entries, dict) and (name := name.partition("/")[0]) in entries):
                return root
            if name not in kept.setdefault(section, {}):
                kept[section][name] = entries[name]
                pending.append(entries[name])
    return kept


def _has_ref(schema: Any) -> bool:
    return b'"$ref":' in msgspec.json.encode(schema)


def _split(schema: dict[str, Any]) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """A schema for the strings that it allows, and one for its other values."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        texts = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        return {"enum": texts} if texts else None, {"enum": others} if others else None
    kinds = kinds_of(schema)
    if "string" in kinds:
        rest = [kind for kind in kinds if kind != "string"]
        return schema | {"type": "string"}, schema | {"type": rest} if rest else None
    is_typed = kinds or schema.keys() & {"properties", "items", "$ref", "enum"}
    return None if is_typed else {"type": "string"}, schema


def _only_least_length(schema: Any) -> int:
    """A short `minLength` of a string that has no other rule, or else 0."""
    match schema:
        case {"type": "string", "minLength": int(least)} if not schema.keys() & _STRING_RULES:
            return least if 0 < least <= _MAX_COPIED_CHARACTERS else 0
    return 0


def _raw_strings(schema: dict[str, Any], end: str) -> list[tuple[Format, str]]:
    """Each form of the string, with the text that ends it."""
    # The parser ends free text there too, if the model leaves out the line break.
    marker = end.lstrip()
    match schema:
        case {"enum": list(texts)}:
            return [(f.either(*map(f.text, texts or [""])), end)]
        case {"pattern": str(pattern)}:
            return [
                (f.sequence(f.regex("[^<]*" * before + regex), *[f.ANY_TEXT] * after), end)
                for before, regex, after in branches(pattern)
            ]
        case {"maxLength": int(most)} if most <= _MAX_COUNTED_CHARACTERS:
            return [(f.regex(rf"[\s\S]{{{schema.get('minLength', 0)},{most}}}"), end)]
        case {"minLength": int(least)} if least > 0:
            # The marker must not pass for a part of these characters.
            count = min(least, _MAX_COUNTED_CHARACTERS) + len(end) - len(marker)
            first = f.regex(f"[^<]{{{count}}}|[^<]{{0,{count - 1}}}<{_other_than(marker[1:])}")
            return [(f.sequence(first, f.ANY_TEXT), marker)]
    return [(f.ANY_TEXT, marker)]


def _other_than(text: str) -> str:
    """A regex that ends where its input departs from `text`."""
    if not text[0].isascii():
        return "[ -~]"
    return f"([^{text[0]}]|{text[0]}{_other_than(text[1:])})" if text[1:] else f"[^{text}]"

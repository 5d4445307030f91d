"""Builds the formats of a structural tag. These are the ones that every xgrammar of ours has."""

from typing import Any

Format = dict[str, Any]

NOTHING: Format = {"type": "grammar", "grammar": 'root ::= ""'}
ANY_TEXT: Format = {"type": "any_text"}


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

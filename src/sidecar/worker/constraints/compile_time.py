"""Estimates how long xgrammar takes to compile a constraint. The engine runs nothing meanwhile.

The rates are those of the slower of 0.1.32 and 0.2.8, with 150,000 tokens and the engine's eight
threads. `make bench-constraints` holds them against both.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from sidecar.common.background import give_way
from sidecar.worker.constraints.formats import JSON_CHARACTER, REGEX_PIECE, SHARED_CHARACTERS
from sidecar.worker.translate.errors import rejection

# The frontend's own limit for a whole request.
MAX_DEPTH = 128
_CHARACTER_SECS = 30e-6
_PART_SECS = 300e-6
# For each pair of them in one list, object or run.
_ALTERNATIVES_SECS = 55e-9
_OPTIONAL_KEYS_SECS = 20e-6
_OPTIONAL_PIECES_SECS = 250e-6
# For each pair of XML arguments in a tag. A tool with JSON arguments costs as much as five.
_ARGUMENTS_SECS = 3e-6
# Each place where a class can stand is tried with every token that could fit there.
_WIDE_CLASS_SECS = 10e-3
_NARROW_CLASS_SECS = 2e-3
# Past this many, xgrammar counts a repetition instead of writing it out.
_MOST_WRITTEN_OUT = 160
# Of the work for a length limit, this share is done again for each other limit.
_UNSHARED = 0.4
_WIDE_CLASSES = (".", "[^", r"\S", r"\D", r"\W")
_COSTLY_KEYS = {"pattern", "patternProperties", "enum", "const", "format", "minLength", "maxLength"}
_COSTLY_KEYS |= {"json_schema", "properties"}
_EBNF_TEXT = re.compile(r'"(?:\\.|[^"\\])*"?|(\[(?:\\.|[^\]\\])*\]?)|#.*|[ \t]+')


@dataclass
class _Group:
    secs: float = 0.0
    # Of its last piece, to which a count applies.
    last_secs: float = 0.0
    alternatives: int = 1
    optional_run: int = 0
    ends_optional: bool = False


class CompileTime:
    """Adds up one constraint's parts, and refuses it as soon as they pass the limit."""

    def __init__(self, limit_secs: float, remedy: str) -> None:
        self._remedy = remedy
        self.secs = 0.0
        self._limit_secs = limit_secs
        self._causes = defaultdict[str, float](float)
        # Equal patterns share their work, and so do the repetitions of one class.
        self._patterns: set[str] = set()
        self._longest_repetition = defaultdict[str, int](int)
        self._lengths: set[int] = set()
        self._arguments = 0

    def add_choices(self, choices: list[Any], cause: str = "choices") -> None:
        self._add(cause, len(choices) ** 2 * _ALTERNATIVES_SECS)
        self._add(cause, sum(len(str(choice)) for choice in choices) * _CHARACTER_SECS)

    def add_json(self, value: Any, depth: int = 0) -> None:
        """A schema, or a structural tag with the schemas in it."""
        if depth > MAX_DEPTH:
            raise rejection(f"the constraint nests more than {MAX_DEPTH} deep", "flatten it")
        if isinstance(value, list):
            self._add("alternatives", len(value) ** 2 * _ALTERNATIVES_SECS)
        elif isinstance(value, dict):
            self._add("tools and properties", _PART_SECS)
            for key in value.keys() & _COSTLY_KEYS:
                self._add_keyword(key, value)
            # A property may be named enum too.
            value = [v for key, v in value.items() if key != "enum" or isinstance(v, dict)]
        for inner in value if isinstance(value, list) else ():
            if isinstance(inner, dict | list):
                self.add_json(inner, depth + 1)

    def _add_keyword(self, key: str, part: dict[str, Any]) -> None:
        match key, inner := part[key]:
            case "pattern", str():
                self.add_regex(inner)
            case "patternProperties", dict():
                for pattern in inner:
                    self.add_regex(pattern)
            case "enum", list():
                self.add_choices(inner, "enum values")
            case "const", str():
                self.add_choices([inner], "enum values")
            case "format", str():
                self._add("tools and properties", _WIDE_CLASS_SECS)
            case "minLength" | "maxLength", int():
                self._add_length(inner)
            case "json_schema", {"properties": dict(keys)}:
                self._add_arguments(5 if part.get("style", "json") == "json" else len(keys))
            case "properties", dict():
                self._add_properties(inner, part.get("required"))

    def add_grammar(self, grammar: str) -> None:
        self._add("length", len(grammar) * _CHARACTER_SECS)
        self._add_pieces(_EBNF_TEXT.sub(lambda part: part[1] or "x" * (part[0][0] == '"'), grammar))

    def add_regex(self, pattern: str) -> None:
        # Checked here, since every regex of a constraint passes here. One can crash xgrammar.
        if "\0" in pattern:
            raise rejection("a regex in the constraint has a NUL character", "write it as \\x00")
        if pattern not in self._patterns:
            self._patterns.add(pattern)
            self._add("length", len(pattern) * _CHARACTER_SECS)
            self._add_pieces(pattern)
        elif (unshared := pattern.count(JSON_CHARACTER) - SHARED_CHARACTERS) > 0:
            # A rewritten minLength.
            self._add("repeated or optional parts", unshared * 2 * _WIDE_CLASS_SECS)

    def _add_properties(self, properties: dict[str, Any], required: Any) -> None:
        optional = max(0, len(properties) - (len(required) if isinstance(required, list) else 0))
        self._add("optional properties", optional**2 * _OPTIONAL_KEYS_SECS)
        self._add("tools and properties", sum(map(len, properties)) * _CHARACTER_SECS)

    def _add_arguments(self, count: int) -> None:
        pairs = count * (2 * self._arguments + count)
        self._arguments += count
        self._add("tools and properties", pairs * _ARGUMENTS_SECS)

    def _add_length(self, length: int) -> None:
        if length > 0 and length not in self._lengths:
            self._lengths.add(length)
            secs = _WIDE_CLASS_SECS * _UNSHARED
            self._add("different length limits", secs * min(length, _MOST_WRITTEN_OUT))
            self._add_repetition(".", _WIDE_CLASS_SECS - secs, length)

    def _add_pieces(self, pattern: str) -> None:
        groups = [_Group()]
        previous = ""
        for piece in REGEX_PIECE.findall(pattern):
            group = groups[-1]
            secs = 0.0
            if piece in "?*" and previous != "(":
                group.optional_run += 1
                secs = 2 * group.optional_run * _OPTIONAL_PIECES_SECS
            elif piece in "|\n":
                group.alternatives = group.alternatives + 1 if piece == "|" else 1
                secs = 2 * group.alternatives * _ALTERNATIVES_SECS
                group.optional_run = 0
            elif piece[0] == "{" and (counts := re.findall(r"\d{1,9}", piece)):
                times = min(max(map(int, counts)), _MOST_WRITTEN_OUT)
                if previous == ")":
                    secs = group.last_secs * times
                else:
                    self._add_repetition(previous, group.last_secs, times)
                    group.secs += group.last_secs * times
            elif piece == "(":
                groups.append(_Group())
            elif piece == ")" and len(groups) > 1:
                groups.pop()
                _append(groups[-1], group.secs)
            else:
                secs = _class_secs(piece)
                _append(group, secs or _CHARACTER_SECS)
                group.secs -= secs
            group.ends_optional |= piece in "?*"
            group.secs += secs
            self._add("repeated or optional parts", secs)
            previous = piece

    def _add_repetition(self, piece: str, secs: float, times: int) -> None:
        further = max(0, min(times, _MOST_WRITTEN_OUT) - self._longest_repetition[piece])
        self._longest_repetition[piece] += further
        self._add("repeated or optional parts", secs * further)

    def _add(self, cause: str, secs: float) -> None:
        give_way()
        self.secs += secs
        self._causes[cause] += secs
        if self.secs > self._limit_secs:
            cause = max(self._causes, key=self._causes.__getitem__)
            raise rejection(
                "compiling the constraint could stall the engine for more than the limit of "
                f"{self._limit_secs:g} s, mostly for its {cause}",
                f"{self._remedy}, or raise the sidecar's --max-compile-secs",
            )


def _append(group: _Group, secs: float) -> None:
    group.optional_run *= group.ends_optional
    group.ends_optional = False
    group.last_secs = secs
    group.secs += secs


def _class_secs(piece: str) -> float:
    if piece.startswith(_WIDE_CLASSES) or (piece[0] == "[" and re.search(r"\\[SDWu]", piece)):
        return _WIDE_CLASS_SECS
    return _NARROW_CLASS_SECS if piece[0] == "[" or piece in (r"\w", r"\d", r"\s") else 0.0

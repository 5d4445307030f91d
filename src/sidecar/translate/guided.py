"""Guided decoding."""

from collections.abc import Sequence

import msgspec

from sidecar.openengine.info import denies
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.translate.dynamo_request import Guided
from sidecar.translate.errors import rejection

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


def choice_regex(choices: Sequence[str]) -> str:
    return "(" + "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices) + ")"


def fill_guided(
    target: pb.GuidedDecoding, guided: Guided, offered: model_pb2.GuidedDecodingCapabilities
) -> None:
    if guided.whitespace_pattern is not None:
        raise rejection("OpenEngine cannot express guided_whitespace_pattern; leave it out")
    asked = [name for name in _MODES if getattr(guided, name) not in (None, [])]
    if len(asked) > 1:
        raise rejection(f"guided decoding takes one constraint, not {' and '.join(asked)}")
    if not asked:
        if guided.choice is not None:
            raise rejection("guided_choice is empty; list at least one choice")
        return
    name = asked[0]
    value = getattr(guided, asked[0])
    field, mode = _MODES[name]
    if name == "choice" and mode not in offered.modes:
        (field, mode) = _MODES["regex"]
        value = choice_regex(value)
    if denies(offered, "supported") or (offered.modes and mode not in offered.modes):
        raise rejection(
            f"the engine does not support guided decoding by {name} (guided_{name}, "
            "response_format or a forced tool call); "
            "start it with guided_decoding_backend: xgrammar"
        )
    if field == "choice":
        target.choice.choices.extend(value)
    else:
        setattr(target, field, value if isinstance(value, str) else msgspec.json.encode(value))
    target.backend = guided.backend or ""

"""Which tags a request can do without, and which constraints would stall the engine."""

import json

import pytest

from benchmarks.constraints import STALLING, USUAL, estimate
from sidecar.worker.config import parse_config
from sidecar.worker.constraints.constraint import Constraint
from sidecar.worker.constraints.tool_tags import allows_free_text, repaired_format
from sidecar.worker.translate.errors import RequestError

THOUGHT = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": "</think>"}
GAP = {"type": "const_string", "value": "\n\n"}
CALL = {"type": "tag", "begin": "<call>", "content": {"type": "any_text"}, "end": "</call>"}
OPTIONAL = {"type": "triggered_tags", "triggers": ["<call>"], "tags": [CALL], "at_least_one": False}
ANSWER = {"type": "json_schema", "json_schema": {}}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


@pytest.mark.parametrize("spell", [dict, json.dumps])
@pytest.mark.parametrize(
    ("shape", "is_optional"),
    [
        (OPTIONAL, True),
        (sequence(THOUGHT, OPTIONAL), True),
        (sequence(THOUGHT, GAP, OPTIONAL), True),
        (OPTIONAL | {"at_least_one": True}, False),
        (sequence(THOUGHT, GAP, OPTIONAL | {"at_least_one": True}), False),
        (sequence(THOUGHT, CALL), False),
        (sequence(THOUGHT, {"type": "tags_with_separator", "tags": [CALL]}), False),
        (sequence(CALL, OPTIONAL), False),
        (sequence(THOUGHT, ANSWER, OPTIONAL), False),
        # These two hold the client's response_format as well.
        ({"type": "or", "elements": [OPTIONAL, ANSWER]}, False),
        (OPTIONAL | {"triggers": ["<call>", "<|channel|>final"]}, False),
        (sequence(), False),
        (sequence(1, [], None), False),
        ("nonsense", False),
    ],
)
def test_only_a_tag_that_demands_nothing_is_optional(spell, shape, is_optional):
    tag = spell({"type": "structural_tag", "format": shape})
    assert allows_free_text(Constraint("structural_tag", tag).tag_format) == is_optional


def test_an_exclusion_that_would_forbid_every_call_is_dropped_and_others_stay():
    calls = OPTIONAL | {"triggers": ["<call>\n<name="], "excludes": ["<think>", "<name="]}
    repaired = repaired_format(sequence(THOUGHT, GAP, calls))
    assert repaired == sequence(THOUGHT, calls | {"excludes": ["<think>"]})


LIMIT = parse_config(["--grpc-endpoint=a:1", "--model-path=m"], {}).max_compile_secs


@pytest.mark.parametrize("name", USUAL)
def test_what_users_bring_is_well_within_the_limit(name):
    assert USUAL[name].within(LIMIT) == USUAL[name].repaired()


@pytest.mark.parametrize("name", STALLING)
def test_what_would_stall_the_engine_is_refused_with_the_cause_and_the_flag(name):
    cause, constraint = STALLING[name]
    with pytest.raises(RequestError, match=f"of 5 s, mostly for its {cause};.*--max-compile-secs"):
        constraint.within(LIMIT)
    assert estimate(constraint) > LIMIT


@pytest.mark.parametrize("depth", [130, 100_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(RequestError, match="nests more than 128 deep"):
        Constraint("json", '{"items":' * depth + "{}" + "}" * depth).check_compile_time(LIMIT)


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("regex", "\0"),
        Constraint("json", {"type": "string", "pattern": "\0"}),
        Constraint("json", {"type": "object", "patternProperties": {"\0": {}}}),
        Constraint.of_format({"type": "regex", "pattern": "\0"}),
    ],
)
def test_a_regex_that_would_crash_xgrammar_is_refused(constraint):
    with pytest.raises(RequestError, match="NUL character"):
        constraint.check_compile_time(LIMIT)

"""Which tags a request can do without. The shapes are those of Dynamo's parsers."""

import json

import pytest

from sidecar.translate.dynamo_request import Guided
from sidecar.translate.guided import Constraint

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
    assert Constraint("structural_tag", tag).allows_free_text == is_optional


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_an_exclusion_that_would_forbid_every_call_is_dropped_and_others_stay(spell):
    def tag(*excludes):
        calls = OPTIONAL | {"triggers": ["<call>\n<name="], "excludes": list(excludes)}
        return {"type": "structural_tag", "format": sequence(THOUGHT, GAP, calls)}

    faulty = Guided(structural_tag=spell(tag("<think>", "<name=")))
    assert Constraint.read(faulty).value == tag("<think>")
    assert Constraint.read(Guided(structural_tag=spell(tag("a b")))).value == spell(tag("a b"))

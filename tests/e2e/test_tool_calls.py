"""Each tool-call family through the real frontend, with the xgrammar of both engine lines."""

import json
import random
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest

from sidecar.worker.constraints.formats import repaired_schema
from tests.support import every_parser, tool_families
from tests.support.byte_model import ByteModel
from tests.support.grammars import allows, verdicts
from tests.support.services import start_etcd
from tests.support.stack import NIGHTLY_FRONTEND, Stack, flags
from tests.support.tiers import exhaustive_but
from tests.support.tool_families import TAGGED, UNTAGGED
from tests.support.waiting import wait_until

FAMILIES = TAGGED | UNTAGGED
TEXT = {"type": "string"}
WHOLE = {"type": "integer"}
# One of each way to write arguments.
STYLES = ["hermes", "qwen3_coder", "deepseek_v3_2", "glm47"]
MAIN_STYLES = ["hermes", "qwen3_coder"]


def schema(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def closed(**properties):
    return schema(properties, **properties) | {"additionalProperties": False}


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


class Fleet:
    def __init__(self, stack, frontend, name, **options):
        self.name = name
        self.frontend = frontend
        self.model = ByteModel(stack.folder / name)
        self.engine = stack.engine(guided_backend="xgrammar", generation="1.3").wait_ready()
        given = {"grpc_endpoint": self.engine.address, "model_path": self.model.path, **options}
        program = [sys.executable, Path(every_parser.__file__), "tools"]
        stack.run(name, [*program, *flags(namespace=name, **given)])

    def ask(self, parser, tools, ending="", **options):
        messages = [{"role": "system", "content": ending}, {"role": "user", "content": "?"}]
        body = {"model": f"{self.name}/{parser}", "messages": messages, "tools": tools, **options}

        def known():
            reply = self.frontend.post("chat/completions", **body)
            return reply.status_code not in (404, 503) and [reply]

        return wait_until(known, parser, 60)[0]

    @property
    def guided(self):
        return self.engine.last_request.get("guided")

    def constraint(self, parser, tools, **options):
        # Its record of calls would grow long to read.
        self.engine.post("reset")
        reply = self.ask(parser, tools, max_tokens=1, **options)
        assert reply.status_code == 200, reply.text
        return self.guided

    def calls_in(self, text, parser, tools, **options):
        """What the client gets for `text`, which the constraint must allow."""
        self.constraint(parser, tools, **options)
        assert not self.guided or allows(self.guided, text), (text, self.guided)
        self.model.dictate([self.engine], text)
        message = self.ask(parser, tools, **options).json()["choices"][0]["message"]
        found = [call["function"] for call in message.get("tool_calls") or ()]
        return [(call["name"], json.loads(call["arguments"])) for call in found]


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("tools")) as stack:
        # With file discovery, a frontend takes 4 inotify instances for each of these many models.
        stack.variables |= start_etcd(stack)
        frontend = stack.frontend().wait_listening()
        thinking = {"dyn_reasoning_parser": "qwen3"}
        always = {"dyn_structural_tag": '{"scope": "always"}', **thinking}
        yield {
            "plain": Fleet(stack, frontend, "plain"),
            "thinking": Fleet(stack, frontend, "thinking", **thinking),
            "always": Fleet(stack, frontend, "always", **always),
            "strict": Fleet(stack, frontend, "strict", dyn_structural_tag='{"schema": "strict"}'),
        }


@pytest.fixture
def fleet(fleets):
    return fleets["plain"]


EDIT = closed(path=TEXT, line=WHOLE, force={"type": "boolean"}, rest=closed(n={"type": "number"}))
CALLS = [
    ("edit", {"path": 'a "b".py\n<c> é', "line": 3, "force": True, "rest": {"n": 0.5}}),
    ("now", {}),
]
TOOLS = [tool(EDIT, "edit"), tool(closed(), "now")]
STRICT = [tool(EDIT, "edit", strict=True), tool(closed(), "now", strict=True)]
NAMED = {"type": "function", "function": {"name": "edit"}}


def calls_of(family):
    """Llama's template refuses several at once."""
    return CALLS[:1] if family == "llama3_json" else CALLS


@pytest.mark.parametrize("family", FAMILIES)
def test_optional_calls_are_not_constrained_and_come_back_unchanged(fleet, family):
    calls = calls_of(family)
    assert fleet.calls_in(FAMILIES[family](calls), family, TOOLS) == calls
    assert fleet.guided is None


@pytest.mark.parametrize("family", TAGGED)
@pytest.mark.parametrize(
    ("tools", "options", "calls"),
    [
        (TOOLS, {"tool_choice": "required"}, CALLS),
        (TOOLS, {"tool_choice": NAMED}, CALLS[:1]),
        (STRICT, {}, CALLS),
        (STRICT, {"parallel_tool_calls": False}, CALLS[:1]),
    ],
    ids=["required", "named", "strict", "single"],
)
def test_a_constraint_allows_the_templates_form_and_no_wrong_call(
    fleet, family, tools, options, calls
):
    write = TAGGED[family]
    assert fleet.calls_in(write(calls), family, tools, **options) == calls
    name, right = calls[0]
    wrong = [right | {"line": "x"}, right | {"rest": {}}, right | {"other": 1}, {"path": "a"}]
    assert [bad for bad in wrong if allows(fleet.guided, write([(name, bad)]))] == []
    assert allows(fleet.guided, "No call is needed.") == (tools is STRICT)


@pytest.mark.parametrize("family", UNTAGGED)
def test_where_the_frontend_has_no_tag_it_forces_plain_json_and_holds_no_strict_tool(fleet, family):
    text = json.dumps([{"name": name, "parameters": arguments} for name, arguments in CALLS])
    assert fleet.calls_in(text, family, TOOLS, tool_choice="required") == CALLS
    assert not allows(fleet.guided, UNTAGGED[family](CALLS[:1]))
    calls = calls_of(family)
    assert fleet.calls_in(UNTAGGED[family](calls), family, STRICT) == calls
    assert fleet.guided is None


@pytest.mark.parametrize("family", exhaustive_but([*STYLES, "kimi_k2"], *MAIN_STYLES, "glm47"))
@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
@pytest.mark.parametrize(("ending", "thought"), [("<think>\n", "hm"), ("", "<think>hm")])
def test_white_space_may_follow_the_thinking(fleets, family, gap, ending, thought):
    text = f"{thought}</think>{gap}{TAGGED[family](CALLS).lstrip()}"
    for tools, options in ((TOOLS, {"tool_choice": "required"}), (STRICT, {})):
        # These two families' tags for optional calls allow no block that the model opens itself.
        if ending or options or family not in ("glm47", "qwen3_coder"):
            assert (
                fleets["thinking"].calls_in(text, family, tools, ending=ending, **options) == CALLS
            )


# xgrammar, left to itself, forbids each first value on one line or both. The second is not valid.
NARROW = {
    "optional after required": (schema("a", a=TEXT, b=WHOLE), {"a": "x", "b": 1}, {"b": 1}),
    "another order": (
        schema(["path"], path=TEXT, offset=WHOLE, limit=WHOLE),
        {"path": "a", "limit": 5, "offset": 2},
        {"limit": 5, "offset": 2},
    ),
    "a fraction": (
        schema("a", a={"type": "number", "exclusiveMinimum": 0}),
        {"a": 0.5},
        {"a": -1},
    ),
    "a line break": (schema("a", a=TEXT | {"minLength": 1}), {"a": 'x\n"y"'}, {"a": ""}),
    "a prefix": (
        schema("a", a=TEXT | {"pattern": "^https://"}),
        {"a": "https://example.com/a?b=1"},
        {"a": "ftp://x"},
    ),
    "a suffix": (schema("a", a=TEXT | {"pattern": r"\.py$|^-$"}), {"a": "a.py"}, {"a": "a.pyc"}),
    "no arguments": (schema(), {}, {"a": 1}),
    "any arguments": ({"type": "object"}, {"a": "x", "b": "y"}, None),
    "an undeclared key": ({"type": "object", "required": ["a"]}, {"a": "x"}, {}),
    "a format": (schema("a", a=TEXT | {"format": "date"}), {"a": "2026-01-31"}, None),
    "an unknown format": (schema("a", a=TEXT | {"format": "path"}), {"a": "/a/b"}, None),
    "markup": (schema("a", a=TEXT | {"minLength": 1}), {"a": "</p>"}, {"a": ""}),
    "a null": (schema("a", a={"anyOf": [WHOLE, {"type": "null"}]}), {"a": None}, {"a": "x"}),
    "a constant": (schema("a", a={"type": "boolean", "const": True}), {"a": True}, {"a": False}),
    "pydantic's Decimal": (
        schema("a", a=TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}),
        {"a": "+1.50"},
        {"a": "x"},
    ),
    "an empty alternative": (
        schema("a", a=TEXT | {"pattern": "^$|^[a-z]+$"}),
        {"a": "abc"},
        {"a": "A"},
    ),
    "a union of unions": (
        schema("a", a={"anyOf": [{"anyOf": [{"const": "x"}, {"const": "y"}]}, {"type": "null"}]}),
        {"a": "y"},
        {"a": "z"},
    ),
    "a recursive model": (
        {"$ref": "#/$defs/n", "$defs": {"n": schema("a", a=TEXT, b={"$ref": "#/$defs/n"})}},
        {"a": "x"},
        {},
    ),
}


@pytest.mark.parametrize("family", exhaustive_but(STYLES, *MAIN_STYLES))
@pytest.mark.parametrize("case", NARROW)
def test_a_valid_call_that_xgrammar_would_forbid_comes_back(fleet, family, case):
    if (family, case) == ("glm47", "a recursive model"):
        pytest.skip("the frontend has no tag for that, and forces plain JSON")
    if NIGHTLY_FRONTEND and (family, case) == ("qwen3_coder", "a null"):
        pytest.xfail("the nightly's parser reads the template's None as a string")
    parameters, right, wrong = NARROW[case]
    write = TAGGED[family]
    for options in ({}, {"tool_choice": "required"}):
        found = fleet.calls_in(write([("f", right)]), family, [tool(parameters)], **options)
        assert found == [("f", right)]
    assert wrong is None or not allows(fleet.guided, write([("f", wrong)]))


def test_a_response_format_gets_the_repairs_of_its_schema(fleet):
    url = TEXT | {"pattern": "^https://"}
    inner = closed(url=url, price={"type": "number", "minimum": 0})
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": closed(item=inner)}}
    guided = fleet.constraint("hermes", None, response_format=wanted)
    assert allows(guided, '{"item": {"url": "https://a.b", "price": 0.5}}')
    assert not allows(guided, '{"item": {"url": "http://a.b", "price": 0.5}}')
    assert not allows(guided, '{"item": {"url": "https://a.b", "price": -2}}')


BOTH = {"1.3": False, "1.4": False}


@pytest.mark.parametrize(
    ("rule", "value", "allowed"),
    [
        (TEXT | {"maxLength": 2}, "a\nb", {"1.3": True, "1.4": True}),
        (closed(a=TEXT | {"minLength": 1}), {"a": ""}, {"1.3": True, "1.4": True}),
        (TEXT | {"pattern": "^a"}, "a\nb", {"1.3": True, "1.4": False}),
        (schema(a=WHOLE, b=WHOLE), {"b": 1, "a": 1}, BOTH),
        (schema(a=WHOLE), {"b": 1}, BOTH),
        ({"type": "number", "maximum": 90}, 48.8566141, BOTH),
        ({"type": "number", "minimum": -2, "maximum": 2}, -0.5, {"1.3": False, "1.4": True}),
        ({"type": "number", "minimum": 0.1, "maximum": 0.9}, 0.5, {"1.3": False, "1.4": True}),
        ({"type": "number", "minimum": 0, "maximum": 1}, 1.5, {"1.3": True, "1.4": False}),
    ],
)
def test_the_manuals_list_of_what_stays_narrow_or_wide_is_true(fleet, rule, value, allowed):
    guided = fleet.constraint("hermes", [tool(schema("x", x=rule))], tool_choice="required")
    assert verdicts(guided, tool_families.hermes([("f", {"x": value})])) == allowed


def draw_argument(rng, depth=0):
    """A schema, a value that fits it, and one that does not."""
    word = "".join(rng.choices('ab é<>/"\n{', k=rng.randint(0, 6))) + "z"
    word = "w" + word
    kinds = [
        (TEXT, word, None),
        (TEXT | {"enum": ["a b", "c"]}, "a b", "d"),
        (WHOLE | {"minimum": 1}, rng.randint(1, 999), 0),
        ({"type": "number", "minimum": 0}, rng.randint(1, 30) / 8, -1),
        ({"type": "boolean"}, rng.random() < 0.5, 7),
        ({"anyOf": [WHOLE, {"type": "null"}]}, 4, 1.5),
        ({"type": ["string", "null"]}, word, None),
        ({"$ref": "#/$defs/level"}, "high", "medium"),
        ({"type": "array", "items": {"$ref": "#/$defs/level"}}, ["low"], [1]),
        (TEXT | {"pattern": "^id-[0-9]+"}, "id-12x", "id-x"),
    ]
    if not depth:
        inner, value, _ = draw_argument(rng, 1)
        kinds += [(TEXT | {"minLength": 2}, word, "x"), (closed(k=inner), {"k": value}, {})]
    return rng.choice(kinds)


@pytest.mark.parametrize("family", exhaustive_but(STYLES, *MAIN_STYLES))
def test_any_valid_call_is_allowed_and_one_wrong_or_missing_value_is_not(fleet, family):
    rng = random.Random(20)
    write = TAGGED[family]
    for _ in range(40):
        drawn = {f"p{number}": draw_argument(rng) for number in range(rng.randint(1, 5))}
        required = [name for name in drawn if rng.random() < 0.5]
        parameters = schema(required, **{name: rule for name, (rule, _, _) in drawn.items()})
        parameters["$defs"] = {"level": {"enum": ["low", "high"]}}
        guided = fleet.constraint(family, [tool(parameters)], tool_choice="required")
        optional = [name for name in drawn if name not in required and rng.random() < 0.7]
        in_order = [name for name in drawn if name in required + optional]
        for order in (in_order, required + rng.sample(optional, len(optional))):
            right = {name: drawn[name][1] for name in order}
            assert allows(guided, write([("f", right)])), (parameters, right)
        for name, (_, _, bad) in drawn.items():
            assert bad is None or not allows(guided, write([("f", right | {name: bad})]))
            lacking = {key: value for key, value in right.items() if key != name}
            assert allows(guided, write([("f", lacking)])) == (name not in required)


LETTERS = schema("a", a=TEXT | {"pattern": r"^\p{L}+$"})


@pytest.mark.parametrize("family", STYLES)
def test_only_the_strict_tools_of_a_request_are_held(fleet, family):
    guided = fleet.constraint(family, [*STRICT, tool(LETTERS)])
    assert allows(guided, TAGGED[family]([("f", {"b": "any"})]))
    assert not allows(guided, TAGGED[family]([("edit", {"path": "a"})]))
    strict = tool(LETTERS | {"additionalProperties": False}, strict=True)
    for tools, options in (([strict], {}), ([tool(LETTERS)], {"tool_choice": "required"})):
        reply = fleet.ask(family, tools, **options)
        assert (reply.status_code, "correct the constraint" in reply.text) == (400, True)


def test_with_the_schema_strict_a_lax_tool_is_held_and_a_broken_one_is_refused(fleets):
    fleet = fleets["strict"]
    guided = fleet.constraint("hermes", [*STRICT, tool(schema("a", a=WHOLE))])
    assert not allows(guided, tool_families.hermes([("f", {"a": "x"})]))
    strict = tool(LETTERS | {"additionalProperties": False}, strict=True)
    assert fleet.ask("hermes", [strict]).status_code == 400


@pytest.mark.parametrize(("most", "is_enforced"), [(100, True), (101, False)])
def test_only_a_short_max_length_holds_a_raw_string(fleet, most, is_enforced):
    tools = [tool(schema("a", a=TEXT | {"maxLength": most}))]
    guided = fleet.constraint("qwen3_coder", tools, tool_choice="required")
    texts = [tool_families.qwen3_coder([("f", {"a": "x" * n})]) for n in (most, most + 1)]
    assert [allows(guided, text) for text in texts] == [True, not is_enforced]


@pytest.mark.parametrize(("count", "is_free"), [(150, True), (151, False)])
def test_among_very_many_json_arguments_the_optional_keep_their_order(fleet, count, is_free):
    tools = [tool(schema(a=WHOLE, b=WHOLE), f"f{number}") for number in range(count)]
    guided = fleet.constraint("hermes", tools, tool_choice="required")
    assert allows(guided, tool_families.hermes([("f0", {"b": 1, "a": 1})])) == is_free


@pytest.mark.parametrize(
    "family", exhaustive_but([*STYLES, "kimi_k2", "kimi_k3"], "qwen3_coder", "glm47")
)
@pytest.mark.parametrize("ending", exhaustive_but(["", "<think>\n"], "<think>\n"))
def test_with_the_scope_always_every_tool_is_held_unless_that_cannot_be(fleets, family, ending):
    fleet = fleets["always"]
    assert fleet.constraint(family, [tool(schema("a", a=WHOLE))], ending=ending)
    if not ending:
        assert allows(fleet.guided, TAGGED[family]([("f", {"a": 1})]))
        assert not allows(fleet.guided, TAGGED[family]([("f", {"a": "x"})]))
    nested = schema("a", a=LETTERS)
    huge = schema("a", a=closed(b={"enum": list(range(20_000))}))
    for parameters in (nested, huge):
        assert fleet.constraint(family, [tool(parameters)], ending=ending) is None


REFERRED = schema(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": schema(n=WHOLE)}}


@pytest.mark.parametrize(
    ("parameters", "written", "arrives"),
    [
        (schema(a=TEXT), "  x", "x"),
        (schema(a=TEXT), "a &amp; b", "a & b"),
        (schema(a=TEXT), "null", None),
        (REFERRED, {"n": 1}, '{"n": 1}'),
    ],
)
def test_dynamos_qwen3_coder_parser_still_changes_values(fleet, parameters, written, arrives):
    text = tool_families.qwen3_coder([("f", {"a": written})])
    found = fleet.calls_in(text, "qwen3_coder", [tool(parameters)])
    assert found == [("f", {"a": written if NIGHTLY_FRONTEND else arrives})]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("glm45", tool_families.glm("\n", [("f", {"a": "x"})])),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "x"}'),
    ],
)
def test_dynamos_parsers_still_miss_these_forms(fleet, parser, text):
    found = [("f", {"a": "x"})] if NIGHTLY_FRONTEND and parser == "glm45" else []
    assert fleet.calls_in(text, parser, [tool(schema(a=TEXT))]) == found


@pytest.mark.parametrize(
    ("parser", "write"),
    [
        ("kimi_k25", tool_families.kimi_k2),
        ("deepseek_v41", partial(tool_families.dsml, "calls", "｜DSML｜ ")),  # noqa: RUF001
    ],
)
def test_alone_these_parsers_find_calls_only_from_dynamo_1_7_on(fleet, parser, write):
    assert fleet.calls_in(write(CALLS), parser, TOOLS) == (CALLS if NIGHTLY_FRONTEND else [])


def test_no_repair_of_a_lower_bound_breaks_a_schema_or_forbids_a_number():
    bounds = [None, -3, 0, 0.5, 5]
    for minimum, exclusive, step in product(bounds, bounds, [None, 5]):
        given = {"minimum": minimum, "exclusiveMinimum": exclusive, "multipleOf": step}
        rule = {"type": "number"} | {
            key: value for key, value in given.items() if value is not None
        }
        guided = {"json_schema": json.dumps(repaired_schema(rule))}
        assert allows(guided, "10"), rule
        if not step and max(b for b in (minimum, exclusive, -9) if b is not None) == 0:
            assert allows(guided, "0.25"), rule


@pytest.mark.parametrize("sign", [1, -1], ids=["lower", "upper"])
@pytest.mark.parametrize(("inclusive", "exclusive"), [(0, -5), (5, 0), (0, 5), (5, 5)])
def test_the_tighter_of_two_bounds_holds(sign, inclusive, exclusive):
    keys = ("minimum", "exclusiveMinimum") if sign == 1 else ("maximum", "exclusiveMaximum")
    rule = {"type": "integer", keys[0]: sign * inclusive, keys[1]: sign * exclusive}
    # With one side open, xgrammar 0.1.32 is not exact even for a single bound.
    rule["maximum" if sign == 1 else "minimum"] = sign * 99
    guided = {"json_schema": json.dumps(repaired_schema(rule))}
    for value in (-3, 0, 3, 5, 6):
        is_valid = value >= inclusive and value > exclusive
        assert set(verdicts(guided, str(sign * value)).values()) == {is_valid}, value


def test_many_least_lengths_are_served_and_forbid_no_valid_call(fleet):
    long = TEXT | {"minLength": 10}
    tools = [tool(closed(a=long, b=long, c=long, d=long), f"f{number}") for number in range(10)]
    guided = fleet.constraint("hermes", tools, tool_choice="required")
    call = FAMILIES["hermes"]
    assert allows(guided, call([("f3", dict.fromkeys("abcd", 'a "long"\none'))]))
    assert not allows(guided, call([("f3", dict.fromkeys("abcd", ""))]))


@pytest.mark.parametrize(
    ("style", "parameters", "text"),
    [
        ("json", schema(a=WHOLE, b=WHOLE), '{"b": 1, "a": 1}'),
        ("json", schema("a", a=TEXT | {"minLength": 1}), r'{"a": "x\ny"}'),
        ("qwen_xml", schema("a", a={"type": "boolean"}), "<parameter=a>\nTrue\n</parameter>"),
    ],
)
def test_xgrammars_own_style_still_forbids_a_valid_call(style, parameters, text):
    """Once it does not, `constraints/arguments.py` has less to do."""
    own = {"type": "json_schema", "json_schema": parameters, "style": style, "any_order": True}
    tag = {"structural_tag": json.dumps({"type": "structural_tag", "format": own})}
    assert not all(verdicts(tag, text).values())

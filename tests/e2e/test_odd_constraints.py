"""No constraint ends an engine or strands a handoff, whatever the two legs' engines are."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stack import Stack
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

XGRAMMAR = {"guided_backend": "xgrammar"}
ENGINES = [XGRAMMAR, XGRAMMAR | {"generation": "1.3"}, XGRAMMAR | {"draft_tokens": 2}, {}]
REGEX_PARTS = [
    *("a", "b+", "[a-z]", "[z-a]", "[", "(", ")", "(?:x)", "(?=a)", "(?!b)", "(?<n>c)", r"\p{L}"),
    *(r"\b", r"\1", r"\d{2}", "{3,1}", "*", "?", "|", "^", "$", "é", "\\", r"[^\s\S]", "\0"),
]
GRAMMAR_PARTS = ['"a"', "x", "root", "[a-", "[^a]*", "(", ")", "|", '(="b")', '"c"{2,1}', "\n"]
ODD_RULES = [
    *({"type": kind} for kind in ("string", "integer", "dict", [], ["null", 1], "object", None)),
    *({"$ref": path} for path in ("#", "#/$defs/a", "#/$defs/none", "other.json", 1)),
    *({key: value} for key in ("enum", "anyOf", "allOf", "required") for value in ([], 1, [[]])),
    *({key: value} for key in ("const", "items", "properties") for value in (None, "", [1])),
    {"type": "string", "minLength": 3, "maxLength": 1},
    {"type": "string", "minLength": -1},
    {"type": "string", "minLength": True, "format": 1},
    {"type": "string", "maxLength": 0},
    {"type": "string", "format": "date", "maxLength": "2"},
    {"type": "integer", "minimum": 0.5},
    {"type": "number", "minimum": 0, "exclusiveMinimum": True},
    {"type": "array", "minItems": 2, "items": False},
    True,
    False,
]


def some(rng, parts, gap=""):
    return gap.join(rng.choices(parts, k=rng.randint(1, 4)))


def odd_schema(rng, depth=0):
    kind = rng.random()
    if depth and (depth > 2 or kind < 0.5):
        return rng.choice(ODD_RULES)
    if depth and kind < 0.7:
        return {"type": "string", "pattern": some(rng, REGEX_PARTS)}
    if depth and kind < 0.8:
        return {"anyOf": [odd_schema(rng, depth + 1) for _ in range(2)]}
    names = rng.sample(["a", "b", "", 'q"', "<x>", "type", "é"], rng.randint(0, 3))
    return {
        "type": "object",
        "properties": {name: odd_schema(rng, depth + 1) for name in names},
        "required": rng.choice([names, names[:1], ["other"]]),
        "additionalProperties": rng.choice([False, False, True, rng.choice(ODD_RULES)]),
        "$defs": {"a": rng.choice(ODD_RULES)},
    }


def odd_options(rng):
    function = {"name": "f", "parameters": odd_schema(rng), "strict": rng.choice([None, True])}
    tools = [{"type": "function", "function": function}]
    return rng.choice(
        [
            {"guided_regex": some(rng, REGEX_PARTS)},
            {"guided_grammar": f"root ::= {some(rng, GRAMMAR_PARTS, ' ')}"},
            {"guided_choice": [some(rng, REGEX_PARTS), ""]},
            {"guided_json": odd_schema(rng, rng.randint(0, 1))},
            {"tools": tools},
            {"tools": tools, "tool_choice": "required"},
            {"tools": tools, "parallel_tool_calls": False},
        ]
    )


@pytest.mark.parametrize(
    ("parser", "scope", "count"),
    exhaustive_but(
        [("qwen3_coder", "always", 300), ("glm47", "auto", 1000), ("hermes", "always", 700)],
        ("qwen3_coder", "always", 300),
    ),
)
def test_no_engine_dies_and_no_handoff_stays_held(tmp_path, parser, scope, count):
    flags = {"dyn_tool_call_parser": parser, "dyn_structural_tag": f'{{"scope": "{scope}"}}'}
    options = {"sidecar": flags}
    with Stack(tmp_path) as stack:
        # The frontend takes the first card's settings.
        decodes = [stack.worker("decode", **options, **ENGINES[0])]
        decodes[0].wait_for_state("serving")
        frontend = stack.frontend(router_mode="random")
        prefills = [stack.worker("prefill", **options, **engine) for engine in ENGINES]
        frontend.wait_ready()
        decodes += [stack.worker("decode", **options, **engine) for engine in ENGINES[1:]]
        engines = [worker.engine for worker in prefills + decodes]
        frontend.wait_for_workers(engines)

        def status(asked):
            messages = [{"role": "user", "content": "w20"}]
            reply = frontend.post("chat/completions", messages=messages, max_tokens=3, **asked)
            assert reply.status_code in (200, 400), (asked, reply.text)
            return reply.status_code

        rng = random.Random(parser)
        with ThreadPoolExecutor(4) as pool:
            statuses = Counter(pool.map(status, [odd_options(rng) for _ in range(count)]))
        assert min(statuses[200], statuses[400]) > count / 8

        def have_both_released():
            """Speculation hides this fault on a prefill. The router pairs the legs by chance."""
            status({"guided_regex": f"({rng.random()}"})
            return all(worker.handoffs("released") for worker in decodes[:2])

        wait_until(have_both_released, "a release on each engine line", 60)
        assert [w.state_changes for w in prefills + decodes] == [["serving"]] * len(engines)
        wait_until(
            lambda: not any(w.engine.state["sessions"]["held"] for w in prefills), "releases"
        )
        assert not any(worker.handoffs("abandoned") for worker in prefills + decodes)

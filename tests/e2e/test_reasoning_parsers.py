"""Each of Dynamo's reasoning parsers against the constraints that we build for it.

Real xgrammar says which answers a constraint allows. The engine then gives each of those, and the
real frontend must put exactly the constrained part into `content`.
"""

import itertools
import json
import sys
from pathlib import Path

import pytest

from sidecar.worker.model.reasoning_parsers import PARSERS, PASS_ALL, PASS_NONE
from tests.support import every_parser
from tests.support.byte_model import ByteModel
from tests.support.grammars import allows
from tests.support.services import start_etcd
from tests.support.stack import Stack, flags
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
AS_JSON = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
}
# Each with a right answer and a wrong one.
CHOICE = ({"guided_choice": ["yes", "no"]}, "yes", "maybe")
OTHER_CONSTRAINTS = [
    (AS_JSON, '{"n": 1}', '{"n": "1"}'),
    ({"guided_regex": r"\d+ €"}, "12 €", "12 $"),
    ({"guided_grammar": 'root ::= "[" [a-z]+ "]"'}, "[ab]", "[1]"),
]
ON = {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "high"}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
MARKERS = sorted({marker.strip() for p in PARSERS.values() for marker in (p.start, p.end)})
ONE_OF_EACH_KIND = sorted({parser: name for name, parser in PARSERS.items()}.values())
KINDS = exhaustive_but(
    ONE_OF_EACH_KIND, *(n for n in ONE_OF_EACH_KIND if n.startswith(("qwen3", "step3", "mistral")))
)


class Fleet:
    def __init__(self, stack, frontend, name, markers, **engine_options):
        self.name = name
        self.frontend = frontend
        self.model = ByteModel(stack.folder / name, markers)
        self.engine = stack.engine(**engine_options).wait_ready()
        given = flags(grpc_endpoint=self.engine.address, model_path=self.model.path, namespace=name)
        stack.run(name, [sys.executable, Path(every_parser.__file__), "reasoning", *given])

    def ask(self, parser, ending, options):
        messages = [{"role": "system", "content": ending}, {"role": "user", "content": "?"}]
        model = f"{self.name}/{parser}"
        return self.frontend.post("chat/completions", model=model, messages=messages, **options)

    def wait_for(self, parser):
        wait_until(lambda: self.ask(parser, "", {"max_tokens": 1}).status_code == 200, parser, 60)

    def constraint_for(self, parser, ending, options):
        assert self.ask(parser, ending, options | {"max_tokens": 1}).status_code == 200
        return self.engine.last_request["guided"]

    def content_of(self, text, parser, ending, options):
        self.model.dictate([self.engine], text)
        return self.ask(parser, ending, options).json()["choices"][0]["message"]["content"]

    def check(self, name, ending, options, right, wrong):
        """Returns whether the model may think."""
        parser = PARSERS[name]
        guided = self.constraint_for(name, ending, options)
        thoughts = [f"a < b{parser.end}", parser.end, f"{parser.start}hm{parser.end}"]
        thoughts += [f"{{hm{parser.end}", f"\n[hm{parser.end}"]
        allowed = [thought for thought in ["", *thoughts] if allows(guided, thought + right)]
        assert allowed, (ending, options)
        for thought in allowed:
            assert not allows(guided, thought + wrong)
            content = self.content_of(thought + right, name, ending, options)
            assert content == right, (ending, options, thought)
        return allowed != [""]


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("parsers")) as stack:
        # With file discovery, a frontend takes 4 inotify instances for each of these many models.
        stack.variables |= start_etcd(stack)
        frontend = stack.frontend().wait_listening()
        yield {
            "whole": Fleet(stack, frontend, "whole", MARKERS, guided_backend="xgrammar"),
            "spelled": Fleet(stack, frontend, "spelled", (), guided_backend="xgrammar", step_ms=1),
            "untagged": Fleet(stack, frontend, "untagged", MARKERS, guided_backend="llguidance"),
        }


def endings(name):
    parser = PARSERS[name]
    return {"open": f"{parser.start.strip()}\n", "plain": "", "closed": parser.start + parser.end}


def test_the_table_names_only_real_parsers():
    assert {*PARSERS, *PASS_ALL, *PASS_NONE} <= set(every_parser.NAMES)


@pytest.mark.parametrize("name", exhaustive_but(PARSERS, "qwen3", "mistral"))
def test_a_choice_lands_in_content_wherever_the_template_ends(fleets, name):
    fleet = fleets["whole"]
    fleet.wait_for(name)
    options, *answers = CHOICE
    for (kind, ending), switch in itertools.product(endings(name).items(), (ON, OFF, {})):
        thinks = fleet.check(name, ending, options | switch, *answers)
        if switch is ON or kind == "closed":
            assert thinks == (kind != "closed"), (kind, switch)


@pytest.mark.parametrize("name", KINDS)
def test_so_do_json_a_regex_and_a_grammar(fleets, name):
    fleet = fleets["whole"]
    fleet.wait_for(name)
    for (options, *answers), kind in itertools.product(OTHER_CONSTRAINTS, ("open", "plain")):
        assert fleet.check(name, endings(name)[kind], options | ON, *answers)


@pytest.mark.parametrize("name", KINDS)
def test_markers_of_several_tokens_are_found_at_one_token_a_chunk(fleets, name):
    fleet = fleets["spelled"]
    fleet.wait_for(name)
    options, *answers = CHOICE
    for kind in ("open", "plain"):
        assert fleet.check(name, endings(name)[kind], options | ON, *answers)


@pytest.mark.parametrize("name", KINDS)
def test_without_structural_tags_the_answer_comes_with_no_thinking(fleets, name):
    fleet = fleets["untagged"]
    fleet.wait_for(name)
    cases = itertools.product([CHOICE, OTHER_CONSTRAINTS[0]], endings(name).values(), (ON, {}))
    for (options, *answers), ending, switch in cases:
        assert not fleet.check(name, ending, options | switch, *answers)


@pytest.mark.parametrize("name", sorted(set(every_parser.NAMES) - set(PARSERS)))
def test_under_any_other_parser_an_answer_lands_or_is_refused_with_the_remedy(fleets, name):
    fleet = fleets["whole"]
    fleet.wait_for(name)
    served = []
    for options, right, _ in (CHOICE, OTHER_CONSTRAINTS[0]):
        reply = fleet.ask(name, "", options | {"max_tokens": 1})
        served.append(reply.status_code == 200)
        if served[-1]:
            assert fleet.content_of(right, name, "", options) == right
        else:
            assert reply.status_code == 400
            assert f"the reasoning parser {name}" in json.dumps(reply.json())
    assert served == [name in PASS_ALL, name not in PASS_NONE]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("engine", ["whole", "untagged"])
def test_a_forced_tool_call_that_comes_as_json_is_found(fleets, engine, name):
    fleet = fleets[engine]
    fleet.wait_for(name)
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    options = {"tools": [tool], "tool_choice": "required"} | ON
    ending = endings(name)["open"]
    parser = PARSERS[name]
    guided = fleet.constraint_for(name, ending, options)
    call = '[{"name": "f", "parameters": {"n": 1}}]'
    texts = (f"{parser.start}hm{parser.end}{call}", f"hm{parser.end}{call}", call)
    (text,) = (text for text in texts if allows(guided, text))
    assert (text == call) == (engine == "untagged")
    fleet.model.dictate([fleet.engine], text)
    (found,) = fleet.ask(name, ending, options).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(found["function"]["arguments"]) == {"n": 1}

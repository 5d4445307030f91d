"""Agents on a reasoning model, through the real clients. Each test dictates what the model says."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.byte_model import ByteModel
from tests.support.conversations import Chat
from tests.support.grammars import allows
from tests.support.stack import NIGHTLY_FRONTEND, RUST, VERIFIED, Stack
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

PARSERS = {"dyn_reasoning_parser": "qwen3", "dyn_tool_call_parser": "qwen3_coder"}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
STRICT = [{"type": "function", "function": FUNCTION | {"strict": True}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "place", "schema": PARAMETERS}}
YES_OR_NO = {"guided_choice": ["yes", "no"]}
THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}
QUESTION = {"role": "user", "content": "Is it warm in Paris?"}
THOUGHT = "Let me look.</think>"
FINAL = "It is.</think>Yes, 25 °C."
GAP = "\n\n"
FINAL_WITH_TOOLS = f"It is.</think>{GAP}Yes, 25 °C."


def call_for(city):
    arguments = f"<parameter=city>\n{city}\n</parameter>\n"
    return f"<tool_call>\n<function=weather>\n{arguments}</function>\n</tool_call>"


class Fleet:
    def __init__(self, stack, *workers, markers=("<think>", "</think>"), **frontend_options):
        """Each of `workers` is the arguments of `Stack.worker`."""
        self.model = ByteModel(stack.folder / "bytes", markers)
        stack.model = self.model.path
        usual = {"guided_backend": "xgrammar", "sidecar": PARSERS}
        self.workers = [stack.worker(**usual | options) for options in workers]
        self.engines = [worker.engine for worker in self.workers]
        self.is_mixed = workers[0].get("program") == RUST
        self.frontend = stack.frontend(**frontend_options).wait_for_workers(self.engines)

    def says(self, text):
        self.model.dictate(self.engines, text)

    def chat(self, **options):
        return self.frontend.post("chat/completions", messages=[QUESTION], **options)

    def message(self, text, **options):
        """What the client gets for `text`, which each engine's constraint must allow."""
        self.says(text)
        reply = self.chat(**options)
        assert reply.status_code == 200, reply.text
        assert self.allows(text)
        return reply.json()["choices"][0]["message"]

    def allows(self, text):
        guides = [engine.last_request["guided"] for engine in self.engines]
        # After a Rust prefill, our decode still bounds the blanks.
        assert guides[0] == guides[-1] or (self.is_mixed and allows(guides[-1], text))
        return allows(guides[0], text)

    def wait_until_it_thinks(self):
        """A prefill worker first has to see the cards of the decode workers."""

        def thinks():
            self.chat(max_tokens=1, **YES_OR_NO)
            return "structural_tag" in self.engines[0].last_request["guided"]

        wait_until(thinks, "a constraint with a thinking block")
        return self


@pytest.fixture(scope="module", params=["aggregated", "disaggregated"])
def fleet(request, tmp_path_factory):
    # A prefill worker needs no parser flags: it follows the decode workers.
    pair = [{"role": "prefill", "sidecar": {}}, {"role": "decode"}]
    with Stack(tmp_path_factory.mktemp("agents")) as stack:
        yield Fleet(stack, *[{}] if request.param == "aggregated" else pair).wait_until_it_thinks()


@pytest.mark.parametrize("choice", ["required", NAMED, "auto"], ids=["required", "named", "auto"])
def test_a_tool_call_follows_the_thinking_and_fits_its_schema(fleet, choice):
    message = fleet.message(THOUGHT + GAP + call_for("Rome"), tools=STRICT, tool_choice=choice)
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Rome"}
    assert message["reasoning_content"] == "Let me look."
    assert not fleet.allows(THOUGHT + GAP + call_for("Oslo"))
    assert fleet.allows(FINAL_WITH_TOOLS) == (choice == "auto")


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_a_model_that_opens_the_block_itself_thinks_before_a_forced_call(fleet, choice):
    text = f"<think>{THOUGHT}\n\n{call_for('Rome')}"
    fleet.says(text)
    messages = [{"role": "system", "content": " "}, QUESTION]
    options = {"messages": messages, "tools": TOOLS, "tool_choice": choice}
    message = fleet.frontend.post("chat/completions", **options).json()["choices"][0]["message"]
    assert (message["reasoning_content"], len(message["tool_calls"])) == ("Let me look.", 1)
    assert fleet.allows(text)
    assert not fleet.allows(f"<think>{FINAL}")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        (YES_OR_NO, "yes"),
        ({"guided_regex": "[0-9]+"}, "25"),
        ({"response_format": AS_JSON}, '{"city": "Rome"}'),
        ({"response_format": {"type": "json_object"}}, '{"a": 1}'),
    ],
)
def test_free_thinking_and_then_a_constrained_answer(fleet, options, answer):
    message = fleet.message(THOUGHT + answer, logprobs=True, **options)
    assert (message["reasoning_content"], message["content"]) == ("Let me look.", answer)
    assert not fleet.allows(answer)
    assert not fleet.allows(THOUGHT + "perhaps")
    message = fleet.message(answer, **options, **THINKING_OFF)
    assert (message.get("reasoning_content"), message["content"]) == (None, answer)
    assert not fleet.allows(THOUGHT + answer)


@pytest.mark.parametrize(
    "options",
    [{"guided_regex": "(a"}, {"guided_json": {"type": "strng"}}, {"guided_grammar": "root ::= x"}],
)
def test_a_broken_constraint_gets_a_400_behind_a_thinking_block_too(fleet, options):
    reply = fleet.chat(**options)
    assert (reply.status_code, "correct the constraint" in reply.text) == (400, True)
    assert "structural_tag" in fleet.engines[0].last_request["guided"]


@pytest.mark.parametrize("odd", [{"type": "dict"}, {"$ref": "#/components/X"}, {"enum": []}])
def test_a_tool_whose_schema_does_not_compile_is_still_offered_but_cannot_be_forced(fleet, odd):
    schema = {"type": "object", "properties": {"x": odd}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "odd", "parameters": schema}}]
    for offered in (tools, STRICT + tools[1:]):
        assert fleet.chat(tools=offered, max_tokens=5).json()["usage"]["completion_tokens"] == 5
    assert fleet.chat(tools=tools, tool_choice="required").status_code == 400


def test_a_default_thinking_mode_tells_chats_from_completions_for_sure(stack):
    parsers = {"dyn_reasoning_parser": "deepseek_r1", "dyn_tool_call_parser": "hermes"}
    fleet = Fleet(stack, {"sidecar": parsers | {"dyn_default_thinking_mode": "enabled"}})
    fleet.says("no")
    assert fleet.frontend.complete("<s>AI\n<think>\n", extra_body=YES_OR_NO).choices[0].text == "no"
    assert fleet.allows("no")
    fleet.says("<think>hm</think>yes")
    messages = [{"role": "system", "content": "### The assistant says: "}, QUESTION]
    options = {"messages": messages, "logprobs": True, "prompt_logprobs": 1, **YES_OR_NO}
    reply = fleet.frontend.post("chat/completions", **options).json()
    assert (reply["choices"][0]["message"]["content"], "prompt_logprobs" in reply) == ("yes", True)
    assert not fleet.allows("yes")
    assert fleet.frontend.post(prompt="hello</s>", prompt_logprobs=0).status_code == 400
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    assert fleet.message(THOUGHT + call % "Rome", tools=TOOLS, tool_choice="required")["tool_calls"]
    assert not fleet.allows(THOUGHT + call % "Oslo")


def test_a_plain_completion_is_constrained_from_its_first_token(fleet):
    fleet.says("no")
    assert fleet.frontend.complete("Rain?", extra_body=YES_OR_NO).choices[0].text == "no"
    assert fleet.allows("no")


def test_without_structural_tags_answers_still_land_and_the_operator_is_told(stack):
    fleet = Fleet(stack, {"guided_backend": "llguidance"})
    assert "the engine has no structural tags" in fleet.workers[0].status["warnings"][0]
    assert fleet.message("yes", **YES_OR_NO)["content"] == "yes"
    fleet.says("yes")
    fleet.engines[0].inject("tokens", index=1, tokens=[*fleet.model.tokenizer.encode("no").ids, 2])
    reply = fleet.chat(logprobs=True, **YES_OR_NO).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["message"]["content"]) == (
        4,
        "yes",
    )
    reply = fleet.chat(n=2, temperature=1, max_tokens=3, **YES_OR_NO).json()
    assert reply["choices"][1]["message"]["content"] == "no"
    for choice, text in (("required", '[{"name": "weather", "parameters": %s}]'), (NAMED, "%s")):
        message = fleet.message(text % '{"city": "Rome"}', tools=TOOLS, tool_choice=choice)
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Rome"}


def test_with_tags_turned_off_a_forced_call_still_follows_the_thinking(stack):
    fleet = Fleet(stack, {"variables": {"DYN_STRUCTURAL_TAG": "false"}})
    message = fleet.message(THOUGHT + '{"city": "Rome"}', tools=TOOLS, tool_choice=NAMED)
    assert (message["reasoning_content"], len(message["tool_calls"])) == ("Let me look.", 1)
    fleet.chat(tools=TOOLS, max_tokens=1)
    assert "guided" not in fleet.engines[0].last_request


@pytest.mark.parametrize("rust_role", exhaustive_but(["prefill", "decode"], "decode"))
def test_beside_a_leg_that_cannot_think_first_both_use_the_bare_constraint(stack, rust_role):
    programs = [{"program": RUST} if role == rust_role else {} for role in ("prefill", "decode")]
    fleet = Fleet(stack, {"role": "prefill", **programs[0]}, {"role": "decode", **programs[1]})
    ours = fleet.workers[rust_role == "prefill"]
    ours.wait_for_state("serving")
    answer = '{"city": "Rome"}'
    assert fleet.message(answer, response_format=AS_JSON)["content"] == answer
    if rust_role == "prefill":
        assert fleet.message("25", guided_regex="[0-9]+")["content"] == "25"


def test_for_a_rust_decode_our_prefill_repairs_no_schema(stack):
    fleet = Fleet(stack, {"role": "prefill"}, {"role": "decode", "program": RUST})
    # Between two of ours, the pattern would be rewritten to match anywhere.
    schema = PARAMETERS | {"properties": {"city": {"type": "string", "pattern": "Rome"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    answer = '{"city": "Rome"}'
    assert fleet.message(answer, response_format=wanted)["content"] == answer
    assert json.loads(fleet.engines[0].last_request["guided"]["json_schema"]) == schema


def test_a_prefill_engine_without_guided_decoding_still_serves_optional_tools(stack):
    decode = {"role": "decode", "sidecar": PARSERS | {"model_aliases": "only-here"}}
    fleet = Fleet(stack, {"role": "prefill", "guided_backend": ""}, decode)
    fleet.workers[1].wait_for_status(lambda status: "--model-aliases" in str(status["warnings"]))
    fleet.says(THOUGHT + GAP + call_for("Rome"))
    assert fleet.chat(tools=STRICT).json()["choices"][0]["finish_reason"] == "tool_calls"
    assert ["guided" in engine.last_request for engine in fleet.engines] == [False, False]


def test_a_marker_of_several_tokens_is_found_at_any_pace_and_the_frontend_alone_misses_it(stack):
    fleet = Fleet(stack, {"step_ms": 5}, markers=())
    copy = ByteModel(stack.folder / "copy", ()).path
    engines = [fleet.engines[0], stack.engine(step_ms=5), stack.engine(stream_interval=4)]
    stack.sidecar(engines[1], RUST, namespace="rust", model_path=copy, **PARSERS)
    stack.sidecar(engines[2], namespace="fours", served_model_name="4", **PARSERS)
    contents = []
    for engine, model in zip(engines, (stack.model, copy, "4"), strict=True):
        wait_until(lambda model=model: fleet.chat(model=model, max_tokens=1).status_code == 200)
        fleet.model.dictate([engine], "a<<b?</think>1<2<")
        contents.append(fleet.chat(model=model).json()["choices"][0]["message"]["content"])
    assert contents == ["1<2<", "1<2<" if NIGHTLY_FRONTEND else None, "1<2<"]


def test_thinking_goes_on_after_a_migration_and_a_constrained_request_fails_whole(stack):
    fleet = Fleet(stack, {}, migration_limit=1)
    (engine,) = fleet.engines
    # The engine's own tokens are part of the thought, since the template has opened the block.
    engine.inject("cut", after_tokens=3)
    fleet.says(FINAL)
    message = fleet.chat().json()["choices"][0]["message"]
    assert (message["reasoning_content"][-6:], message["content"]) == ("It is.", "Yes, 25 °C.")
    for options in ({"extra_body": YES_OR_NO}, {"tools": STRICT}):
        calls = engine.state["calls"]
        engine.inject("cut", after_tokens=3)
        with pytest.raises(openai.APIStatusError) as refusal:
            fleet.frontend.chat("Warm?", **options)
        assert (refusal.value.status_code, engine.state["calls"]) == (503, calls + 1)


@pytest.mark.parametrize("stream", exhaustive_but([False, True], True), ids=["whole", "streamed"])
def test_a_tool_loop_survives_an_engines_death_in_the_middle_of_a_call(stack, stream):
    fleet = Fleet(stack, {}, {}, migration_limit=1)
    agent = Chat(fleet.frontend, [FUNCTION], stream)
    text = THOUGHT + GAP + call_for("Paris")
    fleet.says(text)
    for engine in fleet.engines:
        engine.post("pace", step_ms=50)

    def halfway():
        return [e for e in fleet.engines if e.state["running"] and e.calls[-1]["tokens_sent"] > 20]

    def all_sent():
        return dying.state["generated_tokens"] - before[dying] == dying.calls[-1]["tokens_sent"]

    before = {engine: engine.state["generated_tokens"] for engine in fleet.engines}
    with ThreadPoolExecutor(1) as pool:
        first_turn = pool.submit(agent.ask, "Is it warm in Paris?")
        (dying,) = wait_until(halfway, "a part of the call")
        dying.post("condition", wedged=True)
        wait_until(all_sent, "its last token")
        (other,) = (engine for engine in fleet.engines if engine is not dying)
        other.post("reset")
        other.post("pace", step_ms=0)
        rest = fleet.model.tokenizer.encode(text).ids[dying.calls[-1]["tokens_sent"] :]
        other.inject("tokens", tokens=[*rest, 2])
        dying.kill()
        assert first_turn.result() == ("Let me look.", "", [("weather", {"city": "Paris"})])
    fleet.model.dictate([other], FINAL)
    assert agent.report("sunny and 25").text == "Yes, 25 °C."


@pytest.mark.parametrize("parser_version", ["", "2"])
def test_an_option_that_the_frontend_cannot_load_stops_the_start(stack, parser_version):
    stack.variables |= VERIFIED
    stack.variables |= {"DYN_PARSER_VERSION": parser_version} if parser_version else {}
    # From 1.7 on, the second generation is the default for qwen3_coder.
    parser = "qwen3_coder" if parser_version else "hermes"
    options = {"dyn_structural_tag": '{"tool_arguments_any_order": true}'}
    worker = stack.worker(
        guided_backend="xgrammar", sidecar=PARSERS | options | {"dyn_tool_call_parser": parser}
    )
    if parser_version:
        assert stack.frontend().wait_ready().chat("w20", max_tokens=1).choices
    else:
        assert worker.sidecar.exit_code(60) == 1
        assert "tool_arguments_any_order" in worker.sidecar.log
        assert "or set DYN_PARSER_VERSION=2" in worker.sidecar.log


def test_a_constraint_past_the_compile_limit_is_refused_until_the_flag_is_raised(stack):
    choices = {"guided_choice": [f"choice number {number}" for number in range(300)]}
    fleet = Fleet(stack, {"sidecar": {"max_compile_secs": 0.1}})
    reply = fleet.chat(max_tokens=1, **choices)
    assert (reply.status_code, "--max-compile-secs" in reply.text) == (400, True)
    assert "guided" not in fleet.engines[0].last_request
    fleet.workers[0].sidecar.signal()
    assert fleet.workers[0].sidecar.exit_code() == 0
    stack.sidecar(fleet.engines[0], max_compile_secs=1)
    assert fleet.frontend.wait_ready().chat("?", max_tokens=1, extra_body=choices).choices

"""What coding agents send, with no flag but the model, in Qwen's notation and in gpt-oss's."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import openai
import pytest

from sidecar.fake_engine import scripted
from tests.support import gpt_oss
from tests.support.conversations import APIS, Chat, Messages, Responses
from tests.support.family_templates import CALLS, THINKING, WRITERS, template_of, write_model
from tests.support.grammars import allows, verdicts
from tests.support.stack import ON_NIGHTLY, VERIFIED, Stack, http
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

WINDOW = 8000
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file", "parameters": PATH}
LIST = {"name": "list-all", "description": "Lists a folder", "parameters": PATH}
CALL = ("read", {"path": "a.py"})
COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


def every_way(apis, usual):
    """`make test` has only the usual API, streamed."""
    ways = exhaustive_but(product(apis, [False, True]), (usual, True))
    return pytest.mark.parametrize(("api", "stream"), ways)


def as_qwen(thought, text="", call=None):
    return f"<think>\n{thought}\n</think>\n\n{text}{WRITERS['hermes']([call]) if call else ''}"


def qwen_model(folder):
    return write_model(folder, template_of(CALLS["hermes"], THINKING["qwen3"]))


MODELS = {
    "qwen": (qwen_model, as_qwen),
    "gpt-oss": (gpt_oss.small_model, gpt_oss.written),
    "real gpt-oss": (gpt_oss.real_model, gpt_oss.written),
}


class Fleet:
    def __init__(self, stack, family, roles=("agg",), frontend=None, sidecar=None, **engine):
        make_model, self.written = MODELS[family]
        self.model = make_model(stack.folder / "model")
        stack.model = self.model.path
        # Dynamo's own parsers for gpt-oss would look for their vocabulary here.
        stack.variables |= VERIFIED | {"TIKTOKEN_ENCODINGS_BASE": str(stack.folder / "nothing")}
        engine = {"guided_backend": "xgrammar", "max_seq_len": WINDOW, **engine}
        self.workers = [stack.worker(role, sidecar=sidecar, **engine) for role in roles]
        self.engines = [worker.engine for worker in self.workers]
        if family == "real gpt-oss":
            # Three processes in turn load its vocabulary.
            self.workers[0].wait_for_state("serving", 120)
        self.frontend = stack.frontend(**frontend or {}).wait_for_workers(self.engines)
        if "prefill" in roles:
            wait_until(self._prefill_knows_decode, "the prefill worker to see decode's card")

    def _prefill_knows_decode(self):
        self.frontend.chat("Hello", max_tokens=1, response_format={"type": "json_object"})
        return "structural_tag" in self.engines[0].last_request["guided"]

    def says(self, *parts, **more):
        self.dictate(text := self.written(*parts, **more))
        return text

    def dictate(self, text, engines=None):
        tokens = self.model.tokenizer.encode(text).ids
        is_ended = text.endswith(gpt_oss.ENDS)
        for engine in engines or self.engines:
            engine.inject("tokens", tokens=tokens + [scripted.EOS_ID] * (not is_ended))

    def allows(self, text):
        guides = [engine.last_request["guided"] for engine in self.engines]
        assert guides[0] == guides[-1]
        return allows(guides[0], text.removesuffix("<|return|>"))


@pytest.fixture(
    scope="module",
    params=[
        "qwen",
        "gpt-oss",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("qwen, two legs", "gpt-oss, two legs", "real gpt-oss")
        ),
    ],
)
def fleet(request, tmp_path_factory):
    family, _, legs = request.param.partition(", ")
    with Stack(tmp_path_factory.mktemp("coding")) as stack:
        yield Fleet(stack, family, ("prefill", "decode") if legs else ("agg",))


@every_way(APIS, Messages)
def test_thirty_turns_with_tools_thinking_and_one_compaction(fleet, api, stream):
    import anthropic

    agent = api(fleet.frontend, [READ, LIST], stream)
    fleet.says("Where is it?", call=CALL)
    assert agent.ask("Fix the bug.") == ("Where is it?", "", [CALL])
    overflows = []
    for turn in range(30):
        call = ("list-all", {"path": f'"é" {turn}'})
        # Once, a file is too large for the window.
        result = "1 " * WINDOW if turn == 20 else f"result {turn}"
        if turn == 20:
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as error:
                agent.report(result)
            overflows.append(str(error.value))
            agent.history.clear()
        fleet.says(f"Step {turn}.", call=call)
        reply = agent.ask("In short: go on.") if turn == 20 else agent.report(result)
        assert reply == (f"Step {turn}.", "", [call])
    fleet.says("That is all.", "Fixed, at 25 °C.")
    assert agent.report("the last result") == ("That is all.", "Fixed, at 25 °C.", [])
    assert len(agent.call_ids) == 31
    prompt = fleet.model.prompt_of(fleet.engines[-1])
    assert ("the last result" in prompt, prompt.count("Step 28.")) == (True, 1)
    assert "<think>" not in prompt or fleet.written is as_qwen
    assert (
        f"maximum context length is {WINDOW} tokens, and the prompt is too long: " in overflows[0]
    )
    assert not [worker for worker in fleet.workers if "does not know" in worker.sidecar.log]


@every_way(APIS, Responses)
@pytest.mark.parametrize("force", ["required", "read"])
def test_a_forced_call_follows_the_thinking(fleet, api, stream, force):
    text = fleet.says("Let me look.", call=CALL)
    reply = api(fleet.frontend, [READ, LIST], stream).ask("Go.", force=force)
    assert (reply, fleet.allows(text)) == (("Let me look.", "", [CALL]), True)
    other = fleet.written("Let me look.", call=("list-all", {"path": "."}))
    assert fleet.allows(other) == (force == "required")
    assert not fleet.allows(fleet.written("No.", "I will not."))
    assert not fleet.allows(fleet.written("No.", call=("read", {"path": 7})))


@every_way([Chat, Responses], Chat)
def test_json_follows_the_thinking_and_with_tools_a_call_may_come_instead(fleet, api, stream):
    call = fleet.written("I must look.", call=CALL)
    for functions in ([], [READ]):
        text = fleet.says("I know.", '{"count": 3}')
        reply = api(fleet.frontend, functions, stream).ask("How many?", schema=COUNT)
        assert (reply, fleet.allows(text)) == (("I know.", '{"count": 3}', []), True)
        assert not fleet.allows(fleet.written("I know.", "Three."))
        assert fleet.allows(call) == bool(functions)
    fleet.dictate(call)
    reply = api(fleet.frontend, [READ], stream).ask("How many?", schema=COUNT)
    assert reply == ("I must look.", "", [CALL])


@pytest.mark.exhaustive
@pytest.mark.xfail(strict=True, reason="a worker cannot tell that from a forced call")
def test_a_call_may_replace_json_under_a_parser_without_tags(stack):
    fleet = Fleet(stack, "qwen", sidecar={"dyn_structural_tag": "false"})
    fleet.says("I know.", '{"count": 3}')
    Chat(fleet.frontend, [READ]).ask("How many?", schema=COUNT)
    assert fleet.allows(as_qwen("I must look.", call=CALL))


def test_a_strict_tool_is_held_and_the_model_is_free_to_answer(fleet):
    strict = READ | {"strict": True, "parameters": PATH | {"additionalProperties": False}}
    text = fleet.says("Look.", call=CALL)
    assert (Chat(fleet.frontend, [strict]).ask("Go.").calls, fleet.allows(text)) == ([CALL], True)
    assert fleet.allows(fleet.written("No need.", "It is fine."))
    assert not fleet.allows(fleet.written("Look.", call=("read", {"path": 7})))


@pytest.mark.parametrize(("api", "stream"), list(product([Chat, Messages], [False, True])))
def test_stop_strings_apply_to_the_answer_alone(fleet, api, stream):
    thought = "Task: é\nor none"
    fleet.says(thought, "Done, at 25 °C. Task: the next")
    reply = api(fleet.frontend, stream=stream).ask("Go.", stop=["Task:", "\n"])
    assert reply == (thought, "Done, at 25 °C.", [])


def test_with_a_stop_string_the_model_still_thinks_before_json_and_has_logprobs(fleet):
    text = fleet.says("Task: count", '{"count": 3}')
    reply = Chat(fleet.frontend).ask("Go.", schema=COUNT, stop="Task:")
    assert (reply, fleet.allows(text)) == (("Task: count", '{"count": 3}', []), True)
    fleet.says("Task: count", "Three")
    reply = fleet.frontend.chat("Go.", stop="Task:", logprobs=True, top_logprobs=1)
    assert "".join(entry.token for entry in reply.choices[0].logprobs.content).count("Three") == 1


def test_blanks_in_json_are_bounded_where_xgrammar_can(fleet):
    def allowed_with(blanks, **options):
        schema = options.get("schema")
        fleet.says("So.", '{"count": 3}') if schema else fleet.says("So.", call=CALL)
        Chat(fleet.frontend, [] if schema else [READ]).ask("Go.", **options)
        text = fleet.written("So.", '{"count": 3}') if schema else fleet.written("So.", call=CALL)
        text = re.sub('(?="count"|"path")', blanks, text)
        return verdicts(fleet.engines[0].last_request["guided"], text.removesuffix("<|return|>"))

    for options in ({"schema": COUNT}, {"force": "read"}):
        assert allowed_with("\n" + " " * 4, **options) == {"1.3": True, "1.4": True}
        assert not allowed_with(" " * 2000, **options)["1.4"]


def test_a_seed_of_minus_one_is_none(fleet):
    for seed, is_sent in ((-1, False), (0, True), (-2, True)):
        fleet.frontend.chat("Go.", seed=seed, max_tokens=1)
        assert ("seed" in fleet.engines[-1].last_request["sampling"]) == is_sent


@pytest.mark.parametrize(
    "whose",
    ["candidate", pytest.param("token", marks=pytest.mark.xfail(strict=True, reason="Dynamo's"))],
)
def test_the_bytes_of_logprobs_spell_a_character_of_several_tokens(fleet, whose):
    fleet.says("So.", "🦩")
    entries = fleet.frontend.chat("Go.", logprobs=True, top_logprobs=1).choices[0].logprobs.content
    chosen = (entry.top_logprobs[0] if whose == "candidate" else entry for entry in entries)
    assert "🦩".encode() in b"".join(bytes(entry.bytes or ()) for entry in chosen)


@pytest.mark.xfail(strict=True, reason="Dynamo's frontend takes only function tools")
@pytest.mark.parametrize("tool", [{"type": "custom", "name": "patch"}, {"type": "web_search"}])
def test_the_other_tools_of_the_responses_api(fleet, tool):
    fleet.frontend.client.responses.create(model=fleet.frontend.model, input="Go.", tools=[tool])


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (
            ' to=functions.read<|channel|>commentary json<|message|>{"path":"a.py"}<|call|>',
            ("", "", [CALL]),
        ),
        (
            '<|channel|>analysis to=functions.read code<|message|>{"path":"a.py"}<|return|>',
            ("", "", [CALL]),
        ),
        (
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant<|channel|>"
            'commentary to=functions.read<|message|>{"path":"a.py"}<|call|>',
            ("", "One moment.", [CALL]),
        ),
        (
            "<|channel|>analysis<|message|>A.<|end|><|start|>assistant<|channel|>analysis<|message|>"
            "B.<|end|><|start|>assistant<|channel|>final<|message|><think> is a tag.<|return|>",
            ("A.B.", "<think> is a tag.", []),
        ),
        ("<|channel|>analysis to=python<|message|>print(1)<|call|>", ("print(1)", "", [])),
        (
            '<|channel|>final<|message|>{"name": "a", "arguments": {}} <tool_call><|return|>',
            ("", '{"name": "a", "arguments": {}} <tool_call>', []),
        ),
        ("<|channel|>commentary to=functions.read<|message|><|call|>", ("", "", [("read", {})])),
        (
            "<|channel|>commentary to=functions.read<|message|>"
            '{"path":"◁think▷ <|tool_call_end|> Task: é"}<|call|>',
            ("", "", [("read", {"path": "◁think▷ <|tool_call_end|> Task: é"})]),
        ),
        ("With no header.<|return|>", ("", "With no header.", [])),
    ],
    ids=[
        "recipient first",
        "on analysis",
        "preamble",
        "two thoughts",
        "built in",
        "JSON",
        "no arguments",
        "markers",
        "no header",
    ],
)
def test_each_form_of_a_gpt_oss_message(fleet, text, reply):
    if fleet.written is as_qwen:
        pytest.skip("that is gpt-oss's notation")
    for stream in (False, True):
        fleet.dictate(text)
        assert Chat(fleet.frontend, [READ], stream).ask("Go.", stop="Task:") == reply
    fleet.dictate(text)
    raw = fleet.frontend.complete("Go.", max_tokens=500, extra_body={"skip_special_tokens": False})
    assert raw.choices[0].text == text.rpartition("<|")[0]


@pytest.mark.parametrize("family", exhaustive_but(["qwen", "gpt-oss"], "gpt-oss"))
def test_an_answer_can_migrate_at_any_token(stack, family):
    named = {"dyn_tool_call_parser": "harmony", "dyn_reasoning_parser": "gpt_oss"}
    sidecar = {"ejection": "false", **(named if family == "gpt-oss" else {})}
    fleet = Fleet(stack, family, frontend={"migration_limit": 1}, sidecar=sidecar)
    (engine,) = fleet.engines
    tokens = fleet.model.tokenizer.encode(fleet.written("Task: a", "b", CALL)).ids
    tokens += [scripted.EOS_ID] * (family == "qwen")
    for cut in range(1, len(tokens), 9):
        engine.inject("cut", tokens=tokens, after_tokens=cut)
        engine.inject("tokens", tokens=tokens[cut:])
        reply = Chat(fleet.frontend, [READ], stream=True).ask(f"Go {cut}.", stop="Task:")
        assert reply == ("Task: a", "b", [CALL]), cut


@pytest.mark.exhaustive
def test_a_call_that_takes_25_s_sends_something_every_15_s(stack):
    fleet = Fleet(stack, "qwen", step_ms=100)
    tools = [{"type": "function", "function": READ}]
    bodies = {
        "chat/completions": {"messages": [{"role": "user", "content": "Go."}], "tools": tools},
        "responses": {"input": "Go.", "tools": [{"type": "function", **READ}]},
        "messages": {
            "messages": [{"role": "user", "content": "Go."}],
            "tools": [{"name": "read", "input_schema": PATH}],
            "max_tokens": 999,
        },
    }

    def comments(route):
        body = bodies[route] | {"model": stack.model, "stream": True}
        with http.stream("POST", f"{fleet.frontend.url}/v1/{route}", json=body) as reply:
            return [line for line in reply.iter_lines() if line.startswith(":")]

    for _ in bodies:
        fleet.says("", call=("read", {"path": "a" * 200}))
    with ThreadPoolExecutor() as threads:
        assert [len(found) >= 2 for found in threads.map(comments, bodies)] == [True] * 3


@pytest.mark.exhaustive
def test_litellm_raises_its_own_error_for_an_overflow(stack):
    if not gpt_oss.LITELLM.exists():
        pytest.skip("litellm is not installed; `make test-all` does that")
    url = Fleet(stack, "qwen").frontend.url
    program = f"""
import litellm
messages = [{{"role": "user", "content": "a" * {WINDOW}}}]
for provider, base in (("openai", "{url}/v1"), ("hosted_vllm", "{url}/v1"), ("anthropic", "{url}")):
    for stream in (False, True):
        options = dict(api_base=base, api_key="unused", stream=stream, max_tokens=9)
        try:
            list(litellm.completion(provider + "/{stack.model}", messages, **options))
        except litellm.ContextWindowExceededError:
            print("too long")
"""
    variables = {"PYTHONPATH": str(gpt_oss.LITELLM), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    client = stack.run("litellm", [sys.executable, "-c", program], **variables)
    assert (client.exit_code(120), client.log.count("too long\n")) == (0, 6), client.log


@pytest.mark.exhaustive
@pytest.mark.skipif(ON_NIGHTLY, reason="its admission gate strands blocks")
def test_prompts_whose_clients_have_left_strand_no_block_and_are_not_computed(stack):
    prefill = stack.worker("prefill", max_num_tokens=1024, prefill_ms_per_token=3)
    stack.worker("decode")
    frontend = stack.frontend().wait_ready()
    with ExitStack() as clients:
        for word in range(20, 24):
            messages = [{"role": "user", "content": f"w{word} " * 1000}]
            clients.enter_context(frontend.raw_chat(messages=messages, max_tokens=1))
        wait_until(lambda: prefill.engine.state["open_requests"] == 4)
    assert frontend.answers()
    wait_until(lambda: not prefill.engine.state["sessions"]["held"], "the blocks to be freed")
    if not prefill.metric("sidecar_requests_total", outcome="cancelled"):
        pytest.xfail("before 1.7.0, the frontend tells no prefill worker that a client has left")


@pytest.mark.parametrize(
    "make_model", exhaustive_but([gpt_oss.small_model, gpt_oss.real_model], gpt_oss.small_model)
)
def test_check_model_knows_gpt_oss(stack, make_model):
    report = json.loads(
        stack.command("check-model", make_model(stack.folder / "m").path, "--json").stdout
    )
    assert [row for row in report["checks"] if row["result"] != "pass"] == []
    assert report["flags"][1::2] == ["harmony", "gpt_oss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder", "glm4_7"]
)
def test_tools_are_noticed_in_the_prompts_of_real_templates(stack, monkeypatch, name):
    if not (path := gpt_oss.REAL_TEMPLATE.with_stem(name)).exists():
        pytest.skip("trl is not installed; `make test-all` does that")
    monkeypatch.setitem(MODELS, name, (lambda folder: write_model(folder, path.read_text()), None))
    fleet = Fleet(stack, name)
    open_tool = READ | {"parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
    for system, functions in product([[], ["Be brief."]], [[], [READ], [open_tool, LIST]]):
        messages = [
            *({"role": "system", "content": s} for s in system),
            {"role": "user", "content": "Go."},
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        options = {"tools": tools or None, "response_format": {"type": "json_object"}}
        fleet.frontend.post("chat/completions", messages=messages, max_tokens=1, **options)
        assert ("<tool_call>" in str(fleet.engines[0].last_request["guided"])) == bool(tools)

"""With no flag but the model's name, a client gets what the model's makers intended."""

import json

import pytest
import yaml

from sidecar.worker.model import chats
from tests.deploy.test_pods import pods_for
from tests.e2e.test_up import host  # noqa: F401
from tests.support.family_templates import (
    CALLS,
    PLAIN_TEMPLATE,
    THINKING,
    UNKNOWN_CALLS,
    WRITERS,
    set_template,
    template_of,
    write_model,
)
from tests.support.grammars import allows
from tests.support.ports import free_port
from tests.support.stack import VERIFIED, Client, http
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

# Not the call with which the parsers are found.
CALL = ("plan_route", {"note": "round the cape", "by_night": False})
QUESTION = [{"role": "user", "content": "Plan it."}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
# These think only for a client that asks for it.
ASKS = {
    "mistral": {"reasoning_effort": "high"},
    "gemma4": chats.thinking(True),
}


class Served:
    def __init__(self, model, client, admin_url):
        self.model = model
        self.client = client
        self._admin_url = admin_url

    def post(self, text, messages=QUESTION, **options):
        """The reply, when the model writes `text`."""
        fault = {"kind": "tokens", "tokens": [*self.model.tokenizer.encode(text).ids, 2]}
        http.post(f"{self._admin_url}/faults", json=fault).raise_for_status()
        return self.client.post("chat/completions", messages=messages, **options)

    def understood(self, text, **options):
        reply = self.post(text, **options)
        assert reply.status_code == 200, reply.text
        message = reply.json()["choices"][0]["message"]
        calls = (call["function"] for call in message.get("tool_calls") or ())
        return (
            (message.get("reasoning_content") or "").strip(),
            (message.get("content") or "").strip(),
            [(call["name"], json.loads(call["arguments"])) for call in calls],
        )

    @property
    def last_request(self):
        return http.get(f"{self._admin_url}/requests").json()[-1]["request"]


def with_up(host, model):  # noqa: F811
    admin = free_port()
    host.serve(STAND_IN_ADMIN_PORT=str(admin), STAND_IN_GUIDES="1")
    return Served(model, Client(host.url, "toy"), f"http://127.0.0.1:{admin}")


def in_a_pod(stack, model):
    (pod,) = pods_for(stack, STAND_IN_GUIDES="1")
    return Served(model, stack.frontend(), pod.run().url("admin"))


def by_hand(stack, model, *roles, **sidecar):
    """The engine reports no context length, as one that is given none does."""
    engine = {"max_seq_len": 0, "chunked_prefill": True, "guided_backend": "xgrammar"}
    workers = [stack.worker(role, sidecar=sidecar.get(role), **engine) for role in roles or ["agg"]]
    frontend = stack.frontend().wait_for_workers([worker.engine for worker in workers])
    served = Served(model, frontend, workers[-1].engine.admin_url)
    served.workers = workers
    return served


def model_in(stack, calls=CALLS["hermes"], thinking=THINKING["qwen3"]):
    model = write_model(stack.folder / "model", template_of(calls, thinking))
    stack.model = model.path
    stack.variables |= VERIFIED
    return model


@pytest.mark.parametrize(
    ("way", "calls", "thinking"),
    exhaustive_but(
        [
            *(("up", name, None) for name in CALLS),
            *((way, "hermes", name) for name in THINKING for way in ("up", "pod", "by hand")),
            *((way, "qwen3_coder", "qwen3") for way in ("pod", "by hand")),
        ],
        ("up", "hermes", "deepseek_r1"),
    ),
)
def test_tools_thinking_json_and_a_long_prompt_need_no_flag(request, stack, way, calls, thinking):
    notation = THINKING.get(thinking)
    model = model_in(stack, CALLS[calls], notation)
    if way == "up":
        served = with_up(request.getfixturevalue("host"), model)
    else:
        served = (in_a_pod if way == "pod" else by_hand)(stack, model)
    wait_until(served.client.answers)
    thought = "I see." if notation else ""
    start = notation.of_the_model(thought) if notation else ""
    asks = ASKS.get(thinking, {})

    call = start + WRITERS[calls]([CALL])
    assert served.understood(call, tools=chats.TOOLS, **asks) == (thought, "", [CALL])

    served.post('{"a": 1}', response_format=AS_JSON, **asks)
    guide = served.last_request["guided"]
    # Where the frontend cannot read JSON after thinking, the model is held to the JSON alone.
    thinks_first = allows(guide, start + '{"a": 1}')
    assert thinks_first or (thinking in ("granite", "minimax_m3") and allows(guide, '{"a": 1}'))
    understood = served.understood(
        start * thinks_first + '{"a": 1}', response_format=AS_JSON, **asks
    )
    assert understood == (thought * thinks_first, '{"a": 1}', [])

    long = [{"role": "user", "content": "a" * 20_000}]
    assert served.understood(start + "Aye.", messages=long, **asks) == (thought, "Aye.", [])
    assert len(served.last_request["token_ids"]["ids"]) > 20_000


@pytest.mark.exhaustive
def test_legs_under_components_of_their_own_think_before_json_and_search_once(stack):
    model = model_in(stack, thinking=THINKING["deepseek_r1"])
    components = {"prefill": {"component": "first"}, "decode": {"component": "second"}}
    served = by_hand(stack, model, "prefill", "decode", **components)
    prefill, decode = served.workers
    text = 'I see.</think>{"a": 1}'

    def thinks():
        served.client.chat("Plan it.", max_tokens=1, response_format=AS_JSON)
        return allows(prefill.engine.last_request["guided"], text)

    wait_until(thinks, "a constraint with a thinking block")
    model.dictate([prefill.engine], text)
    assert served.understood(text, response_format=AS_JSON) == ("I see.", '{"a": 1}', [])

    # A second sidecar has the result from the cache, and its serving process stays light.
    second = stack.worker("decode", sidecar=components["decode"], max_seq_len=0)
    settings = second.wait_for_state("serving")["settings"]
    assert settings["dyn_tool_call_parser"] == {"value": "hermes", "source": "model"}
    searches = ["finding the model's parsers" in w.sidecar.log for w in (prefill, decode, second)]
    assert searches == [False, True, False]


@pytest.mark.parametrize("has_tools", [True, False], ids=["no parser fits", "plain template"])
def test_tools_that_cannot_be_served_get_a_400_and_other_chats_are_as_before(stack, has_tools):
    model = model_in(stack, UNKNOWN_CALLS, None)
    if not has_tools:
        set_template(stack.folder / "model", PLAIN_TEMPLATE)
    served = by_hand(stack, model)
    assert served.understood("Aye.") == ("", "Aye.", [])
    assert served.model.prompt_of(served) == "<s>user\nPlan it.</s><s>assistant\n"
    assert served.understood("Aye.", tools=chats.TOOLS, tool_choice="none") == ("", "Aye.", [])

    named = {"type": "function", "function": {"name": CALL[0]}}
    forced = served.understood(json.dumps(CALL[1]), tools=chats.TOOLS, tool_choice=named)
    assert forced[2] == [CALL]
    assert served.model.prompt_of(served).startswith("{" if has_tools else "<s>user")

    lowest = min(model.tokenizer.get_added_tokens_decoder())
    assert served.client.post(prompt=[lowest] * 8, max_tokens=1).status_code == 200

    reply = served.client.post("chat/completions", messages=QUESTION, tools=chats.TOOLS)
    assert (reply.status_code, "no tool-call parser fits" in reply.text) == (400, True)
    # A model that was not made for tools has nothing wrong with it.
    assert ("no tool-call parser fits" in stack.command("status").stdout) == has_tools


def test_neither_leg_of_a_forced_call_sees_the_mark_and_a_refusal_strands_no_block(stack):
    model = model_in(stack, thinking=None)
    set_template(stack.folder / "model", PLAIN_TEMPLATE)
    served = by_hand(stack, model, "prefill", "decode")
    prefill, decode = served.workers
    for worker in served.workers:
        worker.engine.inject("tokens", tokens=[*model.tokenizer.encode('{"a":1}').ids, 2])
    tool = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}
    chat = {"messages": QUESTION, "tools": [tool]}
    reply = served.client.post("chat/completions", **chat, tool_choice=tool)
    assert reply.json()["choices"][0]["message"]["tool_calls"], reply.text
    prompts = {model.prompt_of(worker.engine) for worker in served.workers}
    assert prompts == {"<s>user\nPlan it.</s><s>assistant\n"}

    assert served.client.post("chat/completions", **chat).status_code == 400
    wait_until(lambda: decode.handoffs("released") == 1, "the release")
    assert prefill.engine.state["sessions"]["held"] == 0


@pytest.mark.exhaustive
def test_a_worker_needs_no_writable_folder_to_join_peers_that_write_no_mark(stack):
    stack.variables |= VERIFIED
    first = stack.worker(sidecar={"dyn_tool_call_parser": "none"})
    first.wait_for_state("serving")
    unwritable = {"HF_ASSETS_CACHE": "/dev/null"}
    second = stack.worker(variables=unwritable)
    stack.frontend().wait_for_workers([first.engine, second.engine])
    lone = stack.worker(sidecar={"namespace": "other"}, variables=unwritable)
    lone.sidecar.wait_for_log("set HF_ASSETS_CACHE to a writable folder")


@pytest.mark.exhaustive
def test_tools_that_the_model_would_not_see_get_a_400_although_a_parser_fits(stack):
    model = model_in(stack, thinking=None)
    set_template(stack.folder / "model", template_of(CALLS["hermes"]).replace("tools or []", "[]"))
    served = by_hand(stack, model)
    assert served.workers[0].status["settings"]["dyn_tool_call_parser"]["value"] == "hermes"
    reply = served.client.post("chat/completions", messages=QUESTION, tools=chats.TOOLS)
    assert (reply.status_code, "leaves tools out" in reply.text) == (400, True)
    assert served.understood("Aye.") == ("", "Aye.", [])


@pytest.mark.exhaustive
def test_none_turns_a_parser_off_and_the_engines_own_name_for_one_is_a_hint(stack):
    model = model_in(stack)
    (config := stack.folder / "engine.yaml").write_text(
        yaml.safe_dump({"reasoning_parser": "qwen3_5"})
    )
    flags = {"dyn_tool_call_parser": "none", "extra_engine_args": config}
    served = by_hand(stack, model, agg=flags)
    call = WRITERS["hermes"]([CALL])
    understood = served.understood(f"<think>I see.</think>{call}", tools=chats.TOOLS)
    assert understood == ("I see.", call, [])
    assert served.workers[0].status["settings"]["dyn_reasoning_parser"]["value"] == "qwen3"

"""The promise to users, held against the last release as the repository's history has it."""

import re
import subprocess

import pytest

from sidecar.worker.model import chats
from tests.e2e.test_defaults import CALL, Served, model_in
from tests.support.family_templates import WRITERS
from tests.support.grammars import allows
from tests.support.kv import event_options
from tests.support.releases import install_release
from tests.support.stack import OURS, VERIFIED, http
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer, steady_load
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return install_release(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("events", exhaustive_but([False, True], True), ids=["no events", "events"])
def test_a_fleet_is_upgraded_and_rolled_back_under_load(stack, released, events):
    def start(program):
        options = event_options(1) if events else {}
        return stack.worker(program=program, sidecar={"drain_grace_secs": 1}, step_ms=5, **options)

    stack.variables |= VERIFIED
    serving = start(released)
    frontend = stack.frontend().wait_ready()
    with steady_load(frontend):
        for program in (OURS, released):
            newcomer = start(program)
            engine = newcomer.engine.wait_ready()
            wait_until(lambda engine=engine: engine.state["calls"], "traffic on the newcomer")
            serving.sidecar.signal()
            assert serving.sidecar.exit_code() == 0
            serving = newcomer


@pytest.mark.exhaustive
def test_prefill_and_decode_are_upgraded_under_load_in_the_changelogs_order(stack, released):
    def start(program, suffix):
        options = {"drain_grace_secs": 2, "prefill_drain_secs": 1}
        variables = {"DYN_NAMESPACE_WORKER_SUFFIX": suffix}
        return [stack.worker(role, program, options, variables) for role in ("prefill", "decode")]

    old = start(released, "old")
    new = start(OURS, "new")
    frontend = stack.frontend({"DYN_NAMESPACE_PREFIX": "dynamo"})
    for worker in (*old, *new):
        worker.wait_for_state("serving")
    frontend.wait_for_workers([worker.engine for worker in (*old, *new)])
    old[0].engine.inject("stall", after_tokens=0, seconds=5)
    with steady_load(frontend, clients=3):
        wait_until(lambda: old[0].status["open_requests"])
        for worker in old:
            worker.sidecar.signal()
            assert worker.sidecar.exit_code() == 0


@pytest.mark.exhaustive
def test_the_release_joins_a_fleet_that_we_began(stack, released):
    ours = stack.worker()
    ours.wait_for_state("serving")
    stack.frontend().wait_for_workers([ours.engine, stack.worker(program=released).engine])


@pytest.mark.parametrize("old_role", exhaustive_but(["prefill", "decode"], "decode"))
def test_handoffs_pass_both_ways(stack, released, old_role):
    options = {"guided_backend": "xgrammar", "sidecar": {"dyn_reasoning_parser": "qwen3"}}
    prefill, decode = (
        stack.worker(role, released if role == old_role else OURS, **options)
        for role in ("prefill", "decode")
    )
    frontend = stack.frontend().wait_ready()
    assert_whole_answer(frontend, 20, [11] * 100)
    assert "session" in decode.engine.last_request["kv"]
    frontend.chat("w20", max_tokens=2, response_format={"type": "json_object"})
    guides = [worker.engine.last_request["guided"] for worker in (prefill, decode)]
    assert [allows(guide, text) for text in ("{}", "[") for guide in guides] == [
        True,
        True,
        False,
        False,
    ]
    wait_until(lambda: not prefill.engine.state["sessions"]["held"], "the blocks to be freed")


TOOLS = {"guided_backend": "xgrammar", "sidecar": {"dyn_tool_call_parser": "glm47"}}


def offer(frontend, pattern="^a$", **options):
    rule = {"type": "string", "pattern": pattern}
    schema = {"type": "object", "properties": {"a": rule}, "required": ["a"]}
    function = {"name": "f", "parameters": schema | {"additionalProperties": False}}
    messages = [{"role": "user", "content": "w20"}]
    tools = [{"type": "function", "function": function}]
    return frontend.post(
        "chat/completions", messages=messages, tools=tools, max_tokens=2, **options
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("old_role", ["prefill", "decode"])
def test_both_legs_repair_a_tag_alike(stack, released, old_role):
    # As it comes, the tag does not compile on the xgrammar of 1.3.
    prefill, decode = (
        stack.worker(role, released if role == old_role else OURS, generation="1.3", **TOOLS)
        for role in ("prefill", "decode")
    )
    frontend = stack.frontend().wait_ready()
    assert offer(frontend, tool_choice="required").status_code == 200
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>a</arg_value></tool_call>"
    assert all(allows(worker.engine.last_request["guided"], call) for worker in (prefill, decode))
    assert decode.state_changes == ["serving"]


@pytest.mark.parametrize(
    "command", ["serve", "status", "cordon", "check-model", "up", "doctor", "fake-engine"]
)
def test_every_flag_and_variable_is_still_there(released, command):
    def names(program):
        wide = ["env", "COLUMNS=1000", *program, command, "--help"]
        text = subprocess.check_output(wide, text=True)
        return set(re.findall(r"--[a-z][\w-]+|\b[A-Z]+_[A-Z_]+\b", text))

    theirs = names(released)
    assert len(theirs) > 3
    assert theirs - names(OURS) == set()


def key_paths(value, prefix=""):
    for key, child in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}{key}: {type(child).__name__}"
        yield from key_paths(child, f"{prefix}{key}.")


def test_metrics_routes_status_keys_and_defaults_are_still_there(stack, released):
    old, new = (
        stack.worker(program=program, load_metrics=True, **event_options(1))
        for program in (released, OURS)
    )
    stack.frontend().wait_for_workers([old.engine, new.engine])

    def series(worker):
        wait_until(lambda: worker.metric("sidecar_load_age_seconds") is not None, "a load sample")
        lines = http.get(f"{worker.system_url}/metrics").text.splitlines()
        ours = (line for line in lines if re.match("sidecar_|dynamo_component_(total|gpu)", line))
        # A query that worked before selects a series with further labels too.
        labels = r'(?<=[{,])(?!worker_id|model|role)\w+="[^"]*"'
        return {(re.match(r"\w+", line)[0], *sorted(re.findall(labels, line))) for line in ours}

    assert len(series(old)) > 50
    assert series(old) - series(new) == set()
    before, after = (worker.wait_for_state("serving") for worker in (old, new))
    assert set(key_paths(before)) - set(key_paths(after)) == set()
    defaults = {k: v for k, v in before["settings"].items() if v["source"] == "default"}
    changed = {
        name for name in defaults if after["settings"][name]["value"] != defaults[name]["value"]
    }
    assert changed == {"drain_timeout_secs"}
    for path in ("/live", "/ready", "/engine/live", "/drain"):
        theirs, ours = (http.get(worker.probe_url + path) for worker in (old, new))
        assert (ours.status_code, ours.json().keys()) == (theirs.status_code, theirs.json().keys())


@pytest.mark.exhaustive
def test_an_upgrade_changes_no_answer_although_the_defaults_differ(stack, released):
    model = model_in(stack)
    (stack.folder / "model/generation_config.json").write_text('{"eos_token_id": 2, "top_k": 20}')
    old = stack.worker(program=released, sidecar={"drain_grace_secs": 1}, max_seq_len=4096)
    frontend = stack.frontend().wait_ready()
    text = "<think>I see.</think>" + WRITERS["hermes"]([CALL])

    def seen(worker, client):
        served = Served(model, client, worker.engine.admin_url)
        return served.understood(text, tools=chats.TOOLS), served.last_request["sampling"]

    before = seen(old, frontend)
    new = stack.worker(max_seq_len=131072, chunked_prefill=True)
    frontend.wait_for_workers([new.engine])
    old.sidecar.signal()
    while old.sidecar.popen.poll() is None:
        assert frontend.answers()
    assert seen(new, frontend) == seen(new, stack.frontend().wait_ready()) == before
    assert "--dyn-tool-call-parser none" in new.status["warnings"][0]

    # The changelog's step to the new defaults.
    stepped = stack.worker(variables={"DYN_NAMESPACE_WORKER_SUFFIX": "v2"}, max_seq_len=131072)
    stepped.wait_for_state("serving")
    new.sidecar.signal()
    assert new.sidecar.exit_code() == 0
    understood, sampling = seen(stepped, frontend.wait_ready())
    assert (understood, sampling["top_k"]) == (("I see.", "", [CALL]), 20)

"""A real model on the CPU, through the whole stack."""

import json
import re
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.host import ROOT
from tests.support.ports import free_port
from tests.support.real_model import MODEL, QUESTION, THINKING_TEMPLATE, reference, reference_scores
from tests.support.stack import VERIFIED, Stack
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("real"), model=MODEL) as stack:
        engine = stack.engine(source="cpu", guided_backend="xgrammar")
        stack.variables["DYN_SIDECAR_ANSWER_CHECK_SECS"] = "0"
        stack.sidecar(engine)
        (template := stack.folder / "thinking.jinja").write_text(THINKING_TEMPLATE)
        parsers = {"dyn_reasoning_parser": "qwen3", "dyn_tool_call_parser": "qwen3_coder"}
        names = {"namespace": "thinking", "served_model_name": "thinker"}
        stack.sidecar(engine, custom_jinja_template=template, **parsers, **names)
        yield stack.frontend().wait_for_workers([engine])


def after_thinking(frontend, question, **options):
    def ask(max_tokens):
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, **options}
        return frontend.post("chat/completions", model="thinker", max_tokens=max_tokens, **body)

    wait_until(lambda: ask(1).status_code == 200)
    (choice,) = ask(100).json()["choices"]
    assert choice["finish_reason"] != "length", choice
    assert len(choice["message"]["reasoning_content"].split()) > 2
    return choice["message"]


@pytest.mark.exhaustive
def test_it_thinks_and_then_gives_an_exact_choice(frontend):
    message = after_thinking(frontend, "Is snow white?", guided_choice=["yes", "no"])
    assert message["content"] in ("yes", "no")


@pytest.mark.exhaustive
def test_it_thinks_and_then_gives_valid_json(frontend):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CITY}}
    message = after_thinking(frontend, QUESTION, response_format=form)
    assert json.loads(message["content"]) == {"city": "Paris"}


@pytest.mark.exhaustive
def test_it_thinks_and_then_calls_a_tool(frontend):
    tool = {"type": "function", "function": {"name": "show_map", "parameters": CITY}}
    options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = after_thinking(frontend, QUESTION, **options)["tool_calls"]
    assert call["function"]["name"] == "show_map"
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}


@pytest.mark.exhaustive
def test_the_manuals_way_to_score_text_equals_transformers(frontend):
    page = (ROOT / "docs/howto/scoring.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    names = {}
    exec(program.replace("http://127.0.0.1:8000", frontend.url), names)
    # Long enough to be in the prefix cache the second time.
    text = " ".join([names["text"]] * 12)
    for _ in range(2):
        assert names["score"](text) == pytest.approx(reference_scores(text), abs=1e-4)


@pytest.mark.exhaustive
def test_a_revision_is_fetched_by_name_or_commit(tmp_path):
    with Stack(tmp_path, model=MODEL) as stack:
        first = stack.worker(sidecar={"revision": "main"})
        commit = stack.wait_for_card()["card_json"]["source_path"].rpartition("/snapshots/")[2]
        second = stack.worker(sidecar={"revision": commit})
        stack.frontend().wait_for_workers([first.engine, second.engine])


@pytest.mark.exhaustive
def test_disaggregated_answers_equal_aggregated_ones(frontend, tmp_path):
    options = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 2}
    with Stack(tmp_path, model=MODEL) as stack:
        engines = [stack.worker(role, source="cpu").engine for role in ("prefill", "decode")]
        split = stack.frontend().wait_for_workers(engines).chat(QUESTION, **options).choices[0]
        assert "session" in engines[1].last_request["kv"]
    whole = frontend.chat(QUESTION, **options).choices[0]
    assert (split.message.content, split.finish_reason) == (whole.message.content, "stop")
    for ours, theirs in zip(split.logprobs.content, whole.logprobs.content, strict=True):
        for a, b in zip([ours, *ours.top_logprobs], [theirs, *theirs.top_logprobs], strict=True):
            assert (a.token, a.logprob) == (b.token, pytest.approx(b.logprob, abs=1e-4))


@pytest.mark.exhaustive
def test_greedy_tokens_and_logprobs_equal_those_of_transformers(frontend):
    ids, logprobs, text = reference(16)
    choice = frontend.chat(QUESTION, temperature=0, max_tokens=16, logprobs=True).choices[0]
    assert "Paris" in text
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    entries = choice.logprobs.content
    assert len(entries) >= len(ids) - 1  # the frontend may hide the end token
    assert [entry.token_id for entry in entries] == ids[: len(entries)]
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs[: len(entries)], abs=1e-4)


@pytest.mark.exhaustive
def test_sampling_follows_the_seed(frontend):
    def story(seed):
        options = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5, "max_tokens": 8}
        return frontend.complete("Once", seed=seed, **options).choices[0].text

    assert story(1) == story(1) != story(2)


@pytest.mark.exhaustive
def test_a_stop_string_ends_the_answer(frontend):
    choice = frontend.chat(QUESTION, temperature=0, max_tokens=16, stop=["Paris"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is ", "stop")


@pytest.mark.exhaustive
def test_json_output_fits_its_schema(frontend):
    properties = {"city": {"enum": ["Paris", "Rome"]}, "is_big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    choice = frontend.chat(QUESTION, temperature=0, max_tokens=60, response_format=form).choices[0]
    answer = json.loads(choice.message.content)
    assert (answer["city"], type(answer["is_big"]), choice.finish_reason) == ("Paris", bool, "stop")


def test_the_sidecar_downloads_no_weights(tmp_path):
    cache = tmp_path / "hub"
    with Stack(tmp_path, model=MODEL, HF_HOME=str(cache), HF_HUB_CACHE=str(cache)) as stack:
        stack.sidecar(stack.engine()).wait_until_it_serves(timeout=120)
    names = {path.name for path in cache.rglob("*")}
    assert "tokenizer.json" in names
    assert not [name for name in names if name.endswith((".safetensors", ".bin", ".onnx"))]


@pytest.mark.parametrize("target", exhaustive_but(["demo", "demo-disagg"], "demo"))
def test_the_demo_answers(stack, target):
    ports = f"ARGS=--http-port={free_port()} --base-port={free_port(12)}"
    recipe = ["make", "--no-print-directory", "--dry-run", f"VENV={sys.prefix}", ports, target]
    lines = subprocess.check_output(recipe, cwd=ROOT, text=True).replace("\\\n", "").splitlines()
    demo = stack.run("demo", shlex.split(lines[-1]), **VERIFIED)
    demo.wait_for_log("Press Ctrl-C", timeout=300)
    assert "Paris" in demo.log
    assert ("[prefill-0 sidecar]" in demo.log) == (target == "demo-disagg")
    curl = next(line for line in demo.log.splitlines() if line.strip().startswith("curl"))
    assert "Paris" in subprocess.check_output([*shlex.split(curl), "--noproxy", "*"], text=True)
    demo.signal(signal.SIGINT)
    assert demo.exit_code() == 0

"""Every feature that goes through a third-party library, in few processes.

`make test` runs these on what a plain `pip install` gets, and `make test-all` on other versions.
"""

import json
import subprocess

import pytest

from tests.support.byte_model import ByteModel
from tests.support.family_templates import CALLS, THINKING, template_of, write_model
from tests.support.host import Host
from tests.support.kv import event_options
from tests.support.real_model import MODEL, QUESTION
from tests.support.stack import OURS, PYTHON, VERIFIED, Stack, http
from tests.support.waiting import wait_until

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A reasoning model whose markers take several tokens, so that they must be decoded."""
    with Stack(tmp_path_factory.mktemp("installed"), **VERIFIED) as stack:
        stack.bytes = ByteModel(stack.folder / "bytes", markers=())
        stack.model = stack.bytes.path
        options = {"guided_backend": "llguidance", "load_metrics": True, **event_options(1)}
        stack.only = stack.worker(sidecar={"dyn_reasoning_parser": "qwen3"}, **options)
        stack.front = stack.frontend(router_mode="kv").wait_ready()
        yield stack


def test_a_stop_string_is_found_in_the_middle_of_a_character_stream(thinker):
    thinker.bytes.dictate([thinker.only.engine], "25 °C or 77 °F, and so on")
    reply = thinker.front.complete("How warm?", stop=["°F"], max_tokens=500)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("25 °C or 77 ", 16)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert thinker.only.engine.last_request["extra"]["detokenize"] is False


def test_bytes_that_are_no_text_do_not_hide_a_later_stop_string(thinker):
    encode = thinker.bytes.tokenizer.encode
    tokens = [*encode("€").ids[:2], *encode("a€").ids[::-1], *encode("bc and so on").ids]
    thinker.only.engine.inject("tokens", tokens=tokens)
    reply = thinker.front.complete("?", stop=["c"], max_tokens=500)
    assert (reply.choices[0].text[-1], reply.usage.completion_tokens) == ("b", 8)


def test_a_guided_choice_lands_in_content(thinker):
    thinker.bytes.dictate([thinker.only.engine], "yes")
    message = thinker.front.chat("Warm?", extra_body={"guided_choice": ["yes", "no"]})
    assert message.choices[0].message.content == "yes"


def test_kv_events_and_the_load_reach_the_metrics(thinker):
    thinker.front.complete([20] * 65, max_tokens=1)
    wait_until(lambda: thinker.only.metric("sidecar_kv_stored_blocks_total") >= 2)
    wait_until(lambda: thinker.only.metric("sidecar_load_age_seconds") is not None)
    assert thinker.only.metric("sidecar_requests_total", outcome="completed") > 0


def test_status_and_doctor_find_nothing_wrong(thinker):
    def run(*command):
        output = subprocess.check_output([*OURS, *command, "--json"], env=thinker.variables)
        return json.loads(output)

    survey = run("status", f"--frontend-url={thinker.front.url}")
    assert [worker["state"] for worker in survey["workers"]] == ["serving"]
    checks = run("doctor", f"--grpc-endpoint={thinker.only.engine.address}")["checks"]
    assert ("block hashes", "pass") in [(row["check"], row["result"]) for row in checks]


def test_up_hands_a_request_from_prefill_to_decode_over_grpcio(stack):
    (settings := stack.folder / "engine.yaml").write_text("max_seq_len: 512\n")
    host = Host(stack)
    flags = ["--disagg", f"--extra-engine-args={settings}", "--grpc-transport=grpcio"]
    host.serve("--engine=scripted", *flags)
    reply = host.complete(logprobs=2).json()
    assert len(reply["choices"][0]["logprobs"]["top_logprobs"]) == 3
    assert host.complete(prompt=[10] * 512).status_code == 400


def test_a_revision_comes_from_the_hub_and_a_wrong_one_is_named(tmp_path):
    cache = str(tmp_path / "hub")
    with Stack(tmp_path, model=MODEL, HF_HOME=cache, HF_HUB_CACHE=cache) as stack:
        worker = stack.worker(sidecar={"revision": "main"})
        wrong = stack.sidecar(worker.engine, revision="no-such-branch")
        assert worker.wait_for_state("serving", timeout=120)["warnings"] == []
        assert wrong.exit_code() == 1
        assert "check --model-path, --revision" in wrong.log


@pytest.mark.timeout(400)
def test_up_serves_the_real_model(tmp_path):
    has_extras = "import importlib.util as util; assert util.find_spec('xgrammar')"
    if subprocess.run([PYTHON, "-c", has_extras], capture_output=True).returncode:
        pytest.skip("this copy was installed without the extras cpu and guided")
    with Stack(tmp_path, model=MODEL) as stack:
        host = Host(stack)
        host.start("--engine=cpu").wait_for_log("Serving at", timeout=300)

        def answer(**options):
            body = {"model": "toy", "messages": [{"role": "user", "content": QUESTION}]}
            body |= {"temperature": 0, "max_tokens": 16, **options}
            reply = http.post(f"{host.url}/v1/chat/completions", json=body).json()
            return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]

        assert answer(stop=["Paris"]) == ("The capital of France is ", 6)
        assert answer(guided_choice=["Rome", "Paris"])[0] == "Paris"


def test_check_model_finds_the_parsers(stack):
    model = write_model(stack.folder / "model", template_of(CALLS["hermes"], THINKING["qwen3"]))
    report = json.loads(stack.command("check-model", model.path, "--json").stdout)
    assert {row["result"] for row in report["checks"]} == {"pass"}
    assert report["flags"] == [
        "--dyn-tool-call-parser",
        "hermes",
        "--dyn-reasoning-parser",
        "basic",
    ]

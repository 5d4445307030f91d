"""Passing on, stalls and blocks behind the real frontend. tests/requests has their decisions."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.releases import install_release
from tests.support.services import start_etcd
from tests.support.stack import RUST, SAME_BLOCKS, Stack, http, words
from tests.support.tiers import exhaustive_but
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until

CUDA = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**6}
POISON = {"prompt": [20, 777], "max_tokens": 12}
STAYS = {"ejection": "false"}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("two")) as stack:
        stack.variables["DYN_LOGGING_JSONL"] = "1"
        stack.variables["DYN_LOG"] = "info"
        workers = [stack.worker(sidecar=STAYS, guided_backend="xgrammar") for _ in range(2)]
        engines = [worker.engine for worker in workers]
        frontends = {
            mode: stack.frontend({"DYN_TOKEN_IDS_AS_BYTES": packed}, router_mode=mode)
            for mode, packed in (("round-robin", "0"), ("kv", "1"))
        }
        for frontend in frontends.values():
            frontend.wait_for_workers(engines)
        workers[0].engine.inject(**CUDA)
        yield *workers, frontends


def until_passed_on(sick, ask):
    def is_passed_on():
        before = sick.metric("sidecar_passed_on_total", cause="failure")
        reply = ask()
        assert reply.status_code == 200, reply.text
        return sick.metric("sidecar_passed_on_total", cause="failure") > before and [reply]

    return wait_until(is_passed_on, "a request for the sick worker")[0]


@pytest.mark.parametrize("mode", ["round-robin", "kv"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 2},
        {"guided_regex": "(w[0-9]+ ?)+"},
        {"logprobs": 2, "prompt_logprobs": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}},
    ],
    ids=["plain", "n", "constraint", "logprobs"],
)
def test_a_passed_request_gets_the_answer_and_usage_of_any_other(two, mode, options):
    sick, good, frontends = two
    body = {"prompt": [10, 11, 12], "max_tokens": 4, **options}
    passed = until_passed_on(sick, lambda: frontends[mode].post(**body)).json()
    pin = {"x-worker-instance-id": good.status["worker_id_decimal"]}
    direct = frontends[mode].post(headers=pin, **body).json()
    for reply in (passed, direct):
        reply["choices"].sort(key=lambda choice: choice["index"])
    for key in ("choices", "usage", "nvext"):
        assert passed.get(key) == direct.get(key)


def test_its_trace_follows_it(two):
    sick, good, frontends = two
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    until_passed_on(sick, lambda: frontends["kv"].post(headers=headers, prompt=[10], max_tokens=1))
    assert "ab" * 16 in good.engine.calls[-1]["metadata"]["traceparent"]


def test_its_cancellation_follows_it(two):
    sick, good, frontends = two

    def is_passed_on_and_cancelled():
        with frontends["round-robin"].raw_chat(max_tokens=4000) as client:
            client.recv(1)
            wait_until(lambda: good.engine.state["open_requests"])
            was_passed = sick.status["open_requests"]
        good.engine.wait_idle()
        return was_passed

    good.engine.post("pace", step_ms=20)
    wait_until(is_passed_on_and_cancelled)
    good.engine.post("pace", step_ms=0)
    assert good.engine.calls[-1]["outcome"] == "cancelled"
    wait_until(lambda: not sick.status["open_requests"])


def test_a_request_that_its_client_pinned_stays(two):
    sick, _, frontends = two
    pin = {"x-worker-instance-id": sick.status["worker_id_decimal"]}
    assert frontends["kv"].post(headers=pin, prompt=[10], max_tokens=1).status_code == 500


def test_the_taints_that_a_client_requires_follow_it(stack):
    sick, allowed, barred = workers = [stack.worker(sidecar=STAYS) for _ in range(3)]
    frontend = stack.frontend(router_mode="kv").wait_for_workers([w.engine for w in workers])
    for worker in (sick, allowed):
        url = f"{worker.system_url}/engine/update/model_taints"
        assert http.post(url, json={"taints": ["eu"]}).json() == {"status": "ok", "taints": ["eu"]}
    body = {
        "prompt": [10],
        "max_tokens": 1,
        "nvext": {"routing_constraints": {"required_taints": ["eu"]}},
    }
    wait_until(lambda: frontend.post(**body).is_success)
    sick.engine.inject(**CUDA)
    calls = barred.engine.state["calls"]
    for _ in range(6):
        until_passed_on(sick, lambda: frontend.post(**body))
    assert barred.engine.state["calls"] == calls


@pytest.mark.parametrize("kind", exhaustive_but(["rust", "last release"], "rust"))
@pytest.mark.parametrize("role", exhaustive_but(["agg", "prefill"], "prefill"))
def test_a_peer_of_another_kind_serves_what_is_passed_on(stack, role, kind):
    program = RUST if kind == "rust" else install_release(stack.folder)
    workers = [stack.worker(role, sidecar=STAYS), stack.worker(role, program, **SAME_BLOCKS)]
    workers += [stack.worker("decode")] if role == "prefill" else []
    frontend = stack.frontend().wait_for_workers([worker.engine for worker in workers])
    workers[0].engine.inject(**CUDA)
    reply = until_passed_on(workers[0], lambda: frontend.post(prompt=[10], max_tokens=4))
    assert reply.json()["choices"][0]["text"].strip() == words(scripted_tokens([10], 4))
    wait_until(lambda: not workers[1].engine.state["sessions"]["held"], "the blocks to be freed")


@pytest.mark.parametrize("role", ["agg", "prefill"])
def test_the_note_keeps_a_migrating_request_from_being_passed_on_again(stack, role):
    workers = [stack.worker(role, sidecar=STAYS) for _ in range(2)]
    others = [stack.worker("decode")] if role == "prefill" else []
    frontend = stack.frontend(migration_limit=3)
    frontend.wait_for_workers([worker.engine for worker in workers + others])
    for worker in workers:
        worker.engine.post("reset")
        worker.engine.inject("error", retryable=True, times=100)
    assert frontend.post(prompt=[10], max_tokens=2).status_code == 503
    assert sum(w.metric("sidecar_passed_on_total", cause="failure") for w in workers) == 1
    assert sum(len(worker.engine.calls) for worker in workers) == 5


def test_the_queue_of_a_hung_engine_is_served_by_a_peer(stack):
    hung, _ = workers = [stack.worker(sidecar={"engine_stall_secs": 3}) for _ in range(2)]
    frontend = stack.frontend().wait_for_workers([worker.engine for worker in workers])
    with hung.engine.wedged(), ThreadPoolExecutor() as clients:
        list(clients.map(lambda n: assert_whole_answer(frontend, 4, [n]), range(10, 14)))
        assert "has made no token" in hung.wait_for_state("ejected")["reason"]
    hung.wait_for_state("serving")


@pytest.mark.parametrize(
    ("hurt", "after_tokens", "mode"),
    [
        ("agg", 0, "round-robin"),
        pytest.param("decode", 0, "kv", marks=pytest.mark.exhaustive),
        pytest.param("agg", 3, "kv", marks=pytest.mark.exhaustive),
        pytest.param("prefill", 0, "kv", marks=pytest.mark.exhaustive),
    ],
)
def test_a_request_that_ends_engines_is_blocked_until_an_operator_lifts_that(
    stack, hurt, after_tokens, mode
):
    def ask():
        wait_until(frontend.answers)
        return frontend.post(**POISON)

    stack.variables |= start_etcd(stack)
    most = 3 if after_tokens else 2
    workers = [stack.worker(hurt, step_ms=10) for _ in range(most + 1)]
    other_leg = {"agg": [], "prefill": ["decode"], "decode": ["prefill"]}[hurt]
    engines = [worker.engine for worker in (*workers, *map(stack.worker, other_leg))]
    frontend = stack.frontend(router_mode=mode, migration_limit=3).wait_for_workers(engines)
    for worker in workers:
        worker.engine.inject("crash", prompt_has=777, after_tokens=after_tokens)
    replies = [ask() for _ in range(4)]
    assert [reply.status_code for reply in replies[most - 2 :]] == [400] * (6 - most)
    (block,) = re.findall(r"blocked for 60 more minutes.* lift the block (\w+)", replies[-1].text)
    wait_until(lambda: sum(w.engine.popen.poll() is not None for w in workers) == most)
    (survivor,) = (worker for worker in workers if worker.engine.popen.poll() is None)
    assert frontend.post(**POISON | {"prompt": [20, 778]}).status_code == 200
    if (hurt, after_tokens) != ("agg", 0):
        return

    survivor.sidecar.kill()
    survivor.sidecar.start()
    survivor.wait_for_state("serving")
    wait_until(lambda: ask().status_code == 400, "the block")
    findings = json.loads(stack.command("status", "--json").stdout)["findings"]
    assert [block in found["remedy"] for found in findings if found["kind"] == "blocked"] == [True]
    survivor.engine.post("reset")
    assert stack.command("unblock", block.upper()).stdout == f"the block {block} is lifted\n"
    wait_until(lambda: ask().status_code == 200, "the request to be served")
    assert survivor.metric("sidecar_blocked_requests") == 0

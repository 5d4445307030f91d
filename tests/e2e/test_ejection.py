"""A worker that fails what its peers answer leaves routing, and no other worker ever does."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.kv import event_options
from tests.support.releases import install_release
from tests.support.services import start_etcd
from tests.support.stack import OURS, RUST, SAME_BLOCKS, http, with_constants
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until

CUDA = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**6}
HASTY = with_constants(FIRST_PAUSE_SECS=1)
STAYS = "this worker stays"
POISON = 777


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    released = install_release("b591289", tmp_path_factory.mktemp("release"))
    return {"ours": OURS, "b591289": released, "rust": RUST}


def start(stack, workers, **frontend):
    return stack.frontend(**frontend).wait_for_workers([worker.engine for worker in workers])


def ask_until(frontend, condition, prompts=([10, 11],), max_tokens=4):
    turns = itertools.cycle(prompts)

    def reached():
        frontend.post(prompt=next(turns), max_tokens=max_tokens)
        return condition()

    wait_until(reached, "the verdict", 40)


def ejected(*workers):
    return [worker for worker in workers if worker.status["state"] == "ejected"]


def ejections(*workers):
    return [worker.metric("sidecar_ejections_total") for worker in workers]


def wait_until_all_pass(frontend, prompt=(10, 11)):
    def run_of_answers():
        return all(frontend.post(prompt=prompt, max_tokens=4).is_success for _ in range(10))

    wait_until(run_of_answers, "ten answers in a row")


@pytest.mark.parametrize("kind", ["ours", "b591289", "rust"])
@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
def test_a_sick_worker_leaves_and_returns_beside_any_peer(stack, kinds, role, kind):
    stack.variables |= start_etcd(stack)
    sick = stack.worker(role, HASTY)
    others = [stack.worker(role, kinds[kind], **SAME_BLOCKS)]
    if role != "agg":
        others.append(stack.worker("decode" if role == "prefill" else "prefill", kinds[kind]))
    frontend = start(stack, [sick, *others])
    sick.engine.inject(**CUDA)
    ask_until(frontend, lambda: ejected(sick))
    wait_until_all_pass(frontend)
    assert ("illegal memory access" in sick.status["reason"], sick.probe("/ready")) == (True, 503)
    assert sick.probe("/engine/live") == 200

    sick.engine.post("reset")
    sick.wait_for_state("serving")
    frontend.wait_for_workers([sick.engine])
    assert (sick.state_changes, ejections(sick)) == (["serving", "ejected", "serving"], [1])


def test_status_names_it_and_its_pause_grows_when_it_fails_again(stack):
    sick, good = stack.worker(program=HASTY), stack.worker()
    frontend = start(stack, [sick, good])
    for pause in (1, 2):
        sick.engine.inject(**CUDA)
        ask_until(frontend, lambda: ejected(sick))
        assert f"in {pause} s at the soonest" in sick.status["reason"]
        shown = stack.command("status", "--json")
        findings = [(f["kind"], f["workers"]) for f in json.loads(shown.stdout)["findings"]]
        assert (shown.returncode, findings) == (1, [("ejected", [sick.name])])
        sick.engine.post("reset")
        sick.wait_for_state("serving")
    assert good.metric("sidecar_requests_total", outcome="failed") == 0


@pytest.mark.parametrize(
    "fault",
    [{"min_prompt_tokens": 1000}, {"share": 0.5}, {"after_tokens": 20}],
    ids=["long prompts", "every other", "late tokens"],
)
def test_a_fault_that_no_short_probe_shows_is_found(stack, fault):
    sick, good = stack.worker(program=HASTY), stack.worker()
    frontend = start(stack, [sick, good])
    sick.engine.inject(**CUDA, **fault)
    ask_until(frontend, lambda: ejected(sick), [[10], [11], [12] * 1000], max_tokens=30)
    wait_until_all_pass(frontend, [12] * 1000)
    # Its own trials go on, and keep it out.
    calls = sick.engine.state["calls"]
    wait_until(lambda: sick.engine.state["calls"] >= calls + 2, "two trials")
    assert sick.state_changes == ["serving", "ejected"]


@pytest.mark.parametrize("routing", ["kv", "round-robin"])
def test_a_poison_prompt_ejects_nobody(stack, routing):
    workers = [stack.worker(program=HASTY, **event_options(1)) for _ in range(2)]
    frontend = start(stack, workers, router_mode=routing)
    shared = [20] * 1000
    assert_whole_answer(frontend, 1, shared)
    for worker in workers:
        worker.engine.inject(**CUDA, prompt_has=POISON)
    variants = [[*shared, POISON, 30 + number] for number in range(7)]
    ask_until(frontend, lambda: max(w.sidecar.log.count(STAYS) for w in workers) >= 3, variants)
    assert ejections(*workers) == [0, 0]
    failed = sorted(w.metric("sidecar_requests_total", outcome="failed") for w in workers)
    assert (failed[0] < failed[1] / 2) == (routing == "kv")


@pytest.mark.parametrize("share", [1, 0.5])
def test_a_fault_of_all_engines_ejects_nobody(stack, share):
    workers = [stack.worker(program=HASTY) for _ in range(3)]
    frontend = start(stack, workers)
    for worker in workers:
        worker.engine.inject(**CUDA, share=share)
    ask_until(frontend, lambda: all(STAYS in worker.sidecar.log for worker in workers))
    assert ejections(*workers) == [0, 0, 0]


def test_refusals_overload_and_the_switch_start_no_trial(stack):
    def burst(**body):
        with ThreadPoolExecutor(8) as clients:
            replies = clients.map(lambda _: frontend.post(max_tokens=2, **body), range(60))
            return {reply.status_code for reply in replies}

    busy = stack.worker(program=HASTY)
    switched_off = stack.worker(sidecar={"ejection": "false"})
    good = stack.worker()
    workers = [busy, switched_off, good]
    frontend = start(stack, workers)
    # The engine reports this mistake of a client's with the same code as a fault of its own.
    busy.engine.inject("error", message="Token ID out of range", times=10**6)
    assert (burst(prompt=[10]), burst(prompt=[10], prompt_logprobs=101)) == ({200, 400}, {400})
    busy.engine.post("reset")
    busy.engine.inject("error", code="OVERLOADED", times=10**6)
    switched_off.engine.inject(**CUDA)
    assert burst(prompt=[10]) >= {200, 500}
    ids = [call["request"]["request_id"] for worker in workers for call in worker.engine.calls]
    assert [name for name in ids if name.startswith("trial-")] == []
    findings = json.loads(stack.command("status", "--json").stdout)["findings"]
    assert ("failing", [switched_off.name]) in [(f["kind"], f["workers"]) for f in findings]
    assert ejections(*workers) == [0, 0, 0]


def test_at_most_half_are_out_and_one_returns_when_it_is_needed(stack):
    stack.variables |= start_etcd(stack)
    *sick, good = workers = [stack.worker(program=HASTY) for _ in range(4)]
    frontend = start(stack, workers)
    # One for each, since a worker also returns when no peer is left that answers its request.
    poisons = range(POISON, POISON + len(sick))
    for worker, poison in zip(sick, poisons, strict=True):
        worker.engine.inject(**CUDA, prompt_has=poison)

    def settled():
        out = ejected(*sick)
        assert len(out) <= 2
        kept = [worker for worker in sick if worker not in out]
        return len(out) == 2 and kept[0].sidecar.log.count("too few workers would be left") > 4

    ask_until(frontend, settled, [[poison] for poison in poisons for _ in workers])
    # The third one's attempts to leave brought neither of the two back.
    assert sorted(ejections(*sick)) == [0, 1, 1]
    good.sidecar.signal()
    wait_until(lambda: len(ejected(*sick)) == 1, "one of the two to return")
    for worker in sick:
        if not ejected(worker):
            worker.engine.kill()
    wait_until(lambda: not ejected(*sick), "the last to return")
    wait_until_all_pass(frontend)


def test_the_last_worker_of_a_role_stays_although_others_share_its_endpoint(stack):
    decode, prefill = stack.worker("decode", HASTY), stack.worker("prefill")
    frontend = start(stack, [decode, prefill])
    stack.worker(sidecar={"served_model_name": "other"}).wait_for_state("serving")
    decode.engine.inject(**CUDA)
    ask_until(frontend, lambda: decode.sidecar.log.count(STAYS) >= 2)
    assert ejections(decode, prefill) == [0, 0]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_failed_transfer_is_blamed_on_the_right_leg(stack, role):
    roles = [role, "prefill", "decode", "decode" if role == "prefill" else "prefill"]
    sick, *others = workers = [stack.worker(r, HASTY, kv_transfer_timeout_ms=2000) for r in roles]
    frontend = start(stack, workers)
    sick.engine.post("condition", transfers_fail=True)
    ask_until(frontend, lambda: ejected(sick))
    assert "kv cache transfer" in sick.status["reason"]
    wait_until_all_pass(frontend)
    assert ejections(*others) == [0, 0, 0]
    sick.engine.post("condition")
    sick.wait_for_state("serving")
    wait_until(lambda: not any(w.engine.state["sessions"]["held"] for w in workers), "free blocks")


def test_a_request_goes_on_trial_only_to_workers_with_its_taints(stack):
    sick, allowed, barred = workers = [stack.worker(program=HASTY) for _ in range(3)]
    frontend = start(stack, workers, router_mode="kv")
    for worker in (sick, allowed):
        url = f"{worker.system_url}/engine/update/model_taints"
        http.post(url, json={"taints": ["eu"]}).raise_for_status()
    needs = {"routing_constraints": {"required_taints": ["eu"]}}
    wait_until(lambda: frontend.post(prompt=[10], max_tokens=1, nvext=needs).is_success)
    sick.engine.inject(**CUDA)
    barred.engine.post("reset")
    wait_until(lambda: frontend.post(prompt=[10], max_tokens=1, nvext=needs) and ejected(sick))
    assert re.search(f"on worker {allowed.name} in none", sick.status["reason"])
    assert barred.engine.calls == []


def test_a_restarted_engine_is_given_its_place_back_at_once(stack):
    sick, good = stack.worker(program=with_constants(FIRST_PAUSE_SECS=600)), stack.worker()
    frontend = start(stack, [sick, good])
    sick.engine.inject(**CUDA)
    ask_until(frontend, lambda: ejected(sick))
    sick.engine.kill()
    sick.engine.start()
    frontend.wait_for_workers([sick.engine])


@pytest.mark.parametrize("role", ["agg", "decode"])
def test_a_rust_peer_with_a_dead_engine_does_not_count(stack, role):
    stack.variables |= start_etcd(stack)
    sick, rust = stack.worker(role, HASTY), stack.worker(role, RUST, **SAME_BLOCKS)
    others = [stack.worker("prefill")] if role == "decode" else []
    frontend = start(stack, [sick, rust, *others])
    sick.engine.inject(**CUDA, prompt_has=POISON)
    ask_until(frontend, lambda: ejected(sick), [[POISON]])
    rust.engine.kill()
    sick.wait_for_state("serving")
    assert "last worker of its role" in stack.command("cordon", sick.name).stderr


def test_a_stalled_peer_does_not_hold_up_a_trial_and_is_named_as_slow(stack):
    sick, stalled, _ = workers = [stack.worker() for _ in range(3)]
    frontend = start(stack, workers)
    stalled.engine.inject("stall", times=10**6, prompt_has=POISON)
    sick.engine.inject(**CUDA)

    def give_up_soon():
        body = {"model": frontend.model, "prompt": [POISON], "max_tokens": 2}
        with suppress(httpx.TimeoutException):
            http.post(f"{frontend.url}/v1/completions", json=body, timeout=0.5)

    wait_until(lambda: give_up_soon() or ejected(sick), "the ejection")
    for _ in range(10):
        give_up_soon()
    for _ in range(20):
        frontend.answers()
    findings = json.loads(stack.command("status", "--json").stdout)["findings"]
    assert ("slow", [stalled.name]) in [(f["kind"], f["workers"]) for f in findings]


def test_it_returns_although_the_other_leg_is_overloaded_but_not_while_it_is_itself(stack):
    sick, _, decode = workers = [stack.worker(r, HASTY) for r in ("prefill", "prefill", "decode")]
    frontend = start(stack, workers)
    sick.engine.inject(**CUDA)
    ask_until(frontend, lambda: ejected(sick))
    sick.engine.post("reset")
    sick.engine.inject("error", code="OVERLOADED", times=10**6)
    wait_until(lambda: len(sick.engine.calls) > 20, "three trials")
    assert ejected(sick)
    decode.engine.inject("error", code="OVERLOADED", times=10**6, share=0.5)
    sick.engine.post("reset")
    sick.wait_for_state("serving")


def test_it_returns_when_its_request_has_come_to_fail_everywhere(stack):
    sick, good = stack.worker(program=HASTY), stack.worker()
    frontend = start(stack, [sick, good])
    sick.engine.inject(**CUDA, prompt_has=POISON)
    ask_until(frontend, lambda: ejected(sick), [[POISON]])
    good.engine.inject(**CUDA, prompt_has=POISON)
    sick.wait_for_state("serving")

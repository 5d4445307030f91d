"""Requests that the sidecar has no room for are refused or cut off, and the others go on."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest

from benchmarks.client import ask
from tests.e2e.test_clients import FLOOD
from tests.support.services import start_etcd, start_nats
from tests.support.stack import OURS, with_constants
from tests.support.traffic import assert_whole_answer
from tests.support.waiting import wait_until

SCORES = {"prompt_logprobs": 2, "max_tokens": 2, "nvext": {"extra_fields": ["prompt_logprobs"]}}


def test_prompt_logprobs_share_one_budget_which_a_lone_request_may_pass(stack):
    worker = stack.worker(program=with_constants(MAX_PROMPT_LOGPROBS=1000))
    frontend = stack.frontend().wait_ready()
    assert (
        len(frontend.post(prompt=[10] * 2000, **SCORES).json()["nvext"]["prompt_logprobs"]) == 2000
    )
    worker.engine.inject("stall", after_tokens=1)
    with frontend.raw_chat(messages=[{"role": "user", "content": "w20 " * 200}], **SCORES):
        wait_until(lambda: worker.engine.state["open_requests"])
        statuses = [frontend.post(prompt=[10] * n, **SCORES).status_code for n in (200, 100)]
        assert statuses == [529, 200]
        assert_whole_answer(frontend)
    wait_until(lambda: frontend.post(prompt=[10] * 2000, **SCORES).status_code == 200)
    assert "prompt logprobs; send fewer at once" in worker.sidecar.log


def test_an_unread_answer_leaves_room_for_small_requests_and_once_failed_for_all(stack):
    def status(tokens):
        return frontend.post(prompt=[10] * tokens, **SCORES).status_code

    program = with_constants(MAX_PROMPT_LOGPROBS=1000, STALL_SECS=1)
    worker = stack.worker(program=program, max_seq_len=131072)
    frontend = stack.frontend().wait_ready()
    with frontend.raw_chat(messages=[{"role": "user", "content": "w20 " * 500}], **SCORES | FLOOD):
        wait_until(lambda: worker.engine.state["open_requests"])
        assert (status(300), status(50)) == (529, 200)
        worker.sidecar.wait_for_log("the client has stopped reading", timeout=120)
        assert status(300) == 200


def test_the_client_that_stopped_reading_first_is_cut_off_and_gets_no_success(stack):
    program = with_constants(MAX_STALLED_CLIENTS=1, FEWEST_TO_ONE_FRONTEND=2, STALL_SECS=600)
    # On a busy machine, a timeout could end the first before the second has filled its queues.
    worker = stack.worker(program=program, max_seq_len=131072, stall_timeout_secs=600)
    engine, frontend = worker.engine, stack.frontend().wait_ready()
    engine.post("reset")

    def last_is_stalled():
        floods = [call for call in engine.calls if "output_candidates" in str(call)]
        before = floods and floods[-1]["tokens_sent"]
        assert_whole_answer(frontend, 2000)
        floods = [call for call in engine.calls if "output_candidates" in str(call)]
        return before and before == floods[-1]["tokens_sent"]

    with ExitStack() as clients:
        first = clients.enter_context(frontend.raw_chat(**FLOOD))
        wait_until(last_is_stalled, "backpressure", timeout=120)
        clients.enter_context(frontend.raw_chat(**FLOOD))
        worker.sidecar.wait_for_log("2 clients have stopped reading, so the 1 that", timeout=120)
        wait_until(lambda: engine.calls[0]["outcome"] == "cancelled", "the first one's end")
        assert engine.state["open_requests"] == 1
        assert_whole_answer(frontend)
        *_, last = (line for line in first.makefile("rb") if line.startswith(b"data: {"))
        assert b'"error"' in last


def test_a_low_descriptor_limit_is_warned_of_on_nats(stack):
    stack.variables |= start_nats(stack) | {"DYN_REQUEST_PLANE": "nats"}
    worker = stack.worker(program=("prlimit", "--nofile=512:512", *OURS))
    worker.sidecar.wait_for_log("a burst of over 320 requests")


@pytest.mark.parametrize(("plane", "statuses"), [("tcp", {200, 529}), ("quic", {200})])
def test_a_burst_past_the_descriptor_limit_gets_529_and_the_worker_keeps_its_lease(
    stack, plane, statuses
):
    stack.variables["DYN_RESPONSE_PLANE"] = plane
    stack.variables |= start_etcd(stack)
    worker = stack.worker(program=("prlimit", "--nofile=512:512", *OURS), step_ms=50)
    frontend = stack.frontend().wait_ready()
    body = {"model": frontend.model, "prompt": [10], "max_tokens": 40}

    async def burst():
        asking = asyncio.gather(*(ask(frontend.port, body, 60) for _ in range(700)))
        while not asking.done():
            assert await asyncio.to_thread(worker.probe, "/ready") == 200
        return Counter((reply.status, reply.answer[1]) for reply in asking.result())

    outcomes = asyncio.run(burst())
    assert set(outcomes) == {(status, "length" if status == 200 else None) for status in statuses}
    assert outcomes[200, "length"] >= 300
    assert_whole_answer(frontend.wait_ready())
    assert worker.state_changes == ["serving"]

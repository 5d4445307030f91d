"""Clients that leave, and clients that stop reading."""

import json
import socket
from contextlib import ExitStack

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import words
from tests.support.waiting import wait_until

# Enough bytes to fill every buffer between the engine and a client.
FLOOD = {"max_tokens": 100_000, "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def parts(shared_stack):
    engine = shared_stack.engine(max_seq_len=131072, max_batch_size=4, step_ms=0.5)
    shared_stack.sidecar(engine)
    return engine, shared_stack.frontend().wait_ready()


@pytest.fixture
def engine(parts):
    parts[0].wait_idle()
    parts[0].post("reset")
    return parts[0]


@pytest.fixture
def frontend(parts):
    return parts[1]


def assert_nothing_left(engine):
    engine.wait_idle()
    assert {"queued": 0, "running": 0, "used_blocks": 0}.items() <= engine.state.items()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("tokens_before", [0, 3, 100])
def test_a_disconnect_ends_the_engine_request(engine, frontend, tokens_before, stream):
    engine.inject("stall", after_tokens=tokens_before)
    with frontend.raw_chat(max_tokens=1000, stream=stream):
        wait_until(lambda: [c["tokens_sent"] for c in engine.calls] == [tokens_before])
    assert_nothing_left(engine)
    wait_until(lambda: engine.state["aborts"] == [engine.last_request["request_id"]])


def test_a_disconnect_while_queued_in_the_engine(engine, frontend):
    engine.inject("stall", after_tokens=1, times=4)
    with ExitStack() as running:
        for _ in range(4):
            running.enter_context(frontend.raw_chat(max_tokens=100_000))
        wait_until(lambda: engine.state["running"] == 4)
        with frontend.raw_chat(max_tokens=10):
            wait_until(lambda: engine.state["queued"] == 1)
        wait_until(lambda: engine.state["open_requests"] == 4)
    assert_nothing_left(engine)


def test_two_requests_with_one_id_do_not_touch_each_other(engine, frontend):
    same_id = {"x-dynamo-request-id": "7f1c0f0e-5f0a-4a53-9d3e-0123456789ab"}
    engine.inject("stall", after_tokens=1)
    with frontend.raw_chat(same_id, max_tokens=1000):
        wait_until(lambda: engine.calls)
        reply = frontend.complete([10], max_tokens=3, extra_headers=same_id)
    assert reply.choices[0].text.strip() == words(scripted_tokens([10], 3))


def test_a_stalled_reader_stalls_nobody_else_and_loses_nothing(engine, frontend):
    with frontend.raw_chat(**FLOOD) as stalled:
        # The backpressure has reached the engine when its count stands still while others finish.
        def pushed_back():
            before = engine.calls[0]["tokens_sent"] if engine.calls else None
            reply = frontend.complete([10], max_tokens=300)
            assert reply.choices[0].text.strip() == words(scripted_tokens([10], 300))
            return before and before == engine.calls[0]["tokens_sent"] and before

        sent = wait_until(pushed_back, "backpressure", timeout=120)
        assert sent < FLOOD["max_tokens"] / 2

        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        text = []
        for line in stalled.makefile("rb"):
            if line.startswith(b"data: {"):
                text += json.loads(line[6:])["choices"][0]["delta"]["content"].split()
            if len(text) > sent + 100:
                break
        assert " ".join(text) == words(scripted_tokens([5, 9, 20, 6, 9], len(text)))
        assert len(text) > sent
    assert_nothing_left(engine)

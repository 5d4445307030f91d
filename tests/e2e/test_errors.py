"""Each row of the error table, as a client of the real frontend sees it."""

import pytest

from sidecar.fake_engine import scripted_tokens
from sidecar.fake_engine.faults import SHAPES
from tests.support.error_rows import KNOWN_ROWS, ROWS
from tests.support.stack import words

PROMPT = [100, 101, 102]


@pytest.fixture(scope="module")
def parts(shared_stack):
    """One worker, which has no peer to pass a request to. A migration comes back to it."""
    engine = shared_stack.engine(max_seq_len=2048, max_num_tokens=2044)
    shared_stack.sidecar(engine)
    frontends = shared_stack.frontend(), shared_stack.frontend(migration_limit=1)
    return engine, *(frontend.wait_ready() for frontend in frontends)


@pytest.fixture
def engine(parts):
    return parts[0]


def ask_with_fault(engine, frontend, fault, **options):
    engine.post("reset")
    engine.inject(**fault)
    return frontend.post(**{"prompt": PROMPT, "max_tokens": 6, **options})


@pytest.mark.parametrize("row", ROWS + KNOWN_ROWS, ids=str)
def test_status_without_migration(engine, parts, row):
    reply = ask_with_fault(engine, parts[1], row.fault)
    assert reply.status_code == row.http_status
    if row.http_status == 400:
        assert row.fault["message"] in reply.json()["message"]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_migration(engine, parts, row):
    reply = ask_with_fault(engine, parts[2], {**row.fault, "after_tokens": 2})
    if row.migrates or row.http_status == 500:
        assert reply.json()["choices"][0]["text"].strip() == words(scripted_tokens(PROMPT, 6))
        assert len(engine.calls) == 2
        assert reply.json()["usage"]["completion_tokens"] == 6
    else:
        assert (reply.status_code, len(engine.calls)) == (row.http_status, 1)


@pytest.mark.parametrize(("prompt", "max_tokens"), [(PROMPT, 6), ([10] * 2042, None)])
def test_a_cut_after_the_last_token_gives_the_whole_answer(engine, parts, prompt, max_tokens):
    fault = {"kind": "cut", "after_tokens": 6}
    reply = ask_with_fault(engine, parts[2], fault, prompt=prompt, max_tokens=max_tokens).json()
    assert reply["choices"][0]["text"].strip() == words(scripted_tokens(prompt, 6))
    assert reply["choices"][0]["finish_reason"] == "length"


def test_an_oversized_response_does_not_migrate(engine, parts):
    reply = ask_with_fault(engine, parts[2], {"kind": "oversized"})
    assert (reply.status_code, len(engine.calls)) == (400, 1)
    assert "larger than max" in reply.json()["message"]


@pytest.mark.parametrize("shape", SHAPES)
def test_after_a_broken_response_that_request_alone_migrates(engine, parts, shape):
    fault = {"kind": "malformed", "shape": shape, "after_tokens": 1}
    reply = ask_with_fault(engine, parts[2], fault, logprobs=1)
    assert (reply.status_code, len(engine.calls)) == (200, 2)
    assert parts[2].answers()
    assert parts[2].answers()
    engine.wait_idle()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prompt": [10] * 2045}, "max_num_tokens"),
        ({"prompt": PROMPT, "n": 2, "top_k": 1}, "set n to 1"),
    ],
)
def test_the_engines_own_refusals_reach_the_caller(parts, options, reason):
    reply = parts[1].post(max_tokens=1, **options)
    assert reply.status_code == 400
    assert reason in reply.json()["message"]


@pytest.mark.parametrize("mode", [{}, {"single_process": True}])
def test_a_prompt_past_the_engines_own_limits_is_a_400(stack, mode):
    stack.sidecar(stack.engine(max_seq_len=64, vocab_size=512, **mode), context_length=128)
    frontend = stack.frontend().wait_ready()
    for prompt, reason in (([10] * 100, "maximum context length is 64"), ([600], "out of range")):
        reply = frontend.post(prompt=prompt, max_tokens=1)
        assert reply.status_code == 400
        assert reason in reply.json()["message"]


def test_one_cut_stream_does_not_get_a_lone_worker_shunned(stack):
    engine = stack.engine()
    sidecar = stack.sidecar(engine)
    frontend = stack.frontend().wait_ready()
    for row in ROWS:
        engine.inject(**row.fault)
        assert frontend.post(prompt=PROMPT, max_tokens=6).status_code == row.http_status
        assert frontend.answers(), row
    assert "Traceback" not in sidecar.log

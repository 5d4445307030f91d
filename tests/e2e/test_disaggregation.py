"""Prefill and decode behind Dynamo's real prefill router."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import ON_NIGHTLY, OURS, RUST, words
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

PROMPT = list(range(100, 170))
SCRIPT = scripted_tokens(PROMPT, 6)
SCORES = {"extra_fields": ["prompt_logprobs"]}


def start_pair(stack, prefill=None, decode=None):
    workers = stack.worker("prefill", **prefill or {}), stack.worker("decode", **decode or {})
    frontend = stack.frontend().wait_for_workers([worker.engine for worker in workers])
    return *workers, frontend


def assert_no_block_held(prefill, decode):
    """The transfer timeout is 60 s, so it cannot be what frees them in time."""
    engines = prefill.engine, decode.engine
    wait_until(lambda: not any(e.state["used_blocks"] for e in engines), "free blocks", timeout=20)
    assert (
        prefill.engine.state["sessions"]["expired"],
        decode.engine.state["sessions"]["bad_claims"],
    ) == (0, 0)


@pytest.fixture(scope="module")
def parts(shared_stack):
    return start_pair(shared_stack, {"guided_backend": "xgrammar"}, {"guided_backend": "xgrammar"})


@pytest.fixture
def pair(parts):
    for worker in parts[:2]:
        worker.engine.post("reset")
    yield parts
    assert_no_block_held(*parts[:2])


def test_what_each_leg_is_sent_and_what_the_client_gets(pair):
    prefill, decode, frontend = pair
    options = {"min_tokens": 2, "ignore_eos": True, "guided_regex": "a+"}
    frontend.complete(PROMPT[:40], max_tokens=1)
    reply = frontend.complete(PROMPT, max_tokens=6, logprobs=2, extra_body=options)
    assert reply.choices[0].text.strip() == words(SCRIPT)
    assert reply.choices[0].logprobs.token_logprobs == [-(t % 16 + 1) / 16 for t in SCRIPT]
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (
        6,
        32,
    )
    first, second = prefill.engine.last_request, decode.engine.last_request
    assert first["extra"]["request_type"] == "context_only"
    assert first["stopping"] == {
        "max_tokens": 1,
        "min_tokens": 2,
        "ignore_eos": True,
        "include_stop_in_output": True,
    }
    assert (first["guided"], first["response"]) == (second["guided"], second["response"])
    assert second["kv"]["session"]["attributes_struct"]["first_gen_tokens"] == SCRIPT[:1]


@pytest.mark.parametrize(
    ("options", "kept", "reason"),
    [
        ({"max_tokens": 1}, 1, "length"),
        ({"max_tokens": 1, "stop": "never matches"}, 1, "length"),
        ({"max_tokens": 2}, 2, "length"),
        ({"stop_token_ids": SCRIPT[:1]}, 0, "stop"),
        ({"stop": words(SCRIPT[:1])}, 0, "stop"),
        ({"stop": words(SCRIPT[:2])}, 0, "stop"),
    ],
)
def test_rules_hold_for_the_first_token(pair, options, kept, reason):
    (choice,) = pair[2].post(prompt=PROMPT, **options).json()["choices"]
    assert (choice["text"].strip(), choice["finish_reason"]) == (words(SCRIPT[:kept]), reason)


@pytest.mark.parametrize(("eos", "decode_calls"), [(2, 0), (3, 1)])
def test_an_end_token_in_first_place(pair, eos, decode_calls):
    prefill, decode, frontend = pair
    prefill.engine.inject("tokens", tokens=[eos])
    reply = frontend.complete(PROMPT, logprobs=1)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", "stop")
    assert (reply.usage.completion_tokens, len(decode.engine.calls)) == (1, decode_calls)


def test_a_first_logprob_of_minus_infinity_still_hands_off(pair):
    pair[0].engine.inject("logprob", value="-inf")
    logprobs = pair[2].complete(PROMPT, max_tokens=2, logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs[0] == -9999


def test_a_cut_decode_migrates_through_a_new_prefill(stack):
    prefill, *decodes = (stack.worker(role) for role in ("prefill", "decode", "decode"))
    frontend = stack.frontend(migration_limit=1).wait_for_workers([d.engine for d in decodes])
    decodes[0].engine.inject("cut", after_tokens=2)
    for _ in decodes:
        assert frontend.complete(PROMPT, max_tokens=6).choices[0].text.strip() == words(SCRIPT)
    assert "faulted" in [call["outcome"] for call in decodes[0].engine.calls]
    assert_no_block_held(prefill, decodes[1])


def test_prompt_logprobs_come_from_the_prefill(pair):
    reply = pair[2].post(prompt=[16, 17], max_tokens=3, prompt_logprobs=1, nvext=SCORES).json()
    assert reply["nvext"]["prompt_logprobs"][1]["17"]["logprob"] == -0.125


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n": 2}, "n above 1"),
        ({"nvext": {"max_thinking_tokens": 5}}, "max_thinking_tokens"),
        ({"prompt": [10] * 3000, "prompt_logprobs": 100, "nvext": SCORES}, "a handoff carries"),
    ],
)
def test_prefill_refuses_up_front(pair, options, named):
    reply = pair[2].post(**{"prompt": PROMPT, "max_tokens": 2, **options})
    assert (reply.status_code, pair[0].engine.calls) == (400, [])
    assert named in reply.json()["message"]


@pytest.mark.parametrize(
    ("windows", "refused_for"),
    [((4096, 8192), None), ((8192, 4096), "min_tokens")],
)
def test_refused_requests_leave_no_block_held(stack, windows, refused_for):
    engines = ({"max_seq_len": window, "kv_blocks": 256} for window in windows)
    prefill, decode, frontend = start_pair(stack, *engines)
    for word in ("w11 ", "w12 "):
        messages = [{"role": "user", "content": word * 2996}]
        reply = frontend.post("chat/completions", messages=messages, min_tokens=4096)
        assert reply.status_code == (400 if refused_for else 200)
        assert (refused_for or "length") in reply.text
    assert frontend.complete([13] * 3000, max_tokens=2, timeout=20).usage.completion_tokens == 2
    assert_no_block_held(prefill, decode)
    wait_until(lambda: decode.handoffs("released") == (2 if refused_for else 0))
    issued = prefill.handoffs("issued")
    wait_until(lambda: decode.handoffs("claimed") + decode.handoffs("released") == issued)


@pytest.mark.xfail(ON_NIGHTLY, reason="its runtime drops cancelled requests before we see them")
def test_disconnects_in_every_phase_leave_no_block_held(stack):
    prefill, decode, frontend = start_pair(
        stack, {"step_ms": 40, "transfer_ms": 40}, {"step_ms": 10, "max_batch_size": 8}
    )
    rng = random.Random(3)

    def leave_after(seconds):
        with frontend.raw_chat(max_tokens=2000, stream=seconds * 1000 % 2 < 1):
            time.sleep(seconds)  # the moment of leaving is this test's input

    # A busy machine needs a longer sweep to reach the last phase.
    for longest in (0.25, 0.5, 1):
        with ThreadPoolExecutor(10) as clients:
            list(clients.map(leave_after, [rng.uniform(0, longest) for _ in range(500)]))
        assert_no_block_held(prefill, decode)
        sent = [call["tokens_sent"] for call in decode.engine.calls]
        if min(sent.count(1), sum(count > 3 for count in sent)) > 10:
            break
    else:
        pytest.fail("the sweep missed a phase")
    assert prefill.handoffs("abandoned") == decode.handoffs("abandoned") == 0


@pytest.mark.parametrize(
    "engine", exhaustive_but([{}, {"generation": "1.3", "transceiver": "cpp"}], {})
)
@pytest.mark.parametrize(
    "programs", [(OURS, RUST), (RUST, OURS)], ids=["rust decode", "rust prefill"]
)
def test_a_mixed_pair(stack, programs, engine):
    # The Rust prefill fails on the finish that TensorRT-LLM 1.3 sends before its handoff.
    prefill_engine = {**engine, "generation": "1.4"} if programs[0] is RUST else engine
    prefill, decode, frontend = start_pair(
        stack, {"program": programs[0], **prefill_engine}, {"program": programs[1], **engine}
    )
    for cached in (0, 64):
        reply = frontend.complete(PROMPT, max_tokens=6, logprobs=2)
        assert reply.choices[0].text.strip() == words(SCRIPT)
        assert reply.choices[0].logprobs.token_logprobs == [-(t % 16 + 1) / 16 for t in SCRIPT]
        assert reply.usage.prompt_tokens_details.cached_tokens == cached
    assert_no_block_held(prefill, decode)


@pytest.mark.exhaustive
def test_a_rust_decode_does_strand_blocks(stack):
    prefill, _, frontend = start_pair(stack, decode={"program": RUST})
    assert frontend.post(prompt=[11] * 3000, min_tokens=4096).status_code == 400
    assert frontend.answers()
    assert prefill.engine.state["used_blocks"] == 94

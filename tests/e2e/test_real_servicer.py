"""Requests that meet the oddities of TensorRT-LLM's own servicer, through the real frontend."""

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import OURS, Stack, words
from tests.support.tiers import exhaustive_but
from tests.support.waiting import wait_until

PROMPT = list(range(100, 150))
FIRST, SECOND = (scripted_tokens(PROMPT, 8, index) for index in range(2))
SCORES = {"prompt_logprobs": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}}
# Dynamo itself refuses this chunk, since its third token is no JSON value.
WITH_A_BAD_CHUNK = """
import sys
from sidecar.cli import main
from sidecar.worker.translate.stream import AnswerStream

def plain_tokens(self, payloads, original=AnswerStream.plain_tokens):
    ids, messages = original(self, payloads)
    return [object()] if messages and self.tokens_seen >= 3 else ids, messages

AnswerStream.plain_tokens = plain_tokens
sys.exit(main())
"""


@pytest.fixture(
    scope="module",
    params=exhaustive_but(["1.3", "1.4", "1.4 disaggregated"], "1.3", "1.4 disaggregated"),
)
def fleet(request, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        options = {"generation": "1.3" if request.param == "1.3" else "1.4", "step_ms": 5}
        roles = ("prefill", "decode") if "disaggregated" in request.param else ("agg",)
        engines = [stack.worker(role, **options).engine for role in roles]
        yield engines, stack.frontend().wait_for_workers(engines)


aggregated = pytest.mark.parametrize("fleet", exhaustive_but(["1.3", "1.4"], "1.3"), indirect=True)


def tokens_made(engines, ask):
    """What `ask` returns, and how many tokens the last engine has made once it is at rest."""
    before = engines[-1].state["generated_tokens"]
    reply = ask()
    wait_until(lambda: not engines[-1].state["running"], "the executor to stop")
    return reply, engines[-1].state["generated_tokens"] - before


def test_prompt_logprobs_are_the_same_cached_or_not(fleet):
    _, frontend = fleet
    prompt = list(range(200, 250))
    replies = [frontend.post(prompt=prompt, max_tokens=1, **SCORES) for _ in range(2)]
    frontend.complete(prompt, max_tokens=1)
    replies.append(frontend.post(prompt=prompt, max_tokens=1, **SCORES))
    for reply in replies:
        assert reply.status_code == 200
        first, *places = reply.json()["nvext"]["prompt_logprobs"]
        values = [place[str(t)]["logprob"] for t, place in zip(prompt[1:], places, strict=True)]
        assert (first, values) == (None, [-(token % 16 + 1) / 16 for token in prompt[1:]])


def test_a_scored_prompt_of_a_tenant_warms_no_other_cache(fleet):
    _, frontend = fleet
    prompt = list(range(300, 350))
    frontend.post(prompt=prompt, max_tokens=1, prompt_logprobs=1, nvext={"cache_salt": "a"})
    for nvext in ({}, {"cache_salt": "b"}):
        usage = frontend.post(prompt=prompt, max_tokens=1, nvext=nvext).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("whole_token", [True, False])
def test_a_stop_string_stops_the_engine_and_keeps_the_usage(fleet, place, whole_token):
    engines, frontend = fleet
    frontend.complete(PROMPT, max_tokens=1)
    stop = f"w{FIRST[place]}" if whole_token else str(FIRST[place])
    reply, made = tokens_made(engines, lambda: frontend.complete(PROMPT, max_tokens=400, stop=stop))
    text = words(FIRST).partition(stop)[0]
    assert (reply.choices[0].text.strip(), reply.choices[0].finish_reason) == (text.strip(), "stop")
    assert reply.usage.completion_tokens == place + 1
    assert reply.usage.prompt_tokens_details.cached_tokens == 32
    assert made < 200


@pytest.mark.parametrize(("min_tokens", "count"), [(2, 3), (3, 8)])
def test_a_stop_string_counts_only_after_min_tokens(fleet, min_tokens, count):
    reply = fleet[1].post(prompt=PROMPT, max_tokens=8, min_tokens=min_tokens, stop=str(FIRST[2]))
    usage = reply.json()["usage"]
    assert (usage["completion_tokens"], "prompt_tokens_details" in usage) == (count, True)
    assert (str(FIRST[2]) in reply.json()["choices"][0]["text"]) == (count == 8)


@pytest.mark.parametrize("stop", [f" w{FIRST[0]}", "s>"])
def test_a_stop_string_is_found_where_only_the_frontends_text_has_it(fleet, stop):
    engines, frontend = fleet
    engines[-1].inject("tokens", tokens=[1], after_tokens=2)
    options = {"max_tokens": 8, "stop": stop, "skip_special_tokens": False}
    reply = frontend.post(prompt=PROMPT, **options, **SCORES).json()
    assert reply["usage"]["completion_tokens"] == (3 if stop == "s>" else 1)
    assert len(reply["nvext"]["prompt_logprobs"]) == len(PROMPT)


@pytest.mark.parametrize(
    ("skip", "stop", "finish"),
    [
        (True, f"{FIRST[1]} w", "stop"),
        (False, f"{FIRST[1]} w", "length"),
        (True, "\n\n<s>", "length"),
    ],
)
def test_a_special_token_parts_a_stop_string_only_if_it_is_shown(fleet, skip, stop, finish):
    engines, frontend = fleet
    engines[-1].inject("tokens", tokens=[1], after_tokens=2)
    reply = frontend.post(prompt=PROMPT, max_tokens=8, stop=stop, skip_special_tokens=skip)
    assert reply.json()["choices"][0]["finish_reason"] == finish


def test_a_stop_string_never_matches_the_prompts_tail(fleet):
    stop = words([PROMPT[-1], FIRST[0]])
    choice = fleet[1].complete(PROMPT, max_tokens=8, stop=stop).choices[0]
    assert (choice.text.strip(), choice.finish_reason) == (words(FIRST), "length")


@aggregated
def test_a_stop_string_ends_its_own_choice_only(fleet):
    reply = fleet[1].complete(PROMPT, max_tokens=8, n=2, stop=str(FIRST[2]))
    choices = {c.index: (c.text.strip(), c.finish_reason) for c in reply.choices}
    assert choices == {0: (f"{words(FIRST[:2])} w", "stop"), 1: (words(SECOND), "length")}
    assert reply.usage.completion_tokens == 3 + 8


@aggregated
@pytest.mark.parametrize("eos_after", [1, 4])
def test_the_answer_ends_with_its_last_choice(fleet, eos_after):
    engines, frontend = fleet
    frontend.complete(PROMPT, max_tokens=1)
    engines[0].inject("tokens", tokens=[2], after_tokens=eos_after, index=1)
    options = {"max_tokens": 400, "n": 2, "stop": str(FIRST[2])}
    reply, made = tokens_made(engines, lambda: frontend.complete(PROMPT, **options))
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "stop"]
    assert (reply.usage.completion_tokens, made < 200) == (3 + eos_after + 1, True)
    assert reply.usage.prompt_tokens_details.cached_tokens == 32


@pytest.mark.parametrize("place", [0, 2])
def test_every_end_token_of_the_model_counts_alike(fleet, place):
    engines, frontend = fleet
    nvext = {"extra_fields": ["completion_token_ids"]}
    for eos in (2, 3):
        engines[-1 if place else 0].inject("tokens", tokens=[eos], after_tokens=place)
        reply = frontend.post(prompt=PROMPT, max_tokens=8, nvext=nvext).json()
        assert reply["usage"]["completion_tokens"] == place + 1
        assert reply["nvext"]["completion_token_ids"] == [*FIRST[:place], eos]


def test_a_special_token_works_as_a_stop_string(fleet):
    engines, frontend = fleet
    engines[-1].inject("tokens", tokens=[1], after_tokens=2)
    nvext = {"extra_fields": ["stop_reason"]}
    reply = frontend.post(prompt=PROMPT, max_tokens=8, stop="<s>", nvext=nvext).json()
    assert reply["choices"][0]["text"].strip() == words(FIRST[:2])
    assert reply["nvext"]["stop_reason"] == "<s>"


def test_conversation_affinity_needs_no_session_header(stack):
    # The last release's test token would kill this engine before any request.
    sidecar = {"engine_progress_timeout_secs": 0}
    engine = stack.worker(
        dp_size=2, conversation_affinity=True, sidecar=sidecar
    ).engine.wait_ready()
    frontend = stack.frontend(router_mode="kv")
    wait_until(lambda: frontend.answers() or engine.state["calls"], "a request to arrive")
    assert frontend.post(prompt=PROMPT, max_tokens=1).status_code == 200
    call = engine.calls[-1]
    assert "openengine-target-dp-rank" in call["metadata"]
    assert call["request"]["extra"]["conversation_id"] == call["request"]["request_id"]


def test_a_constraint_that_does_not_compile_is_a_400_with_the_reason(stack):
    stack.worker(guided_backend="xgrammar")
    frontend = stack.frontend().wait_ready()
    for guide, reason in (
        ({"guided_json": {"type": "strng"}}, 'Unsupported type "strng"'),
        ({"guided_regex": "(a"}, "The parenthesis is not closed"),
    ):
        reply = frontend.post(prompt=PROMPT, max_tokens=4, **guide)
        assert (reply.status_code, reason in reply.json()["message"]) == (400, True)
        assert ".cc" not in reply.text


def test_a_chunk_that_dynamo_refuses_is_an_error(stack):
    worker = stack.worker(program=(OURS[0], "-c", WITH_A_BAD_CHUNK), step_ms=20)
    frontend = stack.frontend().wait_ready()
    assert frontend.post(prompt=PROMPT, max_tokens=20).status_code == 500
    wait_until(lambda: worker.metric("sidecar_requests_total", outcome="failed"), "the count")
    assert frontend.answers()

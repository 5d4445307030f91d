"""Seeded requests with every served option, on every kind of engine, through the real frontend."""

import json
import re
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import words
from tests.support.waiting import wait_until

OLDER = {"generation": "1.3", "transceiver": "cpp"}
SPECULATIVE = {"draft_tokens": 3}
AFFINITY = {"dp_size": 2, "conversation_affinity": True}
# Each mode's engines, by role.
MODES = {
    "v14": {"agg": {}},
    "v13": {"agg": {"generation": "1.3", "stream_interval": 3}},
    "speculative": {"agg": SPECULATIVE},
    "affinity": {"agg": AFFINITY},
    "v13-split": {"prefill": OLDER, "decode": OLDER},
    "v14-split": {"prefill": AFFINITY, "decode": SPECULATIVE},
}
# Each makes a dozen requests.
EXAMPLES = max(settings().max_examples // 4, 15)
CHAT_START, CHAT_END = [5, 9], [6, 9]
GUIDES = [
    {"guided_regex": "w[0-9]+"},
    {"guided_regex": "(a"},
    {"guided_json": {"type": "object"}},
    {"guided_json": {"type": "strng"}},
    {"guided_json": {"type": "string", "minLength": -1}},
    {"guided_grammar": 'root ::= "a"'},
    {"guided_grammar": "root ::= x"},
    {"guided_choice": ["a", "b"]},
]
SIMPLE_OPTIONS = {
    "top_p": [0.5, 1],
    "top_k": [-1, 0, 1, 5],
    "min_p": [0, 0.1, 1],
    "seed": [-1, 7],
    "presence_penalty": [0, 1],
    "frequency_penalty": [0, -1],
    "repetition_penalty": [1, 1.2],
    "min_tokens": [0, 1, 2, 3, 5],
    "ignore_eos": [True, False],
    "include_stop_str_in_output": [True, False],
    "skip_special_tokens": [False],
    "prompt_logprobs": [0, 2],
    "n": [1, 2, 3],
    "stream": [True],
}


@pytest.fixture(scope="module")
def fleet(shared_stack):
    engines = {}
    for mode, roles in MODES.items():
        names = {"namespace": mode, "served_model_name": mode}
        engines[mode] = [
            shared_stack.worker(role, sidecar=names, guided_backend="xgrammar", **options).engine
            for role, options in roles.items()
        ]
    frontend = shared_stack.frontend(router_mode="kv")
    for mode in MODES:
        frontend.model = mode
        frontend.wait_for_workers(engines[mode])
    return frontend, [engine for of_mode in engines.values() for engine in of_mode]


@dataclass
class Case:
    body: dict
    script: list


@st.composite
def cases(draw):
    def sometimes():
        return draw(st.integers(0, 4)) == 4

    start = draw(st.integers(10, 900))
    prompt = list(range(start, start + draw(st.sampled_from([1, 33, 70]))))
    body = {"max_tokens": draw(st.sampled_from([12, 12, 12, 6, 2, 1])), "temperature": 0}
    body |= {
        n: draw(st.sampled_from(values)) for n, values in SIMPLE_OPTIONS.items() if sometimes()
    }
    if body.get("n", 1) > 1 and not sometimes():
        body["temperature"] = 1
    if body.get("min_tokens", 0) > body["max_tokens"]:
        del body["min_tokens"]
    if sometimes():
        body |= {
            "route": "chat/completions",
            "messages": [{"role": "user", "content": words(prompt)}],
        }
        body |= {"logprobs": True, "top_logprobs": 1} if sometimes() else {}
        prompt = CHAT_START + prompt + CHAT_END
    else:
        body |= {"prompt": prompt} | ({"logprobs": 1} if sometimes() else {})
    script = scripted_tokens(prompt, body["max_tokens"])
    if draw(st.booleans()):
        text = words(prompt[-1:] + script)
        at = draw(st.integers(0, len(text) - 2))
        body["stop"] = [text[at : at + draw(st.integers(2, 9))], "never"]
    if sometimes():
        body["stop_token_ids"] = [draw(st.sampled_from(script))]
    if sometimes():
        body |= draw(st.sampled_from(GUIDES))
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True}
    if sometimes():
        body["headers"] = {"x-dynamo-session-id": "session"}
    # The frontend refuses to stream them.
    fields = ["prompt_logprobs"] if "prompt_logprobs" in body and not body.get("stream") else []
    body["nvext"] = {"extra_fields": fields} | ({"cache_salt": "tenant"} if sometimes() else {})
    return Case(body, script)


def outcome(reply, streamed):
    """The status, and the reason or all of the answer that must not depend on the engine."""
    if not reply.is_success:
        return reply.status_code, reply.json()["message"]
    lines = re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE) if streamed else [reply.text]
    answer = {}
    for event in map(json.loads, lines):
        if error := event.get("error"):
            return error["code"], error["message"]
        for choice in event["choices"]:
            seen = answer.setdefault(choice["index"], {"text": "", "logprobs": []})
            part = choice.get("message") or choice.get("delta") or {}
            seen["text"] += choice.get("text") or part.get("content") or ""
            logprobs = choice.get("logprobs") or {}
            seen["logprobs"] += logprobs.get("token_logprobs") or logprobs.get("content") or []
            seen["finish"] = choice.get("finish_reason") or seen.get("finish")
        if usage := event.get("usage"):
            answer["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
            answer["reports its cache"] = "cached_tokens" in usage.get("prompt_tokens_details", {})
        if scores := event.get("nvext", {}).get("prompt_logprobs"):
            answer["scores"] = scores
    return 200, answer


@pytest.mark.timeout(400)
@given(case=cases())
@settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
def test_any_request_is_served_alike_or_refused_by_name(fleet, case):
    frontend, engines = fleet
    body, answers = case.body, {}
    names = [*body, "guided option"] if any(n.startswith("guided") for n in body) else list(body)
    for mode in MODES:
        for cache in ("cold", "warm"):
            status, result = outcome(frontend.post(model=mode, **body), body.get("stream"))
            assert status in (200, 400), (mode, cache, result)
            if status == 400:
                assert any(re.search(rf"\b{name}\b", result) for name in names), (mode, result)
            else:
                answers[mode, cache] = result
    for where, answer in answers.items():
        assert all(answer[index]["finish"] for index in range(body.get("n", 1))), where
        assert words(case.script).startswith(answer[0]["text"].strip()), where
        assert answer["reports its cache"], where
        assert ("scores" in answer) == bool(body["nvext"]["extra_fields"]), where
        # Only a speculative engine serves a constraint that does not compile.
        if ("v14", "cold") not in answers and any(name.startswith("guided") for name in body):
            assert where[0] == "speculative"
        elif body["temperature"] == 0:
            assert answer == answers["v14", "cold"], where

    def at_rest(state):
        return not any((state["running"], state["queued"], state["sessions"]["held"]))

    wait_until(lambda: all(at_rest(e.state) for e in engines), "the engines to be at rest", 10)

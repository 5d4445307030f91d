"""The same requests through our sidecar and NVIDIA's Rust one, each with its own engine."""

import json
import re
from itertools import groupby
from pathlib import Path

import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import OURS, RUST, Stack

PROMPT = list(range(100, 170))
SCRIPT = scripted_tokens(PROMPT, 8)
CHAT = {"route": "chat/completions", "messages": [{"role": "user", "content": "w20 w21"}]}
SCHEMA = {"type": "object", "properties": {"b": {"type": "number"}, "a": {"const": "é"}}}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}]


def fault(kind, **fields):
    return {"fault": {"kind": kind, **fields}}


SAME = {
    "plain": {},
    "chat": CHAT,
    "streamed": {"stream": True},
    "streamed chat": {**CHAT, "stream": True, "stream_options": {"include_usage": True}},
    "no max_tokens": {"max_tokens": None, "stop_token_ids": [SCRIPT[2]]},
    "sampling": {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 7},
    "penalties": {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.1},
    "zeros": {"temperature": 0, "seed": 0, "min_tokens": 0, "ignore_eos": False},
    "stop ids": {"stop_token_ids": [SCRIPT[3], 11]},
    "ignore_eos": {"ignore_eos": True, **fault("tokens", tokens=[2])},
    "min_tokens": {"min_tokens": 3},
    "too many min_tokens": {"min_tokens": 4090, "max_tokens": None},
    "logprobs 0": {"logprobs": 0},
    "logprobs 3": {"logprobs": 3},
    "chat logprobs": {**CHAT, "logprobs": True, "top_logprobs": 2},
    "regex": {"guided_regex": "a+"},
    "grammar": {"guided_grammar": 'root ::= "a"'},
    "conversation": {"headers": {"x-dynamo-session-id": "s-1"}},
    "media, not enabled": {**CHAT, "messages": [{"role": "user", "content": IMAGE}]},
    "invalid": fault("status", code="INVALID_ARGUMENT"),
    "engine error": fault("error"),
    "unavailable": fault("status", code="UNAVAILABLE"),
    "dropped": fault("status", code="CANCELLED"),
    "malformed": fault("malformed", shape="missing_index"),
}

# For each row of the table in docs/howto/from-rust.md: a request, Rust's status and ours.
DIFFERENT = {
    "`n` above 1": ({"n": 2}, 400, 200),
    "`prompt_logprobs`": (
        {"prompt_logprobs": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}},
        400,
        200,
    ),
    "`nvext.agent_hints.priority`": ({"nvext": {"agent_hints": {"priority": 1}}}, 400, 200),
    "A streamed prompt past the context length": (
        {"prompt": [10] * 5000, "stream": True},
        500,
        400,
    ),
    "Blanks in a JSON answer": ({"guided_json": SCHEMA}, 200, 200),
    "`nvext.cache_salt`": ({"nvext": {"cache_salt": "s"}}, 400, 200),
    "`guided_choice`": ({"guided_choice": ["a"]}, 400, 200),
    "`include_stop_str_in_output`": ({"stop": "x", "include_stop_str_in_output": True}, 400, 200),
    "A negative `seed`": ({"seed": -1}, 400, 200),
    "`top_k` of -1 or 0": ({"top_k": -1}, 200, 200),
    "`max_tokens` past the context length": (
        {"max_tokens": 5000, "stop_token_ids": SCRIPT[:1]},
        200,
        200,
    ),
    "`allowed_token_ids` and the like": ({"allowed_token_ids": [10]}, 200, 400),
    "A stop on the EOS token": (fault("tokens", tokens=[2], after_tokens=2), 200, 200),
    "A stop on a further EOS token": (fault("tokens", tokens=[3], after_tokens=2), 200, 200),
    "`stop`": ({"stop": [f"w{SCRIPT[3]}", "w5"]}, 200, 200),
    "A logprob of minus infinity": ({"logprobs": 0, **fault("logprob")}, 200, 200),
    "A logprob that is NaN": ({"logprobs": 0, **fault("logprob", value="nan")}, 200, 500),
    "A caller's mistake, sent as `UNIMPLEMENTED`": (
        fault("status", code="UNIMPLEMENTED"),
        500,
        400,
    ),
    "A caller's mistake, sent as `INTERNAL`": (
        fault("error", message="Token ID out of range"),
        500,
        400,
    ),
    "An overloaded engine": (fault("error", code="OVERLOADED"), 500, 529),
    "A stream cut short": (fault("cut", after_tokens=2), 500, 503),
    "An engine's error in mid-answer": (fault("error", after_tokens=2), 500, 503),
}


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    with (
        Stack(tmp_path_factory.mktemp("rust")) as rust,
        Stack(tmp_path_factory.mktemp("ours"), model=rust.model) as ours,
    ):
        started = []
        for stack, program in ((rust, RUST), (ours, OURS)):
            engine = stack.engine(guided_backend="xgrammar")
            stack.sidecar(engine, program)
            started.append((engine, stack.frontend()))
        yield started


def parts_of(event):
    """What an event says, as events of their own: the role, the tokens, the end, or the usage."""
    if not event["choices"]:
        yield event
    for choice in event["choices"]:
        fields = {**choice.pop("delta", {}), **choice}
        role = fields.pop("role", None)
        text = fields.pop("text", None) or fields.pop("content", None)
        end = fields.pop("finish_reason", None)
        rest = {key: value for key, value in fields.items() if value not in (None, "")}
        for key, value in (("role", role), ("text", text), ("end", end)):
            if value:
                yield {**event, "choices": rest, key: value}


def regardless_of_merging(stream):
    """Tokens that wait together share an event, which may also hold the answer's end."""
    *events, last = (line.removeprefix("data: ") for line in stream.splitlines() if line)
    parts = [part for event in events for part in parts_of(json.loads(event))]
    text = "".join(part.get("text", "") for part in parts)
    blanked = (part | {"text": "TOKENS"} if "text" in part else part for part in parts)
    return text, [part for part, _ in groupby(blanked)], last


def test_the_comparison_ignores_how_tokens_are_grouped_and_nothing_else():
    def seen(*texts, role_at=0, end="length"):
        choices = [{"delta": {"content": text}} for text in texts]
        choices[role_at]["delta"]["role"] = "assistant"
        choices[-1]["finish_reason"] = end
        events = [json.dumps({"choices": [choice]}) for choice in choices]
        return regardless_of_merging("\n\n".join([*events, "[DONE]"]))

    assert seen(" w1 w2 w3") == seen(" w1", " w2 w3") == seen(" w1", " w2", " w3", "")
    assert seen(" w1", " w2") != seen(" w2", " w1")
    assert seen(" w1", " w2") != seen(" w1", " w2", role_at=1)
    assert seen(" w1", " w2") != seen(" w1", " w2", end="stop")


def observe(side, case):
    """What the client gets and what the engine receives, without ids and times."""
    engine, frontend = side
    frontend.wait_ready().post(prompt=PROMPT, max_tokens=1)  # both prefix caches are then warm
    engine.post("reset")
    body = (
        {"max_tokens": 8, **case}
        if "route" in case
        else {"prompt": PROMPT, "max_tokens": 8, **case}
    )
    if injected := body.pop("fault", None):
        engine.inject(**injected)
    reply = frontend.post(**body)
    answer = re.sub(r'"(id|created)":[^,]+,', "", reply.text) if reply.is_success else None
    if answer and case.get("stream"):
        answer = regardless_of_merging(answer)
    received = [{**call["request"], "request_id": None} for call in engine.calls]
    # A difference in every request, which "A stop on a further EOS token" covers.
    for request in received:
        request["stopping"].pop("include_stop_in_output", None)
    return {"status": reply.status_code, "answer": answer, "received": received}


@pytest.mark.parametrize("name", SAME)
def test_same(sides, name):
    rust, ours = (observe(side, SAME[name]) for side in sides)
    assert ours == rust


@pytest.mark.parametrize("name", DIFFERENT)
def test_intended_difference(sides, name):
    case, *statuses = DIFFERENT[name]
    rust, ours = (observe(side, case) for side in sides)
    assert [rust["status"], ours["status"]] == statuses
    assert ours != rust


def test_the_manual_lists_exactly_these_differences():
    page = (Path(__file__).parents[2] / "docs/howto/from-rust.md").read_text()
    table = page.partition("## Requests")[2].partition("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", table, re.MULTILINE)[1:] == list(DIFFERENT)

"""Each request option, from the OpenAI client to the engine and back."""

import json

import openai
import pytest

from sidecar.fake_engine import scripted_tokens
from tests.support.stack import words

PROMPT = list(range(100, 170))
CHAT_PROMPT = [5, 9, 20, 21, 6, 9]  # user : w20 w21 assistant :
SCRIPT = scripted_tokens(PROMPT, 8)
DATA_URL = "data:image/png;base64,aGk="
STOP_REASON = {"nvext": {"extra_fields": ["stop_reason"]}}


@pytest.fixture(scope="module")
def parts(shared_stack):
    engine = shared_stack.engine(guided_backend="xgrammar", modalities="image,video,audio")
    # Dynamo passes a trace on only when its tracing is on, which JSONL logs imply.
    tracing = {"DYN_LOGGING_JSONL": "1"}
    shared_stack.sidecar(engine, variables=tracing, enable_multimodal=True)
    frontend = shared_stack.frontend({**tracing, "DYN_MM_ALLOW_INTERNAL": "1"})
    return engine, frontend.wait_ready()


@pytest.fixture
def engine(parts):
    parts[0].post("reset")
    return parts[0]


@pytest.fixture
def frontend(parts):
    return parts[1]


def json_tag(schema):
    bounded = {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 32}
    tag = {"type": "structural_tag", "format": bounded}
    return {"structural_tag": json.dumps(tag, separators=(",", ":"))}


def media(kind, url):
    return [{"type": "text", "text": "w20"}, {"type": kind, kind: {"url": url}}]


def test_completion(frontend):
    reply = frontend.complete(PROMPT, max_tokens=8)
    assert reply.choices[0].text.strip() == words(SCRIPT)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (70, 8)


def test_streamed_completion_longer_than_the_direct_sends(frontend):
    chunks = list(frontend.complete(PROMPT, max_tokens=500, stream=True))
    assert "".join(c.choices[0].text for c in chunks).strip() == words(scripted_tokens(PROMPT, 500))
    assert chunks[-1].choices[0].finish_reason == "length"


def test_chat(frontend):
    reply = frontend.chat("w20 w21", max_tokens=4)
    assert reply.choices[0].message.content.strip() == words(scripted_tokens(CHAT_PROMPT, 4))


def test_streamed_chat_with_usage(frontend):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = frontend.chat("w20 w21", max_tokens=4, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text.strip() == words(scripted_tokens(CHAT_PROMPT, 4))
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (6, 4)


def test_without_max_tokens_the_window_is_the_limit(engine, frontend):
    engine.inject("tokens", tokens=[2])
    frontend.chat("w20 w21")
    assert engine.last_request["stopping"]["max_tokens"] == 4096 - len(CHAT_PROMPT)


def test_sampling_options_arrive_and_zero_is_a_value(engine, frontend):
    sampling = {"temperature": 0, "top_p": 0.5, "presence_penalty": 0, "frequency_penalty": 1.5}
    further = {"min_p": 0, "repetition_penalty": 1.25, "top_k": 7}
    frontend.complete(PROMPT, max_tokens=1, seed=0, **sampling, extra_body=further)
    expected = {**sampling, **further, "seed": "0", "num_sequences": 1}
    assert engine.last_request["sampling"] == expected
    frontend.complete(PROMPT, max_tokens=1)
    assert engine.last_request["sampling"] == {"num_sequences": 1}


@pytest.mark.parametrize("eos", [2, 3])
@pytest.mark.parametrize("delay", [0, 0.05])
def test_cached_tokens_survive_a_natural_stop(engine, frontend, eos, delay):
    frontend.complete(PROMPT, max_tokens=1)
    if delay:
        engine.inject("delay_terminal", seconds=delay, tokens=[eos], after_tokens=2)
    else:
        engine.inject("tokens", tokens=[eos], after_tokens=2)
    reply = frontend.complete(PROMPT, max_tokens=8, extra_body=STOP_REASON)
    assert (reply.choices[0].text.strip(), reply.choices[0].finish_reason) == (
        words(SCRIPT[:2]),
        "stop",
    )
    assert reply.usage.prompt_tokens_details.cached_tokens == 64
    assert "nvext" not in reply.model_extra
    engine.wait_idle()
    assert (engine.calls[-1]["outcome"], engine.state["aborts"]) == ("finished", [])


def test_a_terminal_that_never_comes_does_not_hold_the_stop_back(engine, frontend):
    engine.inject("delay_terminal", seconds=3600, tokens=[2], after_tokens=2)
    assert frontend.complete(PROMPT, max_tokens=8).choices[0].finish_reason == "stop"
    engine.wait_idle()


@pytest.mark.parametrize(
    ("options", "kept", "reason"),
    [
        ({"stop": [f"w{SCRIPT[3]}"]}, 3, f"w{SCRIPT[3]}"),
        ({"stop": [f"w{SCRIPT[3]}"], "include_stop_str_in_output": True}, 4, f"w{SCRIPT[3]}"),
        ({"stop": [words(SCRIPT[2:4])]}, 2, words(SCRIPT[2:4])),
        ({"stop_token_ids": [SCRIPT[3]]}, 3, SCRIPT[3]),
    ],
)
def test_stops(frontend, options, kept, reason):
    reply = frontend.post(prompt=PROMPT, max_tokens=8, **options, **STOP_REASON).json()
    assert reply["choices"][0]["text"].strip() == words(SCRIPT[:kept])
    assert (reply["choices"][0]["finish_reason"], reply["nvext"]["stop_reason"]) == ("stop", reason)


def test_ignore_eos_and_min_tokens_run_past_the_end_token(engine, frontend):
    for option in ({"ignore_eos": True}, {"min_tokens": 6}):
        engine.inject("tokens", tokens=[2], after_tokens=1)
        reply = frontend.complete(PROMPT, max_tokens=6, extra_body=option)
        assert reply.usage.completion_tokens == 6
        assert option.items() <= engine.last_request["stopping"].items()


def test_several_choices_end_on_their_own(engine, frontend):
    engine.inject("tokens", tokens=[2], after_tokens=2, index=1)
    reply = frontend.chat("w20 w21", n=3, max_tokens=5)
    assert [(c.message.content.strip(), c.finish_reason) for c in reply.choices] == [
        (words(scripted_tokens(CHAT_PROMPT, 5, 0)), "length"),
        (words(scripted_tokens(CHAT_PROMPT, 2, 1)), "stop"),
        (words(scripted_tokens(CHAT_PROMPT, 5, 2)), "length"),
    ]
    assert reply.usage.completion_tokens == 5 + 3 + 5


def test_logprobs_line_up_with_tokens(frontend):
    reply = frontend.chat("w20 w21", max_tokens=4, logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    for entry, token in zip(entries, scripted_tokens(CHAT_PROMPT, 4), strict=True):
        best = -(token % 16 + 1) / 16
        assert (entry.token, entry.logprob) == (f"w{token}", best)
        top = [(candidate.token, candidate.logprob) for candidate in entry.top_logprobs]
        assert top == [(f"w{token + rank}", best - rank) for rank in range(3)]


@pytest.mark.parametrize("value", ["-inf", "-1e300"])
def test_logprobs_stay_numbers(engine, frontend, value):
    engine.inject("logprob", value=value)
    logprobs = frontend.complete(PROMPT, max_tokens=2, logprobs=1).choices[0].logprobs
    assert logprobs.token_logprobs == [-9999, -9999]
    assert [list(top.values()) for top in logprobs.top_logprobs] == [[-9999], [-9999]]


def test_a_logprob_that_is_nan_is_an_error(engine, frontend):
    engine.inject("logprob", value="nan")
    assert frontend.post(prompt=PROMPT, max_tokens=2, logprobs=1).status_code == 500


def test_prompt_logprobs(frontend):
    nvext = {"extra_fields": ["prompt_logprobs"]}
    reply = frontend.post(prompt=[16, 17, 18], max_tokens=1, prompt_logprobs=2, nvext=nvext).json()
    first, *rest = reply["nvext"]["prompt_logprobs"]
    assert first is None
    assert [{token: entry["logprob"] for token, entry in place.items()} for place in rest] == [
        {"17": -0.125, "18": -1.125},
        {"18": -0.1875, "19": -1.1875},
    ]


def test_a_cache_salt_separates_caches(engine, frontend):
    def cached(salt):
        reply = frontend.complete(PROMPT, max_tokens=1, extra_body={"nvext": {"cache_salt": salt}})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]
    assert engine.last_request["kv"] == {"cache_salt": "b"}


@pytest.mark.parametrize(
    ("option", "guide"),
    [
        ({"guided_regex": "w[0-9]+"}, {"regex": "w[0-9]+"}),
        ({"guided_grammar": 'root ::= "a"'}, {"ebnf_grammar": 'root ::= "a"'}),
        ({"guided_json": {"type": "array"}}, json_tag({"type": "array"})),
        ({"response_format": {"type": "json_object"}}, json_tag({"type": "object"})),
        ({"guided_choice": ["a.b", "c d|e"]}, {"regex": r"(a\.b|c d\|e)"}),
    ],
)
def test_guided_decoding(engine, frontend, option, guide):
    frontend.chat("w20", max_tokens=1, extra_body=option)
    assert engine.last_request["guided"] == guide


def test_conversation_id_and_trace_context(engine, frontend):
    trace_id = "0af7651916cd43dd8448eb211c80319c"
    headers = {"x-dynamo-session-id": "s-1", "traceparent": f"00-{trace_id}-b7ad6b7169203331-01"}
    frontend.chat("w20", max_tokens=1, extra_headers=headers)
    assert engine.last_request["extra"] == {"detokenize": False, "conversation_id": "s-1"}
    assert engine.calls[-1]["metadata"]["traceparent"].startswith(f"00-{trace_id}-")


@pytest.mark.parametrize("modality", ["image", "video", "audio"])
def test_media_urls(engine, frontend, modality):
    # The frontend may fetch the URL, so it names a port of this stack.
    kind = {"modality": f"MODALITY_{modality.upper()}"}
    frontend.chat(media(f"{modality}_url", DATA_URL), max_tokens=1)
    assert engine.last_request["media"] == [kind | {"data_uri": DATA_URL}]
    with pytest.raises(openai.BadRequestError, match="name media at a public address"):
        frontend.chat(media(f"{modality}_url", url := f"{frontend.url}/live"), max_tokens=1)
    assert engine.last_request["media"] == [kind | {"url": url}]


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"nvext": {"max_thinking_tokens": 3}}, "max_thinking_tokens"),
        ({"nvext": {"cache_salt": "é" * 129}}, "cache_salt"),
        ({"best_of": 2}, "best_of"),
        ({"allowed_token_ids": [10]}, "allowed_token_ids"),
        ({"bad_words_token_ids": [[10]]}, "bad_words_token_ids"),
        ({"guided_json": {}, "guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"min_tokens": 4090, "max_tokens": None}, "min_tokens"),
        ({"prompt_logprobs": 101}, "prompt_logprobs"),
        ({"echo": True, "logprobs": 1}, "cannot echo"),
        ({"echo": True}, "cannot echo"),
        # As lm-eval sends it with a chat template.
        ({"echo": True, "logprobs": 1, "prompt": [10, 1, 11]}, "cannot echo"),
        ({"prompt_logprobs": 2}, '"extra_fields": ["prompt_logprobs"]'),
    ],
)
def test_refusals_name_the_option_and_spare_the_engine(engine, frontend, option, named):
    reply = frontend.post(**{"prompt": PROMPT, "max_tokens": 1, **option})
    assert (reply.status_code, engine.calls) == (400, [])
    assert named in reply.json()["message"]


def test_a_priority_is_served_and_stays_with_the_router(engine, frontend):
    reply = frontend.post(prompt=PROMPT, max_tokens=1, nvext={"agent_hints": {"priority": 5}})
    assert (reply.status_code, "priority" in str(engine.calls[-1]["metadata"])) == (200, False)


def test_a_chat_that_is_not_streamed_gets_its_prompt_logprobs_unasked(frontend):
    reply = frontend.chat("w20 </s>", max_tokens=1, extra_body={"prompt_logprobs": 0})
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("length", [4096, 5000])
def test_a_prompt_past_the_context_gets_a_400_with_both_lengths(frontend, stream, length):
    with pytest.raises(openai.BadRequestError) as refusal:
        frontend.chat("w20 " * (length - 4), stream=stream)
    assert f"is 4096 tokens, and the prompt is too long: {length} tokens" in str(refusal.value)


def test_a_max_tokens_past_the_context_is_still_served(frontend):
    assert frontend.complete([10] * 4090, max_tokens=9000).usage.completion_tokens == 6


def test_media_of_several_kinds_keep_the_clients_order(engine, frontend):
    kinds = ["video", "image", "audio", "image", "video"]
    urls = [f"data:{kind}/x;base64,aGk{number}" for number, kind in enumerate(kinds)]
    parts = [media(f"{kind}_url", url) for kind, url in zip(kinds, urls, strict=True)]
    messages = [
        {"role": "user", "content": content} for content in (parts[0] + parts[1], *parts[2:])
    ]
    assert frontend.post("chat/completions", messages=messages, max_tokens=1).status_code == 200
    assert [item["data_uri"] for item in engine.last_request["media"]] == urls


def test_the_frontend_sends_no_field_that_we_do_not_know(shared_stack, frontend):
    hints = {"priority": 1, "osl": 5, "strict_priority": 1, "latency_sensitivity": 0.5}
    nvext = {"agent_hints": hints, "annotations": ["token_ids"], "cache_salt": "a"}
    headers = {"x-dynamo-session-id": "a", "x-dynamo-parent-session-id": "b"}
    frontend.chat(
        media("image_url", DATA_URL),
        max_tokens=1,
        extra_headers=headers | {"x-dynamo-session-final": "true"},
        extra_body={"nvext": nvext, "chat_template_kwargs": {"enable_thinking": True}},
    )
    assert "does not know" not in shared_stack.process("sidecar").log


def test_remote_media_can_be_turned_off(stack):
    engine = stack.engine(modalities="image")
    stack.sidecar(engine, variables={"DYN_MM_ALLOW_REMOTE_URLS": "0"}, enable_multimodal=True)
    frontend = stack.frontend({"DYN_MM_ALLOW_INTERNAL": "1"}).wait_ready()
    assert frontend.chat(media("image_url", DATA_URL), max_tokens=1).choices
    with pytest.raises(openai.BadRequestError, match="as a data URL"):
        frontend.chat(media("image_url", f"{frontend.url}/live"), max_tokens=1)


def test_defaults_refuse_media_and_what_the_engine_lacks(stack):
    engine = stack.engine(modalities="image")
    stack.sidecar(engine)
    frontend = stack.frontend().wait_ready()
    with pytest.raises(openai.BadRequestError, match="--enable-multimodal"):
        frontend.chat(media("image_url", DATA_URL), max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="guided_decoding_backend"):
        frontend.chat("w20", max_tokens=1, response_format={"type": "json_object"})
    assert len(engine.calls) == 1


def test_what_the_engine_does_not_report_on_is_tried(stack):
    engine = stack.engine(unreported_capabilities=True)
    stack.sidecar(engine)
    frontend = stack.frontend().wait_ready()
    with pytest.raises(openai.BadRequestError, match="no guided decoding backend"):
        frontend.chat("w20", max_tokens=1, extra_body={"guided_regex": "a"})
    assert engine.last_request["guided"] == {"regex": "a"}


def test_generation_a_with_packed_ids_and_the_kv_router(stack):
    engine = stack.engine(generation="1.3", stream_interval=3)
    stack.sidecar(engine)
    frontend = stack.frontend({"DYN_TOKEN_IDS_AS_BYTES": "1"}, router_mode="kv").wait_ready()
    assert frontend.complete(PROMPT, max_tokens=8).choices[0].text.strip() == words(SCRIPT)
    assert engine.last_request["token_ids"]["ids"] == PROMPT
    assert "openengine-target-dp-rank" not in engine.calls[-1]["metadata"]


def test_a_visible_stop_token_reaches_the_tool_parser(stack):
    # The frontend makes an end token visible when the tool parser needs to see it.
    tokenizer = stack.folder / "toy" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<eot>", "<|call|>"))
    engine = stack.engine()
    stack.sidecar(engine, dyn_tool_call_parser="harmony")
    frontend = stack.frontend().wait_ready()
    engine.inject("tokens", tokens=[3], after_tokens=2)
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    reply = frontend.chat("w20 w21", max_tokens=8, tools=[tool])
    stopping = engine.last_request["stopping"]
    assert stopping["include_stop_in_output"] is True, json.dumps(stopping)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 3)


def test_two_prompts_with_prompt_logprobs_are_refused(frontend):
    options = {"max_tokens": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}}
    assert frontend.post(prompt=["w20", "w21"], **options).is_success
    assert frontend.post(prompt=["w20"], prompt_logprobs=0, **options).is_success
    reply = frontend.post(prompt=["w20", "w21"], prompt_logprobs=0, **options)
    assert (reply.status_code, "a request of its own" in reply.text) == (400, True)

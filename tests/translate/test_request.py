"""What the frontend cannot be made to send. tests/e2e/test_options.py has the rest."""

import re
import struct
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.openengine.v1 import model_pb2
from sidecar.worker.constraints.constraint import choice_regex
from sidecar.worker.constraints.guided import constrain
from sidecar.worker.translate.dynamo_request import DynamoRequest, read_request
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.plan import plan_prompt, translate
from tests.support.engine_settings import settings_of

CAPABLE = settings_of(multimodal=True, guided_backend="llguidance", modalities="image,video")
MIXED = {"image_url": [{"Url": "http://a"}], "video_url": [{"RawUrl": "http://b"}]}
ORDER = [{"modality": "video_url", "index": 0}, {"modality": "image_url", "index": 0}]


def plan(settings=CAPABLE, trace=None, **fields):
    request = read_request({"token_ids": [10], **fields})
    planned = translate(request, "id", settings, trace or {})
    constrain(planned, request, settings, None)
    replace(planned).take_payload()
    return planned


def sent(settings=CAPABLE, **fields):
    return pb.GenerateRequest.FromString(plan(settings, **fields).payload)


def guided(**fields):
    return {"sampling_options": {"guided_decoding": fields}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids"),
        ({"token_ids": ["a"]}, "token_ids"),
        ({"token_ids": b"abc"}, "four bytes"),
        ({"token_ids": [10] * 4096}, "maximum context length is 4096 tokens"),
        ({"sampling_options": {"top_k": -2}}, "top_k"),
        ({"sampling_options": {"temperature": "hot"}}, "temperature"),
        ({"sampling_options": {"n": 0}}, "sampling_options.n"),
        ({"sampling_options": {"use_beam_search": True}}, "use_beam_search"),
        ({"sampling_options": {"length_penalty": 2}}, "length_penalty"),
        ({"output_options": {"logprobs": 101}}, "at most 100"),
        ({"routing": {"lora_name": "a"}}, "lora_name"),
        ({"routing": {"dp_rank": 1}}, "dp_rank"),
        ({"prompt_embeds": "x"}, "prompt_embeds"),
        ({"mm_processor_kwargs": {"a": 1}}, "mm_processor_kwargs"),
        ({"multi_modal_data": {"audio_url": [{"Url": "http://a"}]}}, "audio_url"),
        ({"multi_modal_data": {"image_url": [{"Url": "file:///a"}]}}, "http, https or data"),
        ({"multi_modal_data": {"image_url": [{"Decoded": {}}]}}, "media decoding"),
        ({"multi_modal_data": {"image_url": [{"Url": "data:" + "a" * 2**26}]}}, "at most 67108864"),
        ({"multi_modal_data": {"image_url": [{"UuidOnly": "a"}]}}, "needs the URL"),
        ({"multi_modal_data": MIXED}, "only one kind of media"),
        ({"multi_modal_data": MIXED, "multi_modal_order": ORDER[:1]}, "only one kind of media"),
        (guided(json={}, regex="a"), "json and regex"),
        (guided(structural_tag={}), "structural_tag"),
        (guided(choice=[]), "guided_choice"),
        (guided(json={"enum": [1000] * 10**6}), "more than 4194304 bytes"),
        (guided(regex="a" * (5 << 20)), "more than 4194304 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_option(fields, named):
    with pytest.raises(RequestError, match=named) as caught:
        plan(**fields)
    assert caught.value.kind is ErrorKind.REJECTED


@pytest.mark.parametrize(
    ("engine", "rank", "n", "target"),
    [
        ({}, 0, 1, None),
        ({"dp_size": 2}, None, 1, None),
        ({"dp_size": 2}, 0, 1, "0"),
        ({"dp_size": 2}, 1, 1, "1"),
        ({"dp_size": 2}, 1, 2, None),
        ({"dp_size": 2, "generation": "1.3"}, 1, 1, None),
    ],
)
def test_a_rank_is_sent_only_where_it_can_be_targeted(engine, rank, n, target):
    planned = plan(settings_of(**engine), routing={"dp_rank": rank}, sampling_options={"n": n})
    assert dict(planned.metadata).get("openengine-target-dp-rank") == target


def test_trace_context_passes_unless_grpc_cannot_carry_it():
    trace = {"traceparent": "00-ab-cd-01", "tracestate": "a=b", "request-id": "x"}
    assert dict(plan(trace=trace).metadata) == {"traceparent": "00-ab-cd-01", "tracestate": "a=b"}
    assert plan(trace={"traceparent": "a\nb", "tracestate": "a" * 513}).metadata == ()


def test_media_follow_the_order_that_a_later_frontend_gives():
    media = sent(multi_modal_data=MIXED, multi_modal_order=ORDER).media
    assert [item.url for item in media] == ["http://b", "http://a"]


def test_an_engine_with_priorities_gets_them():
    settings = settings_of()
    settings.engine.model.generation.supports_priority = True
    assert plan(settings, routing={"priority": -2}).metadata == (("openengine-priority", "-2"),)


def test_packed_ids_equal_listed_ones():
    assert sent(token_ids=struct.pack("<2i", 7, 70000)) == sent(token_ids=[7, 70000])


def test_unreported_capabilities_are_tried():
    message = sent(settings_of(unreported_capabilities=True), routing={"lora_name": "a"})
    assert message.lora_name == "a"


def test_the_adapter_is_part_of_what_a_release_must_keep():
    request = read_request({"token_ids": [10], "routing": {"lora_name": "a"}})
    assert (
        plan_prompt(request, "id", settings_of(unreported_capabilities=True)).message.lora_name
        == "a"
    )


def test_an_engine_with_a_choice_mode_gets_the_choices():
    settings = settings_of(guided_backend="xgrammar")
    modes = settings.engine.model.generation.guided_decoding.modes
    modes.append(model_pb2.GUIDED_DECODING_MODE_CHOICE)
    assert sent(settings, **guided(choice=["a", "b"])).guided.choice.choices == ["a", "b"]


def test_the_default_length_respects_the_engines_output_limit():
    settings = settings_of()
    settings.engine.model.max_output_tokens = 100
    assert sent(settings).stopping.max_tokens == 100


@pytest.mark.parametrize(
    "fields",
    [
        {"output_options": {"no_stop_trim": True}},
        {"stop_conditions": {"stop_token_ids_visible": [5]}},
    ],
)
def test_stops_that_must_show_are_kept(fields):
    assert sent(**fields).stopping.include_stop_in_output


marks = st.text(alphabet="a \\^$.|?*+()[]{}-#\n\té", max_size=4)


@given(st.lists(marks, min_size=1, max_size=4), marks)
def test_a_choice_regex_matches_the_choices_and_nothing_else(choices, other):
    for text in (*choices, other):
        assert bool(re.fullmatch(choice_regex(choices), text)) == (text in choices)


keys = st.sampled_from(
    [*DynamoRequest.__struct_fields__, "n", "seed", "stop", "guided_decoding", "json", "image_url"]
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
anything = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))


@given(st.dictionaries(keys, anything, max_size=3))
def test_any_request_gives_a_plan_or_a_rejection(fields):
    try:
        outcome = sent(**fields).request_id
    except RequestError as failure:
        outcome = failure.kind
    assert outcome in ("id", ErrorKind.REJECTED)

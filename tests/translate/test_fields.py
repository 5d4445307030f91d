"""Every field of Dynamo's preprocessed request is served, refused, or ignored for a reason."""

import mmap
import re
from collections import Counter

import pytest
from dynamo import _core

from sidecar.worker.constraints.guided import constrain
from sidecar.worker.translate.dynamo_request import (
    IGNORED,
    MAX_REPORTED,
    READ,
    UnknownFields,
    read_request,
)
from sidecar.worker.translate.errors import RequestError
from sidecar.worker.translate.plan import translate
from tests.support.engine_settings import settings_of

SERVED = {
    "": "token_ids eos_token_ids prefill_result require_reasoning _HEALTH_CHECK multi_modal_data "
    "multi_modal_uuids multi_modal_order sampling_options stop_conditions output_options routing "
    "agent_context extra_args migration_link",
    "sampling_options.": "n temperature top_p top_k min_p seed presence_penalty frequency_penalty "
    "repetition_penalty include_stop_str_in_output guided_decoding",
    "sampling_options.guided_decoding.": "json regex grammar choice structural_tag backend",
    "stop_conditions.": "max_tokens min_tokens ignore_eos stop stop_token_ids "
    "stop_token_ids_hidden stop_token_ids_visible",
    "output_options.": "logprobs prompt_logprobs no_stop_trim skip_special_tokens",
    "routing.": "dp_rank prefill_dp_rank cache_salt priority prefill_worker_id",
    "agent_context.": "session_id parent_session_id",
    "extra_args.": "messages nvext reasoning_parser_kwargs",
    "prefill_result.": "disaggregated_params prompt_tokens_details",
}
# Each with a value that draws the refusal.
REFUSED = {
    "prompt_embeds": "x",
    "encoder_result": {},
    "mm_processor_kwargs": {"a": 1},
    "media_io_kwargs": {"a": 1},
    "sampling_options.best_of": 2,
    "sampling_options.logit_bias": {"11": -100},
    "sampling_options.use_beam_search": True,
    "sampling_options.length_penalty": 2,
    "sampling_options.guided_decoding.whitespace_pattern": " ",
    "stop_conditions.max_thinking_tokens": 5,
    "routing.lora_name": "a",
    "extra_args.sampling_options": {"sampling_options": 1},
}
# Only later frontends have these.
LATER = {"multi_modal_order", "elapsed_since_arrival_ms", "sampling_options.logit_bias"}
STRUCTS = {
    "PreprocessedRequest": "",
    "SamplingOptions": "sampling_options",
    "GuidedDecodingOptions": "sampling_options.guided_decoding",
    "StopConditions": "stop_conditions",
    "OutputOptions": "output_options",
    "AgentContext": "agent_context",
    "PrefillResult": "prefill_result",
}


def test_each_field_has_one_fate():
    served = {prefix + name for prefix, names in SERVED.items() for name in names.split()}
    assert sorted([*served, *REFUSED]) == sorted(READ)
    assert not READ & IGNORED


def test_the_installed_runtime_has_no_further_field():
    """Its decoder's error texts count each structure's fields."""
    names = {*READ, *IGNORED} - LATER
    ours = Counter(name.rpartition(".")[0] for name in names)
    with (
        open(_core.__file__, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code,
    ):
        theirs = set(re.findall(rb"struct (\w+) with (\d+) elements", code))
    assert {(s.encode(), b"%d" % ours[part]) for s, part in STRUCTS.items()} <= theirs


def plan_of(request):
    constrain(translate(request, "id", settings_of(), {}), request, settings_of(), None)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_field(name):
    request = REFUSED[name]
    for key in reversed(name.split(".")):
        request = {key: request}
    with pytest.raises(RequestError, match=name.rpartition(".")[2]):
        plan_of(read_request({"token_ids": [10], **request}))


def test_a_field_that_we_have_never_seen_is_logged_once_and_without_its_value(caplog):
    unknown = UnknownFields()
    for _ in range(2):
        unknown.report({"token_ids": [1], "new": "secret", "routing": {"a\nb": 1, "unset": None}})
    assert re.findall("the field '(.*?)'", caplog.text) == ["new", r"routing.a\nb"]
    assert "secret" not in caplog.text
    unknown.report({f"field{number}": 1 for number in range(1000)})
    assert len(caplog.records) == MAX_REPORTED


@pytest.mark.parametrize("bias", [None, {}, {"11": 0}])
def test_a_logit_bias_that_changes_nothing_is_served(bias):
    request = read_request({"token_ids": [10], "sampling_options": {"logit_bias": bias}})
    assert translate(request, "id", settings_of(), {}).prompt == [10]


def test_the_fields_that_dynamo_1_7_adds_are_known(caplog):
    lora = dict.fromkeys(("base_model_name", "lora_source_uri", "lora_resolution_version"), "x")
    UnknownFields().report({"elapsed_since_arrival_ms": 1, "routing": lora})
    assert caplog.records == []


def test_an_upload_of_metadata_is_refused():
    request = {"token_ids": [10], "extra_args": {"nvext": {"metadata_upload": {"url": "s3://a"}}}}
    with pytest.raises(RequestError, match="metadata_upload"):
        translate(read_request(request), "id", settings_of(), {})

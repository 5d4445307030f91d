"""A forced call loses the mark of tools. tests/e2e/test_defaults.py has the real frontend."""

from dataclasses import replace
from unittest import mock

import pytest

from sidecar.worker.translate.dynamo_request import digest_of, read_request
from sidecar.worker.translate.plan import remove_mark, translate
from tests.support.engine_settings import Collecting, request_for, settings_of

MARK = [1, 0, 1, 0]
SETTINGS = replace(settings_of(kv_blocks=16), tools_mark=MARK)


def forced_call(prompt, **fields):
    constraint = {"guided_decoding": {"json": {"type": "object"}}}
    return {"token_ids": MARK + prompt, "sampling_options": constraint, **fields}


def plan_of(raw):
    return translate(read_request(raw), "id", SETTINGS, {})


async def test_a_peer_and_the_quarantine_get_the_request_with_its_mark():
    raw = forced_call([10, 11])
    plan = plan_of(raw)
    assert list(plan.prompt) == [10, 11]
    request = request_for(plan, Collecting())
    request.raw = dict(raw)
    request.send(mock.Mock(), plan.take_payload())
    assert (request.original(), request.digest) == (raw, digest_of(read_request(raw)))


def test_the_limit_that_the_frontend_has_filled_in_still_counts_as_unset():
    room = SETTINGS.context_length - len(MARK) - 2
    plan = plan_of(forced_call([10, 11], stop_conditions={"max_tokens": room}))
    assert plan.max_tokens < SETTINGS.kv_cache_tokens < room


@pytest.mark.parametrize("rest", [[], [1]])
def test_no_prompt_becomes_empty_or_the_engines_padding_prompt(rest):
    assert list(plan_of(forced_call(rest)).prompt) == MARK + rest


def test_a_prefill_removes_one_mark_as_its_decode_will():
    plan = plan_of(forced_call([*MARK, 10, 11]))
    remove_mark(plan, MARK)
    assert list(plan.prompt) == [*MARK, 10, 11]

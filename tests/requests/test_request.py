import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.worker.requests.egress import ResponseSink
from sidecar.worker.requests.request import Phase
from sidecar.worker.telemetry.steps import StepEstimator
from sidecar.worker.translate.plan import Plan
from sidecar.worker.translate.stream import MAX_MERGED_TOKENS
from tests.support.engine_settings import Collecting, request_for
from tests.support.messages import any_message, finished, message, tokens


async def test_each_held_token_gets_a_wait_of_its_own(monkeypatch):
    timers, loop = [], asyncio.get_running_loop()
    call_later = loop.call_later

    def recording(*arguments):
        timers.append(call_later(*arguments))
        return timers[-1]

    monkeypatch.setattr(loop, "call_later", recording)
    expected = Plan("id", 1, 9, choices=2, stop_ids=frozenset({2}))
    request = request_for(expected, Collecting())
    for payload in (tokens(2), finished(), tokens(2, index=1)):
        request.on_messages([payload])
    assert [timer.cancelled() for timer in timers] == [True, False]
    request.cancel()
    assert timers[1].cancelled()


@pytest.mark.parametrize("ending", ["cancel", "lost connection", "error event"])
async def test_a_prefill_keeps_its_handoff_whatever_follows(ending):
    sink = Collecting()
    request = request_for(Plan("id", 1, 1, is_prefill=True), sink)
    request.on_messages([message(prefill_ready={"kv_session": {"session_id": "7"}})])
    if ending == "cancel":
        request.cancel(killed=False)
    elif ending == "error event":
        request.on_messages([message(error={})])
    request.on_status("UNAVAILABLE", "")
    (chunk,) = sink.chunks
    assert (chunk["disaggregated_params"]["session_id"], request.error) == ("7", None)


async def test_cached_media_tokens_count_as_part_of_the_prompt():
    request = request_for(Plan("id", 4, 1), ResponseSink())
    usage = {"prompt_tokens": 580, "cached_prompt_tokens": 576}
    request.on_messages([tokens(7), finished(usage=usage)])
    request.on_status("OK", "")
    (step,) = StepEstimator().sample([], [request])
    assert (step.scheduled_sum_prefill_tokens, step.scheduled_sum_prefill_kv_tokens) == (4, 576)


def chunks_from(batches, **fields):
    async def run():
        request = request_for(Plan("id", 1, 999, **fields), sink)
        for batch in batches:
            if not request.ended.done():
                request.on_messages(batch)
        return str(request.error)

    sink = Collecting()
    return sink.chunks, asyncio.run(run())


def test_waiting_messages_share_a_chunk_up_to_a_limit_and_a_lone_one_goes_at_once():
    waiting = [tokens(7)] * (MAX_MERGED_TOKENS + 2)
    chunks, _ = chunks_from([[tokens(5)], [*waiting, finished()]])
    assert [len(chunk["token_ids"]) for chunk in chunks] == [1, MAX_MERGED_TOKENS, 2]
    with_a_candidate_each, _ = chunks_from([waiting], logprobs=1)
    assert len(with_a_candidate_each[0]["token_ids"]) == MAX_MERGED_TOKENS // 2


@given(st.lists(any_message, max_size=10), st.sampled_from([None, 0, 1]))
def test_merging_changes_neither_the_answer_nor_the_failure(messages, logprobs):
    def result(batches):
        chunks, failure = chunks_from(batches, choices=2, logprobs=logprobs, stop_ids={2})
        choices = {0: {}, 1: {}}
        for chunk in chunks:
            choice = choices[chunk["index"]]
            assert "finish_reason" not in choice
            for key, value in chunk.items():
                choice[key] = choice.get(key, []) + value if isinstance(value, list) else value
        return choices, failure

    assert result([messages]) == result([[message] for message in messages])


async def test_the_states_of_an_answer_that_ends_on_a_stop_token():
    expected = Plan("id", 1, 9, stop_ids=frozenset({2}))
    request = request_for(expected, ResponseSink())
    states = [request.phase]
    for payload in (tokens(7), tokens(2), finished()):
        request.on_messages([payload])
        states.append(request.phase)
    request.on_status("OK", "")
    assert [*states, request.phase] == [
        Phase.WAITING,
        Phase.STREAMING,
        Phase.HOLDING_STOP,
        Phase.AWAITING_STATUS,
        Phase.DELIVERING,
    ]

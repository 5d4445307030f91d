import asyncio
import threading

import pytest
from dynamo.runtime import Context

from sidecar.common.background import in_background
from sidecar.fake_engine import Fault, scripted_tokens
from sidecar.worker.requests import request as request_module
from sidecar.worker.translate.errors import ErrorKind, RequestError
from sidecar.worker.translate.stream import AnswerStream
from tests.support.waiting import eventually
from tests.support.worker import Sender, running_worker


async def test_without_a_sender_the_chunks_are_yielded_and_nothing_is_aborted():
    async with running_worker() as worker:
        request = {"token_ids": [10], "stop_conditions": {"max_tokens": 600}}
        chunks = [chunk async for chunk in worker.handler.generate(request, Context())]
        assert [t for chunk in chunks for t in chunk["token_ids"]] == scripted_tokens([10], 600)
        await worker.assert_nothing_left()
        assert (worker.engine.requests[0].outcome, worker.engine.aborts) == ("finished", [])


async def test_a_request_that_is_already_stopped_never_reaches_the_engine():
    async with running_worker() as worker:
        context = Context()
        context.stop_generating()
        assert [chunk["finish_reason"] for chunk in await worker.ask(context)] == ["cancelled"]
        await worker.assert_nothing_left()
        assert (worker.engine.requests, worker.engine.aborts) == ([], [])


@pytest.mark.parametrize("by", ["context", "task"])
@pytest.mark.parametrize("phase", ["connecting", "first token", "streaming"])
async def test_cancellation_leaves_nothing(phase, by):
    async with running_worker() as worker:
        sent = 2 if phase == "streaming" else 0
        worker.engine.inject(Fault("stall", after_tokens=sent))
        context = Context("mine")
        asking = worker.ask(context)
        while worker.pool.loads != [1]:
            await asyncio.sleep(0)
        if phase != "connecting":
            await eventually(lambda: [a.tokens_sent for a in worker.engine.requests] == [sent])
        if by == "context":
            context.stop_generating()
            assert (await asking)[-1]["finish_reason"] == "cancelled"
        else:
            asking.cancel()
        await worker.assert_nothing_left()
        assert worker.engine.aborts == ["mine"]


async def test_an_error_after_which_the_engine_goes_on_is_followed_by_an_abort():
    async with running_worker(max_seq_len=20000, chunked_prefill=True, step_ms=1) as worker:
        options = {
            "output_options": {"prompt_logprobs": 100},
            "stop_conditions": {},
            "extra_args": {"nvext": {"extra_fields": ["prompt_logprobs"]}},
        }
        (chunk,) = await worker.ask(Context("mine"), token_ids=[10] * 10001, **options)
        assert "prompt logprobs exceed" in chunk["error"]["public"]["message"]
        await worker.assert_nothing_left()
        assert worker.engine.aborts == ["mine"]


async def test_a_refusal_by_the_engine_needs_no_abort():
    async with running_worker() as worker:
        (chunk,) = await worker.ask(sampling_options={"temperature": -1})
        assert "temperature" in chunk["error"]["public"]["message"]
        await worker.assert_nothing_left()
        assert worker.engine.aborts == []


async def test_an_engine_that_stops_mid_stream_gives_an_error_that_migrates():
    async with running_worker() as worker:
        worker.engine.inject(Fault("stall", after_tokens=1))
        asking = worker.ask()
        await eventually(lambda: worker.engine.open_requests)
        await worker.engine.stop()
        migrating = [
            RequestError(v, "").as_chunk()["error"]["error_type"] for v in ErrorKind if v.migrates
        ]
        assert (await asking)[-1]["error"]["error_type"] in migrating
        await worker.assert_nothing_left()


async def test_a_request_that_migrates_with_a_full_window_ends_without_the_engine():
    async with running_worker(max_seq_len=8) as worker:
        (chunk,) = await worker.ask(token_ids=[10] * 8, stop_conditions={"max_tokens": 0})
        assert (chunk["finish_reason"], worker.engine.requests) == ("length", [])


class Refusing(Sender):
    def __init__(self, after, error):
        self.after, self.error = after, error

    def send(self, chunk):
        if len(self) >= self.after:
            raise self.error
        self.append(chunk)


@pytest.mark.parametrize("after", [0, 2, 40])
@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError("cannot serialize"), "failed"),
        (RuntimeError("cannot serialize"), "failed"),
        (RuntimeError("response stream is closed; the consumer dropped it"), "cancelled"),
    ],
)
async def test_a_send_that_raises_is_an_error_unless_the_client_has_gone(after, error, outcome):
    async with running_worker(step_ms=2) as worker:
        sender = await worker.ask(sender=Refusing(after, error), stop_conditions={})
        assert ("cannot serialize" in sender.ending) == (outcome == "failed")
        assert worker.outcomes == {outcome: 1}
        await worker.assert_nothing_left()


async def test_a_refused_last_chunk_is_no_success():
    async with running_worker() as worker:
        sender = Refusing(0, ValueError("cannot serialize"))
        await worker.ask(sender=sender, stop_conditions={"max_tokens": 0})
        assert ("cannot serialize" in sender.ending, worker.outcomes) == (True, {"failed": 1})


@pytest.mark.parametrize("method", ["__init__", "receive", "receive_status"])
async def test_a_bug_of_ours_is_a_failure_that_quotes_nothing(monkeypatch, method):
    def broken(*_):
        raise KeyError("a prompt")

    monkeypatch.setattr(AnswerStream, method, broken)
    async with running_worker() as worker:
        worker.engine.inject(Fault("cut", after_tokens=1))
        last = (await worker.ask())[-1]
        assert last["error"]["message"] == "the sidecar failed with KeyError"
        assert worker.outcomes == {"failed": 1}
        await worker.assert_nothing_left()


@pytest.mark.parametrize("ending", ["timeout", "cancel", "engine stops"])
async def test_an_answer_that_waits_only_for_its_usage_is_never_lost(monkeypatch, ending):
    if ending == "timeout":
        monkeypatch.setattr(request_module, "USAGE_SECS", 0.05)
    async with running_worker(step_ms=1) as worker:
        worker.engine.inject(Fault("stall", after_tokens=1))
        (first,) = scripted_tokens([10], 1)
        context = Context("mine")
        asking = worker.ask(context, stop_conditions={"stop": [f"w{first}"]})
        await eventually(lambda: worker.engine.aborts)
        if ending == "cancel":
            context.stop_generating()
        elif ending == "engine stops":
            await worker.engine.stop()
        (chunk,) = await asking
        assert (chunk["token_ids"], chunk["finish_reason"]) == ([first], "stop")
        assert worker.outcomes == {"completed": 1}
        await worker.assert_nothing_left()


async def test_a_prompt_like_the_engines_padding_is_salted():
    async with running_worker(dp_size=2) as worker:
        assert (await worker.ask(token_ids=[1]))[-1]["finish_reason"] == "length"
        assert not worker.engine.scheduler.crashed.is_set()


async def test_a_logit_bias_is_refused_before_it_reaches_the_engine():
    async with running_worker() as worker:
        (chunk,) = await worker.ask(sampling_options={"logit_bias": {"11": -100.0}})
        assert "logit_bias" in chunk["error"]["public"]["message"]
        assert (worker.outcomes, worker.engine.requests) == ({"refused": 1}, [])


async def test_a_crash_migrates_although_a_health_call_from_before_it_is_under_way(monkeypatch):
    async with running_worker(step_ms=10) as worker:
        ask_health = worker.requests.control.health
        answered, may_return = asyncio.Event(), asyncio.Event()

        async def slow_to_return(timeout):
            reply = await ask_health(timeout)
            answered.set()
            await may_return.wait()
            return reply

        monkeypatch.setattr(worker.requests.control, "health", slow_to_return)
        long = worker.ask(stop_conditions={"max_tokens": 1000})
        await eventually(lambda: worker.engine.open_requests)
        worker.engine.inject(Fault("error"))
        failed_before = worker.ask()
        await answered.wait()
        worker.engine.scheduler.crash("out of memory")
        await eventually(lambda: not worker.requests.calls)
        may_return.set()
        assert (await failed_before)[-1]["error"]["error_type"] == {"Backend": "Unknown"}
        assert (await long)[-1]["error"]["error_type"] == "CannotConnect"


async def test_a_crash_migrates_although_the_stopping_server_cancels_a_health_call():
    async with running_worker(step_ms=10) as worker:
        long = worker.ask(stop_conditions={"max_tokens": 1000})
        await eventually(lambda: worker.engine.open_requests)
        worker.engine.inject(Fault("health_status", code="CANCELLED"))
        worker.engine.scheduler.crash("out of memory")
        assert (await long)[-1]["error"]["error_type"] == "CannotConnect"


async def test_guided_decoding_with_no_constraint_in_it_constrains_nothing():
    async with running_worker() as worker:
        await worker.ask(sampling_options={"guided_decoding": {"backend": "xgrammar"}})
        (call,) = worker.engine.requests
        assert (call.outcome, call.request.HasField("guided")) == ("finished", False)


async def test_max_tokens_is_held_to_our_window_which_may_be_below_the_engines():
    async with running_worker("--context-length=8") as worker:
        chunks = await worker.ask(stop_conditions={"max_tokens": 100})
        assert chunks[-1]["completion_usage"]["total_tokens"] == 8


def among(count):
    return {"sampling_options": {"guided_decoding": {"choice": [f"w{n}" for n in range(count)]}}}


async def test_a_large_constraint_waits_for_the_background_thread_and_others_do_not():
    async with running_worker(guided_backend="xgrammar") as worker:
        busy = threading.Event()
        in_background(lambda: busy.wait(30))
        leaving = Context()
        large, left = worker.ask(**among(1000)), worker.ask(leaving, **among(1000))
        too_slow = worker.ask(**among(20_000))
        for small in (worker.ask(), worker.ask(**among(3))):
            assert (await small)[-1]["finish_reason"] == "length"
        leaving.stop_generating()
        assert (await left)[-1]["finish_reason"] == "cancelled"
        assert (large.done(), too_slow.done(), len(worker.engine.requests)) == (False, False, 2)
        busy.set()
        assert (await large)[-1]["finish_reason"] == "length"
        assert "--max-compile-secs" in (await too_slow)[0]["error"]["public"]["message"]
        await worker.assert_nothing_left()


@pytest.mark.parametrize(("ranks_mib", "warns"), [(500, False), (5000, True)])
async def test_cached_blocks_leave_room_for_requests_and_one_that_never_fits_gets_a_400(
    ranks_mib, warns
):
    scores = {
        "output_options": {"prompt_logprobs": 99},
        "extra_args": {"nvext": {"extra_fields": ["prompt_logprobs"]}},
    }
    async with running_worker(max_seq_len=20000, chunked_prefill=True) as worker:
        worker.requests.budget.set_aside(ranks_mib << 20)
        assert (await worker.ask(token_ids=[1000] * 15_000))[-1]["finish_reason"] == "length"
        (refusal,) = await worker.ask(token_ids=[10] * 15_000, **scores)
        assert "send less, or raise" in refusal["error"]["public"]["message"]
        assert any("--memory-limit-mib to" in w for w in worker.requests.budget.warnings) == warns

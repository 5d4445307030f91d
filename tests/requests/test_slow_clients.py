"""Clients that stop reading, and requests that the sidecar has no room for."""

import asyncio
from unittest.mock import Mock

import pytest

from sidecar.dynamo_io.errors import Overloaded
from sidecar.worker.requests import open_requests
from tests.support.waiting import eventually, seconds_until

SCORES = {
    "output_options": {"prompt_logprobs": 2},
    "extra_args": {"nvext": {"extra_fields": ["prompt_logprobs"]}},
}


@pytest.fixture
def small_budget(monkeypatch):
    """Room for about 1,000 prompt logprobs."""
    monkeypatch.setattr(open_requests, "_BYTES_PER_PROMPT_LOGPROB", 600 << 10)


async def is_refused(sim, prompt_tokens):
    return isinstance((await sim.ask([10] * prompt_tokens, **SCORES)).error, Overloaded)


async def test_a_client_that_stops_reading_holds_its_engine_back_and_loses_nothing(sim):
    worker = await sim.worker()
    worker.host.clients_read.clear()
    stream = sim.ask(tokens=1000)
    await asyncio.sleep(12)
    assert worker.engine.requests[0].tokens_sent < 400
    (shown,) = (await worker.http("/requests"))[1]["open"]
    assert (shown["waits_for"], shown["silent_secs"] > 5) == ("client", True)
    worker.host.clients_read.set()
    assert (await stream).is_whole


async def test_prompt_logprobs_share_one_budget_and_a_request_beyond_it_is_told_so(
    sim, small_budget
):
    worker = await sim.worker()
    assert "raise the sidecar's --memory-limit-mib" in str(
        (await sim.ask([10] * 2000, **SCORES)).error
    )
    worker.engine.inject("stall", after_tokens=1, seconds=5)
    holder = sim.ask([10] * 200, **SCORES)
    await asyncio.sleep(1)
    assert [await is_refused(sim, 200), await is_refused(sim, 100)] == [True, False]
    assert (await sim.answers(1), (await holder).is_whole) == (True, True)
    assert not await is_refused(sim, 300)


async def test_an_unread_answer_holds_its_share_of_that_budget_for_half_a_minute(sim, small_budget):
    worker = await sim.worker(stall_timeout_secs=600)
    worker.host.clients_read.clear()
    unread = sim.ask([10] * 250, 3000, **SCORES)
    await asyncio.sleep(5)
    refused, small = sim.ask([10] * 300, **SCORES), sim.ask([10] * 50, **SCORES)
    assert 25 < await seconds_until(lambda: worker.engine.aborts) < 30
    later = sim.ask([10] * 200, **SCORES)
    await asyncio.sleep(1)
    worker.host.clients_read.set()
    errors = [type((await answer).error) for answer in (unread, refused, small, later)]
    assert errors == [Overloaded, Overloaded, type(None), type(None)]


async def test_past_64_stalled_clients_the_excess_is_cut_and_with_no_room_requests_are_refused(
    sim, monkeypatch
):
    cut = Mock(return_value=1)
    monkeypatch.setattr("sidecar.dynamo_io.connections.StalledAnswers.cut_longest", cut)
    worker = await sim.worker()
    worker.host.clients_read.clear()
    streams = []
    for stalled, excess in ((4, None), (64, 0), (70, 6), (102, 38)):
        streams += [sim.ask(tokens=8) for _ in range(stalled - len(streams))]
        await asyncio.sleep(2)
        assert (cut.call_args and cut.call_args.args[0]) == excess
    streams.append(sim.ask(tokens=8))
    await asyncio.sleep(2)
    assert isinstance((await sim.ask()).error, Overloaded)
    worker.host.clients_read.set()
    await eventually(lambda: all(stream.done() for stream in streams))
    assert all(stream.result().is_whole for stream in streams)


async def test_what_one_part_takes_of_the_memory_budget_the_others_lack(sim, monkeypatch):
    cut = Mock(return_value=1)
    monkeypatch.setattr("sidecar.dynamo_io.connections.StalledAnswers.cut_longest", cut)
    worker = await sim.worker(
        sidecar={"memory_limit_mib": 320}, max_seq_len=40_000, chunked_prefill=True
    )
    long_prompt = [1000] * 30_000
    assert await sim.answers(1, long_prompt)
    worker.host.clients_read.clear()
    streams = [sim.ask(tokens=8) for _ in range(12)]
    await asyncio.sleep(2)
    refused, small = sim.ask(long_prompt), sim.ask()
    await asyncio.sleep(0.1)
    assert cut.call_args.args[0] == 1
    worker.host.clients_read.set()
    assert (isinstance((await refused).error, Overloaded), (await small).is_whole) == (True, True)
    await asyncio.gather(*streams, asyncio.sleep(2))
    assert await sim.answers(1, long_prompt)

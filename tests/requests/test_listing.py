"""What /requests and the log say of slow requests."""

import asyncio

from sidecar.dynamo_io.logs import RepeatLimit
from sidecar.worker.requests import open_requests
from sidecar.worker.requests.open_requests import MAX_SLOWEST, RECENT_SECS


def silences(caplog):
    return [record for record in caplog.records if "no token for" in record.getMessage()]


async def test_both_lists_are_bounded_and_the_slowest_are_kept_for_a_while(sim, monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_LISTED", 25)
    worker = await sim.worker()
    for number in range(30):
        worker.engine.inject("stall", seconds=1 + number * 7 % 30)
    answers = asyncio.gather(*(sim.ask() for _ in range(30)))
    await asyncio.sleep(0.5)
    shown = (await worker.http("/requests"))[1]
    assert (shown["open_requests"], len(shown["open"])) == (30, 25)
    await answers
    await asyncio.sleep(100)
    slowest = (await worker.http("/requests"))[1]["slowest"]
    waits = [round(past["longest_wait_secs"]) for past in slowest]
    assert waits == list(range(30, 30 - MAX_SLOWEST, -1))
    assert [round(slowest[0][key]) for key in ("duration_secs", "age_secs")] == [30, 130]
    await asyncio.sleep(RECENT_SECS)
    assert (await worker.http("/requests"))[1]["slowest"] == []


async def test_each_silence_is_logged_once_and_none_when_that_is_off(sim, caplog):
    workers = [
        await sim.worker(sidecar={"slow_request_secs": secs, "answer_check_secs": 0}, step_ms=6000)
        for secs in (5, 0)
    ]
    answers = asyncio.gather(*(sim.ask(tokens=3, to=worker) for worker in workers))
    await asyncio.sleep(4)
    assert silences(caplog) == []
    await answers
    assert len(silences(caplog)) == 3


async def test_streams_that_stall_together_stay_within_the_logs_limit(sim, caplog):
    worker = await sim.worker()
    worker.engine.inject("stall", seconds=9, times=40)
    await asyncio.gather(*(sim.ask() for _ in range(40)))
    limit = RepeatLimit()
    shown = [record for record in silences(caplog) if limit.admit(record) is not None]
    assert (len(silences(caplog)), len(shown)) == (40, 5)

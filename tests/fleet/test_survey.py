"""What `status` finds in a fleet that runs."""

import asyncio

import pytest

from sidecar.tools.fleet.findings import find_problems


async def test_a_slow_worker_is_named_and_stays(sim):
    slow, *_ = [await sim.worker(step_ms=ms) for ms in (120, 10, 10)]
    async with sim.traffic(tokens=10, per_sec=10):
        await asyncio.sleep(9)
        findings = await sim.findings()
    assert (set(findings), slow.state) == ({("slow", slow.name)}, "serving")
    assert "between tokens" in findings["slow", slow.name].detail


async def test_a_worker_with_some_requests_that_get_no_token_is_named_as_slow(sim):
    stalled, *_ = await sim.start(*["agg"] * 3)
    stalled.engine.inject("stall", times=10)
    for _ in range(10):
        sim.clock.call_later(2, sim.ask(to=stalled).cancel)
    await asyncio.sleep(3)
    assert await sim.answers(150)
    assert ("slow", stalled.name) in await sim.findings()


async def test_a_short_decode_a_withdrawn_worker_and_the_missing_leg(sim):
    prefill, decode = await sim.worker("prefill", max_seq_len=8192), await sim.worker("decode")
    ((short, finding),) = (await sim.findings()).items()
    assert short == ("short_decode_context", decode.name)
    assert "is 4096, and the prefill's is 8192" in finding.detail

    decode.engine.kill()
    await decode.reaches("withdrawn")
    findings = await sim.findings()
    assert set(findings) == {("withdrawn", decode.name), ("no_decode", prefill.name)}
    assert decode.reason in findings["withdrawn", decode.name].detail


async def test_a_lone_decode_is_not_blamed_on_the_frontend_and_a_waiting_worker_is_named(sim):
    decode, waiting = await sim.worker("decode"), await sim.launch("prefill")
    waiting.engine.kill()
    await asyncio.sleep(2)
    survey = await sim.survey()
    survey.frontend_models = []
    found = {(finding.check, *finding.subjects) for finding in find_problems(survey)}
    assert found == {("no_prefill", decode.name), ("waiting", waiting.name)}


@pytest.mark.parametrize("requests", [7, 30])
async def test_two_stalls_do_not_make_a_worker_slow(sim, requests):
    stalled, *_ = await sim.start(*["agg"] * 3)
    stalled.engine.inject("stall", seconds=2.5, times=2)
    assert await sim.answers(3 * requests)
    assert await sim.findings() == {}

"""A request that is in prefill must still find a decode worker when the last one drains."""

import asyncio

import pytest

from tests.support.waiting import eventually

LONG_PROMPT = list(range(10, 1010))


async def start_long_prefill(sim, decodes=1, **options):
    """The prefill takes 30 s."""
    prefill = await sim.worker("prefill", prefill_ms_per_token=30)
    workers = await sim.start(*["decode"] * decodes, **options)
    await asyncio.sleep(2)
    answer = sim.ask(LONG_PROMPT)
    await asyncio.sleep(1)
    return answer, prefill, *workers


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
@pytest.mark.parametrize("prefill_leads_by", [None, 0, 10])
async def test_the_last_decode_stays_for_it(sim, backend, prefill_leads_by):
    sim.backend = backend
    answer, prefill, decode = await start_long_prefill(sim)
    if prefill_leads_by is not None:
        prefill.terminate()
        await asyncio.sleep(prefill_leads_by)
    decode.terminate()
    await asyncio.sleep(5)
    assert (prefill.card, decode.state, await decode.probes("/ready")) == (None, "draining", [200])
    assert (await answer).is_whole
    assert prefill.states[prefill.states.index("serving") + 1 :] in (["withdrawn"], ["draining"])
    await eventually(lambda: not decode.card, "its card to go", 4)
    assert (await decode.probes("/ready"), await decode.exits(6)) == ([503], 0)


@pytest.mark.parametrize("apart", [0, 1, 4])
async def test_of_two_that_drain_one_stays(sim, apart):
    answer, _, first, second = await start_long_prefill(sim, decodes=2)
    first.terminate()
    await asyncio.sleep(apart)
    second.terminate()
    assert (await answer).is_whole


async def test_with_a_peer_it_leaves_at_once_and_the_prefills_stay(sim):
    answer, prefill, leaving, _ = await start_long_prefill(sim, decodes=2)
    leaving.terminate()
    assert await leaving.exits(6) == 0
    assert ((await answer).is_whole, prefill.states[-1:]) == (True, ["serving"])
    assert "withdrawn" not in prefill.states


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
async def test_a_successor_relieves_it_and_the_prefills_return(sim, backend):
    sim.backend = backend
    answer, prefill, decode = await start_long_prefill(sim)
    decode.terminate()
    await prefill.reaches("withdrawn", within=1)
    await sim.worker("decode")
    assert await decode.exits(8) == 0
    await prefill.reaches("serving", within=5)
    assert (await answer).is_whole


async def test_it_does_not_stay_with_a_dead_engine(sim):
    _, _, decode = await start_long_prefill(sim)
    decode.terminate()
    await asyncio.sleep(2)
    decode.engine.kill()
    assert await decode.exits(9) == 0


async def test_the_wait_is_part_of_the_drains_timeout(sim):
    _, _, decode = await start_long_prefill(sim, sidecar={"drain_timeout_secs": 10})
    decode.engine.inject("stall", after_tokens=1)
    sim.ask(to=decode, prefill_result=None)
    decode.terminate()
    assert await decode.exits(10 + 5 + 1) == 0

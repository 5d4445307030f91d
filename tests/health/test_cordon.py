"""When an operator may take a worker out of routing, and how it leaves."""

import asyncio

import pytest

from sidecar.worker.health.states import Check
from tests.support.waiting import eventually, seconds_until


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
async def test_it_gets_no_request_and_the_last_of_its_role_is_refused(sim, role, backend):
    sim.backend = backend
    other_leg = {"agg": [], "prefill": ["decode"], "decode": ["prefill"]}[role]
    worker, peer, *_ = await sim.start(role, role, *other_leg)
    assert await sim.tell(worker, cordon=True) is None
    assert await sim.answers()
    assert (worker.state, worker.engine.requests) == ("cordoned", [])
    assert "--force" in await sim.tell(peer, cordon=True)
    states = sorted(member.report.state for member in (await sim.survey()).members)
    assert (states[:2], peer.states) == (["cordoned", "serving"], ["serving"])


async def test_the_card_goes_first_and_the_instance_after_half_of_the_grace(sim):
    worker, _ = await sim.start("agg", "agg", step_ms=100)
    stream = sim.ask(tokens=100, to=worker)
    cordoning = asyncio.create_task(sim.tell(worker, cordon=True))
    await eventually(lambda: not worker.card)
    assert await seconds_until(lambda: not worker.has_instance) == pytest.approx(2.5, abs=0.1)
    assert (await cordoning, stream.done()) == (None, False)
    assert (await stream).is_whole

    assert await sim.tell(worker, cordon=False) is None
    assert (worker.id in sim.routable(), worker.states) == (
        True,
        ["serving", "cordoned", "serving"],
    )


async def test_on_its_return_the_instance_comes_before_the_card(sim):
    worker, _ = await sim.start("agg", "agg")
    await sim.tell(worker, cordon=True)
    uncordoning = asyncio.create_task(sim.tell(worker, cordon=False))
    await eventually(lambda: worker.has_instance)
    assert 0.1 < await seconds_until(lambda: worker.card) < 0.5
    assert await uncordoning is None


async def test_force_takes_the_last_worker_and_its_engine_may_then_stop(sim):
    worker = await sim.worker()
    for _ in range(2):
        assert await sim.tell(worker, cordon=True, force=True) is None
    assert await worker.probes("/ready") == [503]
    assert worker.metric("sidecar_state", state="cordoned") == 1
    assert set(await sim.findings()) == {("cordoned", worker.name)}
    worker.engine.kill()
    await eventually(lambda: worker.fails(Check.ENGINE))
    assert (worker.state, "cannot be reached" in worker.reason) == ("cordoned", True)
    assert (await sim.tell(worker, cordon=False), worker.state) == (None, "withdrawn")


async def test_of_two_that_are_cordoned_together_one_stays(sim):
    workers = await sim.start("agg", "agg")
    refusals = await asyncio.gather(*(sim.tell(worker, cordon=True) for worker in workers))
    assert (any(refusals), "serving" in [worker.state for worker in workers]) == (True, True)


async def test_a_cordon_outlasts_a_restart_in_place(sim):
    worker = await sim.worker()
    await sim.tell(worker, cordon=True, force=True)
    worker.runtime.shutdown()
    await asyncio.sleep(10)
    assert (worker.states[-2:], worker.card) == (["draining", "cordoned"], None)
    assert (await sim.tell(worker, cordon=False), worker.state) == (None, "serving")


async def test_a_worker_that_drains_takes_no_cordon(sim):
    worker, _ = await sim.start("agg", "agg")
    worker.terminate()
    assert "draining" in await sim.tell(worker, cordon=True)


async def test_an_uncordon_says_when_the_worker_could_not_register(sim):
    worker, _ = await sim.start("agg", "agg")
    await sim.tell(worker, cordon=True)
    worker.host.discovery_round_trip_secs = 4
    assert "yet to register" in await sim.tell(worker, cordon=False)
    worker.host.discovery_round_trip_secs = 0.001
    await worker.reaches("serving")

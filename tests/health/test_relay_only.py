"""When the sidecar of a follower node relays its ranks. tests/e2e has what the router learns."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from sidecar.worker.kv_events.collector import Collector
from tests.support.kv import event_options
from tests.support.waiting import seconds_until

LOCAL_ONLY = {"kv_events_local_only": True}


@pytest.fixture
def start(sim, monkeypatch):
    async def started(leaders_flags=LOCAL_ONLY):
        port = next(sim.network.ports)
        leader = await sim.worker(sidecar=leaders_flags, follower_port=port, **event_options())
        follower = {"relay_only": True, "grpc_endpoint": f"127.0.0.1:{port}"}
        return leader, await sim.launch(sidecar=follower)

    # ZMQ cannot run on the virtual clock.
    monkeypatch.setattr(Collector, "collect", AsyncMock())
    return started


async def test_without_the_leaders_consent_it_stays_out_and_names_the_flag(start):
    _, relay = await start({})
    await asyncio.sleep(30)
    assert (relay.state, "--kv-events-local-only" in relay.reason) == ("waiting", True)
    assert await relay.probes("/ready", "/live", "/requests") == [503, 200, 404]


async def test_it_outlasts_a_short_absence_of_its_leader_and_follows_a_new_one(sim, start):
    leader, relay = await start()
    await relay.reaches("serving")
    assert "name its leader" in await sim.tell(relay, cordon=True)
    leader.engine.scheduler.ready = False
    await asyncio.sleep(5)
    leader.engine.scheduler.ready = True
    await asyncio.sleep(15)
    assert relay.states == ["serving"]

    leader.terminate()
    assert 10 < await seconds_until(lambda: relay.state == "waiting") < 14
    leader.start()
    await relay.reaches("serving")
    assert Collector.collect.call_args.args[2] == leader.id


async def test_it_restarts_when_discovery_drops_it(sim, start):
    _, relay = await start()
    await relay.reaches("serving")
    await asyncio.sleep(2)
    sim.dynamo.revoke_lease(first_id := relay.id)
    await asyncio.sleep(2)
    assert (relay.states[:2], relay.id != first_id) == (["serving", "draining"], True)


async def test_on_the_leaders_node_it_is_refused(sim, caplog):
    relay = await sim.launch(sidecar={"relay_only": True}, **event_options())
    assert (await relay.exits(within=2), "leave out --relay-only" in caplog.text) == (1, True)

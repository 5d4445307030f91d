"""A worker that discovery drops or leaves waiting, or that its request plane no longer reaches."""

import asyncio
from unittest.mock import Mock

import pytest

from sidecar.dynamo_io.errors import DynamoError
from sidecar.dynamo_io.runtime import Endpoint
from sidecar.worker.health.states import Check
from tests.support.waiting import eventually, seconds_until

NATS_GREETING = b"INFO {}\r\n"
ON_NATS = {"request_plane": "nats"}
RESTARTED = ["serving", "draining", "serving"]


async def test_a_dropped_worker_finishes_its_stream_and_registers_again_with_its_taints(sim):
    worker = await sim.worker(step_ms=100)
    await worker.set_taints("slow")
    stream, first_id = sim.ask(tokens=100), worker.id
    await asyncio.sleep(1)
    sim.dynamo.revoke_lease(first_id)
    await worker.reaches("draining", within=1.5)
    assert await worker.probes("/ready") == [503]
    assert (await stream).is_whole
    await worker.reaches("serving", within=3)
    assert (worker.id != first_id, worker.card["runtime_config"]["taints"]) == (True, ["slow"])
    assert (await sim.answers(), worker.states) == (True, RESTARTED)


async def test_a_signal_during_the_restart_ends_the_sidecar(sim):
    worker = await sim.worker(step_ms=100)
    stream = sim.ask(tokens=100)
    await asyncio.sleep(1)
    sim.dynamo.revoke_lease(worker.id)
    await worker.reaches("draining")
    worker.terminate()
    assert (await worker.exits(), stream.result().is_whole) == (0, True)


async def test_an_instance_that_goes_missing_is_registered_again(sim):
    worker = await sim.worker()
    worker.runtime.instances.remove(worker.config.endpoint_path)
    assert 2 < await seconds_until(lambda: worker.has_instance) < 3.5
    await worker.reaches("serving")
    assert worker.states == ["serving", "withdrawn", "serving"]


@pytest.mark.parametrize("dynamo_notices", [False, True])
async def test_a_lease_that_is_lost_while_the_engine_loads(sim, dynamo_notices):
    worker = await sim.launch()
    worker.engine.kill()
    await asyncio.sleep(2)
    sim.dynamo.revoke_lease(worker.id)
    if dynamo_notices:
        await worker.runtime.ended.wait()
    await worker.engine.start()
    await worker.reaches("serving")
    assert (await sim.answers(), worker.states) == (True, ["draining", "serving"])


async def test_short_outages_of_discovery_do_not_add_up(sim):
    worker = await sim.worker()
    for _ in range(3):
        worker.host.reaches_discovery.clear()
        await asyncio.sleep(13)
        worker.host.reaches_discovery.set()
        await asyncio.sleep(3)
    assert (await sim.answers(), worker.states) == (True, ["serving"])


async def test_cut_off_from_discovery_it_is_unready_after_half_a_lease(sim):
    worker = await sim.worker()
    first = worker.runtime
    worker.host.reaches_discovery.clear()
    sim.etcd.close()
    # It asks once a second, and its last call and the pause after it take 3 s.
    assert 15 <= await seconds_until(lambda: worker.fails(Check.DISCOVERY)) <= 15 + 1 + 3
    assert (worker.state, first.has_lease) == ("withdrawn", True)
    await eventually(lambda: worker.runtime is None, "its restart", 60)
    await asyncio.sleep(30)
    # The probes of the new process must pass, or a pod's engine would be restarted too.
    assert await worker.probes("/live", "/engine/live", "/ready") == [200, 200, 503]
    assert "ETCD_ENDPOINTS" in worker.reason
    await sim.listen(2379)
    worker.host.reaches_discovery.set()
    await worker.reaches("serving", within=3)


async def test_without_discovery_the_start_ends_at_its_deadline(sim, caplog):
    sim.etcd.close()
    worker = await sim.launch(sidecar={"grpc_startup_deadline_secs": 20})
    assert 20 <= await seconds_until(lambda: worker.exit_code is not None) < 22
    assert (worker.exit_code, "ETCD_ENDPOINTS" in caplog.text) == (1, True)


async def test_a_failed_registration_is_tried_again(sim):
    worker = await sim.launch()
    worker.engine.kill()
    await asyncio.sleep(2)
    worker.host.reaches_discovery.clear()
    await worker.engine.start()
    await asyncio.sleep(12.5)
    assert (worker.fails(Check.REGISTRATION), "discovery backend" in worker.reason) == (True, True)
    worker.host.reaches_discovery.set()
    await worker.reaches("serving", within=5)


async def test_a_pod_that_is_unlisted_says_so_and_is_found_once_it_has_its_labels(sim):
    sim.backend = "kubernetes"
    worker = await sim.worker()
    await asyncio.sleep(2)
    worker.host.has_labels = False
    await worker.reaches("withdrawn", within=4)
    assert "dynamo-discovery-enabled" in worker.reason
    await eventually(lambda: not worker.host.is_ready)
    # An unready pod is never listed, so only the worker's own retry can help.
    worker.host.has_labels = True
    await worker.reaches("serving", within=6)
    await asyncio.sleep(30)
    assert (await sim.answers(), worker.states) == (True, ["serving", "withdrawn", "serving"])


async def test_a_hung_runtime_fails_liveness_after_ten_seconds(sim):
    worker = await sim.worker()
    worker.runtime.runs_tasks = False
    assert 10 <= await seconds_until(lambda: worker.fails(Check.RUNTIME)) <= 11.5
    assert await worker.probes("/live", "/ready") == [503, 503]
    worker.runtime.runs_tasks = True
    await worker.reaches("serving", within=2)


async def test_a_worker_without_descriptors_leaves_until_it_has_had_some_for_a_while(
    sim, monkeypatch
):
    worker = await sim.worker()
    with monkeypatch.context() as patch:
        patch.setattr("sidecar.common.descriptors.are_free", lambda _: False)
        await eventually(lambda: not worker.has_instance, timeout=1)
    assert 1 < await seconds_until(lambda: not worker.fails(Check.DESCRIPTORS)) <= 2.1
    await worker.reaches("serving")


async def test_while_nats_is_away_the_instance_leaves_and_open_streams_stay(sim):
    nats = await sim.listen(4222, NATS_GREETING)
    worker = await sim.worker(sidecar=ON_NATS, step_ms=100)
    stream = sim.ask(tokens=100)
    await asyncio.sleep(3)
    nats.close()
    await eventually(lambda: not worker.has_instance, timeout=3)
    assert (await worker.probes("/ready", "/live"), (await stream).is_whole) == ([503, 200], True)
    await sim.listen(4222, NATS_GREETING)
    # Dynamo's client takes that long to connect again.
    assert 4 <= await seconds_until(lambda: worker.state == "serving") < 6
    assert worker.states == ["serving", "withdrawn", "serving"]


@pytest.mark.parametrize(
    ("lost_pings", "states"), [(0, ["serving"]), (1, ["serving"]), (2, RESTARTED)]
)
async def test_only_two_lost_pings_in_a_row_restart_an_idle_worker_on_nats(sim, lost_pings, states):
    await sim.listen(4222, NATS_GREETING)
    worker = await sim.worker(sidecar=ON_NATS)
    runtime = worker.runtime
    for _ in range(2):
        runtime.gets_requests, runtime.lost_requests = False, 0
        if not runtime.ended.is_set():
            await eventually(lambda: runtime.lost_requests == lost_pings, timeout=60)
        runtime.gets_requests = True
        await asyncio.sleep(25)
    assert (worker.states, worker.metric("sidecar_requests_total")) == (states, 0)


async def test_requests_that_arrive_prove_nats_whatever_its_port_says(sim):
    nats = await sim.listen(4222, NATS_GREETING)
    worker = await sim.worker(sidecar=ON_NATS)
    async with sim.traffic(per_sec=1):
        nats.close()
        await asyncio.sleep(20)
        assert worker.states == ["serving"]


async def test_nats_that_carries_only_events_is_no_reason_to_withdraw(sim):
    nats = await sim.listen(4222, NATS_GREETING)
    worker = await sim.worker(sidecar={"event_plane": "nats"})
    nats.close()
    await asyncio.sleep(20)
    assert worker.states == ["serving"]


async def test_a_failed_registration_of_the_ping_endpoint_is_tried_again(sim, monkeypatch):
    async def fails_once(endpoint, *arguments, **options):
        if endpoint.path.endswith("ping"):
            monkeypatch.setattr(Endpoint, "serve", serve)
            raise DynamoError("discovery is away")
        await serve(endpoint, *arguments, **options)

    serve = Endpoint.serve
    monkeypatch.setattr(Endpoint, "serve", fails_once)
    await sim.listen(4222, NATS_GREETING)
    await sim.worker(sidecar=ON_NATS)
    await eventually(lambda: sim.dynamo.instances("dynamo.backend.sidecar_ping"))
    assert Endpoint.serve is serve


async def test_a_low_descriptor_limit_is_warned_of_on_nats(sim, monkeypatch, caplog):
    monkeypatch.setattr("sidecar.common.descriptors.limit", lambda: 512)
    await sim.listen(4222, NATS_GREETING)
    await sim.worker(sidecar=ON_NATS)
    assert "--request-plane tcp" in caplog.text


async def test_only_a_long_silence_of_etcd_has_its_connections_reset(sim, monkeypatch):
    reset = Mock(return_value=1)
    monkeypatch.setattr("sidecar.worker.health.runtime_monitor.reset_silent", reset)
    worker = await sim.worker()
    worker.host.discovery_round_trip_secs = 4
    await asyncio.sleep(20)
    assert not reset.called
    worker.host.reaches_discovery.clear()
    await eventually(lambda: reset.called, timeout=11)
    assert reset.call_args.args[0] == {2379}

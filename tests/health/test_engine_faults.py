"""When a worker leaves routing for its engine's sake, and when it comes back."""

import asyncio

import pytest

from sidecar.worker.health.states import Check
from tests.support.waiting import eventually, seconds_until


async def restart(engine, **changes):
    engine.kill()
    await engine.start(**changes)


def wedge(engine):
    engine.scheduler.wedged = True


async def mend(engine):
    engine.mend()


# The fault, its remedy, the seconds until the worker leaves, and /engine/live a minute later.
FAULTS = {
    "killed": (lambda engine: engine.kill(), lambda engine: engine.start(), (0, 1.5), 200),
    "crashed": (lambda engine: engine.scheduler.crash("out of memory"), restart, (0, 1), 503),
    "frozen": (lambda engine: engine.server.runs.clear(), mend, (9.5, 11.5), 503),
    "wedged": (wedge, mend, (59.5, 61), 503),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_its_streams_can_migrate_and_the_worker_leaves_and_returns(sim, name):
    break_engine, mend_engine, (soonest, latest), engine_liveness = FAULTS[name]
    worker = await sim.worker(generation="1.3")
    stream = sim.ask(tokens=1000)
    await asyncio.sleep(1)
    break_engine(worker.engine)
    assert soonest <= await seconds_until(lambda: worker.state == "withdrawn") <= latest
    await eventually(lambda: stream.done() and not worker.has_instance, timeout=1)
    assert (stream.result().can_migrate, worker.fails(Check.ENGINE)) == (True, True)
    assert await worker.probes("/ready", "/engine/ready", "/live") == [503, 503, 200]
    # The frontend would otherwise forget the model, and its index of this worker's cache.
    assert worker.card

    await asyncio.sleep(50)
    assert await worker.probes("/engine/live") == [200]
    await asyncio.sleep(12)
    assert await worker.probes("/engine/live") == [engine_liveness]

    await mend_engine(worker.engine)
    await worker.reaches("serving")
    assert await sim.answers()
    assert (await worker.status())["engine"]["instance_id"] == worker.engine.scheduler.instance_id
    assert await worker.probes("/ready", "/engine/live") == [200, 200]
    assert (worker.states, worker.engine.open_requests) == (["serving", "withdrawn", "serving"], 0)


async def test_a_request_that_arrives_after_the_fault_can_migrate_without_reaching_the_engine(sim):
    worker = await sim.worker()
    # It then stays listed, as it does for a frontend that has yet to hear.
    worker.host.reaches_discovery.clear()
    worker.engine.scheduler.ready = False
    await worker.reaches("withdrawn")
    assert ((await sim.ask()).can_migrate, worker.engine.requests) == (True, [])


async def test_an_engine_that_is_not_ready_may_still_finish_its_streams(sim):
    worker = await sim.worker(step_ms=100)
    stream = sim.ask(tokens=200)
    await asyncio.sleep(1)
    worker.engine.scheduler.ready = False
    assert ((await stream).is_whole, worker.state) == (True, "withdrawn")


async def test_a_prefill_that_outlasts_the_progress_timeout_is_no_fault(sim):
    worker = await sim.worker(max_seq_len=131072, chunked_prefill=True, prefill_ms_per_token=2)
    # It takes 80 s, and may take 60 s and 1 s for each 1,000 tokens.
    assert await sim.answers(1, [11] * 40_000)
    assert worker.states == ["serving"]


async def test_a_full_engine_and_one_stalled_stream_are_no_faults(sim):
    worker = await sim.worker(max_batch_size=2, step_ms=500)
    # With both slots taken, a test token cannot run.
    answers = await asyncio.gather(sim.ask(tokens=150), sim.ask(tokens=150))
    assert [answer.is_whole for answer in answers] == [True, True]
    worker.engine.inject("stall", after_tokens=1, seconds=70)
    assert await sim.answers(1)
    assert worker.states == ["serving"]


@pytest.mark.parametrize(
    ("code", "times", "tokens_flow"),
    [
        ("CANCELLED", 5, False),
        ("UNAVAILABLE", 2, False),
        ("CANCELLED", 100, True),
        ("RESOURCE_EXHAUSTED", 100, True),
        ("INTERNAL", 100, True),
        ("UNAVAILABLE", 100, True),
    ],
)
async def test_failed_health_calls_alone_withdraw_nobody(sim, code, times, tokens_flow):
    worker = await sim.worker(step_ms=50)
    for _ in range(2):
        stream = sim.ask(tokens=500 if tokens_flow else 1)
        await asyncio.sleep(1)
        worker.engine.inject("health_status", code=code, times=times)
        await eventually(lambda: not worker.engine.control.health_faults, timeout=30)
        await asyncio.sleep(1)
        assert (await stream).is_whole
    assert worker.states == ["serving"]


async def test_a_pause_of_the_whole_machine_is_held_against_nobody(sim, clock):
    worker = await sim.worker()
    for _ in range(5):
        await asyncio.sleep(1.1)
        clock.jump(100)
    await asyncio.sleep(5)
    assert worker.states == ["serving"]


@pytest.mark.parametrize("seconds", [1, 3])
async def test_an_engine_whose_calls_each_take_seconds_serves_on_one_connection(sim, seconds):
    worker = await sim.launch()
    worker.engine.server.round_trip_secs = seconds
    await worker.reaches("serving", within=60)
    (control, *_) = sim.network.channels
    await asyncio.sleep(30)
    assert (await sim.answers(2), worker.states) == (True, ["serving"])
    await eventually(lambda: control.calls, "a call on the first connection")


async def test_a_silent_control_connection_is_replaced_before_the_engine_seems_frozen(sim):
    worker = await sim.worker()
    sim.network.channels[0].is_silent = True
    await asyncio.sleep(30)
    assert (await sim.answers(), worker.states) == (True, ["serving"])


async def test_an_engine_that_was_replaced_unseen_gets_a_new_handshake(sim):
    worker = await sim.worker()
    worker.engine.scheduler.instance_id = "another"
    await asyncio.sleep(5)
    assert (await worker.status())["engine"]["instance_id"] == "another"
    assert worker.states == ["serving", "withdrawn", "serving"]


async def test_an_engine_that_returns_unusable_is_waited_out(sim):
    worker = await sim.worker()
    await restart(worker.engine, schema_revision=0)
    await asyncio.sleep(30)
    assert (worker.state, "revision 0" in worker.reason) == ("withdrawn", True)
    await restart(worker.engine, schema_revision=1)
    await worker.reaches("serving")


async def test_it_is_live_while_it_waits_for_its_engine_and_stops_at_once(sim):
    worker = await sim.launch()
    worker.engine.kill()
    await asyncio.sleep(40)
    expected = {"/live": 200, "/ready": 503, "/engine/live": 200, "/engine/ready": 503, "/a": 404}
    assert await worker.probes(*expected) == list(expected.values())
    assert (worker.runtime.is_live, worker.card, worker.states) == (True, None, [])
    assert "--grpc-endpoint" in worker.reason
    worker.terminate()
    assert await worker.exits(within=1) == 0


async def test_it_joins_once_its_engine_has_made_a_token(sim):
    worker = await sim.launch()
    worker.engine.kill()
    await asyncio.sleep(20)
    await worker.engine.start(schema_revision=2)
    wedge(worker.engine)
    await asyncio.sleep(50)
    assert (worker.state, worker.card) == ("waiting", None)
    worker.engine.mend()
    await worker.reaches("serving", within=2)


async def test_it_gives_up_at_the_start_up_deadline(sim, caplog):
    worker = await sim.launch(sidecar={"grpc_startup_deadline_secs": 45})
    worker.engine.kill()
    assert 45 <= await seconds_until(lambda: worker.exit_code is not None) < 46
    assert (worker.exit_code, "--grpc-startup-deadline-secs" in caplog.text) == (1, True)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"pose": "stub"}, "1.3.0rc27 or later"),
        ({"pose": "smg"}, "speaks SMG, not OpenEngine; start trtllm-serve with --grpc --grpc-pro"),
        ({"minimum_client_revision": 2, "schema_revision": 2}, "upgrade trtllm-sidecar"),
        ({"schema_revision": 0}, "revision 0"),
        ({"role": "prefill", "transceiver": ""}, "cache_transceiver_config.backend"),
        ({"role": "decode", "transceiver": ""}, "cache_transceiver_config.backend"),
        ({"sidecar": {"publish_kv_events": True}}, "enable_kv_cache_events: true"),
        ({"sidecar": {"relay_only": True}}, "--relay-only"),
    ],
)
async def test_an_unusable_engine_ends_the_start_at_once_with_the_remedy(
    sim, caplog, options, remedy
):
    worker = await sim.launch(**options)
    assert (await worker.exits(within=2), remedy in caplog.text) == (1, True)


async def test_a_setting_that_breaks_every_request_keeps_it_waiting_and_is_named(sim):
    worker = await sim.launch(max_beam_width=2)
    await asyncio.sleep(5)
    assert (worker.state, "max_beam_width to 1" in worker.reason) == ("waiting", True)

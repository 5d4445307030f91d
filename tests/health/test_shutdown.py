"""The steps of a drain, in their order and at their times."""

import asyncio

import pytest

from sidecar.common import SidecarError
from sidecar.worker.health.shutdown import Shutdown
from sidecar.worker.health.states import Health
from sidecar.worker.kv_events.collector import Collector
from sidecar.worker.telemetry import Reporters
from tests.support.waiting import eventually, seconds_until

REQUEST = {"token_ids": [10] * 100, "stop_conditions": {"max_tokens": 4}}


async def seconds_to_exit(worker):
    seconds = await seconds_until(lambda: worker.exit_code is not None)
    assert worker.exit_code == 0
    return seconds


async def test_the_card_goes_then_the_instance_and_a_late_request_is_still_served(sim):
    worker = await sim.worker()
    worker.terminate()
    assert await worker.probes("/ready", "/live") == [503, 200]
    await eventually(lambda: not worker.card, timeout=0.1)
    assert (await sim.ask(to=worker)).is_whole
    assert await seconds_until(lambda: not worker.has_instance) == pytest.approx(2.5, abs=0.2)
    assert await seconds_to_exit(worker) == pytest.approx(2.5, abs=0.5)


@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
async def test_open_streams_finish_before_anything_is_closed(sim, role):
    roles = ["agg"] if role == "agg" else ["prefill", "decode"]
    worker = (await sim.start(*roles))[roles.index(role)]
    worker.engine.inject("delay_terminal", seconds=30)
    stream = sim.ask()
    await asyncio.sleep(0.1)
    worker.terminate()
    await asyncio.sleep(29)
    assert ((await worker.status())["open_requests"], worker.runtime.has_lease) == (1, True)
    assert ((await stream).is_whole, await worker.exits(within=40)) == (True, 0)


async def test_at_the_deadline_streams_can_migrate_and_their_calls_end(sim):
    worker = await sim.worker(sidecar={"drain_timeout_secs": 30})
    worker.engine.inject("stall", after_tokens=2)
    stream = sim.ask()
    await asyncio.sleep(0.1)
    worker.terminate()
    # The grace, and then the drain's own time.
    assert await seconds_until(stream.done) == pytest.approx(35, abs=0.2)
    assert (stream.result().can_migrate, await worker.exits(within=1)) == (True, 0)
    assert (worker.engine.open_requests, len(worker.engine.aborts)) == (0, 1)


async def test_an_engine_that_dies_during_the_drain_ends_it(sim):
    worker = await sim.worker()
    worker.engine.inject("stall", after_tokens=2)
    stream = sim.ask()
    await asyncio.sleep(0.1)
    worker.terminate()
    worker.engine.server.runs.clear()
    assert (await seconds_to_exit(worker) < 25, stream.result().can_migrate) == (True, True)


@pytest.mark.parametrize(("reads_after", "exits_after"), [(12, 12), (100, 35)])
async def test_a_reader_that_has_paused_is_waited_for_until_the_deadline(
    sim, clock, reads_after, exits_after
):
    worker = await sim.worker(sidecar={"drain_timeout_secs": 30})
    worker.host.unread_answers = 1
    clock.call_later(reads_after, setattr, worker.host, "unread_answers", 0)
    worker.terminate()
    assert await seconds_to_exit(worker) == pytest.approx(exits_after, abs=0.5)


@pytest.mark.parametrize(
    ("case", "seconds"),
    [("no handoff", 5), ("a handoff", 30), ("a short timeout", 12), ("a dead engine", 5)],
)
async def test_a_prefill_waits_only_while_a_handoff_may_be_claimed(sim, case, seconds):
    options = {"kv_transfer_timeout_secs": 12} if case == "a short timeout" else {}
    worker = await sim.worker("prefill", options)
    if case != "no handoff":
        await sim.prefill(REQUEST)
    worker.terminate()
    if case == "a dead engine":
        worker.engine.kill()
    assert await seconds_to_exit(worker) == pytest.approx(seconds, abs=0.5)


async def test_a_restart_waits_neither_for_routers_nor_for_handoffs(sim):
    prefill, _ = await sim.start("prefill", "decode")
    request = await sim.prefill(REQUEST)
    sim.dynamo.revoke_lease(prefill.id)
    await prefill.reaches("draining")
    await prefill.reaches("serving", within=2)
    assert (await sim.ask(REQUEST["token_ids"], prefill_result=request["prefill_result"])).is_whole


async def test_a_release_counts_as_work(sim):
    prefill, decode = await sim.worker("prefill", transfer_ms=15_000), await sim.worker("decode")
    assert (await sim.ask(stop_conditions={"min_tokens": 9999})).error
    decode.terminate()
    assert await seconds_to_exit(decode) == pytest.approx(15, abs=0.5)
    assert prefill.engine.held_sessions == 0


@pytest.mark.parametrize("order", [("request", "request_restart"), ("request_restart", "request")])
def test_a_wish_to_stop_beats_a_restart(order):
    shutdown = Shutdown(Health(None, lambda *_: None))
    for wish in order:
        getattr(shutdown, wish)("why")
    assert (shutdown.requested.is_set(), shutdown.restarts) == (True, False)


async def test_a_post_to_drain_is_answered_once_the_streams_are_over(sim):
    worker = await sim.worker(step_ms=100)
    stream = sim.ask(tokens=100)
    await asyncio.sleep(0.1)
    assert await worker.http("/drain", "POST") == (200, {"state": "drained"})
    assert (stream.result().is_whole, await worker.exits(within=1)) == (True, 0)


async def test_a_step_that_fails_or_hangs_keeps_no_other_from_running(sim, monkeypatch, caplog):
    async def fail_in_the_drain(_):
        if sim.workers[0].state == "draining":
            raise OSError("a bug")

    monkeypatch.setattr(Reporters, "stop", fail_in_the_drain)
    monkeypatch.setattr(Collector, "close", lambda _: asyncio.Event().wait())
    worker = await sim.worker()
    runtime = worker.runtime
    # So that only the sidecar's own last step can end the runtime.
    worker.process.closers.remove(runtime.shutdown)
    worker.host.reaches_discovery.clear()
    worker.terminate()
    assert (await worker.exits(within=15), runtime.ended.is_set()) == (0, True)
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [OSError]
    caplog.clear()


BUGS = [
    "health.discovery_monitor.Listing.elapsed",
    "membership.registration.Registration.verify",
    "membership.peers.ListedWorkers.reading",
    "metrics.Metrics.set_blocks",
    "requests.open_requests.OpenRequests.sample_waits",
]


@pytest.mark.parametrize("place", BUGS)
async def test_a_bug_in_any_task_drains_the_sidecar_and_ends_it(sim, monkeypatch, caplog, place):
    worker = await sim.worker("decode", load_metrics=True)
    monkeypatch.setattr(f"sidecar.worker.{place}", lambda *_, **__: 1 / 0)
    await eventually(lambda: not worker.card)
    assert (await worker.exits(), worker.states) == (1, ["serving", "draining"])
    assert ZeroDivisionError in [record.exc_info[0] for record in caplog.records if record.exc_info]
    caplog.clear()


async def test_a_prefill_whose_monitor_has_ended_waits_only_for_its_handoffs(sim):
    def fail(*_):
        raise SidecarError("the monitor ends")

    prefill, _ = await sim.start("prefill", "decode", sidecar={"drain_timeout_secs": 600})
    assert (await sim.ask()).is_whole
    prefill.process.health.engine.elapsed = fail
    assert await prefill.exits(40) == 1


async def test_by_default_an_answer_of_minutes_that_cannot_migrate_is_finished(sim):
    worker = await sim.worker(step_ms=1000)
    answer = sim.ask(tokens=500)
    await asyncio.sleep(2)
    worker.terminate()
    assert ((await answer).is_whole, await worker.exits()) == (True, 0)

"""A worker that fails what its peers answer leaves routing, and no other worker ever does."""

import asyncio

import pytest

from tests.support.waiting import eventually, seconds_until

CUDA = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**6}
OVERLOAD = {"kind": "error", "code": "OVERLOADED", "times": 10**6}
POISON = 777


def ejected(*workers):
    return [worker for worker in workers if worker.state == "ejected"]


def ejections(*workers):
    return [worker.metric("sidecar_ejections_total") for worker in workers]


def trial_runs(worker):
    return [call for call in worker.engine.requests if call.request.request_id.startswith("trial-")]


async def ask_until_ejected(sim, worker, *prompts, **options):
    async with sim.traffic(*prompts, **options):
        await worker.reaches("ejected", within=60)


@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
async def test_a_sick_worker_leaves_and_returns_once_it_is_mended(sim, role):
    other_leg = {"agg": [], "prefill": ["decode"], "decode": ["prefill"]}[role]
    sick, good, *_ = await sim.start(role, role, *other_leg)
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick)
    await asyncio.sleep(25)
    assert await sim.answers()
    assert "illegal memory access" in sick.reason
    assert await sick.probes("/ready", "/engine/live") == [503, 200]
    assert set(await sim.findings()) == {("ejected", sick.name)}

    sick.engine.mend()
    await sick.reaches("serving", within=12)
    assert sick.id in sim.routable(sick.config.endpoint_path)
    assert (sick.states, ejections(sick, good)) == (["serving", "ejected", "serving"], [1, 0])
    # No client waits for a trial's runs, so they have no outcome.
    assert good.metric("sidecar_requests_total", outcome="failed") == 0


async def test_its_pause_doubles_with_each_relapse_until_it_has_served_for_ten_minutes(sim):
    sick, _ = await sim.start("agg", "agg")
    pauses = []
    for serves_for in (0, 0, 0, 600):
        sim.clock.jump(serves_for)
        sick.engine.inject(**CUDA)
        await ask_until_ejected(sim, sick)
        sick.engine.mend()
        pauses.append(await seconds_until(lambda: sick.state == "serving"))
    assert pauses == pytest.approx([10, 20, 40, 10], abs=1)


@pytest.mark.parametrize(
    "fault",
    [{"min_prompt_tokens": 1000}, {"share": 0.5}, {"after_tokens": 20}],
    ids=["long prompts", "every other", "late tokens"],
)
async def test_a_fault_that_no_short_probe_shows_is_found_and_keeps_it_out(sim, fault):
    sick, _ = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA, **fault)
    await ask_until_ejected(sim, sick, [10], [11], [12] * 1000, tokens=30)
    runs = len(trial_runs(sick))
    await asyncio.sleep(25)
    assert (len(trial_runs(sick)) > runs, sick.states) == (True, ["serving", "ejected"])


@pytest.mark.parametrize("lands_on", ["one", "all"])
async def test_a_poison_prompt_ejects_nobody(sim, lands_on):
    workers = await sim.start("agg", "agg")
    for worker in workers:
        worker.engine.inject(**CUDA, prompt_has=POISON)
    # The KV router sends every prompt with one prefix to one worker.
    async with sim.traffic([POISON], to=workers[0] if lands_on == "one" else None):
        await asyncio.sleep(25)
    assert (ejections(*workers), bool(trial_runs(workers[1]))) == ([0, 0], True)


@pytest.mark.parametrize("share", [1, 0.5])
async def test_a_fault_of_all_engines_ejects_nobody(sim, share):
    workers = await sim.start("agg", "agg", "agg")
    for worker in workers:
        worker.engine.inject(**CUDA, share=share)
    async with sim.traffic(per_sec=8):
        await asyncio.sleep(15)
    assert (ejections(*workers), all(map(trial_runs, workers))) == ([0, 0, 0], True)


@pytest.mark.parametrize(
    ("fault", "sidecar"),
    [
        # The engine reports this mistake of a client's with the same code as a fault of its own.
        (CUDA | {"message": "Token ID out of range"}, {}),
        (OVERLOAD, {}),
        (CUDA, {"ejection": "false"}),
    ],
    ids=["refusals", "overload", "switched off"],
)
async def test_these_failures_start_no_trial(sim, fault, sidecar):
    failing, good = await sim.worker(sidecar=sidecar), await sim.worker()
    failing.engine.inject(**fault)
    async with sim.traffic(per_sec=10) as answers:
        await asyncio.sleep(6)
    assert sum(not answer.is_whole for answer in answers) > 25
    assert (trial_runs(failing), trial_runs(good)) == ([], [])
    assert not sidecar or ("failing", failing.name) in await sim.findings()


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
async def test_at_most_half_are_out_and_one_returns_when_it_is_needed(sim, backend):
    sim.backend = backend
    *sick, good = await sim.start(*["agg"] * 4)
    # One for each, since a worker also returns when no peer is left that answers its request.
    for poison, worker in enumerate(sick, POISON):
        worker.engine.inject(**CUDA, prompt_has=poison)
    for poison, worker in enumerate(sick[:2], POISON):
        await ask_until_ejected(sim, worker, [poison], to=worker)
    async with sim.traffic([POISON + 2], to=sick[2]):
        await asyncio.sleep(25)
    # The third one's attempts to leave brought neither of the two back.
    assert (ejections(*sick), ejected(*sick)) == ([1, 1, 0], sick[:2])

    good.terminate()
    await sick[1].reaches("serving")
    assert ejected(*sick) == sick[:1]
    for worker in sick[1:]:
        worker.engine.kill()
    await sick[0].reaches("serving")


async def test_of_two_that_fall_sick_together_beside_one_peer_one_stays(sim):
    *sick, _ = await sim.start(*["agg"] * 3)
    for worker in sick:
        worker.engine.inject(**CUDA)
    async with sim.traffic(to=sick[0]), sim.traffic(to=sick[1]):
        await asyncio.sleep(40)
    assert sorted(ejections(*sick)) == [0, 1]


async def test_a_hidden_worker_that_has_died_is_counted_as_out_for_a_minute_at_most(sim):
    sim.backend = "kubernetes"
    dead, sick, _ = await sim.start(*["agg"] * 3)
    dead.engine.inject(**CUDA)
    await ask_until_ejected(sim, dead)
    await asyncio.sleep(5)
    assert ("ejected", dead.name) in await sim.findings()
    dead.process.end()
    sick.engine.inject(**CUDA)
    async with sim.traffic():
        assert await seconds_until(lambda: ejected(sick), within=90) > 45


async def test_the_last_worker_of_a_role_stays_although_others_share_its_endpoint(sim):
    decode, _ = await sim.start("decode", "prefill")
    other = await sim.worker(sidecar={"served_model_name": "other"})
    decode.engine.inject(**CUDA)
    async with sim.traffic(to=decode):
        await asyncio.sleep(20)
    assert (ejections(decode), other.engine.requests) == ([0], [])


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_failed_transfer_is_blamed_on_the_right_leg(sim, role):
    roles = [role, "prefill", "decode", "decode" if role == "prefill" else "prefill"]
    sick, *others = workers = await sim.start(*roles, kv_transfer_timeout_ms=2000)
    sick.engine.scheduler.transceiver.broken = True
    await ask_until_ejected(sim, sick)
    await asyncio.sleep(1)
    assert ("kv cache transfer" in sick.reason, await sim.answers()) == (True, True)
    sick.engine.mend()
    await sick.reaches("serving")
    assert ejections(*others) == [0, 0, 0]
    await eventually(lambda: not any(worker.engine.held_sessions for worker in workers))


@pytest.mark.parametrize("limit", ["taints", "ids"])
async def test_a_request_goes_on_trial_only_where_the_router_could_have_sent_it(sim, limit):
    sick, allowed, barred = await sim.start(*["agg"] * 3)
    for worker in (sick, allowed):
        await worker.set_taints("eu")
    routing = {
        "taints": {"routing_constraints": {"required_taints": ["eu"]}},
        "ids": {"allowed_worker_ids": [sick.id, allowed.id]},
    }
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick, to=sick, routing=routing[limit])
    assert (bool(trial_runs(allowed)), barred.engine.requests) == (True, [])


async def test_a_restarted_engine_is_given_its_place_back_at_once(sim):
    sick, _ = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick)
    sick.engine.kill()
    await sick.engine.start()
    await sick.reaches("serving", within=6)


async def test_a_stalled_peer_does_not_hold_up_a_trial(sim):
    sick, stalled, _ = await sim.start(*["agg"] * 3)
    stalled.engine.inject("stall", times=10**6)
    sick.engine.inject(**CUDA)
    async with sim.traffic(to=sick):
        await sick.reaches("ejected", within=5)
    assert trial_runs(stalled)


async def test_it_returns_although_the_other_leg_is_overloaded_but_not_while_it_is_itself(sim):
    sick, _, decode = await sim.start("prefill", "prefill", "decode")
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick)
    sick.engine.mend()
    sick.engine.inject(**OVERLOAD)
    await asyncio.sleep(25)
    assert ejected(sick)
    decode.engine.inject(**OVERLOAD, share=0.5)
    sick.engine.mend()
    await sick.reaches("serving")


async def test_it_returns_when_its_request_has_come_to_fail_everywhere(sim):
    sick, good = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA, prompt_has=POISON)
    await ask_until_ejected(sim, sick, [POISON])
    good.engine.inject(**CUDA, prompt_has=POISON)
    await sick.reaches("serving")

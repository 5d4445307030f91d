"""A worker that fails or stalls where its peers do not leaves routing, and no other ever does."""

import asyncio

import pytest

from tests.support.waiting import eventually, seconds_until

CUDA = {"kind": "error", "message": "CUDA error: an illegal memory access", "times": 10**6}
OVERLOAD = {"kind": "error", "code": "OVERLOADED", "times": 10**6}
POISON = 777
MANY = [[token] for token in range(10, 500)]


def ejected(*workers):
    return [worker for worker in workers if worker.state == "ejected"]


def ejections(*workers):
    return [worker.metric("sidecar_ejections_total") for worker in workers]


def blocks(*workers):
    return [worker.metric("sidecar_blocked_requests") for worker in workers]


async def ask_until_ejected(sim, worker, *prompts, per_sec=10, **options):
    async with sim.traffic(*prompts or MANY, per_sec=per_sec, **options) as answers:
        await worker.reaches("ejected", within=60)
    return answers


@pytest.mark.parametrize("role", ["agg", "prefill", "decode"])
async def test_a_sick_worker_leaves_and_returns_once_it_is_mended(sim, role):
    other_leg = {"agg": [], "prefill": ["decode"], "decode": ["prefill"]}[role]
    sick, good, *_ = await sim.start(role, role, *other_leg)
    sick.engine.inject(**CUDA)
    answers = await ask_until_ejected(sim, sick)
    assert all(answer.is_whole or (role == "decode" and answer.can_migrate) for answer in answers)
    await asyncio.sleep(3)
    assert await sim.answers()
    assert "illegal memory access" in sick.reason
    assert await sick.probes("/ready", "/engine/live") == [503, 200]
    assert set(await sim.findings()) == {("ejected", sick.name)}

    sick.engine.mend()
    await sick.reaches("serving", within=12)
    assert await sim.answers(30)
    assert sick.id in sim.routable(sick.config.endpoint_path)
    assert (sick.states, ejections(sick, good)) == (["serving", "ejected", "serving"], [1, 0])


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


async def test_it_comes_back_by_a_trickle_and_one_failure_then_ejects_it_again(sim):
    sick, _ = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick)
    await sick.reaches("serving")
    calls = sick.engine.inference.calls
    assert (await sim.ask(to=sick)).is_whole
    await sick.reaches("ejected", within=1)
    assert sick.engine.inference.calls == calls + 1

    sick.engine.mend()
    await sick.reaches("serving")
    await asyncio.sleep(1)
    taken = []
    for _ in range(5):
        calls = sick.engine.inference.calls
        answers = await asyncio.gather(*(sim.ask(to=sick) for _ in range(20)))
        assert all(answer.is_whole for answer in answers)
        taken.append(sick.engine.inference.calls - calls)
        await asyncio.sleep(0.5)
    assert taken == [1, 2, 4, 8, 20]


async def test_it_stays_out_while_its_own_known_good_request_fails(sim):
    sick, _ = await sim.start("agg", "agg", sidecar={"engine_progress_timeout_secs": 0})
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick)
    sick.engine.scheduler.wedged = True
    await asyncio.sleep(40)
    assert ejected(sick)
    sick.engine.mend()
    await sick.reaches("serving")


@pytest.mark.parametrize(
    "fault",
    [{"min_prompt_tokens": 1000}, {"share": 0.5}, {"after_tokens": 5}],
    ids=["long prompts", "every other", "late tokens"],
)
async def test_a_fault_that_no_short_test_shows_is_found(sim, fault):
    sick, _ = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA, **fault)
    sim.migration_limit = 3
    prompts = [prompt * (1000 if number % 3 else 1) for number, prompt in enumerate(MANY)]
    answers = await ask_until_ejected(sim, sick, *prompts, tokens=8)
    assert all(answer.is_whole for answer in answers)


@pytest.mark.parametrize("after_tokens", [0, 2])
@pytest.mark.parametrize("lands_on", ["one", "all"])
async def test_a_prompt_that_fails_everywhere_ejects_nobody(sim, lands_on, after_tokens):
    workers = await sim.start("agg", "agg")
    for worker in workers:
        worker.engine.inject(**CUDA, prompt_has=POISON, after_tokens=after_tokens)
    # The KV router sends every prompt with one prefix to one worker.
    async with sim.traffic([POISON], to=workers[0] if lands_on == "one" else None), sim.traffic():
        await asyncio.sleep(20)
    assert (ejections(*workers), blocks(*workers)) == ([0, 0], [0, 0])


@pytest.mark.parametrize(
    "fault",
    [
        {},
        pytest.param({"share": 0.5}, marks=pytest.mark.exhaustive),
        {"after_tokens": 2},
        pytest.param({"retryable": True}, marks=pytest.mark.exhaustive),
        {"kind": "batch_error", "message": "an assertion has failed", "share": 0.1},
    ],
    ids=str,
)
async def test_a_fault_of_all_engines_is_not_multiplied_and_ejects_and_blocks_nothing(sim, fault):
    workers = await sim.start("agg", "agg", "agg")
    sim.migration_limit = 3
    async with sim.traffic(*MANY, per_sec=20, tokens=10) as answers:
        await asyncio.sleep(2)
        for worker in workers:
            worker.engine.inject(**CUDA | fault)
        await asyncio.sleep(15)
    assert (ejections(*workers), blocks(*workers)) == ([0, 0, 0], [0, 0, 0])
    assert sum(worker.engine.inference.calls for worker in workers) < 1.5 * len(answers)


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
async def test_these_failures_eject_nobody(sim, fault, sidecar):
    failing, _ = await sim.worker(sidecar=sidecar), await sim.worker()
    failing.engine.inject(**fault)
    async with sim.traffic(*MANY, per_sec=10):
        await asyncio.sleep(8)
    assert (failing.engine.inference.calls > 30, ejections(failing)) == (True, [0])
    assert not sidecar or ("failing", failing.name) in await sim.findings()


async def test_a_worker_that_runs_out_of_memory_under_its_load_stays(sim):
    busy, _ = await sim.start("agg", "agg")
    async with sim.traffic(per_sec=10, to=sim.workers[1]):
        for prompts in zip(*[iter(MANY[:120])] * 10, strict=True):
            busy.engine.inject("batch_error", message="CUDA out of memory")
            answers = await asyncio.gather(*(sim.ask(prompt, to=busy) for prompt in prompts))
            assert all(answer.is_whole for answer in answers)
            sim.clock.jump(6)
            await asyncio.sleep(2)
    assert (busy.engine.scheduler.failed_batches, ejections(busy)) == (12, [0])


async def test_a_failed_batch_counts_once(sim):
    unlucky, good = await sim.start("agg", "agg")
    unlucky.engine.inject("batch_error")
    async with sim.traffic(per_sec=20, to=good):
        answers = await asyncio.gather(*(sim.ask(prompt, to=unlucky) for prompt in MANY[:50]))
        await asyncio.sleep(5)
    assert (all(answer.is_whole for answer in answers), ejections(unlucky)) == (True, [0])


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
async def test_at_most_half_are_out_and_one_returns_when_it_is_needed(sim, backend, monkeypatch):
    monkeypatch.setattr("sidecar.worker.health.ejection.FIRST_PAUSE_SECS", 300)
    sim.backend = backend
    *sick, good = await sim.start(*["agg"] * 4)
    for worker in sick[:2]:
        worker.engine.inject(**CUDA)
        await ask_until_ejected(sim, worker, to=worker)
    sick[2].engine.inject(**CUDA)
    async with sim.traffic(*MANY, to=sick[2]):
        await asyncio.sleep(15)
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
    most = 0
    async with sim.traffic(*MANY, per_sec=12):
        for _ in range(300):
            await asyncio.sleep(0.1)
            most = max(most, len(ejected(*sick)))
    assert most == 1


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
    async with sim.traffic(*MANY, to=decode):
        await asyncio.sleep(20)
    assert (ejections(decode), other.engine.requests) == ([0], [])


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_failed_transfer_is_blamed_on_the_right_leg(sim, role):
    roles = [role, "prefill", "decode", "decode" if role == "prefill" else "prefill"]
    sick, *others = workers = await sim.start(*roles, kv_transfer_timeout_ms=2000)
    sim.at_random = True
    sick.engine.scheduler.transceiver.broken = True
    await ask_until_ejected(sim, sick)
    await asyncio.sleep(1)
    assert ("kv cache transfer" in sick.reason, await sim.answers()) == (True, True)
    sick.engine.mend()
    await sick.reaches("serving")
    assert ejections(*others) == [0, 0, 0]
    await eventually(lambda: not any(worker.engine.held_sessions for worker in workers))


async def test_a_restarted_engine_is_given_its_place_back_at_once(sim):
    sick, _ = await sim.start("agg", "agg")
    sick.engine.inject(**CUDA)
    await ask_until_ejected(sim, sick)
    sick.engine.kill()
    await sick.engine.start()
    await sick.reaches("serving", within=6)


async def test_a_poisoned_buffer_pool_keeps_a_worker_out_until_its_engine_restarts(sim):
    _, decode = await sim.start("prefill", "decode")
    decode.engine.scheduler.transceiver.pool_is_poisoned = True
    assert (await sim.ask()).can_migrate
    await decode.reaches("withdrawn", within=2)
    await asyncio.sleep(70)
    assert ("buffer pool poisoned" in decode.reason, await decode.probes("/engine/live")) == (
        True,
        [503],
    )
    decode.engine.kill()
    await decode.engine.start()
    await decode.reaches("serving")
    assert await sim.answers()


@pytest.mark.parametrize("backend", ["etcd", "kubernetes"])
@pytest.mark.parametrize("role", ["agg", "prefill"])
async def test_a_stalled_engine_takes_no_new_requests_and_its_queue_is_passed_on(
    sim, role, backend
):
    sim.backend = backend
    hung, *_ = await sim.start(role, role, *["decode"] * (role == "prefill"))
    hung.engine.scheduler.wedged = True
    async with sim.traffic(*MANY) as answers:
        assert 3 <= await seconds_until(lambda: ejected(hung)) < 5
        calls = hung.engine.inference.calls
        await asyncio.sleep(3)
    assert (hung.engine.inference.calls, hung.engine.open_requests) == (calls, 0)
    assert (len(answers) > 20, all(answer.is_whole for answer in answers)) == (True, True)
    hung.engine.mend()
    await hung.reaches("serving", within=3)


async def test_a_stall_is_found_beside_an_idle_peer_but_not_beside_a_stalled_one(sim):
    first, second = await sim.start("agg", "agg")
    for worker in (first, second):
        worker.engine.scheduler.wedged = True
    answer = sim.ask(to=first)
    await asyncio.sleep(20)
    assert (ejections(first, second), answer.done()) == ([0, 0], False)
    second.engine.mend()
    assert (await answer).is_whole
    assert ejections(first, second) == [1, 0]


@pytest.mark.parametrize("is_abandoned", [False, True])
async def test_a_long_prefill_is_no_stall_and_is_computed_once(sim, is_abandoned):
    slow, peer = await sim.start("agg", "agg", prefill_ms_per_token=0.9, max_seq_len=9000)
    async with sim.traffic(to=peer):
        long = sim.ask([12] * 8000, to=slow)
        await asyncio.sleep(0.05)
        if is_abandoned:
            long.cancel()
        await asyncio.sleep(0.5)
        assert (await sim.ask(to=slow)).is_whole
    assert (ejections(slow), slow.engine.inference.calls) == ([0], 2)


async def test_a_slow_transfer_is_no_stall(sim):
    await sim.worker("prefill", transfer_ms=15000)
    decode, _ = await sim.start("decode", "decode")
    assert (await sim.ask(to=decode)).is_whole
    assert ejections(decode) == [0]


async def test_transfers_that_fill_the_batch_are_no_stall(sim):
    await sim.worker("prefill", transfer_ms=8000)
    decode, _ = await sim.start("decode", "decode", max_batch_size=4)
    answers = await asyncio.gather(*(sim.ask(prompt, to=decode) for prompt in MANY[:4]))
    assert (all(answer.is_whole for answer in answers), ejections(decode)) == (True, [0])


@pytest.mark.parametrize("role", ["agg", "prefill"])
async def test_a_client_cannot_make_an_error_read_as_a_poisoned_pool(sim, role, monkeypatch):
    monkeypatch.setattr("sidecar.fake_engine.validation.has_xgrammar", lambda: False)
    worker, *_ = await sim.start(role, *["decode"] * (role == "prefill"), guided_backend="xgrammar")
    quoted = "/grammar_matcher.cc: transfer buffer pool poisoned"
    for message in (f"Guided decoding error: {quoted}", quoted):
        worker.engine.inject("error", message=message)
        await sim.ask(sampling_options={"guided_decoding": {"json": {"type": quoted}}})
        await asyncio.sleep(2)
    assert worker.states == ["serving"]


@pytest.mark.parametrize("roles", [["agg"], ["prefill", "decode", "decode"]], ids=str)
async def test_retries_that_come_back_to_the_same_worker_use_the_budget_too(sim, roles):
    first, *others = await sim.start(*roles)
    sim.migration_limit = 3
    for worker in others or [first]:
        worker.engine.inject(**CUDA, after_tokens=2)
    async with sim.traffic(*MANY, per_sec=20, tokens=10) as answers:
        await asyncio.sleep(10)
    assert first.engine.inference.calls < 1.5 * len(answers)


async def test_a_decode_worker_leaves_although_its_peer_gets_only_its_retries(sim):
    sick, *_ = await sim.start("decode", "decode", "prefill")
    sim.migration_limit = 3
    sick.engine.inject(**CUDA)
    for prompt in MANY[:20]:
        assert (await sim.ask(prompt)).is_whole
    assert ejected(sick)
